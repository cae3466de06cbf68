package schedule

import (
	"math/rand/v2"
	"slices"
	"time"
)

const (
	// Between minGrants and maxGrants are under way: as many as it takes to double the time of one.
	minGrants = 8
	maxGrants = 128
	// cursors is how many places of the tree are granted at once, so that members write several files.
	cursors = 8
	// minGrantLife is the least time after which a grant is given again.
	minGrantLife = 250 * time.Millisecond
	// unfairness is how many times quicker than others a member's grants may be by chance.
	unfairness = 2
	// turnWait is how long after one turn began the next does, whatever is under way.
	turnWait = 3 * minMeal / 2
)

// A Member is a puller, as its tracker knows it.
type Member struct {
	// Address is where it relays, or empty if it does not.
	Address string
	// Tell and Assign must not block or use the tracker. Assign gives the members to fetch from.
	Tell   func(Message)
	Assign func([]*Member)

	number    int32
	places    [rings]uint64
	upstreams []*Member
	refused   []*Member
	credits   int
	overdue   int     // grants; while it has any, it is given no other
	typical   average // of its grants
	wantsTurn bool
}

// Number is unique among the members that its tracker has had.
func (m *Member) Number() int32 { return m.number }

type grant struct {
	unit    Unit
	to      *Member
	began   time.Duration
	expired bool
}

// A Tracker hands each unit to one member, and tells each member whom to fetch the
// rest from. It hears nothing of what members relay, so its work grows with the
// units and with the members, not with their product. It is not safe for concurrent use.
type Tracker struct {
	random  *rand.Rand
	members map[int32]*Member
	joins   int32
	rings   [rings][]*Member

	total, known Unit
	taken        bitset
	cursors      [cursors]Unit
	nextCursor   int
	returned     []Unit

	ready    []*Member // who have credits and no overdue grant, in turn
	grants   []grant
	live     int // grants that have not expired
	limit    int
	quickest time.Duration
	// typical follows the quicker members, so that the others' grants are overdue.
	typical average

	turn      *Member
	turnBegan time.Duration
	underfed  []*Member
}

// NewTracker returns a tracker of total units.
func NewTracker(total Unit, seed uint64) *Tracker {
	t := &Tracker{random: rand.New(rand.NewPCG(seed, 1)), members: map[int32]*Member{}, total: total, limit: minGrants}
	for i := range t.cursors {
		t.cursors[i] = t.cursorStart(i)
	}
	return t
}

func (t *Tracker) cursorStart(i int) Unit { return Unit(int64(t.total) * int64(i) / cursors) }

// Size returns the number of members.
func (t *Tracker) Size() int { return len(t.members) }

// Join calls the member's Assign, even if it has no upstreams.
func (t *Tracker) Join(m *Member) {
	t.joins++
	m.number, t.members[t.joins] = t.joins, m
	t.enterRings(m)
	if t.reassign(); len(m.upstreams) == 0 {
		m.Assign(nil)
	}
}

// Leave closes the rings behind a member.
func (t *Tracker) Leave(m *Member, now time.Duration) {
	delete(t.members, m.number)
	isIt := func(other *Member) bool { return other == m }
	for i := range t.rings {
		t.rings[i] = slices.DeleteFunc(t.rings[i], isIt)
	}
	for _, other := range t.members {
		other.refused = slices.DeleteFunc(other.refused, isIt)
	}
	t.ready, t.underfed = slices.DeleteFunc(t.ready, isIt), slices.DeleteFunc(t.underfed, isIt)
	for i := range t.grants {
		if t.grants[i].to == m {
			t.expire(&t.grants[i])
		}
	}
	t.grants = slices.DeleteFunc(t.grants, func(g grant) bool { return g.to == m })
	if t.turn == m {
		t.turn = nil
	}
	t.reassign()
	t.hand(now)
}

// Hear takes a member's message, whatever its numbers are.
func (t *Tracker) Hear(from *Member, m Message, now time.Duration) {
	switch m.Kind {
	case Alive, Ready:
		if t.known = max(t.known, min(m.N, t.total)); m.Kind == Ready && from.credits < maxGrants {
			if from.credits++; from.credits == 1 && from.overdue == 0 {
				t.ready = append(t.ready, from)
			}
		}
	case Done:
		t.finish(from, m, now)
	case Taken:
		for unit := max(m.Unit, 0); unit < t.total && unit-m.Unit < m.N; unit++ {
			t.taken.set(unit)
		}
	case Refuse:
		if other := t.members[m.N]; slices.Contains(from.upstreams, other) {
			from.refused = append(from.refused, other)
			t.reassign()
		}
	case WantTurn:
		if !from.wantsTurn {
			from.wantsTurn, t.underfed = true, append(t.underfed, from)
		}
	case EndTurn:
		if t.turn == from {
			t.turn = nil
		}
	}
	t.hand(now)
}

func (t *Tracker) finish(from *Member, done Message, now time.Duration) {
	at := slices.IndexFunc(t.grants, func(g grant) bool { return g.unit == done.Unit && g.to == from })
	if at < 0 {
		return
	}
	g := t.grants[at]
	if t.grants = slices.Delete(t.grants, at, at+1); g.expired {
		t.returned = slices.DeleteFunc(t.returned, func(unit Unit) bool { return unit == g.unit })
		if from.overdue--; from.overdue == 0 && from.credits > 0 {
			t.ready = append(t.ready, from)
		}
	} else {
		t.live--
	}
	if done.N == 0 {
		return
	}
	took := now - g.began
	from.typical.add(took)
	t.typical.add(took)
	t.typical = min(t.typical, unfairness*max(from.typical, average(took)))
	if t.quickest == 0 || took < t.quickest {
		t.quickest = took
	}
	if took < 2*t.quickest {
		t.limit = min(t.limit+1, maxGrants)
	} else {
		t.limit = max(t.limit-1, minGrants)
	}
}

// Tick gives overdue grants to others. It should be called some times a second.
func (t *Tracker) Tick(now time.Duration) {
	for i := range t.grants {
		if t.typical != 0 && now-t.grants[i].began > max(minGrantLife, overdueFactor*t.typical.or(0)) {
			t.expire(&t.grants[i])
		}
	}
	t.hand(now)
}

func (t *Tracker) expire(g *grant) {
	if !g.expired {
		g.expired, t.live, t.returned = true, t.live-1, append(t.returned, g.unit)
		g.to.overdue++
		t.ready = slices.DeleteFunc(t.ready, func(m *Member) bool { return m == g.to })
	}
}

// hand gives out grants and, once the source has nothing else to do, a turn. That is not
// waited for long, since what keeps the source busy may be a slow member.
func (t *Tracker) hand(now time.Duration) {
	for t.live < t.limit && len(t.ready) > 0 {
		unit, ok := t.nextUnit()
		if !ok {
			break
		}
		to := t.ready[0]
		if t.ready, to.credits = t.ready[1:], to.credits-1; to.credits > 0 {
			t.ready = append(t.ready, to)
		}
		t.grants, t.live = append(t.grants, grant{unit: unit, to: to, began: now}), t.live+1
		to.Tell(Message{Kind: Grant, Unit: unit})
	}
	if len(t.underfed) > 0 && (t.live == 0 && t.turn == nil || now-t.turnBegan > turnWait) {
		t.turn, t.turnBegan, t.underfed = t.underfed[0], now, t.underfed[1:]
		t.turn.wantsTurn = false
		t.turn.Tell(Message{Kind: Turn})
	}
}

func (t *Tracker) nextUnit() (unit Unit, ok bool) {
	if len(t.returned) > 0 {
		unit, t.returned = t.returned[0], t.returned[1:]
		return unit, true
	}
	for range cursors {
		i := t.nextCursor
		t.nextCursor = (i + 1) % cursors
		for end := min(t.cursorStart(i+1), t.known); t.cursors[i] < end; t.cursors[i]++ {
			if unit = t.cursors[i]; !t.taken.get(unit) {
				t.taken.set(unit)
				return unit, true
			}
		}
	}
	return 0, false
}

// IsBusy reports whether Tick has anything to look at.
func (t *Tracker) IsBusy() bool { return t.live > 0 || len(t.underfed) > 0 }
