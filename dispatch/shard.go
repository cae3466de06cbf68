package dispatch

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/live"
)

// Errors of a source that has several ranks. Their messages name the ranks.
var (
	// ErrRankLost means that a rank has closed or died, which ends the publication.
	ErrRankLost = live.ErrRankLost
	// ErrRankLate means that a rank has not joined, committed or answered in time.
	ErrRankLate = live.ErrRankLate
	// ErrShards means that shards leave a hole or overlap, or that ranks disagree
	// on a dtype, a shape, the version or their own numbers.
	ErrShards = live.ErrShards
)

// DefaultRankTimeout is the Timeout of Ranks that set none. One rank of a trainer
// may well be minutes behind, and one that dies is noticed without it.
const DefaultRankTimeout = 5 * time.Minute

// Ranks says which of several publishers this one is.
type Ranks struct {
	Rank, Size int
	// Leader is the address of rank 0's engine. Rank 0 does not need it.
	Leader string
	// Timeout is how long to wait for rank 0 to come up, and for the other ranks to commit.
	Timeout time.Duration
}

// Validate reports the first field that is wrong.
func (r Ranks) Validate() (err error) {
	switch {
	case r.Rank < 0 || r.Rank >= r.Size || r.Size > live.MaxRanks:
		return fmt.Errorf("there is no rank %d of %d; they count from 0, and the limit is %d", r.Rank, r.Size, live.MaxRanks)
	case r.Timeout < 0:
		return fmt.Errorf("the timeout of %v is negative", r.Timeout)
	case r.Rank > 0 && r.Leader == "":
		return fmt.Errorf("rank %d needs the address of rank 0", r.Rank)
	case r.Rank > 0:
		_, err = headrace.ParseAddress(r.Leader)
	}
	return err
}

const (
	// rankStream is the engine stream that joins a rank to rank 0 for as long as both publish.
	rankStream = "dispatch.rank"
	// rankLinger bounds the wait for the other end's last word, after Close or a cancel.
	rankLinger = 5 * time.Second
)

// A rankLink is either end of that stream. The engine notices another end that freezes.
type rankLink struct {
	stream  *headrace.Stream
	in      *codec.Decoder
	arrived *live.Listing // the last

	sending sync.Mutex
	out     codec.Encoder
	sent    string // the id of the last listing
}

func newRankLink(stream *headrace.Stream) *rankLink {
	return &rankLink{stream: stream, in: codec.NewDecoder(stream), out: codec.NewEncoder(stream)}
}

// send leaves it to receive to report a link that has failed.
func (l *rankLink) send(m live.Message) {
	l.sending.Lock()
	defer l.sending.Unlock()
	if m.Encode(l.out, l.sent); m.Listing != nil {
		l.sent = m.Listing.ID
	}
	_ = l.out.Flush()
}

func (l *rankLink) receive() (live.Message, error) {
	m, err := live.DecodeMessage(l.in, l.arrived)
	l.arrived = cmp.Or(m.Listing, l.arrived)
	return m, err
}

// lostRank does not wrap its cause, or a reader would take rank 0 for lost and wait for it.
func lostRank(rank int, address string, cause error) error {
	if errors.Is(cause, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: rank %d at %s has stopped publishing", ErrRankLost, rank, address)
	}
	return fmt.Errorf("%w: rank %d at %s: %s", ErrRankLost, rank, address, cause.Error())
}
