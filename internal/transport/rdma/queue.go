package rdma

import (
	"context"
	"time"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

const (
	requestBytes  = 1 << 20  // longer spans are split
	chainBytes    = 4 << 20  // progress is seen at least this often
	inFlightBytes = 16 << 20 // covers a sleeping thread's wake-up at 400 Gb/s
	spin          = 100 * time.Microsecond
)

// A queue keeps a queue pair busy. It gathers requests into chains, of which only
// the last request is signalled, and posts each as soon as there is room.
type queue struct {
	qp       *verbs.QP
	pipe     *transport.Pipe
	settings *settings

	depth        int64
	requestBytes int64
	chain        load
	inFlight     load
}

// A load is an amount of work. A chain's load is also its completion's id.
type load struct{ requests, bytes int64 }

func (l load) id() uint64   { return uint64(l.requests<<32 | l.bytes) }
func loadOf(id uint64) load { return load{int64(id >> 32), int64(uint32(id))} }

// add queues r, which may be of any length. Its memory is in use until drain
// has succeeded or the queue pair is closed.
func (q *queue) add(r verbs.Request) error {
	for left := r.Length; left > 0; left -= r.Length {
		if q.chain.requests == min(verbs.MaxChain, q.depth) || q.chain.bytes >= chainBytes {
			if err := q.post(); err != nil {
				return err
			}
		}
		r.Length = min(left, q.requestBytes)
		q.qp.Add(&r)
		q.chain.requests++
		q.chain.bytes += r.Length
		r.LocalOffset += r.Length
		r.RemoteOffset += r.Length
	}
	return nil
}

// drain waits for all that was added, which must be something.
func (q *queue) drain() error {
	err := q.post()
	for err == nil && q.inFlight.requests > 0 {
		err = q.reap()
	}
	return err
}

func (q *queue) post() error {
	for q.inFlight.requests+q.chain.requests > q.depth || q.inFlight.bytes >= inFlightBytes {
		if err := q.reap(); err != nil {
			return err
		}
	}
	if err := context.Cause(q.pipe.Context()); err != nil {
		return err
	}
	chain := q.chain
	q.chain = load{}
	q.inFlight.requests += chain.requests
	q.inFlight.bytes += chain.bytes
	return q.qp.Post(chain.id())
}

func (q *queue) reap() error {
	polling := verbs.Polling{Spin: spin, Delay: q.settings.PollDelay, Mode: q.settings.PollMode}
	if q.inFlight.bytes >= 2*chainBytes {
		polling.Spin = 0 // the next chain keeps the device busy while this thread wakes
	}
	ids, err := q.qp.Wait(polling)
	if err != nil && q.pipe.Context().Err() != nil {
		return context.Cause(q.pipe.Context())
	}
	for _, id := range ids {
		done := loadOf(id)
		q.inFlight.requests -= done.requests
		q.inFlight.bytes -= done.bytes
		q.pipe.Moved(done.bytes)
	}
	return err
}
