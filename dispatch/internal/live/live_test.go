package live

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/safetensors"
)

var sample = Grant{"publisher", 7, &Listing{"listing", map[string]string{"k": "v"}, []string{"a:1", "b:2"}, []Export{{0, "token"}, {1, "other"}}, []Tensor{
	{safetensors.Tensor{Name: "w", DType: "F4", Shape: []int64{3, 2}}, []Shard{{nil, []Place{{0, 9}, {1, 0}}}}},
	{safetensors.Tensor{Name: "b", DType: "U8", Shape: []int64{3}}, []Shard{
		{&safetensors.Box{Start: []int64{0}, Shape: []int64{2}}, []Place{{0, 0}}},
		{&safetensors.Box{Start: []int64{2}, Shape: []int64{1}}, []Place{{1, 3}}},
	}},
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
			for _, s := range tensor.Shards {
				if _, err := tensor.BoxSize(s.Box); err != nil || int(g.Listing.Exports[s.Copies[0].Export].Rank) >= max(len(g.Listing.Ranks), 1) {
					t.Fatalf("%+v was taken", tensor)
				}
			}
		}
	})
}

func FuzzWhatARankSaysCanBeMerged(f *testing.F) {
	var data bytes.Buffer
	e := codec.NewEncoder(&data)
	Hello{1, 2, "b:2", true}.Encode(e)
	Message{Kind: Commit, Number: 1, Listing: sample.Listing, Err: ErrShards}.Encode(e, "")
	_ = e.Flush()
	f.Add(data.Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		d := codec.NewDecoder(bytes.NewReader(data))
		_, _ = DecodeHello(d)
		m, err := DecodeMessage(d, nil)
		if err != nil || m.Kind != Commit {
			return
		}
		if all, err := Merge([]*Listing{m.Listing, m.Listing}, []string{"a:1", "b:2"}); err == nil {
			if _, err := decode(encode(Grant{Listing: all}, ""), nil); err != nil {
				t.Fatal(err)
			}
		}
	})
}

func TestMergeTakesExactlyTheShardsThatTile(t *testing.T) {
	random, taken := rand.New(rand.NewPCG(3, 4)), 0
	tensor := safetensors.Tensor{Name: "w", DType: "U8", Shape: []int64{2, 3}}
	for range 20000 {
		var shares []*Listing
		var cover [6]int
		seen := map[string]bool{}
		for range 1 + random.IntN(4) {
			b := tensor.Whole()
			for d, n := range tensor.Shape {
				b.Start[d] = random.Int64N(n)
				b.Shape[d] = 1 + random.Int64N(n-b.Start[d])
			}
			shares = append(shares, &Listing{Exports: []Export{{}}, Tensors: []Tensor{{tensor, []Shard{{b, []Place{{}}}}}}})
			for i := range b.Shape[0] * b.Shape[1] {
				if !seen[b.String()] {
					cover[(b.Start[0]+i/b.Shape[1])*3+b.Start[1]+i%b.Shape[1]]++
				}
			}
			seen[b.String()] = true
		}
		if _, err := Merge(shares, nil); (err == nil) != (cover == [6]int{1, 1, 1, 1, 1, 1}) {
			t.Fatalf("%v gave %v", seen, err)
		} else if err == nil {
			taken++
		}
	}
	if taken < 100 {
		t.Fatalf("only %d cases tile", taken)
	}
}
