package pipeline

import (
	"sync"
	"time"

	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/schedule"
)

// A task is a unit that is begun. Several jobs may fetch it, but only one looks
// for it in the sink, and only one writes it.
type task struct {
	looked  sync.Once
	missing []Chunk
	err     error
}

type assignment struct {
	schedule.Job
	*task
}

// A worker does the jobs of one supply.
type worker struct {
	*Run
	supply  *supply
	next    chan assignment
	writer  Writer
	fetcher Fetcher
}

func (w *worker) work() {
	w.writer = w.plan.Sink.NewWriter()
	defer w.writer.Close()
	for job := range w.next {
		last, err := w.do(job)
		if err != nil {
			w.end(err)
		}
		w.With(func(board *schedule.Board, _ time.Duration) {
			if last(board); w.supply.dropped {
				close(w.next)
			} else {
				w.supply.idle = append(w.supply.idle, w)
			}
		})
	}
	if w.fetcher != nil {
		w.fetcher.Close()
	}
}

// do returns the job's last step, which needs the lock. An error ends the run.
func (w *worker) do(job assignment) (last func(*schedule.Board), _ error) {
	nothing := func(*schedule.Board) {}
	if job.looked.Do(func() { job.missing, job.err = w.lookFor(job.missing) }); job.err != nil {
		return nothing, job.err
	}
	var data []byte
	if len(job.missing) > 0 {
		if job.Tentative {
			return func(board *schedule.Board) { w.postpone(board, job) }, nil
		}
		var err error
		if data, err = w.fetch(job.missing); err != nil {
			return nothing, w.lose(job, err)
		}
	}
	var first bool
	w.With(func(board *schedule.Board, now time.Duration) {
		if first = board.Claim(job.Job, data != nil, now); first {
			delete(w.tasks, job.Unit)
		}
	})
	if !first {
		return nothing, nil
	}
	if w.plan.Counters.Fetched.Add(int64(len(data))); w.supply.Fetched != nil {
		w.supply.Fetched.Add(int64(len(data)))
	}
	for _, chunk := range job.missing {
		if err := w.writer.Write(w.ctx, chunk, data[:chunk.Length]); err != nil {
			return nothing, err
		}
		data = data[chunk.Length:]
	}
	return func(*schedule.Board) { w.hold(job.Job) }, nil
}

// lookFor returns the chunks that have to be fetched, in the memory of chunks.
func (w *worker) lookFor(chunks []Chunk) ([]Chunk, error) {
	missing := chunks[:0]
	for _, chunk := range chunks {
		reused, err := w.writer.Reuse(w.ctx, chunk)
		switch {
		case err != nil || reused:
		case chunk.Length == 0:
			err = w.writer.Write(w.ctx, chunk, nil)
		default:
			missing = append(missing, chunk)
		}
		if err != nil {
			return nil, err
		}
	}
	return missing, nil
}

func (w *worker) postpone(board *schedule.Board, job assignment) {
	if board.Defer(job.Job) {
		w.inRing = true
		w.hasRoom.Signal()
		w.plan.JoinRing()
	}
}

// fetch returns verified bytes.
func (w *worker) fetch(chunks []Chunk) (data []byte, err error) {
	if err := Pace(w.ctx, w.plan.Limit, chunks...); err != nil {
		return nil, err
	}
	if w.fetcher == nil {
		fetcher, err := w.supply.Source.NewFetcher()
		if err != nil {
			return nil, err
		}
		w.fetcher = fetcher
	}
	if data, err = w.fetcher.Fetch(w.ctx, chunks); err != nil {
		return nil, err
	}
	rest := data
	for _, chunk := range chunks {
		if manifest.Sum(rest[:chunk.Length]) != chunk.Hash {
			return nil, Mismatch(w.listing, chunk)
		}
		rest = rest[chunk.Length:]
	}
	return data, nil
}

// lose gives up a supply whose fetch has failed, and returns the reason if it was the last source.
func (w *worker) lose(job assignment, reason error) (fatal error) {
	var news bool
	w.With(func(board *schedule.Board, _ time.Duration) {
		board.Fail(job.Job)
		if news = !w.supply.dropped && w.ctx.Err() == nil; news {
			if w.drop(w.supply); w.sources == 0 {
				fatal = reason
			}
		}
	})
	if news && fatal == nil && w.supply.OnLoss != nil {
		w.supply.OnLoss(reason)
	}
	return fatal
}
