package group

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/testhost"
)

func TestCollectives(t *testing.T) {
	for _, c := range []struct {
		size      int
		transport headrace.Transport
	}{{1, headrace.Auto}, {2, headrace.TCP}, {3, headrace.Auto}, {7, headrace.TCP}} {
		t.Run(fmt.Sprint(c.size, " over ", c.transport), func(t *testing.T) {
			config := newConfig(c.size)
			config.Engine.Transport = c.transport
			all := join(t, config)
			for root := range c.size {
				all.checkBroadcast(t, onHeap, root, 5, 0, 1000)
			}
			all.checkBroadcast(t, onHeap, 0)
			all.checkBroadcast(t, onHeap, c.size-1, 3, 2*minPiece+1, maxParcelled, maxParcelled+1)
			for _, each := range []int{0, 3, maxTreeInput + 1, maxParcelled + 1} {
				all.checkAllGather(t, onHeap, each, false)
				all.checkAllGather(t, onHeap, each, true)
			}
			if c.size <= 3 {
				all.checkAllGather(t, onHeap, 2*minPiece+5, false)
			}
			all.checkRing(t, onHeap, 100_000)
		})
	}
}

func TestBarrierHoldsEveryRank(t *testing.T) {
	all := join(t, newConfig(6))
	var arrived atomic.Int64
	all.do(t, func(g *Group) error {
		for round := range int64(50) {
			arrived.Add(1)
			if err := g.Barrier(t.Context()); err != nil || arrived.Load() < 6*(round+1) {
				return fmt.Errorf("rank %d passed barrier %d after %d arrivals: %w", g.Rank(), round, arrived.Load(), err)
			}
		}
		return nil
	})
}

func TestAllGatherInPlace(t *testing.T) {
	all := join(t, newConfig(minTreeSize))
	for _, each := range []int{10, maxTreeInput + 1, minPiece + 1} {
		want := pattern(1, len(all)*each)
		all.do(t, func(g *Group) error {
			output := make([]byte, len(want))
			own := output[g.Rank()*each:][:each]
			copy(own, want[g.Rank()*each:])
			return errors.Join(g.AllGather(t.Context(), buffer(g, own), buffer(g, output)), same("the output", output, want))
		})
	}
}

func moved(g *Group) (total int64) {
	for _, traffic := range g.Engine().Stats().Traffic {
		if !traffic.Served {
			total += traffic.Bytes
		}
	}
	return total
}

func TestTiedBuffers(t *testing.T) {
	all, size := join(t, newConfig(3)), minPiece
	first, second := pattern(1, size), pattern(2, size)
	all.do(t, func(g *Group) error {
		p := make([]byte, size)
		if g.Rank() == 0 {
			copy(p, first)
		}
		return errors.Join(g.Broadcast(t.Context(), 0, buffer(g, p), buffer(g, p)), same("the buffer", p, first))
	})
	if got := moved(all[2]); got != int64(size) {
		t.Errorf("%d bytes moved for %d that are tied everywhere", got, size)
	}

	// The rank in the middle of the chain has one place for what the others keep apart.
	all.do(t, func(g *Group) error {
		a, b := make([]byte, size), make([]byte, size)
		switch g.Rank() {
		case 0:
			a, b = first, second
		case 1:
			return errors.Join(g.Broadcast(t.Context(), 0, buffer(g, a), buffer(g, a)), same("the tied buffer", a, second))
		}
		return errors.Join(g.Broadcast(t.Context(), 0, buffer(g, a), buffer(g, b)), same("the first", a, first), same("the second", b, second))
	})
}

func TestMismatches(t *testing.T) {
	all, ctx := join(t, newConfig(6)), t.Context()
	foreign := onHeap(newRank(t, newConfig(1), 0), 8)
	usual := func(g *Group, b Buffer) error { return g.Broadcast(ctx, 1, b) }
	for _, c := range []struct {
		says    string
		invalid bool
		odd     func(*Group, Buffer) error
	}{
		{"broadcasts 9 bytes from rank 1, but", false, func(g *Group, _ Buffer) error { return usual(g, buffer(g, make([]byte, 9))) }},
		{"8 bytes from rank 2, but", false, func(g *Group, b Buffer) error { return g.Broadcast(ctx, 2, b) }},
		{"(int64)", false, func(g *Group, b Buffer) error { return usual(g, Buffer{b.Region, "int64"}) }},
		{"in 2 buffers", false, func(g *Group, b Buffer) error { return g.Broadcast(ctx, 1, b, Buffer{}) }},
		{"calls a barrier", false, func(g *Group, _ Buffer) error { return g.Barrier(ctx) }},
		{"has no rank 6", true, func(g *Group, b Buffer) error { return g.Broadcast(ctx, 6, b) }},
		{"the group's engine", true, func(g *Group, _ Buffer) error { return usual(g, Buffer{Region: foreign}) }},
		{"need 48", true, func(g *Group, b Buffer) error { return g.AllGather(ctx, b, buffer(g, make([]byte, 47))) }},
		{"overlap", true, func(g *Group, b Buffer) error { return g.AllGather(ctx, b, slices.Repeat([]Buffer{b}, 6)...) }},
		{"no memory?[2J", true, func(g *Group, _ Buffer) error {
			if err := g.Decline(ctx, errors.New("no memory\x1b[2J")); err != nil {
				return err
			}
			return ErrInvalid
		}},
	} {
		for _, odd := range []int{0, 5} {
			errs := all.try(func(g *Group) (err error) {
				p := bytes.Repeat([]byte{byte(g.Rank())}, 8)
				if g.Rank() == odd {
					err = c.odd(g, buffer(g, p))
				} else {
					err = usual(g, buffer(g, p))
				}
				if bytes.Count(p, []byte{byte(g.Rank())}) != len(p) {
					t.Errorf("%s: rank %d was written", c.says, g.Rank())
				}
				return err
			})
			if c.invalid {
				if !errors.Is(errs[odd], ErrInvalid) {
					t.Fatalf("%s: the rank itself got %v", c.says, errs[odd])
				}
				errs = slices.Delete(errs, odd, odd+1)
			}
			if blamed(t, odd, ErrMismatch, errs...); !strings.Contains(errs[2].Error(), c.says) {
				t.Errorf("%q does not say %q", errs[2], c.says)
			}
		}
	}
	all.checkBroadcast(t, onHeap, 3, 100)
}

// A rank that is done may leave at once, wherever it is in the tree.
func TestLeavingSpoilsNoFinishedCollective(t *testing.T) {
	all := newRanks(t, newConfig(7))
	all.do(t, func(g *Group) error {
		for range 10 {
			if err := g.Update(t.Context(), g.Place()); err != nil {
				return err
			}
			if err := g.Broadcast(t.Context(), 3, Buffer{Region: onHeap(g, 10)}); err != nil {
				return err
			}
		}
		return g.Close()
	})
}

func TestCancellingNamesTheRank(t *testing.T) {
	all := join(t, newConfig(3))
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if err := all[2].Barrier(cancelled); !errors.Is(err, context.Canceled) {
		t.Fatal(err)
	}
	blamed(t, 2, nil, all.barrier(t)...)
	all.update(t)
	all.checkBroadcast(t, onHeap, 2, 10)
}

func TestRequiredTransport(t *testing.T) {
	config := newConfig(2)
	config.Engine.Transport, config.Engine.Encrypt = headrace.SharedMemory, headrace.EncryptAlways
	all := join(t, config)
	if _, err := all[0].Probe(t.Context(), 1); !isA[*headrace.PathError](err) {
		t.Errorf("the probe gave %v", err)
	}
	errs := all.try(func(g *Group) error { return g.Broadcast(t.Context(), 0, Buffer{Region: onHeap(g, 10)}) })
	if blamed(t, 1, nil, errs...); !isA[*headrace.PathError](errs[1]) || !strings.Contains(errs[0].Error(), "shm is unavailable") {
		t.Error(errs)
	}
}

func isA[T error](err error) bool {
	_, ok := errors.AsType[T](err)
	return ok
}

// Whatever the root, every rank must be reached once, over links of the tree or the ring.
func TestRoutes(t *testing.T) {
	for _, size := range []int{2, 5, 6, 22, 1000} {
		for _, total := range []int64{1, 1 << 40} {
			for root := 0; root < size; root += 1 + size/30 {
				reached := []int{root}
				for i := 0; i < len(reached) && i <= size; i++ {
					rank := reached[i]
					_, followers := route(rank, size, root, total)
					for _, follower := range followers {
						source, _ := route(follower, size, root, total)
						if source != rank || follower != (rank+1)%size && !slices.Contains(neighboursOf(rank, size), follower) {
							t.Fatalf("from %d of %d: %d offers to %d, which reads from %d", root, size, rank, follower, source)
						}
					}
					reached = append(reached, followers...)
				}
				if slices.Sort(reached); len(reached) != size || len(slices.Compact(reached)) != size {
					t.Fatalf("%d bytes from %d of %d reach %v", total, root, size, reached)
				}
			}
		}
	}
}

func TestFewConnections(t *testing.T) {
	config := newConfig(24)
	if !testing.Short() {
		config.Size = 200
	}
	if os.Getenv("HEADRACE_TEST_THOUSAND") != "" {
		config.Size = 1000
	}
	config.Engine.Transport = headrace.TCP // whose lanes take the fewest descriptors
	all := join(t, config)
	for root := 0; root < len(all); root += len(all) / bits.Len(uint(len(all))) {
		all.checkBroadcast(t, onHeap, root, 10)
	}
	all.checkAllGather(t, onHeap, 2*maxParcelled/len(all), false)
	all.checkAllGather(t, onHeap, 4, len(all) < 100)
	for _, g := range all {
		if links := len(g.epoch().allLinks()); links != len(neighboursOf(g.Rank(), len(all))) {
			t.Fatalf("small collectives have left the tree: rank %d has %d links", g.Rank(), links)
		}
	}
	all.checkRing(t, onHeap, 4)
	for _, g := range all {
		connected := 0
		for _, s := range g.Status() {
			if s.State == Connected {
				connected++
			}
		}
		// A parent, the children, and both sides in the ring.
		eventually(t, func() bool { return g.Engine().Stats().Peers == int64(connected) })
		if connected > 1+fanOut+2 {
			t.Fatalf("rank %d of %d has %d connections", g.Rank(), len(all), connected)
		}
	}
}

func BenchmarkSmallAllGather(b *testing.B) {
	config := newConfig(64)
	config.Engine.Transport = headrace.TCP
	all := join(b, config)
	for b.Loop() {
		all.checkAllGather(b, onHeap, 8, false)
	}
}

func TestGPU(t *testing.T) {
	testhost.NeedGPU(t)
	all := join(t, newConfig(3))
	mixed := func(g *Group, size int) *headrace.Region {
		if g.Rank() == 2 {
			return onHeap(g, size)
		}
		return must(g.Engine().AllocGPU(0, int64(size)))
	}
	all.checkBroadcast(t, mixed, 0, 10, minPiece+1)
	all.checkBroadcast(t, mixed, 2, 10, minPiece+1)
	all.checkAllGather(t, mixed, 10, true)
	all.checkAllGather(t, mixed, maxParcelled, false)
	all.checkRing(t, mixed, 100_000)
}

func TestFourRanksOverRDMA(t *testing.T) {
	if os.Getenv("RDMA_LAB") == "" {
		t.Skip("needs RDMA devices: run it with go test -exec scripts/rdma-lab")
	}
	config := newConfig(4)
	config.Engine.Transport, config.Engine.RDMADevices = headrace.RDMA, []string{"rxe0"}
	all := join(t, config)
	all.checkBroadcast(t, onHeap, 1, 100, minPiece+minPiece/2)
	all.checkAllGather(t, onHeap, 10, false)
	all.checkAllGather(t, onHeap, maxParcelled/2, false)
	all.checkRing(t, onHeap, 100_000)
	for _, g := range all {
		if s := g.Status()[(g.Rank()+3)%4]; s.Transport != headrace.RDMA {
			t.Errorf("rank %d has %+v", g.Rank(), s)
		}
	}
	checkFence(t, all, config)
}
