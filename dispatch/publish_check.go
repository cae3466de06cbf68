package dispatch

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

// A checker runs one rank's check, once for all who have asked since the last began.
type checker struct {
	wake chan struct{}

	mu   sync.Mutex
	next *verdict
}

type verdict struct {
	done chan struct{}
	err  error
}

// startChecker returns nil if check is.
func startChecker(ctx context.Context, running *sync.WaitGroup, check func(context.Context) error) *checker {
	if check == nil {
		return nil
	}
	c := &checker{wake: make(chan struct{}, 1)}
	running.Go(func() {
		for {
			select {
			case <-c.wake:
			case <-ctx.Done():
				return
			}
			c.mu.Lock()
			v := c.next
			c.next = nil
			c.mu.Unlock()
			v.err = check(ctx)
			close(v.done)
		}
	})
	return c
}

// ask returns the verdict of a check that has not begun yet.
func (c *checker) ask() *verdict {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.next == nil {
		c.next = &verdict{done: make(chan struct{})}
		c.wake <- struct{}{}
	}
	return c.next
}

// check has all ranks vouch for their tensors, for a reader that holds a version.
// It names a silent rank before the reader's timeout can.
func (c *coordinator) check(ctx context.Context, timeout time.Duration) error {
	verdicts := make([]*verdict, len(c.seats))
	for rank, s := range c.seats {
		if s.checker != nil {
			verdicts[rank] = s.checker.ask()
		}
	}
	patience := timeout - timeout/4
	var expired <-chan time.Time
	if len(verdicts) > 1 {
		expired = time.After(patience)
	}
	for rank, v := range slices.Backward(verdicts) {
		if v == nil {
			continue
		}
		select {
		case <-v.done:
		case <-expired:
			return fmt.Errorf("%w: rank %d at %s did not vouch for its tensors within %v", ErrRankLate, rank, c.seats[rank].address, patience)
		case <-ctx.Done():
			return ctx.Err()
		}
		if v.err != nil && len(verdicts) > 1 {
			return fmt.Errorf("rank %d: %w", rank, v.err)
		} else if v.err != nil {
			return v.err
		}
	}
	return nil
}
