package headrace_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
)

// A profile is one way for bytes to travel. The same suite runs against each.
type profile struct {
	transport headrace.Transport
	encrypt   headrace.Encryption
	// large is split over lanes, and outlasts a socket's buffers or a ring.
	large int64
	// short is a timeout that a working transfer does not meet.
	short time.Duration
}

var (
	sharedMemory = profile{headrace.SharedMemory, headrace.EncryptAuto, 24 << 20, time.Second}
	plainTCP     = profile{headrace.TCP, headrace.EncryptAuto, 24 << 20, time.Second}
	trustedTCP   = profile{headrace.TCP, headrace.EncryptNever, 24 << 20, time.Second} // plain through a forward too
	encryptedTCP = profile{headrace.TCP, headrace.EncryptAlways, 24 << 20, time.Second}
	softRoCE     = profile{headrace.RDMA, headrace.EncryptAuto, 9 << 20, 4 * time.Second}
)

func TestConformanceTCP(t *testing.T) { conformance(t, plainTCP) }
func TestConformanceTLS(t *testing.T) { conformance(t, encryptedTCP) }

func TestConformanceRDMA(t *testing.T) {
	needLab(t)
	conformance(t, softRoCE)
}

func conformance(t *testing.T, p profile) {
	for _, c := range []struct {
		name string
		run  func(*fixture)
	}{
		{"EveryPairOfLocations", testEveryPairOfLocations},
		{"AcceptorAsks", testAcceptorAsks},
		{"LargeAndManySpans", testLargeAndManySpans},
		{"Past4GiB", testPast4GiB},
		{"RightsAndRanges", testRightsAndRanges},
		{"Notifications", testNotifications},
		{"Update", testUpdate},
		{"AddressUsedAgain", testAddressUsedAgain},
		{"IdleUsesNoCPU", testIdleUsesNoCPU},
		{"Lifetime", testLifetime},
		{"Concurrent", testConcurrent},
		{"NoAllocationForEachSpan", testNoAllocationForEachSpan},
		{"FileShrinks", testFileShrinks},
		{"CancelledReadWritesNoMore", testCancelledRead},
		{"CancelledWriteLandsNoMore", testCancelledWrite},
		{"CancelledWriteToFrozenOwner", testCancelledWriteToFrozenOwner},
		{"ClosingTheLocalRegion", testClosingLocalRegion},
		{"CloseUnderAPeer", testCloseUnderPeer},
		{"CloseFailsNoOtherExport", testCloseFailsNoOther},
		{"UpdateNeverMixes", testUpdateNeverMixes},
		{"FrozenOwner", testFrozenOwner},
		{"KilledOwner", testKilledOwner},
	} {
		t.Run(c.name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 5*patience)
			defer cancel()
			f := newFixture(t, ctx, p, patience)
			f.peer = must(f.engine.Connect(ctx, f.child.address))(t)
			c.run(f)
		})
	}
}

// newFixture is not connected yet. The test fails if it leaks.
func newFixture(t *testing.T, ctx context.Context, p profile, timeout time.Duration) *fixture {
	before := resources()
	t.Cleanup(func() {
		if after := settledResources(before); after != before {
			t.Errorf("the test began with %s and left %s", before, after)
		}
	})
	config := p.config()
	config.Timeout = timeout
	return &fixture{T: t, profile: p, ctx: ctx, child: startChild(t, p, loopback), engine: newEngine(t, config)}
}

// A fixture is an engine here, connected to one in a second process.
type fixture struct {
	*testing.T
	profile
	ctx    context.Context
	child  *child
	engine *headrace.Engine
	peer   *headrace.Peer
}

func (p profile) config() headrace.Config {
	config := headrace.Config{Key: testKey, Listen: "127.0.0.1:0", Transport: p.transport, Encrypt: p.encrypt, Timeout: patience, Logger: silent}
	if p.transport == headrace.RDMA {
		if config.RDMADevices = nearDevices; os.Getenv(childEnv) != "" {
			config.RDMADevices = farDevices
		}
	}
	return config
}

// here makes a store in this process.
func (f *fixture) here(k kind, size int64) *store {
	f.Helper()
	s := must(newStore(f.engine, k, size, f.TempDir()))(f)
	f.Cleanup(func() {
		check(f, s.Close())
		s.discard()
	})
	return s
}

// A far store is one in the child, with an export that is attached here.
type far struct {
	*headrace.Remote
	child *child
	args  Args
}

func (f *fixture) there(k kind, size int64) *far {
	f.Helper()
	index := call[int](f.child, "NewStore", Args{Kind: k, Length: size})
	return f.export(Args{Store: index, Length: size, Rights: headrace.Read | headrace.Write})
}

func (f *fixture) export(args Args) *far {
	f.Helper()
	args.Token = call[string](f.child, "Export", args)
	return &far{must(f.peer.Attach(f.ctx, args.Token))(f), f.child, args}
}

func (s *far) put(offset int64, b []byte) {
	s.child.do("Put", Args{Store: s.args.Store, Offset: offset, Bytes: b})
}

func (s *far) get(offset, length int64) []byte {
	return call[[]byte](s.child, "Get", Args{Store: s.args.Store, Offset: offset, Length: length})
}

func (s *far) all() []byte     { return s.get(s.args.Offset, s.args.Length) }
func (s *far) fill(value byte) { s.child.do("Fill", Args{Store: s.args.Store, Value: value}) }

// scatter returns n spans whose destinations do not overlap, of lengths that
// reach each way in which a transport can send them.
func scatter(random *rand.Rand, size int64, n int, toLocal bool) []headrace.Span {
	spans := make([]headrace.Span, n)
	room := size / int64(n)
	for i, slot := range random.Perm(n) {
		length := random.Int64N(room+1) >> (4 * random.IntN(3))
		to, from := int64(slot)*room+random.Int64N(room-length+1), random.Int64N(size-length+1)
		if spans[i] = (headrace.Span{Local: from, Remote: to, Length: length}); toLocal {
			spans[i].Local, spans[i].Remote = to, from
		}
	}
	return spans
}

// roundTrip reads and then writes n spans, and checks every byte at both ends,
// outside the spans too.
func (f *fixture) roundTrip(local *store, remote *far, n int, seed uint64) (read, written headrace.Result) {
	f.Helper()
	random := rand.New(rand.NewPCG(seed, 1))
	ours, theirs := pattern(2*seed, local.Size()), pattern(2*seed+1, local.Size())
	local.put(0, ours)
	remote.put(0, theirs)

	spans := scatter(random, local.Size(), n, true)
	read = must(remote.Read(f.ctx, local.Region, spans))(f)
	var total int64
	for _, s := range spans {
		total += int64(copy(ours[s.Local:][:s.Length], theirs[s.Remote:]))
	}
	wantBytes(f, "after the read", local.all(), ours)
	if read.Bytes != total || read.Transport != f.transport || read.Encrypted != (f.encrypt == headrace.EncryptAlways) {
		f.Fatalf("a read of %d bytes gave %+v", total, read)
	}

	spans = scatter(random, local.Size(), n, false)
	written = must(remote.StartWrite(f.ctx, local.Region, spans).Wait())(f)
	for _, s := range spans {
		copy(theirs[s.Remote:][:s.Length], ours[s.Local:])
	}
	wantBytes(f, "after the write", remote.all(), theirs)
	return read, written
}

func testEveryPairOfLocations(f *fixture) {
	size := f.large/8 + 3
	for _, localKind := range kinds {
		for _, remoteKind := range kinds {
			f.Logf("local %s, remote %s", localKind, remoteKind)
			local, remote := f.here(localKind, size), f.there(remoteKind, size)
			f.roundTrip(local, remote, 1, 7)
			read, written := f.roundTrip(local, remote, 9, 2)

			want := must(headrace.Supports(f.transport, local.Location(), remote.Location()))(f)
			if f.transport == headrace.SharedMemory && remoteKind == own {
				want.DirectRead = want.DirectRead && canReadProcess(f.child.process.Process.Pid)
			}
			if read.Direct != want.DirectRead || written.Direct != want.DirectWrite {
				f.Errorf("direct read %v and write %v, but the table says %+v", read.Direct, written.Direct, want)
			}
		}
	}
}

func testAcceptorAsks(f *fixture) {
	f.child.do("Dial", Args{Address: f.engine.Addr()})
	dialled := f.peer
	f.peer = must(f.engine.Accept(f.ctx))(f)
	if f.peer.ID() != dialled.ID() || f.peer.ID() == f.engine.ID() || f.peer.Version() != headrace.ProtocolVersion {
		f.Fatalf("the accepted peer is %s, version %d; the dialled one is %s", f.peer.ID(), f.peer.Version(), dialled.ID())
	}
	for _, k := range []kind{allocated, oneFile} {
		f.roundTrip(f.here(own, 1<<20), f.there(k, 1<<20), 5, 3)
	}
}

func testLargeAndManySpans(f *fixture) {
	for _, k := range []kind{allocated, own, fileSet} {
		local, remote := f.here(own, f.large), f.there(k, f.large)
		f.roundTrip(local, remote, 10_000, 4)
		want := remote.all()
		must(remote.Read(f.ctx, local.Region, whole(f.large)))(f)
		wantBytes(f, "one large read", local.all(), want)
		local.put(0, pattern(99, f.large))
		must(remote.Write(f.ctx, local.Region, whole(f.large)))(f)
		wantBytes(f, "one large write", remote.all(), local.all())
	}
}

func testPast4GiB(f *fixture) {
	const size, mark = 4<<30 + 3<<20, 1 << 20
	// The emulator would take minutes over the whole of it, so there only the
	// offsets are large.
	k, spans := allocated, whole(size)
	marks := []int64{0, 2<<30 - mark/2, 4<<30 - mark/2, size - mark}
	if f.transport == headrace.RDMA || testing.Short() {
		k, spans = oneFile, nil
		for _, at := range marks {
			spans = append(spans, headrace.Span{Local: at, Remote: at, Length: mark})
		}
	}
	local, remote := f.here(k, size), f.there(k, size)
	for i, at := range marks {
		remote.put(at, pattern(uint64(i), mark))
	}
	must(remote.Read(f.ctx, local.Region, spans))(f)
	for i, at := range marks {
		wantBytes(f, fmt.Sprint("read at ", at), local.get(at, mark), pattern(uint64(i), mark))
		local.put(at, pattern(uint64(10+i), mark))
	}
	must(remote.Write(f.ctx, local.Region, spans))(f)
	for i, at := range marks {
		wantBytes(f, fmt.Sprint("written at ", at), remote.get(at, mark), pattern(uint64(10+i), mark))
	}
}

func testRightsAndRanges(f *fixture) {
	const offset, length = 5000, 100_000
	local := f.here(allocated, 2*length)
	for _, k := range kinds {
		all := f.there(k, 2*length)
		content := pattern(5, 2*length)
		all.put(0, content)
		readable := f.export(Args{Store: all.args.Store, Offset: offset, Length: length, Rights: headrace.Read})
		writable := f.export(Args{Store: all.args.Store, Offset: offset, Length: length, Rights: headrace.Write})

		_, err := readable.Write(f.ctx, local.Region, whole(1))
		wantError(f, err, headrace.ErrRights)
		_, err = writable.Read(f.ctx, local.Region, whole(1))
		wantError(f, err, headrace.ErrRights)
		for _, bad := range []headrace.Span{
			{Length: length + 1}, {Remote: length, Length: 1}, {Remote: -1, Length: 1}, {Length: -1},
			{Local: 2 * length, Length: 1}, {Local: -1, Length: 1}, {Remote: 1 << 62, Length: 1<<63 - 1},
		} {
			_, err = writable.Write(f.ctx, local.Region, []headrace.Span{{Length: 10}, bad})
			wantError(f, err, headrace.ErrRange)
		}
		wantBytes(f, "after refused writes", all.all(), content)

		must(readable.Read(f.ctx, local.Region, nil))(f)
		must(readable.Read(f.ctx, local.Region, whole(length)))(f)
		wantBytes(f, "part of a region", local.get(0, length), content[offset:][:length])
		local.fill(canary)
		must(writable.Write(f.ctx, local.Region, whole(length)))(f)
		copy(content[offset:][:length], local.memory)
		wantBytes(f, "around a part", all.all(), content)
	}
}

func testNotifications(f *fixture) {
	local := f.here(own, f.large)
	for _, k := range []kind{allocated, oneFile} {
		remote := f.there(k, f.large)
		next := Args{Store: remote.args.Store, Token: remote.args.Token, Lifetime: patience}
		local.put(0, pattern(6, f.large))
		var got Notified
		waiting := f.child.client.Go("Child.Notification", next, &got, nil)
		must(remote.Write(f.ctx, local.Region, whole(f.large), headrace.Notify([]byte("done"))))(f)
		check(f, (<-waiting.Done).Error)
		wantBytes(f, "the message", got.Message, []byte("done"))
		wantBytes(f, "at the notification", got.Store, local.all())
	}

	remote := f.there(allocated, 1)
	next := Args{Store: remote.args.Store, Token: remote.args.Token, Lifetime: patience}
	messages := [][]byte{{1}, nil, pattern(1, headrace.MaxNotification)}
	for _, message := range messages {
		must(remote.Write(f.ctx, local.Region, nil, headrace.Notify(message)))(f)
	}
	if _, err := remote.Write(f.ctx, local.Region, whole(2), headrace.Notify([]byte("failed"))); err == nil {
		f.Fatal("a write past the end succeeded")
	}
	for _, message := range messages {
		wantBytes(f, "in order", call[Notified](f.child, "Notification", next).Message, message)
	}
	next.Lifetime = quietPeriod
	if err := f.child.client.Call("Child.Notification", next, new(Notified)); err == nil || !strings.Contains(err.Error(), "deadline") {
		f.Fatalf("waiting for one notification too many: %v", err)
	}
}

func testUpdate(f *fixture) {
	const size = 200_000
	local, remote := f.here(allocated, 2*size), f.there(allocated, size)
	must(remote.Read(f.ctx, local.Region, whole(size)))(f)
	previous, previousContent := remote, remote.all()
	for i, k := range []kind{own, fileSet, allocated} {
		// Each range is longer than the last, which the reader cannot know yet.
		length := size + int64(i+1)
		target := f.there(k, 2*size)
		target.put(0, pattern(uint64(i), 2*size))
		f.child.do("Update", Args{Token: remote.args.Token, Store: target.args.Store, Offset: 77, Length: length})
		must(remote.Read(f.ctx, local.Region, whole(length)))(f)
		wantBytes(f, "after an update", local.get(0, length), target.get(77, length))
		if remote.Size() != length || remote.Location() != target.Location() {
			f.Fatalf("the remote is %d bytes in %v", remote.Size(), remote.Location())
		}

		f.child.do("Update", Args{Token: remote.args.Token, Store: target.args.Store, Length: length})
		local.fill(byte(i))
		must(remote.Write(f.ctx, local.Region, whole(length)))(f)
		wantBytes(f, "the new range", target.get(0, length), local.get(0, length))
		wantBytes(f, "the old range", previous.all(), previousContent)
		previous, previousContent = target, target.all()
	}
}

func testLifetime(f *fixture) {
	local, all := f.here(allocated, 10), f.there(allocated, 10)
	must(all.Read(f.ctx, local.Region, whole(10)))(f)
	remote := f.export(Args{Store: all.args.Store, Rights: headrace.Read, Lifetime: f.short})
	expired := time.After(f.short)
	must(remote.Read(f.ctx, local.Region, whole(10)))(f)

	// A frozen owner cannot close the export, but it ends all the same.
	f.child.freeze()
	<-expired
	ctx, cancel := context.WithTimeout(f.ctx, quietPeriod)
	defer cancel()
	_, err := remote.Read(ctx, local.Region, whole(10))
	wantError(f, err, context.DeadlineExceeded)

	f.child.thaw()
	_, err = remote.Read(f.ctx, local.Region, whole(10))
	wantError(f, err, headrace.ErrExportClosed)
	_, err = f.peer.Attach(f.ctx, remote.args.Token)
	wantError(f, err, headrace.ErrExportClosed)
}

func testConcurrent(f *fixture) {
	const callers, block, rounds = 48, 20_000, 4 // more callers than lanes
	for _, k := range []kind{allocated, oneFile} {
		remote, local := f.there(k, callers*block), f.here(own, 2*callers*block)
		var group errgroup.Group
		for i := range int64(callers) {
			out, in := local.memory[2*i*block:][:block], local.memory[(2*i+1)*block:][:block]
			group.Go(func() error {
				for round := range int64(rounds) {
					copy(out, pattern(uint64(i*rounds+round), block))
					if _, err := remote.Write(f.ctx, local.Region, []headrace.Span{{Local: 2 * i * block, Remote: i * block, Length: block}}); err != nil {
						return err
					}
					op := remote.StartRead(f.ctx, local.Region, []headrace.Span{{Local: (2*i + 1) * block, Remote: i * block, Length: block}})
					<-op.Done()
					if _, err := op.Wait(); err != nil || !bytes.Equal(in, out) {
						return fmt.Errorf("caller %d did not read back what it wrote (error: %w)", i, err)
					}
				}
				return nil
			})
		}
		check(f, group.Wait())
	}
}

func testNoAllocationForEachSpan(f *fixture) {
	const n = 2000
	local, remote := f.here(allocated, n*64), f.there(allocated, n*64)
	spans := scatter(rand.New(rand.NewPCG(1, 1)), n*64, n, true)
	allocations := testing.AllocsPerRun(5, func() {
		must(remote.Read(f.ctx, local.Region, spans))(f)
		must(remote.Write(f.ctx, local.Region, spans))(f)
	})
	if allocations > n/5 {
		f.Errorf("%v allocations for %d spans", allocations, 2*n)
	}
}

func testFileShrinks(f *fixture) {
	const size = 3 << 20
	local, remote := f.here(allocated, size), f.there(oneFile, size)
	remote.put(0, pattern(8, size))
	f.child.do("Truncate", Args{Store: remote.args.Store, Length: size / 2})
	for _, s := range []headrace.Span{{Length: size}, {Remote: size / 2, Length: 100}} {
		_, err := remote.Read(f.ctx, local.Region, []headrace.Span{s})
		wantError(f, err, headrace.ErrStorage)
	}
	must(remote.Read(f.ctx, local.Region, whole(size/2)))(f)
	wantBytes(f, "what is left", local.get(0, size/2), pattern(8, size/2))

	source := f.here(oneFile, size)
	check(f, source.files[0].Truncate(size/2))
	_, err := f.there(allocated, size).Write(f.ctx, source.Region, whole(size))
	wantError(f, err, headrace.ErrStorage)
}

// Each round maps fresh pages at one address, and the child reads and writes them.
func testAddressUsedAgain(f *fixture) {
	const size = 1 << 20
	place := must(unix.Mmap(-1, 0, size, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE))(f)
	defer func() { check(f, unix.Munmap(place)) }()
	remote := f.there(allocated, size)
	other := newEngine(f, f.config())
	peer, copied := must(other.Connect(f.ctx, f.engine.Addr()))(f), must(other.Alloc(size))(f)
	for round := range uint64(3) {
		must(unix.MmapPtr(-1, 0, unsafe.Pointer(&place[0]), size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE|unix.MAP_FIXED))(f)
		region := must(f.engine.Register(place))(f)
		copy(place, pattern(round, size))
		must(remote.Write(f.ctx, region, whole(size)))(f)
		wantBytes(f, "as a source", remote.all(), place)

		token := must(region.Export(headrace.ExportConfig{Rights: headrace.Read}))(f).Token()
		must(must(peer.Attach(f.ctx, token))(f).Read(f.ctx, copied, whole(size)))(f)
		wantBytes(f, "as an export", copied.Bytes(), place)

		remote.put(0, pattern(10+round, size))
		must(remote.Read(f.ctx, region, whole(size)))(f)
		wantBytes(f, "as a destination", place, remote.all())
		check(f, region.Close())
	}
}

// One thread that polled would use all of each period. The least of a few is
// taken, since the runtime tidies up after a transfer.
func testIdleUsesNoCPU(f *fixture) {
	const period = 300 * time.Millisecond
	f.roundTrip(f.here(allocated, 1<<20), f.there(oneFile, 1<<20), 3, 1)
	used := func() time.Duration { return cpuTime() + call[time.Duration](f.child, "CPUTime", Args{}) }
	least := time.Hour
	for try := 0; try < 10 && least > period/20; try++ {
		before := used()
		time.Sleep(period)
		least = min(least, used()-before)
	}
	if least > period/20 {
		f.Errorf("two idle engines used %v of CPU in %v", least, period)
	}
}
