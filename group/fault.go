package group

import (
	"context"
	"slices"
)

// fail records a fault and passes it on over every link, so that it reaches every
// rank. Only the first counts, and the first that is more than a rank's leaving.
func (e *epoch) fail(f *RankError) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.ctx.Err() != nil || e.halted.Err() != nil || f.kind == left && e.broken.Err() != nil {
		return
	}
	e.faults = append(e.faults, f)
	if e.breakOff(f); f.kind != left {
		e.halt(f)
	}
	e.tasks.spawn(e.announce)
}

func (e *epoch) ownFault(cause error) *RankError {
	return blame(e.place.Rank, failed, "has failed: %w", cause)
}

func (e *epoch) knownFaults() (faults []fault) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, f := range e.faults {
		faults = append(faults, f.encode())
	}
	return faults
}

// announce keeps the news from overtaking a verdict on its way down the tree. So a
// rank that finishes a collective and then leaves does not fail it for the others.
func (e *epoch) announce() {
	news, children := message{Faults: e.knownFaults()}, childrenOf(e.place.Rank, e.place.Size)
	tell := func(toChildren bool) {
		for _, l := range e.allLinks() {
			if slices.Contains(children, l.rank) == toChildren {
				l.post(news)
			}
		}
	}
	tell(false)
	e.deciding.Lock()
	defer e.deciding.Unlock()
	tell(true)
}

// awaitEchoes waits until the neighbours know of the fault. A caller that exits on
// its error would otherwise be taken for the cause.
func (e *epoch) awaitEchoes(ctx context.Context, culprit int) {
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	for _, l := range e.allLinks() {
		if l.rank != culprit && l.isUp() {
			select {
			case <-l.faulted.Done():
			case <-ctx.Done():
			}
		}
	}
}

// overdue starts the roll call of a collective, once.
func (e *epoch) overdue(number int64) {
	if e.finished.Load() < number && e.asked.Swap(number) != number {
		e.tasks.spawn(func() { e.callRoll(number) })
	}
}

// callRoll finds the rank that holds up a collective. This one asks its neighbours in
// the tree whether they have reached it, and those that have ask theirs. While all
// answer, the collective is only long.
func (e *epoch) callRoll(number int64) {
	for {
		var asked []*link
		for _, rank := range neighboursOf(e.place.Rank, e.place.Size) {
			l := e.link(rank)
			l.present.Store(0)
			l.post(message{Roll: number})
			asked = append(asked, l)
		}
		if !pause(e.broken, grace) || e.finished.Load() >= number {
			return
		}
		for _, l := range asked {
			if l.present.Load() < number {
				e.fail(blame(l.rank, late, "did not take part within %v", e.group.config.Timeout))
			}
		}
	}
}
