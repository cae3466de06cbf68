package headrace

import (
	"container/list"
	"context"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/internal/transport"
)

const (
	// maxBusy is how many requests TCP or shared memory carries to one peer at once.
	maxBusy = 32
	// maxStripes is how many lanes one operation takes at most, on one rail.
	maxStripes = 16
)

// A path is one transport to one peer. It lends out the long-lived lanes of its
// rails, and opens more while requests have to wait.
type path struct {
	peer      *Peer
	transport Transport
	fabric    transport.Fabric // nil if the transport has just one rail
	maxBusy   int
	logged    atomic.Bool  // the fallback, since the path last worked
	progress  atomic.Int64 // grows while any lane moves bytes

	mu      sync.Mutex // also guards the rails
	rails   []*rail
	first   int // wins ties, and differs between peers so that a fleet spreads out
	busy    int
	probes  int           // ever started
	waiting list.List     // of *waiter
	probed  chan struct{} // if not nil, closed when a probe ends
}

// A claim is a wish for a lane.
type claim struct {
	bytes int64 // of payload
	// A patient claim has no other path to take, so it also waits for the probes
	// of rails that have failed before, but not for any that begin after it.
	patient bool
	probes  int
}

type waiter struct {
	claim
	got chan laneOrError
}

type laneOrError struct {
	lane *lane
	err  error
}

func newPath(peer *Peer, t Transport) *path {
	p := &path{peer: peer, transport: t, maxBusy: maxBusy}
	if p.fabric, _ = peer.engine.transports[t].(transport.Fabric); p.fabric != nil {
		p.maxBusy = peer.engine.config.RDMA.Channels
	}
	p.setRails([]transport.Rail{nil})
	return p
}

func (p *path) setRails(plans []transport.Rail) {
	p.rails, p.first = nil, rand.IntN(len(plans))
	for _, plan := range plans {
		p.rails = append(p.rails, &rail{path: p, plan: plan, busy: map[*lane]struct{}{}})
	}
}

// shape returns how many lanes one operation should take, and how many rails there are.
func (p *path) shape() (stripes, rails int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	stripes = runtime.GOMAXPROCS(0)
	if p.transport == TCP { // a lane spends half its time waiting for the other end
		stripes *= 2
	}
	return min(max(min(stripes, maxStripes), 2*len(p.rails)), p.maxBusy), len(p.rails)
}

// acquire waits for a lane, which the caller must release. If no rail works, its
// error is a *PathError.
func (p *path) acquire(ctx context.Context, c claim) (*lane, error) {
	p.mu.Lock()
	p.probeDue()
	if c.probes = p.probes; p.waiting.Len() == 0 {
		if r, err := p.choose(c); err != nil {
			p.mu.Unlock()
			return nil, err
		} else if r != nil && len(r.idle) > 0 && p.busy < p.maxBusy {
			defer p.mu.Unlock()
			return r.lend(c), nil
		}
	}
	w := &waiter{c, make(chan laneOrError, 1)}
	place := p.waiting.PushBack(w)
	p.dispatch()
	p.mu.Unlock()

	got, delivered := p.await(ctx, w)
	if delivered {
		return got.lane, got.err
	}
	p.mu.Lock()
	p.waiting.Remove(place)
	p.mu.Unlock()
	if len(w.got) > 0 {
		if late := <-w.got; late.lane != nil {
			late.lane.giveBack(unused)
		}
	}
	return nil, got.err
}

// await gives up once the whole path has moved nothing for the timeout.
func (p *path) await(ctx context.Context, w *waiter) (_ laneOrError, delivered bool) {
	const checks = 4
	check := time.NewTicker(p.peer.engine.config.Timeout / checks)
	defer check.Stop()
	for seen, quiet := p.progress.Load(), 0; quiet < checks; quiet++ {
		select {
		case got := <-w.got:
			return got, true
		case <-ctx.Done():
			return laneOrError{err: context.Cause(ctx)}, false
		case <-check.C:
		}
		if now := p.progress.Load(); now != seen {
			seen, quiet = now, -1
		}
	}
	return laneOrError{err: p.peer.engine.timeoutError()}, false
}

// dispatch serves those who wait, in order: with an idle lane of the best rail,
// by opening one there, or with the reason why none can come.
func (p *path) dispatch() {
	if p.waiting.Len() == 0 {
		return
	}
	promised := 0
	for place := p.waiting.Front(); place != nil; {
		w, next := place.Value.(*waiter), place.Next()
		r, err := p.choose(w.claim)
		switch {
		case err != nil:
			p.waiting.Remove(place)
			w.got <- laneOrError{err: err}
		case r == nil:
		case p.busy+promised >= p.maxBusy:
			next = nil
		case len(r.idle) > 0:
			p.waiting.Remove(place)
			w.got <- laneOrError{lane: r.lend(w.claim)}
		default:
			promised++
			r.promise(w.claim)
		}
		place = next
	}
	for _, r := range p.rails {
		r.promised = load{}
	}
}

// choose returns the working rail that should finish the claim first. If there is
// none, it returns why, or nothing while a probe is worth waiting for.
func (p *path) choose(c claim) (*rail, error) {
	var best *rail
	var bestTime float64
	fastest := p.fastestRate()
	for i := range p.rails {
		r := p.rails[(p.first+i)%len(p.rails)]
		if r.state != up {
			continue
		}
		if time := r.estimate(c, fastest); best == nil || best.route.Standby && !r.route.Standby ||
			best.route.Standby == r.route.Standby && time < bestTime {
			best, bestTime = r, time
		}
	}
	if best != nil {
		return best, nil
	}
	for _, r := range p.rails {
		if r.state == probing && (r.failure == nil || c.patient && r.probeNumber <= c.probes) {
			return nil, nil
		}
	}
	return nil, p.failure()
}

// failure is why no rail works: the reason of one that once did, or of the first.
func (p *path) failure() error {
	for _, r := range p.rails {
		if !r.upSince.IsZero() {
			return r.failure
		}
	}
	return p.rails[0].failure
}

func (p *path) fastestRate() (rate float64) {
	for _, r := range p.rails {
		rate = max(rate, r.rate)
	}
	return rate
}

func (p *path) probeDue() {
	for _, r := range p.rails {
		r.probeIfDue()
	}
}

// describe waits for the probes that are due, and says how each rail stands.
func (p *path) describe(ctx context.Context) Path {
	described := Path{Transport: p.transport, Encrypted: p.peer.encrypts(p.transport)}
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.probeDue(); p.isProbing(); {
		if p.probed == nil {
			p.probed = make(chan struct{})
		}
		probed := p.probed
		p.mu.Unlock()
		select {
		case <-probed:
		case <-ctx.Done():
		}
		if p.mu.Lock(); ctx.Err() != nil {
			described.Err = ctx.Err()
			return described
		}
	}
	_, err := p.choose(claim{})
	if described.Err = err; p.peer.Err() != nil {
		described.Err = p.peer.Err()
	}
	for _, r := range p.rails {
		if r.plan != nil {
			described.Rails = append(described.Rails, Rail{Local: r.route.Local, Remote: r.route.Remote, Standby: r.route.Standby, Err: r.failure})
		}
	}
	return described
}

func (p *path) isProbing() bool {
	for _, r := range p.rails {
		if r.state == probing {
			return true
		}
	}
	return false
}

func (p *path) logFallback(reason *PathError) {
	if p.logged.Load() || p.logged.Swap(true) {
		return
	}
	level := slog.LevelWarn
	if reason.Absent {
		level = slog.LevelInfo
		// What is absent for one peer of a fleet is so for all.
		if p.peer.engine.absenceLogged[p.transport].Swap(true) {
			level = slog.LevelDebug
		}
	}
	p.peer.log(level, "falling back from "+p.transport.String(), "reason", reason.Err.Error())
}

// closeIdle runs when nothing else uses the path any more.
func (p *path) closeIdle() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, r := range p.rails {
		closeLanes(r.takeIdle())
	}
}
