package codec

import (
	"bytes"
	"errors"
	"math"
	"os"
	"strings"
	"testing"
)

var sampleFormat = Format{Name: "sample", Version: 1}

func stored(f Format) []byte {
	var out bytes.Buffer
	_ = f.Write(&out, func(e Encoder) { e.Text("body") })
	return out.Bytes()
}

func open(t *testing.T, content []byte) (*Decoder, error) {
	file, err := os.CreateTemp(t.TempDir(), "")
	if err == nil {
		t.Cleanup(func() { _ = file.Close() })
		_, err = file.Write(content)
	}
	if err != nil {
		t.Fatal(err)
	}
	return sampleFormat.Open(file)
}

func TestDamageToAStoredFileShows(t *testing.T) {
	sound := stored(sampleFormat)
	if d, err := open(t, sound); err != nil || d.Text("body", 4) != "body" {
		t.Fatalf("a sound file gave %v", err)
	}
	damaged := [][]byte{stored(Format{Name: "other", Version: 1}), append(bytes.Clone(sound), 0)}
	for i := range sound {
		flipped := bytes.Clone(sound)
		flipped[i] ^= 2
		damaged = append(damaged, flipped, sound[:i])
	}
	for _, content := range damaged {
		if _, err := open(t, content); !errors.Is(err, ErrMalformed) {
			t.Errorf("%q gave %v", content, err)
		}
	}
	if _, err := open(t, stored(Format{Name: "sample", Version: 2})); !errors.Is(err, ErrVersion) {
		t.Errorf("a later version gave %v", err)
	}
}

func TestNumberOfMoreThan64Bits(t *testing.T) {
	d := NewDecoder(strings.NewReader(strings.Repeat("\xff", 9) + "\x02"))
	if d.Bits(); !errors.Is(d.Err(), ErrMalformed) {
		t.Fatalf("got %v", d.Err())
	}
}

func FuzzStoredFile(f *testing.F) {
	f.Add(stored(sampleFormat))
	f.Fuzz(func(t *testing.T, content []byte) {
		if _, err := open(t, content); err != nil && !errors.Is(err, ErrMalformed) && !errors.Is(err, ErrVersion) {
			t.Fatalf("an error of no known kind: %v", err)
		}
	})
}

func FuzzRoundTrip(f *testing.F) {
	f.Add(uint64(math.MaxUint64), int64(math.MinInt64), strings.Repeat("x", bufferSize+1))
	f.Add(uint64(128), int64(-1), "")
	f.Fuzz(func(t *testing.T, bits uint64, number int64, text string) {
		var out bytes.Buffer
		e := NewEncoder(&out)
		e.Bits(bits)
		e.Text(text)
		e.Int(number)
		_ = e.Flush()
		if d := NewDecoder(&out); d.Bits() != bits || d.Text("text", int64(len(text))) != text || d.Int() != number || d.Err() != nil {
			t.Fatalf("the values did not come back: %v", d.Err())
		}
	})
}
