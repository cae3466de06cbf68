package ring

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/schedule"
)

const (
	tickInterval = 50 * time.Millisecond
	// maxMembers is how many pullers a source introduces at once. Others pull from it directly.
	maxMembers = 2048
)

// A Tracker introduces the pullers of a source to each other.
type Tracker struct {
	stop    context.CancelFunc
	running sync.WaitGroup
	began   time.Time

	mu      sync.Mutex
	rings   map[subject]*ring
	members int
}

// A subject is what the members of one ring pull.
type subject struct {
	fingerprint string
	total       int64
}

type ring struct {
	*schedule.Tracker
	contacts map[*schedule.Member]contact
	// While there are grants or turns, overdue ones are looked for. An idle ring costs nothing.
	ticker  *time.Timer
	ticking bool
}

// Track answers members until Close.
func Track(engine *headrace.Engine) (*Tracker, error) {
	listener, err := engine.ListenStream(trackerStream)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	t := &Tracker{stop: stop, began: time.Now(), rings: map[subject]*ring{}}
	serveStreams(ctx, listener, &t.running, func(stream *headrace.Stream) { t.answer(ctx, stream) })
	return t, nil
}

// Members returns how many pullers are in rings.
func (t *Tracker) Members() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.members
}

// Close dismisses all members.
func (t *Tracker) Close() {
	t.stop()
	t.running.Wait()
}

func (t *Tracker) answer(ctx context.Context, stream *headrace.Stream) {
	e, d := codec.NewChat(stream)
	a, out := decodeApplication(d), newOutbox()
	if d.Err() != nil {
		return
	}
	r, member := t.admit(a, out)
	if r == nil {
		return
	}
	defer t.dismiss(a, r, member)
	_ = converse(ctx, stream, func(ctx context.Context) error { return out.send(ctx, stream, e, nil) }, func(context.Context) error {
		for {
			_ = stream.SetReadDeadline(time.Now().Add(silence))
			n := decodeNote(d, a.total)
			if d.Err() != nil {
				return d.Err()
			}
			t.mu.Lock()
			r.Hear(member, n.Message, time.Since(t.began))
			r.keepTicking()
			t.mu.Unlock()
		}
	})
}

func (r *ring) keepTicking() {
	if !r.ticking && r.IsBusy() {
		r.ticking = true
		r.ticker.Reset(tickInterval)
	}
}

func (t *Tracker) admit(a application, out *outbox) (*ring, *schedule.Member) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.members == maxMembers {
		return nil, nil
	}
	r := t.rings[subject{a.fingerprint, a.total}]
	if r == nil {
		r = &ring{Tracker: schedule.NewTracker(schedule.Unit(a.total), rand.Uint64()), contacts: map[*schedule.Member]contact{}}
		r.ticker = time.AfterFunc(tickInterval, func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			r.Tick(time.Since(t.began))
			r.ticking = false
			r.keepTicking()
		})
		t.rings[subject{a.fingerprint, a.total}] = r
	}
	member := &schedule.Member{Address: a.address, Tell: out.tell, Assign: func(upstreams []*schedule.Member) {
		contacts := make([]contact, len(upstreams))
		for i, upstream := range upstreams {
			contacts[i] = r.contacts[upstream]
			contacts[i].number = upstream.Number()
		}
		out.put(assignment(contacts))
	}}
	r.contacts[member] = a.contact
	t.members++
	r.Join(member)
	return r, member
}

func (t *Tracker) dismiss(a application, r *ring, member *schedule.Member) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r.Leave(member, time.Since(t.began))
	delete(r.contacts, member)
	if t.members--; r.Size() == 0 {
		r.ticker.Stop()
		delete(t.rings, subject{a.fingerprint, a.total})
	}
}
