package pipeline

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/schedule"
)

const (
	// reviewInterval is how often fetches are checked for being overdue.
	reviewInterval = 25 * time.Millisecond
	// maxPace keeps the board's sums of times from overflowing at an absurd rate.
	maxPace = time.Hour
)

// A Run carries out a plan: it gives the board's jobs to workers.
type Run struct {
	plan    Plan
	listing *manifest.Listing
	total   int
	began   time.Time

	ctx     context.Context //nolint:containedctx // workers start when there is a job for them
	end     context.CancelCauseFunc
	working sync.WaitGroup

	mu       sync.Mutex
	board    *schedule.Board
	units    []unit
	hashes   []manifest.Hash
	supplies []*supply
	sources  int // among supplies
	tasks    map[schedule.Unit]*task
	// unwritten counts the chunks that large files still lack, once they have one.
	unwritten map[int32]int64
	waiting   int // chunks that no worker has begun
	hasRoom   sync.Cond
	grown     chan struct{} // if not nil, closed when a unit is next held
	sealed    bool
	inRing    bool
}

// A supply is a Supply at work.
type supply struct {
	Supply
	supplier *schedule.Supplier
	relay    bool
	idle     []*worker
	started  int
	dropped  bool
	workers  sync.WaitGroup
}

var errFinished = errors.New("the run has finished")

// New returns a run, which ends with ctx. Wait must be called.
func New(ctx context.Context, plan Plan) *Run {
	r := &Run{plan: plan, listing: plan.Catalog.Listing(), began: time.Now(), tasks: map[schedule.Unit]*task{}, unwritten: map[int32]int64{}}
	r.ctx, r.end = context.WithCancelCause(ctx)
	r.hasRoom.L = &r.mu
	for range plan.cut() {
		r.total++
	}
	r.board = schedule.NewBoard(r.total, plan.Supplies[0].Workers, plan.JoinRing != nil, rand.Uint64())
	if plan.Limit != nil {
		r.board.SetPace(time.Duration(min(BatchBytes/float64(plan.Limit.Limit()), maxPace.Seconds()) * float64(time.Second)))
	}
	for _, s := range plan.Supplies {
		r.supplies, r.sources = append(r.supplies, &supply{Supply: s, supplier: r.board.NewSource()}), r.sources+1
	}
	return r
}

// Wait does the work. It returns nil once the catalog is sealed and the sink has every chunk.
func (r *Run) Wait() error {
	r.working.Go(func() {
		if err := r.fill(r.ctx); err != nil {
			r.end(err)
			return
		}
		r.With(func(*schedule.Board, time.Duration) { r.sealed = true })
	})
	review := time.NewTicker(reviewInterval)
	defer review.Stop()
	for r.ctx.Err() == nil {
		select {
		case <-review.C:
		case <-r.ctx.Done():
		}
		r.With(func(*schedule.Board, time.Duration) {})
	}
	r.With(func(*schedule.Board, time.Duration) { // from here on no worker starts
		for len(r.supplies) > 0 {
			r.drop(r.supplies[0])
		}
		r.hasRoom.Broadcast()
	})
	r.working.Wait()
	if err := context.Cause(r.ctx); err != errFinished { //nolint:errorlint // it is never wrapped
		return err
	}
	return nil
}

// With lets change use the board, and acts on the result.
func (r *Run) With(change func(board *schedule.Board, now time.Duration)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(r.board, time.Since(r.began))
	r.dispatch()
}

// dispatch needs the lock, and must follow every change of the board.
func (r *Run) dispatch() {
	now := time.Since(r.began)
	if r.sealed && r.board.Complete() {
		r.end(errFinished)
	}
	for _, s := range r.supplies {
		for r.ctx.Err() == nil && (len(s.idle) > 0 || s.started < s.Workers) {
			job, ok := r.board.Take(s.supplier, now)
			if !ok {
				break
			}
			r.hire(s).next <- assignment{job, r.taskOf(job.Unit)}
		}
	}
	r.board.Review(now)
}

// hire prefers the worker that ended last, whose buffer is still in the cache.
func (r *Run) hire(s *supply) *worker {
	if last := len(s.idle) - 1; last >= 0 {
		w := s.idle[last]
		s.idle = s.idle[:last]
		return w
	}
	w := &worker{Run: r, supply: s, next: make(chan assignment, 1)}
	s.started++
	s.workers.Add(1)
	r.working.Go(func() {
		defer s.workers.Done()
		w.work()
	})
	return w
}

func (r *Run) taskOf(unit schedule.Unit) *task {
	t := r.tasks[unit]
	if t == nil {
		t = &task{missing: r.chunksOf(make([]Chunk, 0, r.units[unit].chunks), unit)}
		r.tasks[unit], r.waiting = t, r.waiting-len(t.missing)
		r.hasRoom.Signal()
	}
	return t
}

// drop lets a supply's workers end. It needs the lock.
func (r *Run) drop(s *supply) {
	if s.dropped {
		return
	}
	s.dropped, r.supplies = true, slices.DeleteFunc(r.supplies, func(other *supply) bool { return other == s })
	r.board.Drop(s.supplier)
	for _, w := range s.idle {
		close(w.next)
	}
	if s.idle = nil; !s.relay {
		r.sources--
	}
}

// hold counts a unit that is in the sink. It needs the lock.
func (r *Run) hold(job schedule.Job) {
	r.board.Hold(job)
	u := r.units[job.Unit]
	files := int64(u.chunks)
	if chunks := manifest.Chunks(r.listing.Entries[u.entry].Size); chunks > 1 {
		if r.unwritten[u.entry] == 0 {
			r.unwritten[u.entry] = chunks
		}
		if r.unwritten[u.entry]--; r.unwritten[u.entry] > 0 {
			files = 0
		} else {
			delete(r.unwritten, u.entry)
		}
	}
	r.plan.Counters.Bytes.Add(int64(u.length))
	r.plan.Counters.Files.Add(files)
	if r.grown != nil {
		close(r.grown)
		r.grown = nil
	}
}
