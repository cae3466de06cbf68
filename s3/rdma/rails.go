package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/headrace/headrace/internal/transport"
	fabric "github.com/headrace/headrace/internal/transport/rdma"
)

// searchPause is how long a search that found no route stands.
const searchPause = 30 * time.Second

// rails are the client's ports that reach the server, and their idle links.
type rails struct {
	sync.Mutex
	working []fabric.Terminal
	next    int // of working, for the next new link
	idle    []*link
	search  *search // the latest
}

// A search tries every port. Others go on after the first that works.
type search struct {
	settled chan struct{} // closed once a port works or all have failed
	err     error
	failed  time.Time
}

func (r *rails) giveBack(l *link) {
	r.Lock()
	defer r.Unlock()
	r.idle = append(r.idle, l)
}

func (r *rails) takeIdle() (idle []*link) {
	r.Lock()
	defer r.Unlock()
	idle, r.idle = r.idle, nil
	return idle
}

// take returns the link that has been idle longest, so that all rails get work,
// or else the port for a new one.
func (r *rails) take() (_ *link, near fabric.Terminal, ok bool) {
	r.Lock()
	defer r.Unlock()
	if len(r.idle) > 0 {
		l := r.idle[0]
		r.idle = r.idle[1:]
		return l, l.near, true
	}
	if len(r.working) == 0 {
		return nil, near, false
	}
	r.next++
	return nil, r.working[r.next%len(r.working)], true
}

func (r *rails) add(l *link) {
	r.Lock()
	defer r.Unlock()
	r.working, r.idle = append(r.working, l.near), append(r.idle, l)
}

// lose takes a port out of use. The loss of the last counts as a failed search.
func (r *rails) lose(near fabric.Terminal, reason error) {
	r.Lock()
	defer r.Unlock()
	r.working = slices.DeleteFunc(r.working, func(t fabric.Terminal) bool { return sourceOf(t) == sourceOf(near) })
	if len(r.working) == 0 {
		r.search = &search{settled: make(chan struct{}), err: reason, failed: time.Now()}
		close(r.search.settled)
	}
}

func (c *Client) borrowLink(ctx context.Context) (*link, error) {
	for {
		if err := c.ready(ctx); err != nil {
			return nil, err
		}
		l, near, ok := c.rails.take()
		if l != nil {
			return l, nil
		} else if !ok {
			continue // the last port was lost a moment ago, as ready will say
		}
		l, err := c.dial(ctx, near)
		switch {
		case err == nil:
			return l, nil
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case !errors.Is(err, ErrTransferFailed): // the route is not to blame
			return nil, unavailable(err)
		}
		c.rails.lose(near, fmt.Errorf("%v: %w", near, err))
	}
}

func (c *Client) ready(ctx context.Context) error {
	r := &c.rails
	r.Lock()
	if len(r.working) > 0 {
		r.Unlock()
		return nil
	}
	if r.search == nil || c.tuning.ResetOnFailure && !r.search.failed.IsZero() && time.Since(r.search.failed) > searchPause {
		s := &search{settled: make(chan struct{})}
		r.search = s
		c.life.spawn(func() { c.searchPorts(s) })
	}
	s := r.search
	r.Unlock()
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-s.settled:
	}
	if s.err != nil {
		return unavailable(s.err)
	}
	return nil
}

func (c *Client) searchPorts(s *search) {
	settle := sync.OnceFunc(func() { close(s.settled) })
	all, err := c.terminals()
	for _, standby := range []bool{false, true} {
		ports := map[int][]fabric.Terminal{}
		for _, t := range all {
			if t.Standby == standby {
				ports[t.Rank] = append(ports[t.Rank], t)
			}
		}
		outcomes := make(chan error)
		for _, addresses := range ports {
			go func() { outcomes <- c.tryPort(addresses) }()
		}
		found := false
		for range ports {
			if outcome := <-outcomes; outcome == nil {
				found = true
				settle()
			} else if err == nil || isAbsence(err) { // a broken route says more than a refusal
				err = outcome
			}
		}
		if found {
			return
		}
	}
	c.rails.Lock()
	s.err, s.failed = err, time.Now()
	c.rails.Unlock()
	settle()
}

// tryPort takes the addresses of one port, best first.
func (c *Client) tryPort(addresses []fabric.Terminal) (first error) {
	began := time.Now()
	for _, near := range addresses {
		l, err := c.dial(c.life.ctx, near)
		if err == nil {
			c.rails.add(l)
			return nil
		}
		if !isAbsence(err) {
			err = fmt.Errorf("%v: %w", near, err)
		}
		// A server that knows nothing of RDMA is asked only once.
		if first = cmp.Or(first, err); isAbsence(err) && !errors.Is(err, ErrDeclined) || time.Since(began) > 2*c.probePatience() {
			break
		}
	}
	return first
}

func isAbsence(err error) bool {
	cause, ok := errors.AsType[*transport.Unavailable](err)
	return ok && cause.Absent
}
