package checksum

import (
	"bytes"
	"encoding/hex"
	"math/rand/v2"
	"testing"
)

func sum(a Algorithm, data []byte) []byte {
	h := a.New()
	h.Write(data)
	return h.Sum(nil)
}

func TestKnownValues(t *testing.T) {
	for _, c := range []struct{ header, data, want string }{
		{"x-amz-checksum-crc32", "123456789", "cbf43926"},
		{"X-Amz-Checksum-Crc32c", "123456789", "e3069283"},
		{"x-amz-checksum-crc64nvme", "123456789", "ae8b14860a799888"},
		{"x-amz-checksum-xxhash64", "", "ef46db3751d8e999"},
		{"x-amz-checksum-xxhash3", "", "2d06800538d394c2"},
		{"x-amz-checksum-xxhash128", "", "99aa06d3014798d86001c324468d497f"},
	} {
		if got := hex.EncodeToString(sum(OfHeader(c.header), []byte(c.data))); got != c.want {
			t.Errorf("%s is %s, want %s", c.header, got, c.want)
		}
	}
}

func TestText(t *testing.T) {
	for a := CRC32; a.Valid(); a++ {
		want := Sum{a, sum(a, []byte("text")), int(a) % 3}
		if got, ok := a.Parse(want.String()); !ok || got.Parts != want.Parts || !bytes.Equal(got.Value, want.Value) {
			t.Errorf("%v: %v is read as %v", a, want, got)
		}
	}
	for _, text := range []string{"", "AAAA", "AAAAAA", "AAAAAA==-", "AAAAAA==-0", "AAAAAAAAAAA="} {
		if _, ok := CRC32.Parse(text); ok {
			t.Errorf("%q is taken for a CRC32", text)
		}
	}
}

func TestCombine(t *testing.T) {
	data := make([]byte, 100_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for _, a := range []Algorithm{CRC32, CRC32C, CRC64NVME} {
		var crc []byte
		for _, part := range [][]byte{data[:1], nil, data[1:65537], data[65537:]} {
			crc = a.Combine(crc, sum(a, part), int64(len(part)))
		}
		if want := sum(a, data); !bytes.Equal(crc, want) {
			t.Errorf("%v: %x, want %x", a, crc, want)
		}
	}
}
