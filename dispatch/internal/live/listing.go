package live

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/safetensors"
)

// The limits of a listing.
const (
	MaxTensors    = 1_000_000
	MaxShards     = 16_000_000 // of all tensors, with their copies
	MaxRanks      = 1 << 16
	MaxDimensions = 64
	MaxText       = safetensors.MaxHeader // of names and metadata together
)

const maxAddress = 512

// A Listing says where tensors lie. Versions that differ only in bytes share one.
type Listing struct {
	ID       string
	Metadata map[string]string
	// Ranks has their addresses. It is empty if all exports are the sender's.
	Ranks   []string
	Exports []Export // in the order of their ranks
	Tensors []Tensor
}

// An Export is memory of one rank.
type Export struct {
	Rank  int32
	Token string
}

// A Tensor is made of shards, none of which is empty.
type Tensor struct {
	safetensors.Tensor
	Shards []Shard
}

// A Shard is a box of a tensor, whose bytes lie at each of one or more places.
type Shard struct {
	Box    *safetensors.Box
	Copies []Place
}

// A Place is an offset in the export at index Export.
type Place struct {
	Export int32
	Offset int64
}

// CheckLimits refuses a listing that a reader would.
func (l *Listing) CheckLimits() error {
	text, copies := 0, 0
	for key, value := range l.Metadata {
		text += len(key) + len(value)
	}
	for _, t := range l.Tensors {
		if text += len(t.Name); len(t.Shape) > MaxDimensions {
			return fmt.Errorf("tensor %q has more than the limit of %d dimensions", t.Name, MaxDimensions)
		}
		for _, s := range t.Shards {
			copies += len(s.Copies)
		}
	}
	if max(len(l.Tensors), len(l.Metadata)) > MaxTensors || text > MaxText || copies > MaxShards {
		return fmt.Errorf("the limits are %d tensors, as many keys of metadata, %d shards, and %d bytes of names and metadata", MaxTensors, MaxShards, MaxText)
	}
	return nil
}

func encodeList[T any](e codec.Encoder, items []T, encode func(T)) {
	e.Uint(int64(len(items)))
	for _, item := range items {
		encode(item)
	}
}

// decodeList takes memory only as items arrive.
func decodeList[T any](d *codec.Decoder, what string, limit int64, decode func() T) (items []T) {
	for left := d.Uint(what, limit); left > 0 && d.Err() == nil; left-- {
		items = append(items, decode())
	}
	return items
}

func (l *Listing) encode(e codec.Encoder, known string) {
	if e.Text(l.ID); l.ID == known {
		return
	}
	encodeList(e, slices.Sorted(maps.Keys(l.Metadata)), func(key string) {
		e.Text(key)
		e.Text(l.Metadata[key])
	})
	encodeList(e, l.Ranks, e.Text)
	encodeList(e, l.Exports, func(x Export) {
		e.Uint(int64(x.Rank))
		e.Text(x.Token)
	})
	encodeList(e, l.Tensors, func(t Tensor) {
		e.Text(t.Name)
		e.Text(string(t.DType))
		encodeList(e, t.Shape, e.Uint)
		encodeList(e, t.Shards, func(s Shard) {
			if e.Bool(s.Box != nil); s.Box != nil {
				encodeList(e, s.Box.Start, e.Uint)
				encodeList(e, s.Box.Shape, e.Uint)
			}
			encodeList(e, s.Copies, func(p Place) {
				e.Uint(int64(p.Export))
				e.Uint(p.Offset)
			})
		})
	})
}

// A listingDecoder has what is left of the limits.
type listingDecoder struct {
	*codec.Decoder
	listing      *Listing
	text, copies int64
}

func decodeListing(in *codec.Decoder, known *Listing) *Listing {
	id := in.Text("the length of an id", maxID)
	if known != nil && id == known.ID {
		return known
	}
	l := &Listing{ID: id, Metadata: map[string]string{}}
	d := &listingDecoder{in, l, MaxText, MaxShards}
	for _, pair := range decodeList(in, "the number of keys", MaxTensors, func() [2]string { return [2]string{d.name(), d.name()} }) {
		l.Metadata[pair[0]] = pair[1]
	}
	l.Ranks = decodeList(in, "the number of ranks", MaxRanks, func() string { return decodeAddress(in) })
	l.Exports = decodeList(in, "the number of exports", MaxShards, func() Export {
		return Export{int32(d.Uint("a rank", int64(max(len(l.Ranks)-1, 0)))), manifest.DecodeToken(in)}
	})
	l.Tensors = decodeList(in, "the number of tensors", MaxTensors, d.tensor)
	return l
}

// decodeAddress takes only what can be shown on a terminal.
func decodeAddress(d *codec.Decoder) string {
	address := d.Text("the length of an address", maxAddress)
	if slices.ContainsFunc([]byte(address), func(c byte) bool { return c <= ' ' || c > '~' }) {
		d.Fail("%q is no address", address)
	}
	return address
}

func (d *listingDecoder) name() string {
	s := d.Text("the length of a name or of metadata", d.text)
	d.text -= int64(len(s))
	return s
}

func (d *listingDecoder) indices() []int64 {
	return append([]int64{}, decodeList(d.Decoder, "the number of dimensions", MaxDimensions, func() int64 { return d.Uint("a dimension", math.MaxInt64) })...)
}

func (d *listingDecoder) tensor() (t Tensor) {
	t.Name, t.DType, t.Shape = d.name(), safetensors.DType(d.Text("the length of a dtype", maxID)), d.indices()
	if _, err := t.Size(); err != nil {
		d.Fail("%w", err)
	}
	t.Shards = decodeList(d.Decoder, "the number of shards", d.copies, func() Shard { return d.shard(t.Tensor) })
	return t
}

func (d *listingDecoder) shard(t safetensors.Tensor) (s Shard) {
	if d.Bool() {
		s.Box = &safetensors.Box{Start: d.indices(), Shape: d.indices()}
	}
	s.Copies = decodeList(d.Decoder, "the number of copies", d.copies, func() Place {
		return Place{int32(d.Uint("the index of an export", MaxShards)), d.Uint("an offset", manifest.MaxBytes)}
	})
	d.copies -= int64(len(s.Copies))
	if size, err := t.BoxSize(s.Box); err != nil {
		d.Fail("%w", err)
	} else if size == 0 || len(s.Copies) == 0 || slices.ContainsFunc(s.Copies, func(p Place) bool { return int(p.Export) >= len(d.listing.Exports) }) {
		d.Fail("a shard of tensor %q is empty, or lies in no export", t.Name)
	}
	return s
}
