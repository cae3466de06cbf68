package headrace

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"github.com/headrace/headrace/internal/transport"
)

const (
	// A rail that is down is probed again when there is work for it, after a
	// pause that doubles from minBackoff to maxBackoff. The pause starts short
	// again once the rail has been up for maxBackoff.
	minBackoff = 250 * time.Millisecond
	maxBackoff = 30 * time.Second
	// minSample is the least payload whose time says more of a rail's rate than
	// of its latency.
	minSample = 256 << 10
	// A rail's rate is trusted for this many times as long as its sample took, so
	// a slow rail spends a small part of the time showing that it still is.
	sampleLife = 20
	never      = 100 * 365 * 24 * time.Hour
)

var errRailDown = errors.New("the rail went down")

// A railState starts as down, with a probe due. Only a rail that is up lends lanes.
type railState uint8

const (
	down railState = iota
	// probing is opening one lane, which succeeds only once bytes have crossed.
	probing
	up
)

// A rail is one way to a peer, with its lanes and what is known of its health.
// Its methods need the path's lock, unless they say that they take it.
type rail struct {
	path *path
	// plan is nil for a transport with one rail, and for the rail that stands for
	// all of a fabric's until they are known.
	plan  transport.Rail
	route transport.Route

	state       railState
	failure     error // of the last probe, until one succeeds
	probeNumber int   // of the last, among the path's
	backoff     time.Duration
	retryAt     time.Time
	upSince     time.Time // zero if it never was
	aliveAt     time.Time // when bytes last crossed

	idle    []*lane // a stack, so that the warmest is taken
	busy    map[*lane]struct{}
	opening int
	growAt  time.Time // no further lane is opened before then

	lent      load
	promised  load // to waiters, during a dispatch
	moved     int64
	rate      float64 // bytes a second; 0 if unknown
	rateUntil time.Time
}

type load struct {
	lanes int
	bytes int64
}

// A loan is a lane's time away from the idle ones.
type loan struct {
	bytes       int64
	began       time.Time
	movedBefore int64
}

// An outcome is what a loan says about the rail.
type outcome uint8

const (
	unused outcome = iota // or ended for a reason that is not the rail's
	carried
	broken
)

// estimate returns how long the claim would take, given the work ahead of it.
func (r *rail) estimate(c claim, fastest float64) float64 {
	if len(r.path.rails) == 1 {
		return 0
	}
	rate := r.rate
	if rate == 0 || c.bytes >= minSample && r.lent.lanes == 0 && time.Now().After(r.rateUntil) {
		rate = 2 * cmp.Or(fastest, 1) // hope for the best, and so measure it
	}
	return float64(r.lent.bytes+r.promised.bytes+c.bytes+1) / rate
}

func (r *rail) lend(c claim) *lane {
	last := len(r.idle) - 1
	l := r.idle[last]
	r.idle, r.busy[l] = r.idle[:last], struct{}{}
	r.lent.lanes++
	r.lent.bytes += c.bytes
	r.path.busy++
	l.loan = loan{c.bytes, time.Now(), r.moved}
	return l
}

// giveBack ends a loan, and closes the lane if it is out of step. It takes the lock.
func (l *lane) giveBack(result outcome) {
	r, p := l.rail, l.rail.path
	if !l.inStep {
		l.close()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.inStep && l.pipe.Context().Err() != nil { // the rail went down just now
		l.inStep = false
		l.close()
	}
	delete(r.busy, l)
	r.lent.lanes--
	r.lent.bytes -= l.loan.bytes
	p.busy--
	if l.inStep {
		r.idle = append(r.idle, l)
	} else {
		r.growAt = time.Time{} // what the lane held may be what was lacking
	}
	switch result {
	case broken:
		r.doubt()
	case carried:
		if p.progress.Add(1); l.loan.bytes > 0 && p.fabric != nil {
			r.measure(l.loan)
		}
	}
	p.dispatch()
}

// measure counts all that the rail moved during a loan, since its lanes share it.
func (r *rail) measure(l loan) {
	r.aliveAt = time.Now()
	if r.moved += l.bytes; l.bytes < minSample {
		return
	}
	took := max(r.aliveAt.Sub(l.began), time.Microsecond)
	sample := float64(r.moved-l.movedBefore) / took.Seconds()
	r.rate, r.rateUntil = (cmp.Or(r.rate, sample)+3*sample)/4, r.aliveAt.Add(sampleLife*took)
}

// promise opens a lane for a claim, unless one is on its way or the rail is full.
func (r *rail) promise(c claim) {
	r.promised.lanes++
	r.promised.bytes += c.bytes
	if r.opening < r.promised.lanes && time.Now().After(r.growAt) && r.path.peer.tasks.spawn(r.grow) {
		r.opening++
	}
}

// grow adds a lane to a rail that works. It takes the lock.
func (r *rail) grow() {
	l, err := r.openLane()
	r.path.mu.Lock()
	defer r.path.mu.Unlock()
	r.opening--
	switch {
	case err == nil:
		r.idle = append(r.idle, l)
	case r.lent.lanes+len(r.idle) > 0: // a limit, most likely; those lanes will show if it is worse
		r.growAt = time.Now().Add(maxBackoff)
		r.path.peer.log(slog.LevelDebug, "no further lane could be opened", "transport", r.path.transport, "error", err)
	case r.state == up && errors.Is(err, ErrTimeout): // a probe would take as long again
		r.fail(err)
	default:
		r.doubt()
	}
	r.path.dispatch()
}

// stalled is told that a lane has moved nothing for a while. That may be the
// owner's disk, so only a probe can condemn the rail. It takes the lock.
func (r *rail) stalled(quiet time.Duration) {
	r.path.mu.Lock()
	defer r.path.mu.Unlock()
	if time.Since(r.aliveAt) >= quiet {
		r.doubt()
		r.path.dispatch()
	}
}

// doubt takes a working rail out of use until a new lane has proved it.
func (r *rail) doubt() {
	if r.state == up {
		r.startProbe()
	}
}

func (r *rail) probeIfDue() {
	if r.state == down && !time.Now().Before(r.retryAt) {
		r.startProbe()
	}
}

func (r *rail) startProbe() {
	r.path.probes++
	r.state, r.probeNumber = probing, r.path.probes
	if !r.path.peer.tasks.spawn(r.probe) {
		r.state, r.failure = down, r.path.peer.Err()
	}
}

// probe takes the lock.
func (r *rail) probe() {
	p, began := r.path, time.Now()
	p.mu.Lock()
	stale := r.takeIdle() // whatever broke one lane may have broken these unseen
	p.mu.Unlock()
	closeLanes(stale)

	var l *lane
	var plans []transport.Rail
	var err error
	if p.fabric != nil && r.plan == nil {
		plans, err = p.peer.planRails(p.transport, p.fabric)
	} else {
		l, err = r.openLane()
	}
	err = p.peer.explain(err)

	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case err != nil && r.aliveAt.After(began) && r.lent.lanes+len(r.idle) > 0:
		r.state, r.growAt = up, time.Now().Add(maxBackoff)
	case err != nil:
		r.fail(err)
	case l != nil:
		r.comeUp(l)
	default:
		p.setRails(plans)
		for i, planned := range p.rails {
			planned.route = plans[i].Anchor()
		}
		p.probeDue()
	}
	if p.probed != nil {
		close(p.probed)
		p.probed = nil
	}
	p.dispatch()
}

func (r *rail) comeUp(l *lane) {
	r.idle, r.route, r.aliveAt = append(r.idle, l), l.route, time.Now()
	if r.failure != nil {
		r.path.logged.Store(false)
		r.log(slog.LevelInfo, "a rail works again")
	}
	if r.failure != nil || r.upSince.IsZero() {
		r.upSince, r.rate = r.aliveAt, 0
	}
	r.state, r.failure, r.growAt = up, nil, time.Time{}
}

func (r *rail) fail(err error) {
	p, wasUp, first := r.path, r.failure == nil && !r.upSince.IsZero(), r.failure == nil
	if wasUp && time.Since(r.upSince) > maxBackoff {
		r.backoff = 0
	}
	r.backoff = min(max(2*r.backoff, minBackoff), maxBackoff)
	r.state, r.failure = down, err
	if p.peer.Err() == nil {
		unavailable, definite := errors.AsType[*transport.Unavailable](err)
		r.failure = &PathError{Transport: p.transport, Absent: definite && unavailable.Absent, Err: err}
		switch {
		case definite && unavailable.Absent:
			r.backoff = maxBackoff
		case wasUp:
			p.peer.engine.stats.railFailures.Add(1)
			r.log(slog.LevelWarn, "a rail is down", "reason", err.Error())
			r.abandonLoans(err)
		case first && len(p.rails) > 1:
			r.log(slog.LevelInfo, "a rail is not in use", "reason", err.Error())
		}
	}
	r.log(slog.LevelDebug, "a probe failed", "reason", err.Error(), "backoff", r.backoff)
	// The jitter keeps a fleet from probing a mended switch all at once.
	r.retryAt = time.Now().Add(r.backoff/2 + rand.N(r.backoff/2))
	if wasUp && p.fabric != nil && !p.peer.engine.config.RDMA.ResetOnFailure {
		r.retryAt = time.Now().Add(never)
	}
}

// abandonLoans stops the payloads that wait on a fabric's dead rail, which may
// never fail by themselves. Their callers then try elsewhere.
func (r *rail) abandonLoans(reason error) {
	for l := range r.busy {
		if l.loan.bytes > 0 && r.path.fabric != nil {
			l.pipe.Cancel(fmt.Errorf("%w: %w", errRailDown, reason))
			r.path.peer.tasks.spawn(func() { l.pipe.Abort(errRailDown) })
		}
	}
}

func (r *rail) takeIdle() (idle []*lane) {
	idle, r.idle = r.idle, nil
	return idle
}

func (r *rail) log(level slog.Level, message string, more ...any) {
	if r.plan != nil {
		more = append([]any{"local", r.route.Local, "remote", r.route.Remote}, more...)
	}
	r.path.peer.log(level, message, append([]any{"transport", r.path.transport}, more...)...)
}

func closeLanes(lanes []*lane) {
	for _, l := range lanes {
		l.close()
	}
}
