package upstream

import (
	"bytes"
	"slices"
	"testing"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

var (
	ledgerKey    = (&File{Path: "a", Size: 2, Pin: "pin"}).key()
	ledgerHashes = []manifest.Hash{{1}, {2}}
)

// records takes pairs of a number and a hash.
func records(pairs ...any) []byte {
	text := []byte(ledgerHeader)
	for pair := range slices.Chunk(pairs, 2) {
		text = appendRecord(text, ledgerKey, pair[0].(uint64), pair[1].(manifest.Hash))
	}
	return text
}

func read(text []byte) (f *fileState, whole bool) {
	f = &fileState{key: ledgerKey, hashes: make([]manifest.Hash, len(ledgerHashes))}
	_, whole = readLedger(bytes.NewReader(text), []*fileState{f})
	return f, whole
}

func passedLedger(more ...any) []byte {
	return records(append([]any{uint64(0), ledgerHashes[0], uint64(1), ledgerHashes[1], uint64(markChecked), sumOf(ledgerHashes)}, more...)...)
}

func TestOnlyCheckedHashesPass(t *testing.T) {
	sound := passedLedger()
	if f, whole := read(sound); !whole || !f.passed || !slices.Equal(f.hashes, ledgerHashes) {
		t.Fatalf("got %+v", f)
	}
	others := [][]byte{
		passedLedger(uint64(markWrong), unknown),
		passedLedger(uint64(1), manifest.Hash{3}),
		passedLedger(uint64(1), manifest.Hash{3}, uint64(markChecked), sumOf(ledgerHashes)), // from two pulls at once
	}
	for at := range sound {
		flipped := slices.Clone(sound)
		flipped[at]++
		others = append(others, flipped, sound[:at])
	}
	for _, text := range others {
		if f, _ := read(text); f.passed {
			t.Errorf("%q passes", text)
		}
	}
}

func FuzzLedger(f *testing.F) {
	f.Add(passedLedger(uint64(2), unknown))
	f.Fuzz(func(t *testing.T, text []byte) {
		if file, _ := read(text); file.passed && !slices.Equal(file.hashes, ledgerHashes) {
			t.Fatalf("%q passes with %x", text, file.hashes)
		}
	})
}
