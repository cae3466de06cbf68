package group

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/headrace/headrace"
)

const (
	testKey = "a key for the tests of the groups, and no other"
	// patience is for what must not run out, however slow the machine is.
	patience = 3 * time.Minute
)

func TestMain(m *testing.M) {
	if script := os.Getenv(rankVariable); script != "" {
		os.Exit(runRank(script))
	}
	goleak.VerifyTestMain(m)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// newConfig has a loopback address of its own, so no test meets another's ranks.
func newConfig(size int) Config {
	return Config{
		Place:   Place{Size: size, Address: fmt.Sprintf("127.%d.%d.%d", 1+rand.N(250), rand.N(256), 1+rand.N(250)), Job: fmt.Sprint(rand.Uint64())},
		Timeout: patience,
		Engine:  headrace.Config{Key: testKey, Timeout: patience, Logger: slog.New(slog.DiscardHandler)},
	}
}

func newRank(t testing.TB, config Config, rank int) *Group {
	config.Rank = rank
	g := must(New(config))
	t.Cleanup(func() { _ = g.Close() })
	return g
}

// ranks are groups in one process, each with its own engine.
type ranks []*Group

func newRanks(t testing.TB, config Config) (all ranks) {
	for rank := range config.Size {
		all = append(all, newRank(t, config, rank))
	}
	return all
}

func join(t testing.TB, config Config) ranks {
	t.Helper()
	all := newRanks(t, config)
	all.update(t)
	return all
}

// update gives each the rank of its position.
func (all ranks) update(t testing.TB) {
	t.Helper()
	for rank, g := range all {
		place := g.Place()
		place.Rank, place.Size = rank, len(all)
		if err := g.Prepare(place); err != nil {
			t.Fatal(err)
		}
	}
	all.do(t, func(g *Group) error { return g.Connect(t.Context()) })
}

// try runs call at every rank at once.
func (all ranks) try(call func(*Group) error) []error {
	errs := make([]error, len(all))
	var calls sync.WaitGroup
	for i, g := range all {
		calls.Go(func() { errs[i] = call(g) })
	}
	calls.Wait()
	return errs
}

func (all ranks) do(t testing.TB, call func(*Group) error) {
	t.Helper()
	if err := errors.Join(all.try(call)...); err != nil {
		t.Fatal(err)
	}
}

func (all ranks) barrier(t testing.TB) []error {
	return all.try(func(g *Group) error { return g.Barrier(t.Context()) })
}

func (all ranks) without(rank int) ranks { return append(all[:rank:rank], all[rank+1:]...) }

// blamed checks that every error names the rank and, unless kind is nil, is of that kind.
func blamed(t testing.TB, rank int, kind error, errs ...error) {
	t.Helper()
	for i, err := range errs {
		if f, ok := errors.AsType[*RankError](err); !ok || f.Rank != rank || kind != nil && !errors.Is(err, kind) {
			t.Fatalf("error %d should blame rank %d with %q, and is: %v", i, rank, kind, err)
		}
	}
}

func pattern(seed, size int) []byte {
	var key [32]byte
	copy(key[:], fmt.Sprint(seed))
	p := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(p)
	return p
}

func buffer(g *Group, p []byte) Buffer { return Buffer{Region: must(g.Engine().Register(p))} }

func contents(r *headrace.Region) []byte {
	p := make([]byte, r.Size())
	must(r.ReadAt(p, 0))
	return p
}

func same(what string, got, want []byte) error {
	if !bytes.Equal(got, want) {
		return fmt.Errorf("%s has the wrong bytes", what)
	}
	return nil
}

func whole(r *headrace.Region) []headrace.Span {
	return []headrace.Span{{Length: r.Size()}}
}

// A maker returns zeroed memory.
type maker func(g *Group, size int) *headrace.Region

func onHeap(g *Group, size int) *headrace.Region { return buffer(g, make([]byte, size)).Region }

func filled(g *Group, alloc maker, p []byte) *headrace.Region {
	r := alloc(g, len(p))
	must(r.WriteAt(p, 0))
	return r
}

func (all ranks) checkBroadcast(t testing.TB, alloc maker, root int, sizes ...int) {
	t.Helper()
	var want [][]byte
	for i, size := range sizes {
		want = append(want, pattern(1000*root+i, size))
	}
	all.do(t, func(g *Group) error {
		var buffers []Buffer
		for i, size := range sizes {
			b := Buffer{Region: alloc(g, size), Label: fmt.Sprint("tensor ", i)}
			defer b.Region.Close()
			if buffers = append(buffers, b); g.Rank() == root {
				must(b.Region.WriteAt(want[i], 0))
			}
		}
		err := g.Broadcast(t.Context(), root, buffers...)
		for i, b := range buffers {
			err = errors.Join(err, same(fmt.Sprintf("buffer %d from %d at %d", i, root, g.Rank()), contents(b.Region), want[i]))
		}
		return err
	})
}

func (all ranks) checkAllGather(t testing.TB, alloc maker, each int, separate bool) {
	t.Helper()
	want := pattern(each, each*len(all))
	all.do(t, func(g *Group) error {
		input, output := filled(g, alloc, want[g.Rank()*each:][:each]), []Buffer{{Region: alloc(g, len(want))}}
		if separate {
			output = nil
			for range all {
				output = append(output, Buffer{Region: alloc(g, each)})
			}
		}
		err := g.AllGather(t.Context(), Buffer{Region: input}, output...)
		var got []byte
		for _, b := range output {
			got = append(got, contents(b.Region)...)
		}
		return errors.Join(err, same(fmt.Sprintf("the output for %d at %d", each, g.Rank()), got, want))
	})
}

// checkRing has each rank put to the next with a signal, and get from the one before.
func (all ranks) checkRing(t testing.TB, alloc maker, size int) {
	t.Helper()
	all.do(t, func(g *Group) error {
		ctx, rank := t.Context(), g.Rank()
		next, previous := (rank+1)%len(all), (rank+len(all)-1)%len(all)
		s := must(g.Share(ctx, "ring", alloc(g, size)))
		defer s.Close()
		source, fetched := filled(g, alloc, pattern(rank, size)), alloc(g, size)
		err := s.Put(ctx, next, source, whole(source), Signal(7))
		_, waitErr := s.WaitSignal(ctx, previous, 7)
		return errors.Join(err, waitErr, same("the region", contents(s.Region()), pattern(previous, size)),
			s.Get(ctx, next, fetched, whole(fetched)), same("what was got", contents(fetched), pattern(rank, size)), g.Barrier(ctx))
	})
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the condition never came to hold")
		}
	}
}
