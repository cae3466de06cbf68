package headrace_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/headrace/headrace"
)

// The soak keeps a reader, a writer and a bystander busy between two processes,
// and strikes them with one fault in each round. HEADRACE_TEST_FAULTS is how many
// each transport gets, and HEADRACE_TEST_SEED chooses them. By default each kind
// comes once.

func TestSoak(t *testing.T) {
	t.Run("TCP", func(t *testing.T) { runSoak(t, trustedTCP, faults, kinds) })
	t.Run("TLS", func(t *testing.T) { runSoak(t, encryptedTCP, faults, kinds) })
	if runtime.GOOS == "linux" {
		t.Run("SharedMemory", func(t *testing.T) { runSoak(t, sharedMemory, faults, kinds) })
	}
}

func TestSoakRDMA(t *testing.T) {
	shapeRails(t)
	runSoak(t, softRoCE, slices.Concat(faults, railFaults), kinds)
}

// soakSize is split over lanes.
const soakSize = 2<<20 + 4099

type soak struct {
	*fixture
	random *rand.Rand
	stores []kind
	link   *forward
	seeds  atomic.Uint64
}

// A round is the life of some stores, and one fault.
type round struct {
	*soak
	source, target, other *far
	into, from, aside     *store
	cancel                func()
	owner                 *child
	// versions are the seeds of what a read may find: before an update, and after.
	versions [2]uint64
	// written is the store behind target, or nil if that is closed.
	written *far

	// These run when the next round is over too, so that a late write has had time.
	audits, cleanUps []func()
}

func runSoak(t *testing.T, p profile, faults []fault, stores []kind) {
	count := must(strconv.Atoi(cmp.Or(os.Getenv("HEADRACE_TEST_FAULTS"), strconv.Itoa(len(faults)))))(t)
	seed := must(strconv.ParseUint(cmp.Or(os.Getenv("HEADRACE_TEST_SEED"), "1"), 10, 64))(t)
	s := &soak{fixture: newFixture(t, t.Context(), p, 2*p.short), stores: stores, random: rand.New(rand.NewPCG(seed, uint64(p.transport)<<8|uint64(p.encrypt)))}
	s.link = startForward(t, s.child.address)
	s.warmUp()
	idle, goroutines := s.holdings(), runtime.NumGoroutine()

	var deck []int
	last := new(round)
	for i := range count {
		if len(deck) == 0 {
			deck = s.random.Perm(len(faults))
		}
		next := faults[deck[0]]
		deck = deck[1:]
		t.Logf("fault %d: %s", i, next.name)
		hang := time.AfterFunc(2*patience, func() {
			_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
			panic(fmt.Sprintf("%s hangs in fault %d of seed %d: %s", t.Name(), i, seed, next.name))
		})
		defer hang.Stop()
		r := s.play(next)
		last.finish()
		last = r
		hang.Stop()
	}
	time.Sleep(quietPeriod)
	last.finish()

	// The engine is still open, so its Close cannot hide what has piled up.
	s.disconnect()
	for deadline := time.Now().Add(patience); s.holdings() != idle || runtime.NumGoroutine() > goroutines; time.Sleep(quietPeriod) {
		if time.Now().After(deadline) {
			t.Fatalf("%s and %d goroutines became %s and %d", idle, goroutines, s.holdings(), runtime.NumGoroutine())
		}
	}
}

// warmUp makes what an engine keeps once it has been read from: open devices, and
// the table of its grants.
func (s *soak) warmUp() {
	region := must(s.engine.Alloc(1))(s)
	token := must(region.Export(headrace.ExportConfig{Rights: headrace.Read}))(s).Token()
	s.child.do("StartLoop", Args{Address: s.engine.Addr(), Token: token, Rights: headrace.Read})
	check(s, region.Close())
	call[LoopReport](s.child, "WaitLoop", Args{})
	eventually(s, "the reader to leave", func() bool { return s.engine.Stats().Peers == 0 })
}

func (s *soak) holdings() string {
	if s.transport != headrace.RDMA {
		return resources()
	}
	return resources() + shell(s.T, "rdma resource show | grep -oE '(cq|qp|mr) [0-9]+'")
}

func (s *soak) connect() {
	if s.peer == nil || s.peer.Err() != nil {
		s.disconnect()
		s.peer = must(s.engine.Connect(s.ctx, s.link.address))(s)
	}
}

func (s *soak) disconnect() {
	if s.peer != nil {
		check(s, s.peer.Close())
	}
	s.link.cut(0)
}

func (s *soak) play(f fault) *round {
	s.connect()
	r := &round{soak: s, owner: s.child, versions: [2]uint64{s.seeds.Add(1), s.seeds.Add(1)}}
	among := s.stores
	if f.frees {
		// The engine's own memory could not be looked at afterwards.
		among = slices.DeleteFunc(slices.Clone(among), func(k kind) bool { return k == allocated || k == allocatedGPU })
	}
	r.source, r.target, r.other = r.newFar(among, r.versions[0]), r.newFar(among, 0), r.newFar(r.stores, r.versions[0])
	r.into, r.from, r.aside, r.written = r.newLocal(among), r.newLocal(among), r.newLocal(r.stores), r.target
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	r.cancel = cancel

	var lastWritten uint64
	spans := tiling(s.random, soakSize, 1<<s.random.IntN(8))
	work := []func() error{
		func() error { return r.read(ctx, r.source, r.into, spans) },
		func() (err error) {
			lastWritten, err = r.write(ctx, spans)
			return err
		},
		func() error { return r.read(s.ctx, r.other, r.aside, spans) },
	}
	errs := make([]error, len(work))
	var struck atomic.Bool
	var started, working sync.WaitGroup
	began := time.Now()
	for i, move := range work {
		started.Add(1)
		working.Go(func() {
			errs[i] = move()
			started.Done()
			for last := false; !last && errs[i] == nil; errs[i] = move() {
				last = struck.Load()
			}
		})
	}
	func() {
		defer working.Wait()
		defer struck.Store(true)
		started.Wait()
		time.Sleep(time.Duration(s.random.Float64() * float64(time.Since(began))))
		f.strike(r)
	}()

	for i, err := range errs {
		want := f.fails
		if i == len(errs)-1 && !f.endsPeer {
			want = nil
		}
		if err == nil && want != nil || err != nil && !slices.ContainsFunc(want, func(kind error) bool { return errors.Is(err, kind) }) {
			s.Fatalf("the %s ended with %v, not %v", []string{"reader", "writer", "bystander"}[i], err, want)
		}
	}
	if lent := headrace.LanesLent(s.peer); lent != 0 {
		s.Fatalf("%d lanes or workers are still counted as busy", lent)
	}
	if f.mend != nil {
		f.mend(r)
	}
	r.plant(errs, lastWritten)
	return r
}

// tiling covers size bytes with n spans in any order.
func tiling(random *rand.Rand, size int64, n int) []headrace.Span {
	cuts := []int64{0, size}
	for range n - 1 {
		cuts = append(cuts, random.Int64N(size))
	}
	slices.Sort(cuts)
	var spans []headrace.Span
	for _, i := range random.Perm(n) {
		spans = append(spans, headrace.Span{Local: cuts[i], Remote: cuts[i], Length: cuts[i+1] - cuts[i]})
	}
	return spans
}

func (r *round) read(ctx context.Context, from *far, into *store, spans []headrace.Span) error {
	into.fill(0)
	if _, err := from.Read(ctx, into.Region, spans); err != nil {
		into.fill(canary)
		return err
	}
	if !into.holdsPattern(r.versions[0]) && !into.holdsPattern(r.versions[1]) {
		return errors.New("wrong bytes")
	}
	return nil
}

func (r *round) write(ctx context.Context, spans []headrace.Span) (seed uint64, err error) {
	seed = r.seeds.Add(1)
	r.from.put(0, pattern(seed, soakSize))
	_, err = r.target.Write(ctx, r.from.Region, spans)
	r.from.fill(poison)
	return seed, err
}

// plant sets the audits of what the round's transfers must have left alone.
func (r *round) plant(errs []error, lastWritten uint64) {
	for s, err := range map[*store]error{r.into: errs[0], r.aside: errs[2]} {
		r.audits = append(r.audits, func() {
			if err != nil && !s.holdsOnly(canary) {
				r.Fatal("a read wrote after it had returned")
			}
		})
	}
	if r.written == nil || r.owner.killed {
		return
	}
	if errs[1] != nil {
		// A write over what may be a new connection must win over the one that failed.
		r.connect()
		r.target.Remote, r.from = must(r.peer.Attach(r.ctx, r.target.args.Token))(r), r.newLocal(r.stores)
		must(r.target.Write(r.ctx, r.from.Region, nil))(r)
		// An owner that can map the source may be stopped between its check and its copy.
		if r.transport != headrace.SharedMemory && call[bool](r.owner, "Contains", Args{Store: r.written.args.Store, Bytes: bytes.Repeat([]byte{poison}, 16)}) {
			r.Fatal("a write sent what its memory held after it had returned")
		}
		lastWritten = must(r.write(r.ctx, whole(soakSize)))(r)
	}
	r.auditFar(r.written, lastWritten)
}

// withdrawn overwrites stores whose exports have just ended.
func (r *round) withdrawn(stores ...*far) {
	for _, s := range stores {
		seed := r.seeds.Add(1)
		r.owner.do("PutPattern", Args{Store: s.args.Store, Seed: seed})
		r.auditFar(s, seed)
	}
	r.written = nil
}

func (r *round) auditFar(s *far, seed uint64) {
	r.audits = append(r.audits, func() {
		if !r.owner.killed && !call[bool](r.owner, "HoldsPattern", Args{Store: s.args.Store, Seed: seed}) {
			r.Fatal("the owner's memory does not hold what was last put there")
		}
	})
}

func (r *round) finish() {
	for _, step := range slices.Concat(r.audits, r.cleanUps) {
		step()
	}
}

func (r *round) newLocal(among []kind) *store {
	s := must(newStore(r.engine, among[r.random.IntN(len(among))], soakSize, ""))(r)
	r.cleanUps = append(r.cleanUps, func() {
		check(r, s.Close())
		s.discard()
	})
	return s
}

func (r *round) newFar(among []kind, seed uint64) *far {
	s := r.there(among[r.random.IntN(len(among))], soakSize)
	r.owner.do("PutPattern", Args{Store: s.args.Store, Seed: seed})
	r.cleanUps = append(r.cleanUps, func() {
		if check(r, s.Close()); !r.owner.killed {
			r.owner.do("Discard", s.args)
		}
	})
	return s
}
