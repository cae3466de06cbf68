package headrace

import (
	"container/list"
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/internal/transport"
)

const (
	// maxLanes is how many requests one transport carries to one peer at once.
	maxLanes = 32
	// maxStripes is how many lanes one operation takes at most.
	maxStripes = 16
	// retryAfter is how long a path that failed its probe is left alone.
	retryAfter = time.Minute
)

// A path is one transport to one peer: a pool of long-lived lanes, which grows
// while requests have to wait.
type path struct {
	peer      *Peer
	transport Transport
	stripes   int
	workers   atomic.Int32 // goroutines that are moving pieces
	logged    sync.Once

	mu            sync.Mutex
	idle          []*lane   // a stack, so that the warmest is taken
	waiting       list.List // of chan laneOrError
	open, opening int
	// No lane is opened before retryAt. failure says why.
	retryAt time.Time
	failure error
}

type laneOrError struct {
	lane *lane
	err  error
}

func newPath(p *Peer, t Transport) *path {
	stripes := runtime.GOMAXPROCS(0)
	if t == TCP { // a lane spends half its time waiting for the other end
		stripes *= 2
	}
	return &path{peer: p, transport: t, stripes: min(max(stripes, 2), maxStripes)}
}

// acquire waits for a lane, which the caller must release. If there is none and
// none can be opened, its error is a *PathError.
func (p *path) acquire(ctx context.Context) (*lane, error) {
	p.mu.Lock()
	if last := len(p.idle) - 1; last >= 0 {
		l := p.idle[last]
		p.idle = p.idle[:last]
		p.mu.Unlock()
		return l, nil
	}
	handoff := make(chan laneOrError, 1)
	place := p.waiting.PushBack(handoff)
	p.serveWaiting()
	p.mu.Unlock()

	select {
	case got := <-handoff:
		return got.lane, got.err
	case <-ctx.Done():
	}
	p.mu.Lock()
	p.waiting.Remove(place)
	p.mu.Unlock()
	if len(handoff) > 0 {
		if got := <-handoff; got.lane != nil {
			p.release(got.lane)
		}
	}
	return nil, context.Cause(ctx)
}

// release returns a lane to the pool, or closes it if it is out of step.
func (p *path) release(l *lane) {
	if !l.inStep {
		l.close()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.inStep {
		p.offer(l)
		return
	}
	if p.open--; p.open == 0 {
		p.retryAt = time.Time{} // what the lanes held may be what was lacking
	}
	p.serveWaiting()
}

func (p *path) offer(l *lane) {
	if first := p.waiting.Front(); first != nil {
		p.waiting.Remove(first).(chan laneOrError) <- laneOrError{lane: l}
	} else {
		p.idle = append(p.idle, l)
	}
}

// serveWaiting opens lanes for those who wait, or fails them if no lane can come.
// Until one lane has proved the path, it opens only one.
func (p *path) serveWaiting() {
	if time.Now().Before(p.retryAt) {
		p.failWaiting()
		return
	}
	for p.opening < p.waiting.Len() && p.open+p.opening < maxLanes && (p.open > 0 || p.opening == 0) {
		if !p.peer.tasks.spawn(p.grow) {
			p.failure = p.peer.Err()
			p.failWaiting()
			return
		}
		p.opening++
	}
}

func (p *path) failWaiting() {
	for p.open+p.opening == 0 && p.waiting.Len() > 0 {
		p.waiting.Remove(p.waiting.Front()).(chan laneOrError) <- laneOrError{err: p.failure}
	}
}

func (p *path) grow() {
	l, err := p.peer.requestLane(p.transport)
	err = p.peer.explain(err)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.opening--
	if err == nil {
		p.open++
		p.offer(l)
		p.serveWaiting()
		return
	}
	unavailable, definite := errors.AsType[*transport.Unavailable](err)
	if p.failure = err; p.peer.Err() == nil && !errors.Is(err, ErrTimeout) {
		p.failure = &PathError{Transport: p.transport, Absent: definite && unavailable.Absent, Err: err}
	}
	if definite || p.open > 0 {
		p.retryAt = time.Now().Add(retryAfter)
	}
	p.failWaiting()
}

func (p *path) probe(ctx context.Context) error {
	probing := p.peer.tasks.enter(nil)
	if probing == nil {
		return p.peer.Err()
	}
	defer probing.leave()
	l, err := p.acquire(ctx)
	if err == nil {
		p.release(l)
	}
	return explain(p.peer.ctx, err)
}

func (p *path) logFallback(reason *PathError) {
	p.logged.Do(func() {
		level := slog.LevelWarn
		if reason.Absent {
			level = slog.LevelInfo
		}
		p.peer.engine.config.Logger.Log(context.Background(), level, "falling back from "+p.transport.String(),
			"peer", p.peer.address, "reason", reason.Err.Error())
	})
}

// closeIdle runs when nothing else uses the path any more.
func (p *path) closeIdle() {
	for _, l := range p.idle {
		l.close()
	}
	p.idle = nil
}
