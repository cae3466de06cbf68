package rdma

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	fabric "github.com/headrace/headrace/internal/transport/rdma"
	"github.com/headrace/headrace/internal/verbs"
)

const (
	// maxOperation is the most bytes in one RDMA operation. Far longer ones are
	// allowed, but would hide a stall.
	maxOperation = 1 << 20
	// maxDepth operations cover a sleeping thread's wake-up at 400 Gb/s.
	maxDepth = 16
	// stagingSlots let the adapter move some while another is filled or drained.
	stagingSlots = 4
	spin         = 100 * time.Microsecond
)

// A channel is a queue pair that serves one transfer at a time.
type channel struct {
	*verbs.QP
	near    fabric.Terminal
	depth   int64
	polling verbs.Polling
}

func (a *adapters) newChannel(near fabric.Terminal, newQP func(depth int) (*verbs.QP, error)) (*channel, error) {
	depth := min(a.tuning.CQDepth, near.Adapter().MaxDepth, maxDepth)
	qp, err := newQP(depth)
	if err != nil {
		return nil, err
	}
	return &channel{qp, near, int64(depth), verbs.Polling{Spin: spin, Delay: a.tuning.PollDelay, Mode: a.tuning.PollMode}}, nil
}

// A move is a transfer as an adapter sees it. Its request covers all the bytes.
type move struct {
	verbs.Request
	// slots, if not nil, is the local memory, which is then used round and round.
	slots []byte
	// fill and drain, if not nil, see each slot in order, before and after its operation.
	fill  func(slot []byte, at int64) error
	drain func(slot []byte) error
}

// run returns how many bytes have been moved and drained. A move of none is one
// empty operation, which shows that the client is there. After an error
// operations may be under way, until the channel is closed.
func (c *channel) run(ctx context.Context, m move, patience time.Duration) (done int64, err error) {
	step, ahead := min(maxOperation, c.near.MaxMessage), c.depth
	if m.slots != nil {
		step, ahead = min(step, int64(len(m.slots))/stagingSlots), min(ahead, stagingSlots)
	}
	operation := func(index int64) (r verbs.Request, slot []byte) {
		r, at := m.Request, index*step
		r.LocalOffset, r.RemoteOffset, r.Length = r.LocalOffset+at, r.RemoteOffset+at, min(step, r.Length-at)
		if m.slots != nil {
			r.LocalOffset = index % stagingSlots * step
			slot = m.slots[r.LocalOffset:][:r.Length]
		}
		return r, slot
	}

	stopWaking := context.AfterFunc(ctx, func() { c.SetDeadline(time.Now()) })
	defer func() {
		if !stopWaking() && err == nil { // it could still wake the channel's next user
			err = context.Cause(ctx)
		}
	}()
	count := max((m.Length+step-1)/step, 1)
	for posted, completed, finished := int64(0), int64(0), int64(0); finished < count; {
		switch {
		case posted < count && posted-finished < ahead:
			r, slot := operation(posted)
			if m.fill != nil && len(slot) > 0 {
				if err := m.fill(slot, posted*step); err != nil {
					return done, err
				}
			}
			c.Add(&r)
			if err := c.Post(0); err != nil {
				return done, fmt.Errorf("%w: %w", ErrTransferFailed, err)
			}
			posted++
		case finished < completed:
			r, slot := operation(finished)
			if m.drain != nil && len(slot) > 0 {
				if err := m.drain(slot); err != nil {
					return done, err
				}
			}
			done += r.Length
			finished++
		default:
			n, err := c.wait(ctx, patience)
			if err != nil {
				return done, err
			}
			completed += n
		}
	}
	return done, nil
}

// wait has a deadline of its own because an adapter can retry for ever.
func (c *channel) wait(ctx context.Context, patience time.Duration) (completions int64, _ error) {
	c.SetDeadline(time.Now().Add(patience))
	if ctx.Err() != nil { // that may have undone its wake-up
		return 0, context.Cause(ctx)
	}
	ids, err := c.Wait(c.polling)
	switch {
	case ctx.Err() != nil:
		return 0, context.Cause(ctx)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return 0, fmt.Errorf("%w: the client did not answer %v within %v", ErrTransferFailed, c.near, patience)
	case err != nil:
		return 0, fmt.Errorf("%w: %w", ErrTransferFailed, err)
	}
	return int64(len(ids)), nil
}
