// Package schedule decides who fetches what from whom. It does no I/O, starts no
// goroutine and reads no clock, so a simulation can drive it as the pipeline does.
//
// A Board is one puller's view: which units it lacks, and who has them. A Tracker
// is a source's view of the pullers that relay to each other.
package schedule

import (
	"math/rand/v2"
	"slices"
	"time"
)

// A Unit is what one fetch moves. Units are numbered from 0, alike by all who
// pull the same thing.
type Unit = int32

const (
	// A fetch that has taken overdueFactor times as long as another supplier
	// usually does, and at least minOverdue, is given to that one too.
	overdueFactor = 3
	minOverdue    = 100 * time.Millisecond
	// disorder is how many of a relay's oldest offers a pick is made among. Its
	// followers then take different units, and can trade them, while files are
	// still written about in order.
	disorder = 64
	// In a ring, a supplier whose fetches take crowdedTime has only minShare under way. More
	// would just queue on a full link, ahead of grants that others are waiting for.
	crowdedTime = 150 * time.Millisecond
	minShare    = 2
)

type state uint8

const (
	missing state = iota
	offered       // by a relay
	begun
	claimed // by the fetch that ended first
	held
)

// A Supplier is a source, which has every unit, or a relay, which has what it offered.
type Supplier struct {
	relay    bool
	busy     int
	typical  average
	quickest time.Duration
	has      bitset
	offers   []Unit // oldest first; some have been begun since
}

func (s *Supplier) note(took time.Duration) {
	if s.typical.add(took); s.relay && (s.quickest == 0 || took < s.quickest) {
		s.quickest = took
	}
}

// isCrowded tells a full link to a relay from a long one by the quickest fetch. That is
// not kept for a source, where even the quickest may have waited behind others' grants.
func (s *Supplier) isCrowded() bool {
	return s.busy >= minShare && s.typical.or(crowdedTime) >= max(crowdedTime, 3*s.quickest/2)
}

// A Job is one attempt at a unit.
type Job struct {
	Unit Unit
	// Tentative means that the unit may be looked for in the sink, but not fetched: see Defer.
	Tentative bool

	from    *Supplier
	began   time.Duration
	granted bool
	strand  *strand
}

// A flight is a unit that is begun. With no jobs it waits for another supplier.
type flight struct {
	unit   Unit
	jobs   int
	latest Job
}

// A Board is not safe for concurrent use. Times count from any fixed moment.
type Board struct {
	total, workers int
	random         *rand.Rand
	pace           time.Duration

	states  []state // of the units whose hashes have come
	held    []Unit  // in the order in which they came to be
	offered int
	flights []flight
	strands strands
	relays  []*Supplier
	// sourceTime is for each unit that a source sends, and anyTime for one fetch from anyone.
	sourceTime, anyTime average

	membership
}

// NewBoard returns a board for total units, of which about workers move at once.
// With inRing, nothing is fetched before the tracker has answered.
func NewBoard(total, workers int, inRing bool, seed uint64) *Board {
	b := &Board{total: total, workers: workers, random: rand.New(rand.NewPCG(seed, 0))}
	if inRing {
		b.standing = unasked
	}
	return b
}

// SetPace says that fetches start at most once in so long, so that those which wait
// for that are not taken for overdue.
func (b *Board) SetPace(pace time.Duration) { b.pace = pace }

// Add makes the next unit available. Units with the same key are best written by one worker.
func (b *Board) Add(key int32) {
	unit := Unit(len(b.states))
	b.states = append(b.states, missing)
	b.strands.add(key, unit)
	for _, s := range b.relays {
		if s.has.get(unit) {
			b.Offer(s, unit)
		}
	}
	if len(b.states) == b.total {
		b.showLife()
	}
}

// NewSource returns a supplier that has every unit.
func (b *Board) NewSource() *Supplier { return new(Supplier) }

// NewRelay returns a supplier that has nothing yet.
func (b *Board) NewRelay() *Supplier {
	s := &Supplier{relay: true}
	b.relays = append(b.relays, s)
	return s
}

// Offer notes that a relay has a unit, which must be below the total.
func (b *Board) Offer(s *Supplier, unit Unit) {
	if s.has.set(unit); int(unit) >= len(b.states) || b.states[unit] > offered {
		return
	}
	if s.offers = append(s.offers, unit); b.states[unit] == missing {
		b.states[unit] = offered
		b.offered++
	}
}

// Drop forgets a supplier. Its jobs must still be ended, and it must take no more.
func (b *Board) Drop(s *Supplier) {
	b.relays = slices.DeleteFunc(b.relays, func(other *Supplier) bool { return other == s })
	for _, unit := range s.offers {
		if b.states[unit] == offered && !slices.ContainsFunc(b.relays, func(other *Supplier) bool { return other.has.get(unit) }) {
			b.states[unit] = missing
			b.offered--
		}
	}
	s.offers = nil
}

// share is how many fetches one relay may have under way.
func (b *Board) share() int { return max(minShare, b.workers/max(len(b.relays), 1)) }

// Take returns the next job for a supplier that has a worker to spare, if there is one.
func (b *Board) Take(s *Supplier, now time.Duration) (_ Job, ok bool) {
	job := Job{from: s, began: now}
	if s.relay {
		if s.busy >= b.share() || s.isCrowded() {
			return job, false
		}
		if job.Unit, ok = b.forsaken(s, now); !ok {
			job.Unit, ok = b.pickOffer(s)
		}
	} else if job.Unit, ok = b.nextGrant(); ok {
		job.granted = true
	} else if b.mayUseSource() && (len(b.relays) == 0 || !s.isCrowded()) {
		if job.Unit, ok = b.forsaken(s, now); !ok {
			job.Unit, job.strand = b.strands.take(func(unit Unit) bool { return b.states[unit] < begun })
			ok = job.strand != nil
		}
		if job.Tentative = b.standing == unasked; ok {
			b.noteUngranted()
		}
	}
	if ok {
		b.begin(job)
	}
	return job, ok
}

// forsaken finds a unit of s whose fetches have failed or are overdue. So a
// supplier that is dead, frozen or slow is bypassed with no verdict on it.
func (b *Board) forsaken(s *Supplier, now time.Duration) (Unit, bool) {
	usual := s.typical.or(b.anyTime.or(0))
	patience := max(overdueFactor*usual, minOverdue+time.Duration(len(b.flights))*b.pace)
	for i := range b.flights {
		f := &b.flights[i]
		overdue := usual > 0 && f.latest.from != s && now-f.latest.began > patience
		if (f.jobs == 0 || overdue) && (!s.relay || s.has.get(f.unit)) {
			return f.unit, true
		}
	}
	return 0, false
}

func (b *Board) pickOffer(s *Supplier) (Unit, bool) {
	for len(s.offers) > 0 {
		at := b.random.IntN(min(len(s.offers), disorder))
		unit := s.offers[at]
		s.offers[at], s.offers = s.offers[0], s.offers[1:]
		if b.states[unit] < begun {
			return unit, true
		}
	}
	return 0, false
}

func (b *Board) flight(unit Unit) int {
	for i := range b.flights {
		if b.flights[i].unit == unit {
			return i
		}
	}
	return -1
}

func (b *Board) begin(job Job) {
	job.from.busy++
	if b.states[job.Unit] == begun {
		f := &b.flights[b.flight(job.Unit)]
		f.jobs, f.latest = f.jobs+1, job
		return
	}
	if b.states[job.Unit] == offered {
		b.offered--
	}
	b.states[job.Unit] = begun
	b.flights = append(b.flights, flight{job.Unit, 1, job})
}

// Claim ends a job that has its bytes, and reports whether it is the first. If so,
// Hold must follow. fetched is false if the sink had the bytes already.
func (b *Board) Claim(job Job, fetched bool, now time.Duration) (first bool) {
	first = b.states[job.Unit] == begun
	if first {
		at := b.flight(job.Unit)
		b.states[job.Unit], b.flights = claimed, slices.Delete(b.flights, at, at+1)
		if job.from.relay || job.granted || !fetched {
			b.meal.units++
		}
	}
	if took := now - job.began; fetched {
		if job.from.note(took); first {
			b.anyTime.add(took)
		}
		if !job.from.relay {
			b.sourceTime.add(took / time.Duration(job.from.busy))
		}
	}
	if b.end(job, fetched); !first {
		job.strand.leave()
	}
	return first
}

// Fail ends a job and leaves its unit to others.
func (b *Board) Fail(job Job) {
	if b.states[job.Unit] == begun {
		b.flights[b.flight(job.Unit)].jobs--
	}
	b.end(job, false)
	job.strand.leave()
}

func (b *Board) end(job Job, fetched bool) {
	if job.from.busy--; job.granted {
		b.endGrant(job.Unit, fetched)
	}
}

// Hold notes that the unit of a job that was first is in the sink.
func (b *Board) Hold(job Job) {
	job.strand.leave()
	b.states[job.Unit], b.held = held, append(b.held, job.Unit)
}

// Held returns the units that are in the sink. Later calls only append to the result.
func (b *Board) Held() []Unit { return b.held }

// Holds reports whether a unit is in the sink.
func (b *Board) Holds(unit Unit) bool { return int(unit) < len(b.states) && b.states[unit] == held }

// Complete reports whether all units are.
func (b *Board) Complete() bool { return len(b.held) == b.total }
