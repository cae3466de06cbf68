package live

import (
	"fmt"
	"math"
	"time"

	"github.com/headrace/headrace/dispatch/internal/codec"
)

// A Hello is the first that a rank says to rank 0, which answers with a verdict.
type Hello struct {
	Rank, Size int
	Address    string
	Checks     bool // the rank wants to be asked about its tensors
}

// Encode writes the hello.
func (h Hello) Encode(e codec.Encoder) {
	e.Uint(FormatVersion)
	e.Uint(int64(h.Rank))
	e.Uint(int64(h.Size))
	e.Text(h.Address)
	e.Bool(h.Checks)
}

// DecodeHello reads what Hello.Encode wrote.
func DecodeHello(d *codec.Decoder) (h Hello, _ error) {
	if version := d.Bits(); d.Err() == nil && version != FormatVersion {
		return h, fmt.Errorf("this rank has tensor format %d and rank 0 has %d; run the same release on both", version, FormatVersion)
	}
	h = Hello{int(d.Uint("a rank", MaxRanks)), int(d.Uint("the number of ranks", MaxRanks)), decodeAddress(d), d.Bool()}
	if h.Rank == 0 || h.Rank >= h.Size {
		d.Fail("rank %d of %d cannot join", h.Rank, h.Size)
	}
	return h, d.Err()
}

// A Kind says what a message is for.
type Kind int64

// A rank makes one call at a time, Begin or Commit, which rank 0 ends with an
// Answer. Rank 0 sends one Check at a time, which the rank ends in the same way.
const (
	Begin    Kind = iota
	Commit        // of version Number, with Listing
	Withdraw      // hastens the Answer to a call, which may still be a success
	Check
	Answer   // Err, and for Begin the Number of readers cut off
	Farewell // Err is why the publication had ended before rank 0 closed
)

// A Message goes between rank 0 and another.
type Message struct {
	Kind    Kind
	Number  int64
	Wait    time.Duration // of Begin for readers, and of Commit for the other ranks
	Listing *Listing
	Err     error
}

// Encode writes the message, with no more than the id of a listing that is known.
func (m Message) Encode(e codec.Encoder, known string) {
	e.Uint(int64(m.Kind))
	e.Uint(m.Number)
	e.Uint(int64(max(m.Wait, 0)))
	if EncodeVerdict(e, m.Err); m.Kind == Commit {
		m.Listing.encode(e, known)
	}
}

// DecodeMessage reads what Message.Encode wrote. known may be nil.
func DecodeMessage(d *codec.Decoder, known *Listing) (m Message, _ error) {
	m.Kind, m.Number = Kind(d.Uint("the kind of a message", int64(Farewell))), d.Uint("a number", math.MaxInt64)
	m.Wait, m.Err = time.Duration(d.Uint("a duration", math.MaxInt64)), DecodeVerdict(d)
	if m.Kind == Commit {
		m.Listing = decodeListing(d, known)
	}
	return m, d.Err()
}
