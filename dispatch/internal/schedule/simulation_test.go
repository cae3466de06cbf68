package schedule_test

import (
	"container/heap"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/headrace/headrace/dispatch/internal/schedule"
)

const unitBytes = 1 << 20

// A network says what things cost. Each machine has a link of its own, which carries
// one unit after another in each direction.
type network struct {
	bitsPerSecond float64
	message       time.Duration // one way, with the software at both ends
	connect       time.Duration // from being assigned an upstream to its first offer
	work          time.Duration // to read, or to write, one unit and hash it
	workers       int
}

// A machine is what a scenario says of one puller.
type machine struct {
	start            time.Duration
	slowdown         float64
	dies, freezes    time.Duration // 0 for never
	unreachable      bool          // dialling it fails, but only after a while
	whole, staysLong bool
}

type event struct {
	at, order time.Duration
	run       func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e *events) Push(any)     {}
func (e *events) Pop() any     { return nil }
func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].order < e[j].order
}

type port struct {
	perUnit               time.Duration
	sendFree, receiveFree time.Duration
}

// A world runs real boards and a real tracker.
type world struct {
	network
	now      time.Duration
	queue    events
	made     time.Duration
	tracker  *schedule.Tracker
	source   port
	pullers  []*puller
	byMember map[*schedule.Member]*puller
	waiting  int

	sourceUnits, messages int
}

type puller struct {
	machine
	port
	*world
	board     *schedule.Board
	member    *schedule.Member
	origin    *link
	upstreams []*link
	followers []*link
	gone      bool
	finished  time.Duration
}

// A link carries units from a relay, or if that is nil from the source.
type link struct {
	from, to *puller
	supplier *schedule.Supplier
	busy     int
	dropped  bool
}

func (w *world) after(d time.Duration, run func()) {
	w.made++
	w.queue = append(w.queue, event{w.now + d, w.made, run})
	heap.Fix(&w.queue, len(w.queue)-1)
}

// simulate returns once every healthy puller is done, or after limit.
func simulate(n network, units int, machines []machine, seed uint64, limit time.Duration) *world {
	perUnit := time.Duration(8 * unitBytes / n.bitsPerSecond * float64(time.Second))
	w := &world{network: n, tracker: schedule.NewTracker(int32(units), seed), source: port{perUnit: perUnit}, byMember: map[*schedule.Member]*puller{}}
	random := rand.New(rand.NewPCG(seed, 2))
	for i, m := range machines {
		p := &puller{machine: m, world: w, port: port{perUnit: time.Duration(float64(perUnit) * max(m.slowdown, 1))}}
		p.board = schedule.NewBoard(units, n.workers, false, random.Uint64())
		p.origin = &link{to: p, supplier: p.board.NewSource()}
		for range units {
			if p.board.Add(0); m.whole {
				job, _ := p.board.Take(p.origin.supplier, 0)
				p.board.Claim(job, false, 0)
				p.board.Hold(job)
			}
		}
		if w.pullers = append(w.pullers, p); p.counts() {
			w.waiting++
		}
		w.after(m.start+n.message, func() { p.join(fmt.Sprintf("%05d", i)) })
	}
	var tick func()
	tick = func() {
		w.tracker.Tick(w.now)
		w.after(50*time.Millisecond, tick)
	}
	for tick(); w.waiting > 0 && w.now < limit; {
		next, last := w.queue[0], len(w.queue)-1
		w.queue[0], w.queue = w.queue[last], w.queue[:last]
		if last > 0 {
			heap.Fix(&w.queue, 0)
		}
		w.now = next.at
		next.run()
	}
	return w
}

func (m machine) counts() bool { return m.dies == 0 && m.freezes == 0 && m.slowdown == 0 && !m.whole }

// later runs a step of a puller that is still there, and then what the pipeline does after any change.
func (p *puller) later(d time.Duration, step func()) {
	p.after(d, func() {
		if !p.gone {
			step()
			p.dispatch()
		}
	})
}

func (p *puller) join(address string) {
	joined := false
	p.member = &schedule.Member{Address: address}
	p.member.Tell = func(m schedule.Message) {
		p.messages++
		p.later(p.message, func() { p.board.Hear(m, p.now) })
	}
	p.member.Assign = func(members []*schedule.Member) {
		p.messages++
		p.later(p.message, func() {
			if p.follow(members); !joined {
				joined = true
				p.board.Joined(p.tell, p.now)
				p.every(25*time.Millisecond, func() {})
				p.every(time.Second, func() { p.tell(schedule.Message{}) })
			}
		})
	}
	p.byMember[p.member] = p
	p.tracker.Join(p.member)
	if p.dies > 0 {
		p.after(p.dies, p.leave)
	}
	if p.freezes > 0 {
		p.after(p.freezes, func() { p.gone = true })
		p.after(p.freezes+5*time.Second, func() { p.tracker.Leave(p.member, p.now) })
	}
}

func (p *puller) every(d time.Duration, step func()) {
	p.later(d, func() {
		step()
		p.every(d, step)
	})
}

func (p *puller) tell(m schedule.Message) {
	p.messages++
	p.after(p.message, func() {
		if !p.gone {
			p.tracker.Hear(p.member, m, p.now)
		}
	})
}

func (p *puller) leave() {
	if !p.gone {
		p.gone = true
		p.follow(nil)
		p.tracker.Leave(p.member, p.now)
	}
}

func (p *puller) follow(members []*schedule.Member) {
	if p.board.Complete() {
		members = nil
	}
	for _, m := range members {
		from := p.byMember[m]
		if slices.ContainsFunc(p.upstreams, func(l *link) bool { return l.from == from }) {
			continue
		}
		l := &link{from: from, to: p, supplier: p.board.NewRelay()}
		if p.upstreams = append(p.upstreams, l); from.unreachable {
			p.later(5*time.Second, func() { p.tell(schedule.Message{Kind: schedule.Refuse, N: m.Number()}) })
			continue
		}
		from.later(p.connect, func() {
			if !l.dropped {
				from.followers = append(from.followers, l)
				from.board.SetFollowed(true)
				from.announce([]*link{l}, from.board.Held())
			}
		})
	}
	p.upstreams = slices.DeleteFunc(p.upstreams, func(l *link) bool {
		if l.dropped = !slices.Contains(members, l.from.member); l.dropped {
			p.board.Drop(l.supplier)
			l.from.followers = slices.DeleteFunc(slices.Clone(l.from.followers), func(other *link) bool { return other == l })
			l.from.board.SetFollowed(len(l.from.followers) > 0)
		}
		return l.dropped
	})
}

func (p *puller) announce(to []*link, units []schedule.Unit) {
	p.after(p.message, func() {
		for _, l := range to {
			if !l.dropped && !l.to.gone {
				for _, unit := range units {
					l.to.board.Offer(l.supplier, unit)
				}
				l.to.feed(l)
			}
		}
	})
}

func (p *puller) dispatch() {
	p.feed(p.origin)
	for _, l := range p.upstreams {
		p.feed(l)
	}
	p.board.Review(p.now)
}

func (p *puller) feed(l *link) {
	workers, sender, asking := p.workers, &p.source, p.message
	if l.from != nil { // a relay is asked, fills its window, answers, and is read
		workers, sender, asking = min(workers, 8), &l.from.port, 3*p.message+p.work
	}
	for ; l.busy < workers; l.busy++ {
		job, ok := p.board.Take(l.supplier, p.now)
		if !ok {
			return
		}
		p.after(asking, func() {
			if l.from == nil {
				p.sourceUnits++
			} else if l.from.gone {
				if l.from.freezes == 0 {
					p.later(p.message, func() { p.board.Fail(job) })
				}
				return
			}
			start := max(p.now, sender.sendFree)
			sender.sendFree = start + sender.perUnit
			// The receiving link is busy for its own time, which ends no sooner than the last byte is sent.
			p.after(sender.sendFree-min(sender.perUnit, p.perUnit)-p.now, func() {
				p.receiveFree = max(p.now, p.receiveFree) + p.perUnit
				p.later(p.receiveFree+p.message-p.now, func() { p.receive(l, job) })
			})
		})
	}
}

func (p *puller) receive(l *link, job schedule.Job) {
	if !p.board.Claim(job, true, p.now) {
		l.busy--
		return
	}
	p.later(p.work, func() {
		l.busy--
		p.board.Hold(job)
		held := p.board.Held()
		p.announce(p.followers, held[len(held)-1:])
		if !p.board.Complete() {
			return
		}
		if p.finished = p.now - p.start; p.counts() {
			p.waiting--
		}
		if p.follow(nil); !p.staysLong {
			p.after(schedule.Linger(p.finished), p.leave)
		}
	})
}

// slowest returns the longest that a healthy puller took.
func (w *world) slowest() (longest time.Duration) {
	for _, p := range w.pullers {
		if p.counts() && p.finished == 0 {
			return w.now
		} else if p.counts() {
			longest = max(longest, p.finished)
		}
	}
	return longest
}
