package group

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace"
)

const (
	// grace is how long a live rank may take to answer, or news to arrive, once
	// something has gone wrong.
	grace = 2 * time.Second
	// linger bounds each wait that a frozen rank could impose on leaving.
	linger = 250 * time.Millisecond
)

// An epoch is one membership, from Prepare to the next Prepare or Close. Its mailbox,
// links and exports end with it, so nothing that it began can reach a later one.
type epoch struct {
	group    *Group
	place    Place
	card     card
	previous roster
	mailbox  *headrace.StreamListener

	ctx     context.Context // ends when this rank leaves
	cancel  context.CancelCauseFunc
	tasks   tasks
	leaving sync.Once

	joined    chan struct{}
	joinErr   error
	connected atomic.Bool

	// broken ends collectives at the first fault. halted ends the waits for signals
	// too, at the first that is more than a rank's leaving.
	broken, halted context.Context
	breakOff, halt context.CancelCauseFunc
	// deciding is held while a verdict may be on its way down the tree through this rank.
	deciding sync.Mutex

	// turn is held through a collective. They are numbered from 1.
	turn                     chan struct{}
	entered, finished, asked atomic.Int64
	parcel                   parcel

	putSlots chan struct{}

	mu      sync.Mutex
	members []member // set once, before any link is made
	links   map[int]*link
	faults  []*RankError // the causes of broken and halted
	shares  map[string]*share
	queues  map[int]*putQueue
}

// newEpoch is called with the group locked.
func (g *Group) newEpoch(place Place) (*epoch, error) {
	e := &epoch{
		group: g, place: place, previous: g.roster, joined: make(chan struct{}), turn: make(chan struct{}, 1), putSlots: make(chan struct{}, maxPuts),
		links: map[int]*link{}, shares: map[string]*share{}, queues: map[int]*putQueue{},
	}
	e.card = card{
		Version: protocolVersion, Rank: place.Rank, Size: place.Size, Epoch: g.roster.Epoch, Regions: map[string]int64{},
		member: member{ID: g.engine.ID(), Address: g.engine.Addr(), Mailbox: rand.Text()},
	}
	var err error
	if e.mailbox, err = g.engine.ListenStream(e.card.Mailbox); err != nil {
		return nil, err
	}
	e.ctx, e.cancel = context.WithCancelCause(context.Background())
	e.broken, e.breakOff = context.WithCancelCause(e.ctx)
	e.halted, e.halt = context.WithCancelCause(e.ctx)
	for name, s := range g.regions {
		e.card.Regions[name] = s.region.Size()
		e.shares[name] = e.newShare(regionKey{Name: name}, s.region.Size())
		e.shares[name].fill(s)
	}
	return e, nil
}

// leave tells the others why, ends this rank's calls with cause, and returns once
// nothing of the epoch touches its memory.
func (e *epoch) leave(why string, cause error) {
	e.leaving.Do(func() {
		e.cancel(cause)
		_ = e.mailbox.Close()
		bye := message{Faults: e.knownFaults(), Bye: why}
		var farewells sync.WaitGroup
		for _, l := range e.allLinks() {
			farewells.Go(func() { l.close(bye) })
		}
		farewells.Wait()
		e.tasks.close()
		e.mu.Lock()
		shares := slices.Collect(maps.Values(e.shares))
		e.mu.Unlock()
		for _, s := range shares {
			s.close()
		}
		for _, l := range e.allLinks() {
			l.detachParcel()
		}
		e.parcel.close()
	})
}

func (e *epoch) answerRequests() {
	for {
		stream, err := e.mailbox.Accept(e.ctx)
		if err != nil {
			return
		}
		if !e.tasks.spawn(func() { e.answer(stream) }) {
			_ = stream.Close()
		}
	}
}

func (e *epoch) answer(stream *headrace.Stream) {
	var r request
	err := converse(e.ctx, stream, e.group.config.Engine.Timeout, func() error { return readFrame(stream, &r) })
	switch {
	case err != nil, checkRank(r.Rank, e.place.Size) != nil, r.Rank == e.place.Rank, e.members[r.Rank].ID != stream.Peer().ID():
		_ = stream.Close()
	case r.Region != nil:
		e.answerLookUp(stream, *r.Region)
	default:
		e.answerLink(stream, r.Rank)
	}
}

// ask opens a stream to a rank's mailbox. The caller closes it, unless there is an error.
func (e *epoch) ask(ctx context.Context, peer *headrace.Peer, rank int, region *regionKey, patience time.Duration) (_ *headrace.Stream, a answer, _ error) {
	stream, err := peer.OpenStream(ctx, e.members[rank].Mailbox)
	if err != nil {
		return nil, a, err
	}
	err = converse(ctx, stream, patience, func() error {
		if err := writeFrame(stream, request{e.place.Rank, region}); err != nil {
			return err
		}
		return readFrame(stream, &a)
	})
	return stream, a, err
}

// converse runs steps, and closes the stream if they fail or take too long.
func converse(ctx context.Context, stream *headrace.Stream, patience time.Duration, steps func() error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, headrace.ErrTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	err := steps()
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = stream.Close()
	}
	return err
}
