// Package live is the format in which a reader holds a version of a publisher's
// tensors. It does no I/O of its own.
package live

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/safetensors"
)

// FormatVersion is the version of all that is said on the stream.
const FormatVersion = 1

// The limits of a listing.
const (
	MaxTensors    = 1_000_000
	MaxDimensions = 64
	MaxText       = safetensors.MaxHeader // of names and metadata together
)

const maxID = 64

// A Request asks to hold a version.
type Request struct {
	AtLeast, AtMost int64
	// Wait is for such a version to come, and Timeout for an update to end.
	Wait, Timeout time.Duration
	// Known is the id of a listing that the reader has.
	Known string
}

// Encode writes the request.
func (r Request) Encode(e codec.Encoder) {
	for _, n := range []int64{FormatVersion, r.AtLeast, r.AtMost, int64(r.Wait), int64(r.Timeout)} {
		e.Uint(n)
	}
	e.Text(r.Known)
}

// DecodeRequest reads what Request.Encode wrote.
func DecodeRequest(d *codec.Decoder) (r Request, _ error) {
	if version := d.Bits(); d.Err() == nil && version != FormatVersion {
		return r, fmt.Errorf("the reader asks for tensor format %d and the publisher has %d; run the same release on both", version, FormatVersion)
	}
	for _, field := range []*int64{&r.AtLeast, &r.AtMost, (*int64)(&r.Wait), (*int64)(&r.Timeout)} {
		*field = d.Uint("a version or a duration", math.MaxInt64)
	}
	r.Known = d.Text("the length of an id", maxID)
	return r, d.Err()
}

// MaxRanges is the most in one question.
const MaxRanges = 16 << 10

// A Range is bytes of the export at index Export.
type Range struct {
	Export         int32
	Offset, Length int64
}

// EncodeQuestion asks whether the version is still held and, if so, for ranges to
// be laid end to end in a window.
func EncodeQuestion(e codec.Encoder, ranges []Range) {
	e.Uint(int64(len(ranges)))
	for _, r := range ranges {
		e.Uint(int64(r.Export))
		e.Uint(r.Offset)
		e.Uint(r.Length)
	}
}

// DecodeQuestion reads what EncodeQuestion wrote.
func DecodeQuestion(d *codec.Decoder) ([]Range, error) {
	ranges := make([]Range, d.Uint("the number of ranges", MaxRanges))
	for i := range ranges {
		ranges[i] = Range{int32(d.Uint("the index of an export", MaxTensors)), d.Uint("an offset", manifest.MaxBytes), d.Uint("a length", manifest.MaxBytes)}
	}
	return ranges, d.Err()
}

// A Listing says where tensors lie. Versions that differ only in bytes share one.
type Listing struct {
	ID       string
	Metadata map[string]string
	Tokens   []string
	Tensors  []Tensor
}

// A Tensor lies at Offset of the export that has the token at index Export.
type Tensor struct {
	safetensors.Tensor
	Export int32
	Offset int64
}

// CheckLimits refuses a listing that a reader would.
func (l *Listing) CheckLimits() error {
	text := 0
	for key, value := range l.Metadata {
		text += len(key) + len(value)
	}
	for _, t := range l.Tensors {
		if text += len(t.Name); len(t.Shape) > MaxDimensions {
			return fmt.Errorf("tensor %q has more than the limit of %d dimensions", t.Name, MaxDimensions)
		}
	}
	if max(len(l.Tensors), len(l.Metadata)) > MaxTensors || text > MaxText {
		return fmt.Errorf("the limits are %d tensors, as many keys of metadata, and %d bytes of names and metadata", MaxTensors, MaxText)
	}
	return nil
}

// A Grant is a version that a reader holds.
type Grant struct {
	Publisher string
	Version   int64
	Listing   *Listing
}

// Encode writes the grant, with no more than the id of a listing that is known.
func (g Grant) Encode(e codec.Encoder, known string) {
	l := g.Listing
	e.Text(g.Publisher)
	e.Uint(g.Version)
	if e.Text(l.ID); l.ID == known {
		return
	}
	e.Uint(int64(len(l.Metadata)))
	for _, key := range slices.Sorted(maps.Keys(l.Metadata)) {
		e.Text(key)
		e.Text(l.Metadata[key])
	}
	e.Uint(int64(len(l.Tokens)))
	for _, token := range l.Tokens {
		e.Text(token)
	}
	e.Uint(int64(len(l.Tensors)))
	for _, t := range l.Tensors {
		e.Text(t.Name)
		e.Text(string(t.DType))
		e.Uint(int64(len(t.Shape)))
		for _, n := range t.Shape {
			e.Uint(n)
		}
		e.Uint(int64(t.Export))
		e.Uint(t.Offset)
	}
}

// DecodeGrant reads what Grant.Encode wrote for a reader that has known, which may be nil.
func DecodeGrant(d *codec.Decoder, known *Listing) Grant {
	g := Grant{d.Text("the length of an id", maxID), d.Uint("a version", math.MaxInt64), known}
	if id := d.Text("the length of an id", maxID); known == nil || id != known.ID {
		g.Listing = decodeListing(d, id)
	}
	return g
}

func decodeListing(d *codec.Decoder, id string) *Listing {
	l, budget := &Listing{ID: id, Metadata: map[string]string{}}, int64(MaxText)
	text := func() string {
		s := d.Text("the length of a name or of metadata", budget)
		budget -= int64(len(s))
		return s
	}
	each := func(what string, limit int64, item func()) {
		for left := d.Uint(what, limit); left > 0 && d.Err() == nil; left-- {
			item()
		}
	}
	each("the number of keys", MaxTensors, func() {
		key := text()
		l.Metadata[key] = text()
	})
	each("the number of exports", MaxTensors, func() { l.Tokens = append(l.Tokens, manifest.DecodeToken(d)) })
	each("the number of tensors", MaxTensors, func() {
		var t Tensor
		t.Name, t.DType, t.Shape = text(), safetensors.DType(d.Text("the length of a dtype", maxID)), []int64{}
		each("the number of dimensions", MaxDimensions, func() { t.Shape = append(t.Shape, d.Uint("a dimension", math.MaxInt64)) })
		t.Export, t.Offset = int32(d.Uint("the index of an export", MaxTensors)), d.Uint("an offset", manifest.MaxBytes)
		if size, err := t.Size(); err != nil {
			d.Fail("%w", err)
		} else if size > 0 && int(t.Export) >= len(l.Tokens) {
			d.Fail("tensor %q lies in no export", t.Name)
		}
		l.Tensors = append(l.Tensors, t)
	})
	return l
}
