package group

import (
	"context"
	"fmt"
	"sync"

	"github.com/headrace/headrace"
)

// AnyRank has WaitSignal take a signal from whichever rank has sent one.
const AnyRank = -1

// signals counts those that have arrived and not been taken.
type signals struct {
	mu      sync.Mutex
	counts  map[uint32]map[int]int // by value, then by rank
	arrived chan struct{}          // if not nil, closed by the next
}

func (s *signals) add(rank int, value uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.counts == nil {
		s.counts = map[uint32]map[int]int{}
	}
	if s.counts[value] == nil {
		s.counts[value] = map[int]int{}
	}
	if s.counts[value][rank]++; s.arrived != nil {
		close(s.arrived)
		s.arrived = nil
	}
}

// take returns the sender, or else a channel that the next arrival closes.
func (s *signals) take(rank int, value uint32) (int, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	senders := s.counts[value]
	if rank == AnyRank {
		for rank = range senders {
			break
		}
	}
	if senders[rank] == 0 {
		if s.arrived == nil {
			s.arrived = make(chan struct{})
		}
		return 0, s.arrived
	}
	if senders[rank]--; senders[rank] == 0 {
		delete(senders, rank)
	}
	if len(senders) == 0 {
		delete(s.counts, value)
	}
	return rank, nil
}

// signal goes over the link, so it arrives before the news that its sender has left.
func (e *epoch) signal(ctx context.Context, rank int, s signal) error {
	if rank == e.place.Rank {
		e.deliver(rank, s)
		return nil
	}
	l := e.link(rank)
	if err := l.send(ctx, message{Signal: &s}); err != nil {
		return err
	}
	return l.confirmed(ctx, l.gotSignal)
}

func (e *epoch) deliver(from int, s signal) {
	if current := e.share(s.Region.Name); current != nil && current.key == s.Region {
		current.signals.add(from, s.Value)
	}
}

// WaitSignal takes one signal with that value, from a rank or from AnyRank, and returns
// its sender. Signals are counted until they are taken or the epoch ends. It fails if the
// rank leaves, if any rank fails, or after Config.Timeout. Ending ctx does no harm.
func (s *Symmetric) WaitSignal(ctx context.Context, rank int, value uint32) (sender int, err error) {
	current, err := s.enter()
	if err == nil {
		defer current.leave()
		sender, err = current.waitSignal(ctx, rank, value)
	}
	if err != nil {
		return 0, fmt.Errorf("wait for signal %d: %w", value, callerError(ctx, err))
	}
	return sender, nil
}

func (s *share) waitSignal(ctx context.Context, rank int, value uint32) (int, error) {
	e, timeout := s.epoch, s.epoch.group.config.Timeout
	sending, tooLate := e.ctx, fmt.Errorf("%w: no rank sent it within %v", headrace.ErrTimeout, timeout)
	if rank != AnyRank {
		if err := checkRank(rank, e.place.Size); err != nil {
			return 0, err
		}
		if tooLate = blame(rank, late, "did not send it within %v", timeout); rank != e.place.Rank {
			sending = e.link(rank).ctx
		}
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, tooLate)
	defer cancel()
	var ended context.Context
	for {
		sender, arrived := s.signals.take(rank, value)
		if arrived == nil {
			return sender, nil
		} else if ended != nil {
			return 0, context.Cause(ended)
		}
		select {
		case <-arrived:
		case <-ctx.Done():
			ended = ctx
		case <-s.ctx.Done():
			ended = s.ctx
		case <-sending.Done():
			ended = sending
		case <-e.halted.Done():
			ended = e.halted
		}
	}
}
