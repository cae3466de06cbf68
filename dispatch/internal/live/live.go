// Package live is the format in which a reader holds a version of a publisher's
// tensors, and in which ranks make one together. It does no I/O of its own.
package live

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// FormatVersion is the version of all that is said on the streams.
const FormatVersion = 2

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

// A Question asks whether the version is still held and, if so, for Ranges of rank
// 0 to be laid end to end in a window. With Check, all ranks must also vouch that
// their tensors are as they were.
type Question struct {
	Check  bool
	Ranges []Range
}

// Encode writes the question.
func (q Question) Encode(e codec.Encoder) {
	e.Bool(q.Check)
	e.Uint(int64(len(q.Ranges)))
	for _, r := range q.Ranges {
		e.Uint(int64(r.Export))
		e.Uint(r.Offset)
		e.Uint(r.Length)
	}
}

// DecodeQuestion reads what Question.Encode wrote.
func DecodeQuestion(d *codec.Decoder) (Question, error) {
	q := Question{d.Bool(), make([]Range, d.Uint("the number of ranges", MaxRanges))}
	for i := range q.Ranges {
		q.Ranges[i] = Range{int32(d.Uint("the index of an export", MaxShards)), d.Uint("an offset", manifest.MaxBytes), d.Uint("a length", manifest.MaxBytes)}
	}
	return q, d.Err()
}

// A Grant is a version that a reader holds.
type Grant struct {
	Publisher string
	Version   int64
	Listing   *Listing
}

// Encode writes the grant, with no more than the id of a listing that is known.
func (g Grant) Encode(e codec.Encoder, known string) {
	e.Text(g.Publisher)
	e.Uint(g.Version)
	g.Listing.encode(e, known)
}

// DecodeGrant reads what Grant.Encode wrote for a reader that has known, which may be nil.
func DecodeGrant(d *codec.Decoder, known *Listing) Grant {
	return Grant{d.Text("the length of an id", maxID), d.Uint("a version", math.MaxInt64), decodeListing(d, known)}
}

// These keep their identity in a verdict, as do the causes of a manifest's failure.
var (
	ErrRankLost = errors.New("lost a rank")
	ErrRankLate = errors.New("a rank is late")
	ErrShards   = errors.New("the ranks' tensors do not fit together")

	causes = []error{ErrRankLost, ErrRankLate, ErrShards}
)

type rankFailure struct {
	error
	cause error
}

func (f rankFailure) Unwrap() error { return f.cause }

// EncodeVerdict writes err, which may be nil.
func EncodeVerdict(e codec.Encoder, err error) {
	if e.Bool(err != nil); err != nil {
		e.Uint(int64(1 + slices.IndexFunc(causes, func(cause error) bool { return errors.Is(err, cause) })))
		manifest.EncodeFailure(e, err)
	}
}

// DecodeVerdict returns what EncodeVerdict wrote, or why it could not read that.
func DecodeVerdict(d *codec.Decoder) error {
	if !d.Bool() {
		return d.Err()
	}
	cause := d.Uint("the cause of a verdict", int64(len(causes)))
	failure := manifest.DecodeFailure(d)
	if cause == 0 || d.Err() != nil {
		return failure
	}
	return rankFailure{failure, causes[cause-1]}
}
