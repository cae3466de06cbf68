package headrace

import (
	"errors"
	"sync"
	"time"

	"github.com/headrace/headrace/internal/transport"
)

const (
	samplesPerTimeout = 16
	maxSampleInterval = 250 * time.Millisecond
	// stallSamples is when a quiet lane is first looked into.
	stallSamples = 3
)

// A watchdog aborts a lane that is in use and has not moved a byte for the
// engine's timeout. It samples, so a request costs no timer operation, and it
// stops while the lane is idle.
type watchdog struct {
	lane     *lane
	interval time.Duration

	mu    sync.Mutex
	timer *time.Timer
	armed bool
	// using is the export of the request under way, which has the given number.
	using        *attachment
	request      uint64
	seen         int64
	quietSamples int
	nextStall    int
}

func (w *watchdog) begin(a *attachment) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.using, w.seen = a, -1
	w.request++
	if !w.armed {
		w.arm()
	}
}

func (w *watchdog) end() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.using = nil
}

func (w *watchdog) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.armed {
		w.timer.Stop()
	}
}

func (w *watchdog) arm() {
	w.armed = true
	w.timer = time.AfterFunc(w.interval, w.sample)
}

func (w *watchdog) sample() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.armed = false; w.using == nil {
		return
	}
	path := w.lane.rail.path
	if progress := w.lane.pipe.Progress(); progress != w.seen {
		if w.seen >= 0 {
			path.progress.Add(1)
		}
		w.seen, w.quietSamples, w.nextStall = progress, 0, stallSamples
	} else {
		w.quietSamples++
	}
	switch quiet := time.Duration(w.quietSamples) * w.interval; {
	case quiet >= path.peer.engine.config.Timeout:
		w.lane.pipe.Abort(path.peer.engine.timeoutError())
		return
	case w.quietSamples == w.nextStall && path.fabric != nil:
		w.nextStall += min(w.nextStall, samplesPerTimeout)
		a, request := w.using, w.request
		path.peer.tasks.spawn(func() { w.investigate(a, request, quiet) })
	}
	w.arm()
}

// investigate looks for the two causes of a stall that an adapter need not
// report: the owner has withdrawn the memory, or the rail drops everything.
func (w *watchdog) investigate(a *attachment, request uint64, quiet time.Duration) {
	peer := w.lane.rail.path.peer
	latest, err := peer.describe(peer.ctx, a.id)
	withdrawn := errors.Is(err, ErrExportClosed) || err == nil && latest.Generation != a.Generation

	w.mu.Lock()
	stalled := w.using != nil && w.request == request && w.lane.pipe.Progress() == w.seen
	if stalled && withdrawn {
		w.lane.pipe.Abort(transport.ErrRevoked)
	}
	w.mu.Unlock()
	if stalled && !withdrawn && err == nil {
		w.lane.rail.stalled(quiet)
	}
}
