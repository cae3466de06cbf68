package group

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace"
)

func (all ranks) connect(t testing.TB) []error {
	return all.try(func(g *Group) error { return g.Update(t.Context(), g.Place()) })
}

func TestUpdateKeepsConnections(t *testing.T) {
	config := newConfig(3)
	all := join(t, config)
	all.checkRing(t, onHeap, 10)
	between := func() *connection { return all[0].connections.find(all[1].Engine().ID()) }
	before, gone := between(), all[2]

	all = append(all, newRank(t, config, 0))
	all.update(t)
	all.checkAllGather(t, onHeap, 10, false)
	_ = gone.Close()
	all = all.without(2)
	blamed(t, 2, ErrLeft, all.barrier(t)...)
	if s := all[0].Status()[2]; s.State != Left || !errors.Is(s.Err, ErrLeft) {
		t.Errorf("the rank that left is %+v", s)
	}
	all.do(t, func(g *Group) error { return g.Update(t.Context(), must(g.Without(2))) })
	all.checkBroadcast(t, onHeap, 2, 10)
	if between() != before || before.Err() != nil {
		t.Error("the connection between two ranks that stayed was not kept")
	}
	for rank, g := range all {
		if g.Rank() != rank || g.Size() != 3 || g.Epoch() != 3 {
			t.Errorf("rank %d is %+v in epoch %d", rank, g.Place(), g.Epoch())
		}
	}

	_ = all[0].Close()
	all[1:].do(t, func(g *Group) error { return g.Update(t.Context(), must(g.Without(0))) })
	all[1:].checkBroadcast(t, onHeap, 1, 10)
	if _, err := all[1].Without(0); !errors.Is(err, ErrInvalid) {
		t.Errorf("a rank went without itself: %v", err)
	}
}

// The rank of an error can be given to Without, whether or not the ranks have met.
func TestGoingOnAfterAFailedMeeting(t *testing.T) {
	all := newRanks(t, newConfig(4))
	if place := must(all[3].Without(1)); place.Rank != 2 || place.Size != 3 {
		t.Errorf("without a rank that never came: %+v", place)
	}
	all.update(t)
	survivors := ranks{all[0], all[3]}
	for _, g := range survivors {
		must(0, g.Prepare(must(g.Without(1))))
	}
	// That meeting misses its rank 1, which was rank 2.
	survivors.do(t, func(g *Group) error { return g.Prepare(must(g.Without(1))) })
	if size := survivors[0].Size(); size != 2 {
		t.Fatalf("%d ranks are left", size)
	}
	survivors.do(t, func(g *Group) error { return g.Connect(t.Context()) })
	survivors.checkBroadcast(t, onHeap, 1, 10)
}

func TestOldEpochWritesNothing(t *testing.T) {
	config := newConfig(3)
	checkFence(t, join(t, config), config)
}

// checkFence replaces the last rank, which then writes with what it had attached, as
// one would that has not heard the news.
func checkFence(t *testing.T, all ranks, config Config) {
	ctx, last := t.Context(), len(all)-1
	regions := all.share(t, "weights", 100)
	old, source := all[last], filled(all[last], onHeap, pattern(1, 100))
	if err := regions[last].Put(ctx, 0, source, whole(source)); err != nil {
		t.Fatal(err)
	}
	token := all[0].epoch().share("weights").export.Token()
	remote := must(must(old.Engine().Connect(ctx, all[0].Engine().Addr())).Attach(ctx, token))
	must(remote.Write(ctx, source, whole(source)))

	all = append(all.without(last), newRank(t, config, last))
	all.update(t)
	must(source.WriteAt(pattern(2, 100), 0))
	if _, err := remote.Write(ctx, source, whole(source)); !errors.Is(err, headrace.ErrExportClosed) {
		t.Errorf("a write from the old epoch gave %v", err)
	}
	blamed(t, 0, ErrLeft, regions[last].Put(ctx, 0, source, whole(source)))
	if err := same("the region", contents(regions[0].Region()), pattern(1, 100)); err != nil {
		t.Error(err)
	}

	// Nor can it take its old place at the next meeting.
	if err := all[0].Prepare(all[0].Place()); err != nil {
		t.Fatal(err)
	}
	blamed(t, last, ErrLeft, old.Update(ctx, old.Place()))
	all.update(t)
	all.checkBroadcast(t, onHeap, last, 10)
}

func TestReplacedRankZeroCannotLeadAgain(t *testing.T) {
	config := newConfig(2)
	all := join(t, config)
	old := all[0]
	all[0] = newRank(t, config, 0)
	all.update(t)
	must(0, all[1].Prepare(all[1].Place()))
	blamed(t, 0, ErrLeft, old.Update(t.Context(), old.Place()))
	must(0, errors.Join(all[0].Update(t.Context(), all[0].Place()), all[1].Connect(t.Context())))
	all.checkBroadcast(t, onHeap, 0, 10)
}

// A new rank 0 learns from the others who has been replaced, whichever comes first.
func TestReplacedRankIsRefusedByANewRankZero(t *testing.T) {
	config := newConfig(3)
	all := join(t, config)
	old := all[2]
	all[2] = newRank(t, config, 2)
	all.update(t)
	_ = all[0].Close()
	all[0] = newRank(t, config, 0)
	must(0, errors.Join(old.Prepare(old.Place()), all[0].Prepare(all[0].Place()), all[1].Prepare(all[1].Place())))
	blamed(t, 2, ErrLeft, old.Connect(t.Context()))
	must(0, errors.Join(all[2].Update(t.Context(), all[2].Place()), all[0].Connect(t.Context()), all[1].Connect(t.Context())))
	all.checkBroadcast(t, onHeap, 2, 10)
}

// It has taken the others for dead, so its epoch has the same number as theirs.
func TestRankThatWentOnAloneIsRefused(t *testing.T) {
	config := newConfig(2)
	all := join(t, config)
	old, place := all[1], all[1].Place()
	must(0, old.Update(t.Context(), must(old.Without(0))))
	all[1] = newRank(t, config, 1)
	all.update(t)
	must(0, all[0].Prepare(all[0].Place()))
	blamed(t, 1, ErrLeft, old.Update(t.Context(), place))
}

func TestMeetingWaitsForRankZeroAndForEveryRank(t *testing.T) {
	guests := func(ids ...string) (all []*guest) {
		for _, id := range ids {
			all = append(all, &guest{card: card{Rank: int(id[0] - '0'), Size: 3, member: member{ID: id}}})
		}
		return all
	}
	m := meeting{epoch: &epoch{card: guests("0")[0].card}}
	for _, c := range []struct {
		ids             []string
		impatient, want bool
	}{
		{[]string{"0", "1", "2"}, false, true},
		{[]string{"0", "1", "1b"}, false, false},
		{[]string{"0", "1"}, true, true},
		{[]string{"1"}, true, false},
		{[]string{"0b", "1", "2"}, false, false},
	} {
		if m.canEnd(guests(c.ids...), c.impatient) != c.want {
			t.Errorf("wrong for %+v", c)
		}
	}
}

func TestRankThatNeverJoins(t *testing.T) {
	t.Parallel()
	all := newRanks(t, newConfig(4))
	// Only rank 1's time runs out, once the others have met. They hear the same.
	for _, g := range []*Group{all[0], all[3]} {
		if err := g.Prepare(g.Place()); err != nil {
			t.Fatal(err)
		}
	}
	all[1].config.Timeout = 3 * time.Second
	errs := all.without(2).try(func(g *Group) error {
		if g == all[1] {
			return g.Update(t.Context(), g.Place())
		}
		return g.Connect(t.Context())
	})
	blamed(t, 2, headrace.ErrTimeout, errs...)
	if err := all[0].Barrier(t.Context()); !errors.Is(err, ErrInvalid) {
		t.Errorf("a barrier without a group gave %v", err)
	}

	all[1].config.Timeout = 10 * time.Millisecond
	blamed(t, 0, headrace.ErrTimeout, all[1].Update(t.Context(), all[1].Place()))
	all[1].config.Timeout = patience
	all.update(t)
}

func TestRankThatNeverCalls(t *testing.T) {
	t.Parallel()
	all := join(t, newConfig(6))
	all[4].config.Timeout = 10 * time.Millisecond
	blamed(t, 5, headrace.ErrTimeout, all.without(5).barrier(t)...)
	blamed(t, 5, headrace.ErrTimeout, all[5].Barrier(t.Context()))
}

// The engine's timeout is for silence. A rank that computes is not silent.
func TestSlowRankIsNotDead(t *testing.T) {
	t.Parallel()
	config := newConfig(2)
	config.Timeout, config.Engine.Timeout = 0, 4*time.Second
	join(t, config).do(t, func(g *Group) error {
		time.Sleep(time.Duration(g.Rank()) * config.Engine.Timeout * 3 / 2)
		return g.Barrier(t.Context())
	})
}

func TestMeetingMismatches(t *testing.T) {
	t.Parallel()
	config, other := newConfig(3), newConfig(3)
	larger := config
	larger.Size = 4
	// Both meetings linger, so they run together.
	errs := ranks{
		newRank(t, larger, 0), newRank(t, config, 1), newRank(t, config, 2),
		newRank(t, other, 0), newRank(t, other, 1), newRank(t, other, 1),
	}.connect(t)
	blamed(t, 0, ErrMismatch, errs[:3]...)
	blamed(t, 1, ErrMismatch, errs[3:]...)

	all := newRanks(t, newConfig(3))
	for rank, g := range all {
		must(g.Share(t.Context(), "cache", onHeap(g, 10+rank%2)))
	}
	blamed(t, 1, ErrMismatch, all.connect(t)...)
}

func TestWrongKey(t *testing.T) {
	config := newConfig(2)
	first := newRank(t, config, 0)
	config.Engine.Key = headrace.NewKey()
	second := newRank(t, config, 1)
	if err := errors.Join(first.Prepare(first.Place()), second.Update(t.Context(), second.Place())); !errors.Is(err, headrace.ErrKeyMismatch) {
		t.Fatal(err)
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if err := first.Connect(cancelled); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
}

func TestTwoJobsAtOneAddress(t *testing.T) {
	one := newConfig(3)
	one.Address += ":61001"
	other := one
	other.Job = "another"
	first, second := newRanks(t, one), newRanks(t, other)
	if err := errors.Join(slices.Concat(first, second).connect(t)...); err != nil {
		t.Fatal(err)
	}
	for _, all := range []ranks{first, second} {
		for rank, s := range all[1].Status() {
			if s.Address != all[rank].Engine().Addr() {
				t.Errorf("rank %d is another job's", rank)
			}
		}
	}
}

func TestPortInUse(t *testing.T) {
	config := newConfig(2)
	config.Timeout = time.Millisecond
	g := newRank(t, config, 0)
	defer must(net.Listen("tcp", g.Place().Address)).Close()
	if err := g.Update(t.Context(), g.Place()); err == nil || !strings.Contains(err.Error(), addressVariable) {
		t.Fatal(err)
	}
}

func TestStatus(t *testing.T) {
	all := join(t, newConfig(3))
	states := func() (found []State) {
		for _, s := range all[1].Status() {
			found = append(found, s.State)
		}
		return found
	}
	if !slices.Equal(states(), []State{Connected, Self, Idle}) {
		t.Errorf("at first: %v", states())
	}
	if s := must(all[1].Probe(t.Context(), 2)); s.State != Connected || s.Transport != headrace.SharedMemory {
		t.Errorf("after a probe: %+v", s)
	}
	all[2].Fail(errors.New("the loss is NaN"))
	err := all[1].Barrier(t.Context())
	if blamed(t, 2, nil, err); !strings.Contains(err.Error(), "NaN") || !slices.Equal(states(), []State{Connected, Self, Failed}) {
		t.Errorf("after %v: %v", err, states())
	}
}

func TestInvalidPlaces(t *testing.T) {
	for _, place := range []Place{
		{}, {Size: MaxSize + 1, Address: "localhost"}, {Rank: 2, Size: 2, Address: "localhost"}, {Rank: -1, Size: 2, Address: "localhost"},
		{Size: 2}, {Size: 2, Address: ":7000"}, {Size: 2, Address: "localhost:0"}, {Size: 2, Address: "tcp://localhost:7000"},
	} {
		if _, err := New(Config{Place: place}); !errors.Is(err, ErrInvalid) {
			t.Errorf("%+v gave %v", place, err)
		}
	}
}
