package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// The ranks form one tree, with rank 0 at its top, whatever the root of a call.
const fanOut = 4

func parentOf(rank int) int { return (rank - 1) / fanOut }

func childrenOf(rank, size int) (children []int) {
	for child := fanOut*rank + 1; child < min(size, fanOut*(rank+1)+1); child++ {
		children = append(children, child)
	}
	return children
}

func neighboursOf(rank, size int) []int {
	if rank == 0 {
		return childrenOf(rank, size)
	}
	return append(childrenOf(rank, size), parentOf(rank))
}

// Barrier returns once every rank has called it. The puts that any rank had started
// before its call are then visible.
func (g *Group) Barrier(ctx context.Context) error {
	return g.collective(ctx, "barrier", func(ctx context.Context, e *epoch) error { return e.barrier(ctx, "calls a barrier") })
}

// Decline takes this rank's turn in a collective that it cannot call, as when it has
// no memory for it. The others' call fails with ErrMismatch and the reason, and all
// stay in step. A collective with a wrong argument declines by itself.
func (g *Group) Decline(ctx context.Context, reason error) error {
	return g.collective(ctx, "decline", func(ctx context.Context, e *epoch) error {
		if err := e.decline(ctx, reason); !errors.Is(err, ErrMismatch) {
			return err
		}
		return nil
	})
}

func (g *Group) collective(ctx context.Context, name string, run func(context.Context, *epoch) error) error {
	e, err := g.enter()
	if err == nil {
		defer e.tasks.leave()
		err = e.collective(ctx, func(ctx context.Context) error { return run(ctx, e) })
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// collective gives run the turn, and a context that a fault ends. Any error but a
// verdict leaves the ranks out of step, so it becomes a fault.
func (e *epoch) collective(ctx context.Context, run func(context.Context) error) error {
	err := e.takeTurn(ctx, run)
	if err == nil || errors.Is(err, ErrMismatch) || errors.Is(err, ErrInvalid) {
		return err
	}
	if ctx.Err() != nil && e.ctx.Err() == nil {
		e.fail(blame(e.place.Rank, failed, "has cancelled a collective: %w", ctx.Err()))
		return ctx.Err()
	}
	f, named := errors.AsType[*RankError](err)
	if !named {
		f = e.ownFault(err)
	}
	e.fail(f)
	first := context.Cause(e.broken)
	if f, named = errors.AsType[*RankError](first); named {
		e.awaitEchoes(ctx, f.Rank)
	}
	return first
}

func (e *epoch) takeTurn(ctx context.Context, run func(context.Context) error) error {
	ctx, release := either(ctx, e.broken)
	defer release()
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	number := e.entered.Add(1)
	defer e.finished.Store(number)
	deadline := time.AfterFunc(e.group.config.Timeout, func() { e.overdue(number) })
	defer deadline.Stop()
	if err := e.flush(ctx); err != nil {
		return err
	}
	return run(ctx)
}

func (e *epoch) barrier(ctx context.Context, call string) error {
	_, err := e.agree(ctx, vote{Call: call}, "")
	return err
}

func (e *epoch) decline(ctx context.Context, reason error) error {
	_, err := e.agree(ctx, vote{Call: reason.Error(), Declined: true}, "")
	return err
}

// refuse declines because of a wrong argument, and returns that.
func (e *epoch) refuse(ctx context.Context, invalid error) error {
	if err := e.decline(ctx, invalid); !errors.Is(err, ErrMismatch) {
		return err
	}
	return invalid
}

// agree is a barrier that also compares what the ranks are doing. Tallies go up the
// tree, and the verdict comes down. It returns the hint if all have given the same.
func (e *epoch) agree(ctx context.Context, own vote, hint string) (string, error) {
	own.Call, own.Count, own.Rank = printable(own.Call), 1, e.place.Rank
	sum := tally{Votes: []vote{own}, Hint: hint}
	var children []*link
	for _, rank := range childrenOf(e.place.Rank, e.place.Size) {
		children = append(children, e.link(rank))
	}
	var parent *link
	if e.place.Rank > 0 {
		parent = e.link(parentOf(e.place.Rank))
	}
	for _, child := range children {
		m, err := child.receive(ctx)
		if err != nil {
			return "", err
		} else if m.Tally == nil {
			return "", outOfStep(child.rank)
		}
		sum.merge(*m.Tally)
	}

	v, err := e.passVerdict(ctx, parent, children, sum)
	if err != nil {
		return "", err
	}
	// It is decided, so a child that is gone fails only the next collective.
	for _, child := range children {
		if mayHaveFinished(child.confirmed(ctx, child.gotVerdict)) {
			patient, cancel := context.WithTimeout(e.ctx, grace)
			_ = child.confirmed(patient, child.gotVerdict)
			cancel()
		}
	}
	if v.Mismatch != nil {
		return "", v.Mismatch.decode()
	}
	return v.Hint, nil
}

func (e *epoch) passVerdict(ctx context.Context, parent *link, children []*link, sum tally) (*verdict, error) {
	e.deciding.Lock()
	defer e.deciding.Unlock()
	v, err := decide(ctx, parent, sum)
	if err != nil {
		return nil, err
	}
	for _, child := range children {
		_ = child.send(child.ctx, message{Verdict: v})
	}
	return v, nil
}

// mayHaveFinished reports whether err can be about a rank that went after the collective.
func mayHaveFinished(err error) bool {
	f, ok := errors.AsType[*RankError](err)
	return ok && f.kind != late
}

// verdictPatience is how long a parent may take to answer after a fault.
const verdictPatience = 5 * grace

func decide(ctx context.Context, parent *link, sum tally) (*verdict, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if parent == nil {
		if odd := sum.dissenter(); odd != nil {
			return &verdict{Mismatch: new(odd.encode())}, nil
		}
		return &verdict{Hint: sum.Hint}, nil
	}
	if err := parent.send(ctx, message{Tally: &sum}); err != nil {
		return nil, err
	}
	m, err := parent.receive(ctx)
	// The collective may have been decided before the fault. The parent then sends the
	// verdict before it repeats the news.
	if mayHaveFinished(err) {
		answered, cancel := context.WithTimeout(parent.faulted, verdictPatience)
		defer cancel()
		if m, _ = parent.receive(answered); m.Verdict == nil && len(parent.inbox) > 0 {
			m = <-parent.inbox
		}
	}
	if m.Verdict == nil {
		return nil, cmp.Or(err, error(outOfStep(parent.rank)))
	}
	return m.Verdict, nil
}

// maxVotes bounds a tally. Beyond it the rarest calls are forgotten, and enough
// remain to disagree.
const maxVotes = 16

func (t *tally) merge(other tally) {
	for _, v := range other.Votes {
		t.add(v)
	}
	if t.Hint != other.Hint {
		t.Hint = ""
	}
}

// add keeps the votes in order: the most common call first, and refusals last.
func (t *tally) add(v vote) {
	if i := slices.IndexFunc(t.Votes, func(w vote) bool { return w.Call == v.Call && w.Declined == v.Declined }); i < 0 {
		t.Votes = append(t.Votes, v)
	} else {
		t.Votes[i].Count, t.Votes[i].Rank = t.Votes[i].Count+v.Count, min(t.Votes[i].Rank, v.Rank)
	}
	weight := func(v vote) int {
		if v.Declined {
			return 0
		}
		return v.Count
	}
	slices.SortFunc(t.Votes, func(a, b vote) int { return cmp.Or(weight(b)-weight(a), a.Rank-b.Rank) })
	t.Votes = t.Votes[:min(len(t.Votes), maxVotes)]
}

// dissenter blames a rank that declined, or else one that differs from the majority.
func (t *tally) dissenter() *RankError {
	if i := slices.IndexFunc(t.Votes, func(v vote) bool { return v.Declined }); i >= 0 {
		return blame(t.Votes[i].Rank, mismatched, "cannot take part: %s", t.Votes[i].Call)
	}
	if len(t.Votes) < 2 {
		return nil
	}
	usual, odd := t.Votes[0], t.Votes[1]
	return blame(odd.Rank, mismatched, "%s, but rank %d %s", odd.Call, usual.Rank, usual.Call)
}
