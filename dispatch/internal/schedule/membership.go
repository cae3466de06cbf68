package schedule

import (
	"slices"
	"time"
)

// A Kind says what a Message means.
type Kind uint8

// What a member says to its tracker, and from Grant on what it is told.
const (
	// Alive: the member has the hashes of the first N units.
	Alive Kind = iota
	// Ready: the same, and it can take one more grant.
	Ready
	// Done: the grant of Unit is over. N is 1 if the source sent it.
	Done
	// Taken: the member can relay N units from Unit on, so they need no grant.
	Taken
	// Refuse: the member numbered N is of no use to this one.
	Refuse
	// WantTurn: the ring does not feed the member.
	WantTurn
	// EndTurn gives back a Turn.
	EndTurn

	// Grant: fetch Unit from the source, on behalf of all.
	Grant
	// Turn: fetch anything from the source, for a while.
	Turn
)

// A Message passes between a Board and a Tracker.
type Message struct {
	Kind Kind
	Unit Unit
	N    int32
}

const (
	// A member is underfed if, for the length of a meal, the ring gave it less than one
	// part in underfedFactor of what the source would have.
	underfedFactor = 4
	minMeal        = 500 * time.Millisecond
	// backlogFactor times its workers is how many offers a member may have waiting,
	// and still ask for grants. That keeps the source's bytes away from a member that is
	// slow or late, and the source from running far ahead of the ring.
	backlogFactor = 4
	// newsInterval spaces out the news that more hashes have come.
	newsInterval = 250 * time.Millisecond
)

type standing uint8

const (
	_ standing = iota // alone
	// unasked has not needed a byte yet. A pull that is up to date never joins.
	unasked
	joining
	joined
)

// membership is a board's part in a ring.
type membership struct {
	standing standing
	tell     func(Message)
	followed bool
	// unreported means that there may be units here that the tracker never granted.
	unreported bool

	credits  int    // Ready that no Grant has answered
	grants   []Unit // that no job has taken
	granted  int    // jobs
	toldOf   int    // units whose hashes have come
	toldAt   time.Duration
	underfed bool
	turn     turn
	meal     meal
}

type turn uint8

const (
	noTurn turn = iota
	wanted
	// trial is a turn of one fetch, for a member that does not know the source's speed.
	trial
	tried
	full
)

// A meal is the period over which a member judges the ring.
type meal struct {
	began time.Duration
	known int // at its start
	units int
}

// Defer ends a tentative job whose unit must be fetched. It reports whether the
// job is the first such, in which case Joined or Left must follow.
func (b *Board) Defer(job Job) (first bool) {
	b.Fail(job)
	if first = b.standing == unasked; first {
		b.standing = joining
	}
	return first
}

// Joined starts a conversation with a tracker. tell must not block or use the board.
func (b *Board) Joined(tell func(Message), now time.Duration) {
	b.Left()
	b.standing, b.tell, b.unreported, b.meal = joined, tell, true, meal{began: now, known: len(b.states)}
}

// Left leaves the board to use its sources as it likes.
func (b *Board) Left() {
	b.membership = membership{followed: b.followed, granted: b.granted}
}

// SetFollowed says whether any member fetches from this one. If none does, a grant would be wasted here.
func (b *Board) SetFollowed(followed bool) { b.followed = followed }

// Hear takes a message from the tracker, whose unit is below the total.
func (b *Board) Hear(m Message, now time.Duration) {
	switch {
	case m.Kind == Grant:
		b.credits, b.grants = max(b.credits-1, 0), append(b.grants, m.Unit)
	case !b.underfed:
		b.endTurn()
	case b.sourceTime == 0:
		b.turn = trial
	default:
		b.turn, b.meal = full, meal{began: now, known: len(b.states)}
	}
}

func (b *Board) say(m Message) {
	if b.standing == joined {
		b.tell(m)
	}
}

func (b *Board) showLife() {
	b.toldOf = len(b.states)
	b.say(Message{Kind: Alive, N: int32(b.toldOf)})
}

func (b *Board) endTurn() {
	b.turn = noTurn
	b.say(Message{Kind: EndTurn})
}

func (b *Board) mayUseSource() bool {
	return b.standing < joining || b.standing == joined && (len(b.relays) == 0 || b.turn == trial || b.turn == full)
}

func (b *Board) noteUngranted() {
	if b.unreported = true; b.turn == trial {
		b.turn = tried
	}
}

// nextGrant passes over what is here or on its way, and waits for hashes that have not come.
func (b *Board) nextGrant() (Unit, bool) {
	for i := 0; i < len(b.grants); {
		unit := b.grants[i]
		if int(unit) >= len(b.states) {
			i++
			continue
		}
		b.grants = slices.Delete(b.grants, i, i+1)
		if b.states[unit] < begun || b.states[unit] == begun && b.flights[b.flight(unit)].jobs == 0 {
			b.granted++
			return unit, true
		}
		b.say(Message{Kind: Done, Unit: unit})
	}
	return 0, false
}

func (b *Board) endGrant(unit Unit, fetched bool) {
	b.granted--
	done := Message{Kind: Done, Unit: unit}
	if fetched {
		done.N = 1
	}
	b.say(done)
}

// Review tells the tracker what it should know. It must follow each round of Take,
// and be called some dozens of times a second until the board is complete.
func (b *Board) Review(now time.Duration) {
	if b.standing != joined {
		return
	}
	if b.followed && b.unreported && b.turn <= wanted && (len(b.relays) > 0 || b.Complete()) {
		b.reportTaken()
	}
	if b.Complete() {
		for _, unit := range b.grants {
			b.say(Message{Kind: Done, Unit: unit})
		}
		if b.grants, b.underfed = nil, false; b.turn > wanted {
			b.endTurn()
		}
		return
	}
	hungry := b.followed && len(b.relays) > 0 && b.offered < backlogFactor*b.workers
	for ; hungry && b.credits+len(b.grants)+b.granted < b.share(); b.credits++ {
		b.toldOf = len(b.states)
		b.say(Message{Kind: Ready, N: int32(b.toldOf)})
	}
	if b.toldOf < len(b.states) && now-b.toldAt >= newsInterval {
		b.toldAt = now
		b.showLife()
	}
	b.judge(now)
}

func (b *Board) reportTaken() {
	b.unreported = false
	var waiting bitset
	for _, f := range b.flights {
		if f.jobs == 0 {
			waiting.set(f.unit)
		}
	}
	start := Unit(0)
	for unit := range Unit(len(b.states) + 1) {
		if int(unit) == len(b.states) || b.states[unit] < begun || waiting.get(unit) {
			if unit > start {
				b.say(Message{Taken, start, unit - start})
			}
			start = unit + 1
		}
	}
}

// judge is the remedy for all that grants leave undone: units that left with
// their only holder, and relays that are all frozen, slow or out of reach.
func (b *Board) judge(now time.Duration) {
	elapsed := now - b.meal.began
	if b.turn == tried && b.sourceTime != 0 {
		b.underfed = false
		b.endTurn()
	}
	if elapsed < max(minMeal, overdueFactor*b.anyTime.or(0)) {
		return
	}
	b.underfed = len(b.relays) > 0 && len(b.held) < b.meal.known && time.Duration(underfedFactor*b.meal.units)*b.sourceTime.or(0) < elapsed
	if b.meal = (meal{began: now, known: len(b.states)}); b.turn > wanted {
		b.endTurn()
	}
	if b.underfed && b.turn == noTurn {
		b.turn = wanted
		b.say(Message{Kind: WantTurn})
	}
}

// Linger returns how long a member that took this long may stay for its followers.
func Linger(took time.Duration) time.Duration { return min(max(took/8, time.Second), 10*time.Second) }
