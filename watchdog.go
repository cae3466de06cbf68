package headrace

import (
	"sync"
	"time"

	"github.com/headrace/headrace/internal/transport"
)

// A watchdog aborts a lane that is in use and has not moved a byte for the
// engine's timeout. It samples, so a request costs no timer operation, and it
// stops while the lane is idle.
type watchdog struct {
	pipe   *transport.Pipe
	engine *Engine

	mu            sync.Mutex
	timer         *time.Timer
	active, armed bool
	seen          int64
	quietSamples  int
}

const samplesPerTimeout = 8

func (w *watchdog) begin() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.active, w.seen = true, -1
	if !w.armed {
		w.arm()
	}
}

func (w *watchdog) end() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.active = false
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
	w.timer = time.AfterFunc(w.engine.config.Timeout/samplesPerTimeout, w.sample)
}

func (w *watchdog) sample() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.armed = false; !w.active {
		return
	}
	if progress := w.pipe.Progress(); progress != w.seen {
		w.seen, w.quietSamples = progress, 0
	} else if w.quietSamples++; w.quietSamples == samplesPerTimeout {
		w.pipe.Abort(w.engine.timeoutError())
		return
	}
	w.arm()
}
