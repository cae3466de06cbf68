package live

import (
	"bytes"
	"cmp"
	"reflect"
	"testing"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/safetensors"
)

var sample = Grant{"publisher", 7, &Listing{"listing", map[string]string{"k": "v"}, []string{"token"}, []Tensor{
	{safetensors.Tensor{Name: "w", DType: "F4", Shape: []int64{3, 2}}, 0, 9},
}}}

func encode(g Grant, known string) []byte {
	var data bytes.Buffer
	e := codec.NewEncoder(&data)
	g.Encode(e, known)
	_ = e.Flush()
	return data.Bytes()
}

func decode(data []byte, known *Listing) (Grant, error) {
	d := codec.NewDecoder(bytes.NewReader(data))
	g := DecodeGrant(d, known)
	return g, d.Err()
}

func TestGrantsArriveWholeOrNotAtAll(t *testing.T) {
	for _, known := range []*Listing{nil, {ID: "other"}, sample.Listing} {
		data := encode(sample, cmp.Or(known, new(Listing)).ID)
		if got, err := decode(data, known); err != nil || !reflect.DeepEqual(got, sample) || bytes.Contains(data, []byte("token")) == (known == sample.Listing) {
			t.Fatalf("got %+v and %v from %q", got, err, data)
		}
		for length := range data {
			if _, err := decode(data[:length], known); err == nil {
				t.Fatalf("%d bytes of %d were taken", length, len(data))
			}
		}
	}
}

func FuzzGrantNamesOnlyItsExports(f *testing.F) {
	f.Add(encode(sample, ""))
	f.Fuzz(func(t *testing.T, data []byte) {
		g, err := decode(data, nil)
		if err != nil {
			return
		}
		for _, tensor := range g.Listing.Tensors {
			if size, err := tensor.Size(); err != nil || size > 0 && int(tensor.Export) >= len(g.Listing.Tokens) {
				t.Fatalf("%+v was taken", tensor)
			}
		}
	})
}
