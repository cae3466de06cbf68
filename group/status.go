package group

import (
	"cmp"
	"context"
	"fmt"

	"github.com/headrace/headrace"
)

// A State is how this rank stands with another.
type State string

// The states.
const (
	Self      State = "self"
	Idle      State = "idle" // no connection has been needed
	Connected State = "connected"
	Left      State = "left"
	Failed    State = "failed"
)

// A Status describes one rank, as this one sees it.
type Status struct {
	Rank    int
	Address string // of its engine
	State   State
	// Transport carried this rank's last transfer with it, or was found by Probe. Before
	// either it is Auto.
	Transport headrace.Transport
	Encrypted bool
	// Err says why it has left or failed.
	Err error
}

// Status describes every rank of the current epoch, without connecting to any.
func (g *Group) Status() []Status {
	e := g.epoch()
	if e == nil {
		return nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	all := make([]Status, len(e.members))
	for rank := range all {
		all[rank] = e.statusLocked(rank)
	}
	return all
}

func (e *epoch) statusLocked(rank int) Status {
	s := Status{Rank: rank, Address: e.members[rank].Address, State: Idle}
	if rank == e.place.Rank {
		s.State = Self
		return s
	}
	if c := e.group.connections.find(e.members[rank].ID); c != nil && c.Err() == nil {
		if s.State = Connected; c.last.Load() != nil {
			last := c.last.Load()
			s.Transport, s.Encrypted = last.Transport, last.Encrypted
		}
	}
	var why *RankError
	if l := e.links[rank]; l != nil {
		why = l.ended
	}
	for _, f := range e.faults {
		if f.Rank == rank {
			why = f
		}
	}
	if why != nil {
		if s.State, s.Err = Failed, why; why.kind == left {
			s.State = Left
		}
	}
	return s
}

// Probe connects to a rank, finds the transport that transfers with it would take, and
// describes it. The error of a rank that is gone is in its Status.
func (g *Group) Probe(ctx context.Context, rank int) (Status, error) {
	e, err := g.enter()
	if err == nil {
		defer e.tasks.leave()
		err = e.probe(ctx, rank)
	}
	if err != nil {
		return Status{}, fmt.Errorf("probe rank %d: %w", rank, err)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.statusLocked(rank), nil
}

func (e *epoch) probe(ctx context.Context, rank int) (err error) {
	if err := checkRank(rank, e.place.Size); err != nil || rank == e.place.Rank {
		return err
	}
	l, required := e.link(rank), e.group.config.Engine.Transport
	work, release := either(ctx, l.ctx)
	defer release()
	if l.await(work) == nil {
		for _, path := range l.connection.Paths(work) {
			if required != headrace.Auto && path.Transport != required {
				continue
			}
			if err = path.Err; err == nil {
				l.connection.last.Store(&headrace.Result{Transport: path.Transport, Encrypted: path.Encrypted})
				return nil
			}
		}
	}
	if work.Err() != nil {
		return cmp.Or(ctx.Err(), context.Cause(e.ctx))
	}
	return err
}
