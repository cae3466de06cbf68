package pipeline

import (
	"context"
	"time"

	"github.com/headrace/headrace/dispatch/internal/schedule"
)

// A Relay is a supply that has only the units that it offers. Its failure ends no run.
type Relay struct {
	run    *Run
	supply *supply
}

// Context ends as soon as the outcome of the run is settled.
func (r *Run) Context() context.Context { return r.ctx }

// Total returns the number of units.
func (r *Run) Total() int { return r.total }

// AddRelay returns a relay that has offered nothing yet.
func (r *Run) AddRelay(s Supply) Relay {
	added := &supply{Supply: s, relay: true}
	r.With(func(board *schedule.Board, _ time.Duration) {
		added.supplier, r.supplies = board.NewRelay(), append(r.supplies, added)
	})
	return Relay{r, added}
}

// Offer takes units below the total.
func (r Relay) Offer(units []schedule.Unit) {
	r.run.With(func(board *schedule.Board, _ time.Duration) {
		for i := 0; i < len(units) && !r.supply.dropped; i++ {
			board.Offer(r.supply.supplier, units[i])
		}
	})
}

// Drop gives the relay no more jobs, and waits for those under way.
func (r Relay) Drop() {
	r.run.With(func(*schedule.Board, time.Duration) { r.run.drop(r.supply) })
	r.supply.workers.Wait()
}

// Held returns the units that the sink has, but for the first skip of them, and a
// channel that is closed when there are more.
func (r *Run) Held(skip int) ([]schedule.Unit, <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.grown == nil {
		r.grown = make(chan struct{})
	}
	return r.board.Held()[skip:], r.grown
}

// HeldChunks returns those of the unit around a byte of the listing, if the sink has it.
func (r *Run) HeldChunks(offset int64) []Chunk {
	r.mu.Lock()
	defer r.mu.Unlock()
	if unit, ok := r.unitAt(offset); ok && r.board.Holds(unit) {
		return r.chunksOf(nil, unit)
	}
	return nil
}

// UnitStart returns where in the listing the unit of a chunk that is being fetched begins.
func (r *Run) UnitStart(chunk Chunk) int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	unit, _ := r.unitAt(r.listing.Entries[chunk.Entry].Offset + chunk.Offset)
	return r.units[unit].start
}
