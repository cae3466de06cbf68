package rdma

import (
	"bytes"
	"errors"
	"io"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

func packetsSent(t *testing.T, device string) int {
	text, err := os.ReadFile("/sys/class/infiniband/" + device + "/ports/1/hw_counters/sent_pkts")
	must(t, err)
	count, err := strconv.Atoi(strings.TrimSpace(string(text)))
	must(t, err)
	return count
}

func TestCopyCrossesTheDevices(t *testing.T) {
	l := open(t, on(t, "rxe0"), on(t, "rxe1"))
	const size = 5<<20 + 123 // more than one chain
	source, local, target := noise(t, size), zeros(t, size), zeros(t, size)
	from, to := l.offer(t, source, transport.Read), l.offer(t, target, transport.Write)
	sent, answered, progress := packetsSent(t, "rxe0"), packetsSent(t, "rxe1"), l.requester.pipe.Progress()

	must(t, l.copyAll(transport.Read, local, from))
	must(t, l.copyAll(transport.Write, local, to))
	same(t, target.Bytes(), source.Bytes())
	if moved := l.requester.pipe.Progress() - progress; moved < 2*size {
		t.Errorf("reported %d bytes of progress", moved)
	}
	// The kernel caches its counters for 10 ms.
	time.Sleep(20 * time.Millisecond)
	if sent, answered = packetsSent(t, "rxe0")-sent, packetsSent(t, "rxe1")-answered; min(sent, answered) < size/4096 {
		t.Errorf("the devices sent only %d and %d packets", sent, answered)
	}
}

func TestMoreSpansThanTheQueueHolds(t *testing.T) {
	l := open(t, on(t, "rxe0"), on(t, "rxe1"))
	count := 3*DefaultTuning.CQDepth + 1
	source, got := noise(t, count), zeros(t, count)
	var local, remote []memory.Range
	for i := range int64(count) {
		local, remote = append(local, span(i, 1)...), append(remote, span(int64(count)-1-i, 1)...)
	}
	h := l.offer(t, source, transport.Read)
	allocations := testing.AllocsPerRun(2, func() { must(t, l.requester.Copy(transport.Read, got, local, h, remote)) })
	slices.Reverse(got.Bytes())
	same(t, got.Bytes(), source.Bytes())
	// The race detector makes purego's pool allocate.
	build, _ := debug.ReadBuildInfo()
	if allocations > 0 && !slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Errorf("a copy made %v allocations", allocations)
	}
}

func TestTheDeviceEnforcesRangeAndRights(t *testing.T) {
	requester, owner := on(t, "rxe0"), on(t, "rxe1")
	region, local := noise(t, 8192), noise(t, 100)
	before := bytes.Clone(region.Bytes())
	view := keep(t, region.View(memory.Range{Offset: 1001, Length: 100}))
	for name, c := range map[string]struct {
		granted, tried transport.Access
		offset         int64
	}{
		"write without the right": {transport.Read, transport.Write, 0},
		"read without the right":  {transport.Write, transport.Read, 0},
		"read one byte before":    {readWrite, transport.Read, -1},
		"read one byte after":     {readWrite, transport.Read, 1},
		"write one byte before":   {readWrite, transport.Write, -1},
		"write one byte after":    {readWrite, transport.Write, 1},
	} {
		t.Run(name, func(t *testing.T) {
			l := open(t, requester, owner)
			wantError(t, l.requester.Copy(c.tried, local, whole(local), l.offer(t, view, c.granted), span(c.offset, 100)), transport.ErrRevoked)
			same(t, region.Bytes(), before)
		})
	}
	l := open(t, requester, owner)
	must(t, l.copyAll(transport.Read, local, l.offer(t, view, readWrite)))
	same(t, local.Bytes(), before[1001:1101])
}

func TestAStaleKeyFailsOnlyItsLane(t *testing.T) {
	requester, owner := on(t, "rxe0"), on(t, "rxe1")
	first, second, third := open(t, requester, owner), open(t, requester, owner), open(t, requester, owner)
	region, local := zeros(t, 4096), noise(t, 4096)
	view := region.View(whole(region)[0])
	stale := first.offer(t, view, readWrite).(*handle)
	must(t, view.Close())
	fresh := first.offer(t, keep(t, region.View(whole(region)[0])), readWrite).(*handle)

	wantError(t, first.copyAll(transport.Write, local, stale), transport.ErrRevoked)
	stale.key.RKey = fresh.key.RKey // as if the device had reused it
	wantError(t, second.copyAll(transport.Write, local, stale), transport.ErrRevoked)
	same(t, region.Bytes(), make([]byte, 4096))

	must(t, third.copyAll(transport.Write, local, fresh))
	same(t, region.Bytes(), local.Bytes())
}

func TestNothingLandsAfterAStop(t *testing.T) {
	aborted := errors.New("aborted")
	for name, c := range map[string]struct {
		access transport.Access
		stop   func(l link, view *memory.Region) error
		want   error
	}{
		"a read is aborted":      {transport.Read, func(l link, _ *memory.Region) error { l.requester.pipe.Abort(aborted); return nil }, aborted},
		"a read loses its view":  {transport.Read, func(_ link, view *memory.Region) error { return view.Close() }, transport.ErrRevoked},
		"a write loses its view": {transport.Write, func(_ link, view *memory.Region) error { return view.Close() }, transport.ErrRevoked},
		"a write loses its lane": {transport.Write, func(l link, _ *memory.Region) error {
			defer l.requester.pipe.Abort(aborted)
			return l.owner.Close()
		}, aborted},
	} {
		t.Run(name, func(t *testing.T) {
			l := open(t, on(t, "rxe0"), on(t, "rxe1"))
			source, target := noise(t, 256<<10), zeros(t, 256<<10)
			local, view := source, target
			if c.access == transport.Read {
				local, view = target, source
			}
			h := l.offer(t, view, c.access)
			ranges := slices.Repeat(whole(local), 1<<16) // far more than the test has time for
			start := l.requester.pipe.Progress()
			done := make(chan error, 1)
			go func() { done <- l.requester.Copy(c.access, local, ranges, h, ranges) }()
			for l.requester.pipe.Progress() == start && len(done) == 0 {
				time.Sleep(time.Millisecond)
			}

			must(t, c.stop(l, view))
			if c.access == transport.Write {
				clear(target.Bytes())
			}
			wantError(t, <-done, c.want)
			if c.access == transport.Read {
				must(t, l.requester.Close())
				clear(target.Bytes())
			}
			time.Sleep(100 * time.Millisecond)
			same(t, target.Bytes(), make([]byte, target.Size()))
		})
	}
}

func TestWaitingUsesNoCPU(t *testing.T) {
	l := open(t, on(t, "rxe0"), on(t, "rxe1"))
	h, local := l.offer(t, noise(t, 100), transport.Read), zeros(t, 100)
	must(t, l.owner.Close()) // so the read is never answered
	cpu := func() time.Duration {
		var usage unix.Rusage
		must(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	const wait = 600 * time.Millisecond
	before := cpu()
	time.AfterFunc(wait, func() { l.requester.pipe.Abort(os.ErrDeadlineExceeded) })
	wantError(t, l.copyAll(transport.Read, local, h), os.ErrDeadlineExceeded)
	if used := cpu() - before; used > wait/2 {
		t.Errorf("waiting for %v took %v of CPU", wait, used)
	}
}

func TestReadOnlyMemoryIsOnlyASource(t *testing.T) {
	l := open(t, on(t, "rxe0"), on(t, "rxe1"))
	content := noise(t, 10000).Bytes()
	_, path := file(t, content)
	f, err := os.Open(path)
	must(t, err)
	defer f.Close()
	mapping, err := unix.Mmap(int(f.Fd()), 0, len(content), unix.PROT_READ, unix.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(mapping)) })
	readOnly, target, local := keep(t, memory.Wrap(mapping)), zeros(t, len(content)), zeros(t, len(content))

	h := l.offer(t, target, readWrite)
	wantError(t, l.copyAll(transport.Read, readOnly, h), transport.ErrNotDirect)
	must(t, l.copyAll(transport.Write, readOnly, h))
	same(t, target.Bytes(), content)

	_, err = l.tryOffer(t, readOnly, readWrite)
	wantError(t, err, transport.ErrNotDirect)
	must(t, l.copyAll(transport.Read, local, l.offer(t, readOnly, transport.Read)))
	same(t, local.Bytes(), content)

	kept, _ := readOnly.Registration(&l.owner.device.offerKeys[readWrite], func() (io.Closer, error) {
		return refusal{errors.New("the kernel would be asked again")}, nil
	})
	err = kept.(refusal).error
	wantError(t, err, unix.EFAULT)
}

func TestFilesAreStaged(t *testing.T) {
	l := open(t, on(t, "rxe0"), on(t, "rxe1"))
	const size = maxWindow + maxWindow/2 + 7 // the ring wraps
	content := noise(t, size).Bytes()
	source, _ := file(t, content)
	for _, view := range []*memory.Region{source, zeros(t, 0)} {
		_, err := l.tryOffer(t, view, transport.Read)
		wantError(t, err, transport.ErrNotDirect)
	}
	wantError(t, l.copyAll(transport.Write, source, l.offer(t, zeros(t, size), transport.Write)), transport.ErrNotDirect)

	host := zeros(t, size)
	l.stage(t, source, host, append(span(1000, size-1000), span(0, 1000)...))
	same(t, host.Bytes(), slices.Concat(content[size-1000:], content[:size-1000]))
	same(t, l.requester.window.slots(), make([]byte, maxWindow)) // host memory needs no second copy

	target, path := file(t, make([]byte, size))
	link{requester: l.owner, owner: l.requester}.stage(t, source, target, whole(target))
	got, err := os.ReadFile(path)
	must(t, err)
	same(t, got, content)
}

func TestASlotLargerThanTheReceiversWindow(t *testing.T) {
	l := open(t, on(t, "rxe0"), on(t, "rxe1"))
	l.requester.window.size = minWindow
	source := noise(t, 3*minWindow+1)
	target, path := file(t, make([]byte, source.Size()))
	l.stage(t, source, target, whole(target))
	got, err := os.ReadFile(path)
	must(t, err)
	same(t, got, source.Bytes())
	same(t, l.requester.window.region.Bytes()[minWindow:maxWindow], make([]byte, maxWindow-minWindow))
}

func TestNothingLeaks(t *testing.T) {
	needLab(t)
	census := func() string {
		descriptors, err := os.ReadDir("/proc/self/fd")
		must(t, err)
		return run(t, "rdma", "resource", "show") + strconv.Itoa(len(descriptors)) + " descriptors, lockable " + strconv.FormatInt(verbs.Lockable(), 10)
	}
	census() // Go's poller opens descriptors on first use
	before := census()
	t.Run("use", func(t *testing.T) {
		requester, owner := on(t, "rxe0"), on(t, "rxe3", "rxe1")
		impatient(requester)
		l := open(t, requester, owner)
		must(t, l.copyAll(transport.Read, zeros(t, 100), l.offer(t, noise(t, 100), transport.Read)))
		if _, err, _ := tryOpen(t, requester, on(t, "rxe3")); err == nil {
			t.Error("opened a lane between rails")
		}
		if census() == before {
			t.Error("the census does not see open lanes")
		}
	})
	if after := census(); after != before {
		t.Errorf("before:\n%s\nafter:\n%s", before, after)
	}
}

// BenchmarkCopy has one operation under way at a time.
func BenchmarkCopy(b *testing.B) {
	for _, c := range []struct {
		name        string
		access      transport.Access
		block, many int
	}{
		{"read 8 B", transport.Read, 8, 1},
		{"read 1024 x 4 KiB", transport.Read, 4 << 10, 1024},
		{"read 1 MiB", transport.Read, 1 << 20, 1},
		{"read 32 x 1 MiB", transport.Read, 1 << 20, 32},
		{"write 1 MiB", transport.Write, 1 << 20, 1},
		{"write 32 x 1 MiB", transport.Write, 1 << 20, 32},
	} {
		b.Run(c.name, func(b *testing.B) {
			l := open(b, on(b, "rxe0"), on(b, "rxe1"))
			local := zeros(b, c.block)
			h, ranges := l.offer(b, noise(b, c.block), readWrite), slices.Repeat(whole(local), c.many)
			must(b, l.copyAll(c.access, local, h))
			b.SetBytes(int64(c.block * c.many))
			b.ReportAllocs()
			for b.Loop() {
				must(b, l.requester.Copy(c.access, local, ranges, h, ranges))
			}
		})
	}
}
