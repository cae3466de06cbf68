package group

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/headrace/headrace"
)

func (all ranks) share(t testing.TB, name string, size int64) []*Symmetric {
	t.Helper()
	regions := make([]*Symmetric, len(all))
	all.do(t, func(g *Group) (err error) {
		regions[g.Rank()], err = g.Share(t.Context(), name, must(g.Engine().Alloc(size)))
		return err
	})
	return regions
}

func TestBarrierAndFlushFinishPuts(t *testing.T) {
	const part = 50_000
	all, ctx, want := join(t, newConfig(4)), t.Context(), pattern(1, 4*part)
	regions := all.share(t, "table", 4*part)
	all.do(t, func(g *Group) error {
		s, at := regions[g.Rank()], int64(g.Rank()*part)
		copy(s.Region().Bytes()[at:][:part], want[at:])
		for rank := range all {
			must(s.StartPut(ctx, rank, s.Region(), []headrace.Span{{Local: at, Remote: at, Length: part}}))
		}
		return errors.Join(g.Barrier(ctx), same("the table", s.Region().Bytes(), want))
	})
	source := filled(all[0], onHeap, pattern(2, 4*part))
	must(regions[0].StartPut(ctx, 3, source, whole(source)))
	if err := errors.Join(all[0].Flush(ctx), same("the table", regions[3].Region().Bytes(), contents(source))); err != nil {
		t.Fatal(err)
	}
}

func TestSignalFollowsEarlierPuts(t *testing.T) {
	const size = 4 << 20
	all, ctx := join(t, newConfig(2)), t.Context()
	regions := all.share(t, "cache", size)
	for round := range 4 {
		source := filled(all[0], onHeap, pattern(round, size))
		must(regions[0].StartPut(ctx, 1, source, whole(source)))
		must(regions[0].StartPut(ctx, 1, source, nil, Signal(0)))
		must(regions[1].WaitSignal(ctx, 0, 0))
		if err := same("the end of the cache", regions[1].Region().Bytes()[size-100:], source.Bytes()[size-100:]); err != nil {
			t.Fatal(err)
		}
	}
}

func TestSignalsAreCountedAndOutliveTheirSender(t *testing.T) {
	all, ctx := join(t, newConfig(3)), t.Context()
	regions := all.share(t, "flags", 8)
	send := func(from int, value uint32) {
		if err := regions[from].Put(ctx, 2, regions[from].Region(), nil, Signal(value)); err != nil {
			t.Fatal(err)
		}
	}
	send(1, 5)
	send(1, 5)
	send(1, 6)
	_ = all[1].Close()
	must(regions[2].WaitSignal(ctx, 1, 6))
	_, err := regions[2].WaitSignal(ctx, 1, 6)
	blamed(t, 1, ErrLeft, err)

	// The ranks that are left go on between themselves.
	send(0, 5)
	send(2, 5)
	var senders []int
	for range 4 {
		senders = append(senders, must(regions[2].WaitSignal(ctx, AnyRank, 5)))
	}
	if slices.Sort(senders); !slices.Equal(senders, []int{0, 1, 1, 2}) {
		t.Errorf("the senders were %v", senders)
	}
	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	if _, err := regions[2].WaitSignal(brief, AnyRank, 5); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a fifth wait gave %v", err)
	}
	all[2].config.Timeout = time.Millisecond
	_, err = regions[2].WaitSignal(ctx, 0, 5)
	blamed(t, 0, headrace.ErrTimeout, err)

	all[2].config.Timeout = patience
	all[0].Fail(errors.New("out of memory"))
	_, err = regions[2].WaitSignal(ctx, AnyRank, 5)
	blamed(t, 0, nil, err)
}

func TestShareMismatch(t *testing.T) {
	all := join(t, newConfig(3))
	blamed(t, 1, ErrMismatch, all.try(func(g *Group) error {
		_, err := g.Share(t.Context(), "ring", onHeap(g, 10+g.Rank()%2))
		return err
	})...)
	all.checkRing(t, onHeap, 10)
	all.checkRing(t, onHeap, 20) // the name is free again
}

func TestWrongTransfersDoNoHarm(t *testing.T) {
	all, ctx := join(t, newConfig(2)), t.Context()
	s, local := all.share(t, "small", 10)[0], onHeap(all[0], 20)
	for _, span := range []headrace.Span{{Length: 11}, {Remote: -1, Length: 1}, {Local: 15, Length: 6}, {Length: -1}, {Remote: 1<<63 - 1, Length: 2}} {
		if put, get := s.Put(ctx, 1, local, []headrace.Span{span}), s.Get(ctx, 1, local, []headrace.Span{span}); !errors.Is(put, headrace.ErrRange) || !errors.Is(get, headrace.ErrRange) {
			t.Errorf("%+v gave %v and %v", span, put, get)
		}
	}
	_, wait := s.WaitSignal(ctx, 2, 0)
	for _, err := range []error{s.Put(ctx, 2, local, nil), s.Get(ctx, -1, local, nil), s.Put(ctx, 1, nil, nil), wait} {
		if !errors.Is(err, ErrInvalid) {
			t.Error(err)
		}
	}
	_ = s.Close()
	if err := s.Get(ctx, 1, local, nil); !errors.Is(err, headrace.ErrClosed) {
		t.Error(err)
	}
	all.checkRing(t, onHeap, 10)
}

func TestFailedPutEndsTheEpoch(t *testing.T) {
	t.Parallel()
	all, ctx := join(t, newConfig(3)), t.Context()
	regions, source := all.share(t, "cache", 10), filled(all[0], onHeap, pattern(1, 10))
	_ = regions[1].Close()
	must(regions[0].StartPut(ctx, 1, source, whole(source)))
	blamed(t, 1, nil, append(all.barrier(t), all[0].Flush(ctx))...)
	if err := same("the closed region", regions[1].Region().Bytes(), make([]byte, 10)); err != nil {
		t.Error(err)
	}
}

func TestNewRankCatchesUp(t *testing.T) {
	config, ctx := newConfig(2), t.Context()
	all := join(t, config)
	regions, source := all.share(t, "cache", 10), filled(all[0], onHeap, pattern(1, 10))
	all.share(t, "other", 10)
	all = append(all, newRank(t, config, 0))
	all.update(t)

	put := must(regions[0].StartPut(ctx, 2, source, whole(source), Signal(1)))
	own := must(all[2].Share(ctx, "cache", onHeap(all[2], 10)))
	must(own.WaitSignal(ctx, 0, 1))
	if err := errors.Join(put.Wait(), same("the cache", contents(own.Region()), pattern(1, 10))); err != nil {
		t.Fatal(err)
	}
	_, err := all[2].Share(ctx, "other", onHeap(all[2], 11))
	errs := append(all.barrier(t), err)
	if blamed(t, 2, nil, errs...); errors.Is(errors.Join(errs...), ErrMismatch) {
		t.Errorf("the group is broken, but the errors say that it goes on: %v", errs)
	}
}
