package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/live"
)

// receiveRanks attends to each rank until ctx ends, and then until it has hung up or lingering ends.
func (c *coordinator) receiveRanks(ctx, lingering context.Context) {
	defer c.door.Close()
	for {
		stream, err := c.door.Accept(ctx)
		if err != nil {
			return
		}
		c.running.Go(func() {
			defer stream.Close()
			defer context.AfterFunc(lingering, func() { _ = stream.Close() })()
			c.welcome(ctx, &member{rankLink: newRankLink(stream), verdicts: make(chan error, 1), gone: make(chan struct{})})
		})
	}
}

// A member is another rank, as rank 0 sees it.
type member struct {
	*rankLink
	live.Hello
	verdicts chan error
	gone     chan struct{}
}

func (c *coordinator) welcome(ctx context.Context, m *member) {
	_ = m.stream.SetDeadline(time.Now().Add(headrace.DefaultTimeout))
	var err error
	m.Hello, err = live.DecodeHello(m.in)
	if err == nil {
		err = c.seat(ctx, m)
	}
	live.EncodeVerdict(m.out, err)
	if _ = m.out.Flush(); err != nil {
		_, _ = io.Copy(io.Discard, m.stream) // the end of the engine could cut the verdict off
		return
	}
	_ = m.stream.SetDeadline(time.Time{})
	c.attend(ctx, m)
}

// seat ends the publication for all ranks if the newcomer cannot be one of them.
func (c *coordinator) seat(ctx context.Context, m *member) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var conflict error
	if m.Size != len(c.seats) {
		conflict = fmt.Errorf("%w: rank 0 counts %d ranks, and rank %d at %s counts %d", ErrShards, len(c.seats), m.Rank, m.Address, m.Size)
	} else if other := c.seats[m.Rank]; other != nil {
		conflict = fmt.Errorf("%w: both %s and %s are rank %d", ErrShards, other.address, m.Address, m.Rank)
	}
	if conflict != nil && c.version == 0 {
		c.breakOff(conflict)
	}
	if err := cmp.Or(conflict, c.broken); err != nil {
		return err
	}
	s := &seat{address: m.Address}
	if m.Checks {
		s.checker = startChecker(ctx, &c.running, m.check)
	}
	if c.seats[m.Rank] = s; !slices.Contains(c.seats, nil) {
		_ = c.door.Close() // ranks that come now are of the next publication, and try again
	}
	return nil
}

// breakOff ends the publication. Its caller has the lock.
func (c *coordinator) breakOff(reason error) {
	if c.failure() == nil {
		c.broken = reason
		c.announce()
	}
}

func (m *member) check(ctx context.Context) error {
	m.send(live.Message{Kind: live.Check})
	select {
	case err := <-m.verdicts:
		return err
	case <-m.gone:
		return ErrRankLost
	case <-ctx.Done():
		return ctx.Err()
	}
}

// attend makes a member's calls for it, one at a time.
func (c *coordinator) attend(ctx context.Context, m *member) {
	calls := make(chan func(), 1)
	var listening sync.WaitGroup
	defer listening.Wait()
	listening.Go(func() {
		defer close(m.gone)
		err := c.listenTo(m, calls)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.breakOff(lostRank(m.Rank, m.Address, err))
	})
	for {
		select {
		case call := <-calls:
			call()
		case <-m.gone:
			return
		case <-ctx.Done():
			c.mu.Lock()
			reason := c.broken
			c.mu.Unlock()
			if reason != nil { // a rank that is in no call still learns which one was lost first
				m.send(live.Message{Kind: live.Farewell, Err: reason})
			}
			_ = m.stream.CloseWrite()
			return
		}
	}
}

// listenTo returns why the member is gone. A call needs no cancel then, since it fails with the publication.
func (c *coordinator) listenTo(m *member, calls chan<- func()) error {
	withdraw := func() {}
	for {
		message, err := m.receive()
		switch {
		case err != nil:
			return err
		case message.Kind == live.Withdraw:
			withdraw()
		case message.Kind == live.Answer && len(m.verdicts) == 0:
			m.verdicts <- message.Err
		case (message.Kind == live.Begin || message.Kind == live.Commit) && len(calls) == 0:
			ctx, cancel := context.WithCancel(context.Background())
			withdraw = cancel
			calls <- func() {
				defer cancel()
				m.send(c.call(ctx, m.Rank, message))
			}
		default:
			return errors.New("it spoke out of turn")
		}
	}
}

func (c *coordinator) call(ctx context.Context, rank int, m live.Message) live.Message {
	var cutOff int
	var err error
	if m.Kind == live.Begin {
		cutOff, err = c.begin(ctx, m.Wait)
	} else {
		err = c.commitRank(ctx, rank, bid{version: m.Number, share: m.Listing}, m.Wait)
	}
	if errors.Is(err, errPublisherClosed) {
		err = lostRank(0, c.engine.Addr(), io.ErrUnexpectedEOF)
	}
	return live.Message{Kind: live.Answer, Number: int64(cutOff), Err: err}
}
