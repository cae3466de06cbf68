package dispatch

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/live"
)

// A coordinator is where readers hold versions, at a lone publisher or at rank 0.
// No rank changes a byte while a version is held here, so one hold covers all.
type coordinator struct {
	engine    *headrace.Engine
	id        string
	logger    *slog.Logger
	listeners listeners
	door      *headrace.StreamListener // for other ranks; nil if there are none
	running   sync.WaitGroup
	stop      func() // tells all that runs to end
	abandon   func() // stops waiting for other ranks to take their last answers

	mu    sync.Mutex
	state publisherState
	seats []*seat // by rank; nil until it has joined, and constant from the first version on
	// broken is why there will be no more versions.
	broken error
	round  *round
	// drainers are the ranks that wait for readers, and cutOff those of the last update.
	drainers, cutOff int

	// These are of the last version: its listing, the ranks' own of which that is made, and rank 0's memory.
	version int64
	listing *live.Listing
	shares  []*live.Listing
	layout  *layout
	// waiting readers have asked for a version, and holding ones have the current one.
	waiting, holding map[*reader]bool
	changed          chan struct{} // closed and replaced at each change that someone may wait for
}

type publisherState int

const (
	updating publisherState = iota
	serving
	draining // an update waits for readers
	withdrawn
)

type seat struct {
	address string
	checker *checker // nil if the rank has no check
}

// A round is one try of all ranks to commit. It ends in the same way for all.
type round struct {
	bids  map[int]bid // by rank
	ended bool
	err   error
}

type bid struct {
	version int64
	share   *live.Listing
	layout  *layout // only rank 0's is here
}

func coordinate(engine *headrace.Engine, size int, opts PublishOptions) (_ *coordinator, err error) {
	c := &coordinator{
		engine: engine, id: rand.Text(), logger: orSilent(opts.Logger), seats: make([]*seat, size), round: &round{bids: map[int]bid{}},
		waiting: map[*reader]bool{}, holding: map[*reader]bool{}, changed: make(chan struct{}),
	}
	if c.listeners, err = listen(engine, holdStream); err != nil {
		return nil, err
	}
	if size > 1 {
		if c.door, err = engine.ListenStream(rankStream); err != nil {
			return nil, errors.Join(err, c.listeners.close())
		}
	}
	lingering, abandon := context.WithCancel(context.Background())
	ctx, stop := context.WithCancel(lingering)
	c.stop, c.abandon = stop, abandon
	c.seats[0] = &seat{engine.Addr(), startChecker(ctx, &c.running, opts.Check)}
	c.listeners.accept(ctx, &c.running, refusePull, c.answer)
	if size > 1 {
		c.running.Go(func() { c.receiveRanks(ctx, lingering) })
	}
	return c, nil
}

func (c *coordinator) close() error {
	c.mu.Lock()
	clear(c.holding)
	c.enter(withdrawn)
	c.mu.Unlock()
	c.stop()
	defer c.abandon()
	defer time.AfterFunc(rankLinger, c.abandon).Stop()
	c.running.Wait()
	return c.listeners.close()
}

// failure is why ranks can do no more. Its caller has the lock.
func (c *coordinator) failure() error {
	if c.broken == nil && c.state == withdrawn {
		return errPublisherClosed
	}
	return c.broken
}

func (c *coordinator) begin(ctx context.Context, wait time.Duration) (cutOff int, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state == serving {
		c.enter(draining)
	}
	c.drainers++
	for began := time.Now(); len(c.holding) > 0 && time.Since(began) < wait && cmp.Or(c.failure(), ctx.Err()) == nil; {
		c.awaitChange(ctx, wait-time.Since(began))
	}
	c.drainers--
	if err := cmp.Or(c.failure(), ctx.Err()); err != nil {
		if c.state == draining && c.drainers == 0 {
			c.enter(serving)
		}
		return 0, err
	}
	if c.state == draining {
		if c.cutOff = len(c.holding); c.cutOff > 0 {
			c.logger.Warn("an update has cut off readers", "readers", c.cutOff, "version", c.version, "waited", wait)
		}
		clear(c.holding)
		c.enter(updating)
	}
	return c.cutOff, nil
}

func (c *coordinator) commit(ctx context.Context, version int64, own *layout, wait time.Duration) error {
	return c.commitRank(ctx, 0, bid{version, own.listing, own}, wait)
}

func (c *coordinator) commitRank(ctx context.Context, rank int, b bid, wait time.Duration) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := cmp.Or(c.failure(), ctx.Err()); err != nil {
		return err
	}
	r := c.round
	if r.bids[rank] = b; len(r.bids) == len(c.seats) {
		c.endRound(c.adopt(r.bids))
	}
	for began := time.Now(); !r.ended; {
		switch err := cmp.Or(c.failure(), ctx.Err()); {
		case err != nil:
			delete(r.bids, rank)
			return err
		case time.Since(began) >= wait:
			c.endRound(fmt.Errorf("%w: %s did not commit version %d within %v", ErrRankLate, c.absentees(), b.version, wait))
		default:
			c.awaitChange(ctx, wait-time.Since(began))
		}
	}
	return r.err
}

// adopt makes all ranks' bids the version that is served. Its caller has the lock.
func (c *coordinator) adopt(bids map[int]bid) error {
	shares, addresses := make([]*live.Listing, len(bids)), make([]string, len(bids))
	for rank := range shares {
		if version := bids[rank].version; version != bids[0].version {
			return fmt.Errorf("%w: rank 0 commits version %d and rank %d version %d", ErrShards, bids[0].version, rank, version)
		}
		shares[rank], addresses[rank] = bids[rank].share, c.seats[rank].address
	}
	if !slices.Equal(shares, c.shares) {
		merged, err := live.Merge(shares, addresses)
		if err != nil {
			return err
		}
		c.listing, c.shares = merged, shares
	}
	c.version, c.layout = bids[0].version, bids[0].layout
	c.enter(serving)
	return nil
}

func (c *coordinator) endRound(err error) {
	c.round.ended, c.round.err = true, err
	c.round = &round{bids: map[int]bid{}}
	c.announce()
}

// absentees names the ranks that are not waiting in Commit. Its caller has the lock.
func (c *coordinator) absentees() string {
	var ranks []int
	for rank := range c.seats {
		if _, ok := c.round.bids[rank]; !ok {
			ranks = append(ranks, rank)
		}
	}
	return live.NameRanks(ranks)
}

// enter admits the waiting readers at once, so that updates in quick succession
// cannot starve them. Its caller has the lock.
func (c *coordinator) enter(state publisherState) {
	c.state = state
	for r := range c.waiting {
		c.admit(r)
	}
	c.announce()
}

func (c *coordinator) announce() {
	close(c.changed)
	c.changed = make(chan struct{})
}

// awaitChange lets go of the lock while it waits.
func (c *coordinator) awaitChange(ctx context.Context, limit time.Duration) {
	changed := c.changed
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-changed:
	case <-ctx.Done():
	case <-time.After(limit):
	}
}
