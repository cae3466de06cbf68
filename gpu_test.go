package headrace_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/testhost"
)

// These run on a GPU, or on the double that scripts/cuda-double builds.

// startGPU comes before leaks are counted, since the driver keeps what it opens at first.
func startGPU(t *testing.T) {
	testhost.NeedGPU(t)
	testhost.GPUFree(testhost.GPUAlloc(1, false))
}

func newGPUFixture(t *testing.T, p profile) *fixture {
	startGPU(t)
	f := newFixture(t, t.Context(), p, patience)
	f.peer = must(f.engine.Connect(f.ctx, f.child.address))(t)
	return f
}

// gpuPairs moves bytes both ways between each pair of kinds of which one is on a GPU.
func (f *fixture) gpuPairs(among []kind, size int64, direct func(local, remote kind) (read, write bool)) {
	for _, localKind := range among {
		for _, remoteKind := range among {
			if !localKind.isGPU() && !remoteKind.isGPU() {
				continue
			}
			f.Logf("local %s, remote %s", localKind, remoteKind)
			local, remote := f.here(localKind, size), f.there(remoteKind, size)
			read, written := f.roundTrip(local, remote, 9, 2)
			if wantRead, wantWrite := direct(localKind, remoteKind); read.Direct != wantRead || written.Direct != wantWrite {
				f.Errorf("the read was direct: %v, and the write: %v", read.Direct, written.Direct)
			}
		}
	}
}

func TestGPUEveryPair(t *testing.T) {
	for name, p := range map[string]profile{"SharedMemory": sharedMemory, "TCP": plainTCP, "TLS": encryptedTCP} {
		t.Run(name, func(t *testing.T) {
			f := newGPUFixture(t, p)
			f.gpuPairs(slices.Concat(gpuKinds, []kind{allocated, fileSet}), 1<<20+3, func(local, remote kind) (read, write bool) {
				return p.transport == headrace.SharedMemory && local.isGPU() && remote != pooledGPU && remote != fileSet, false
			})

			// Several slots to a piece, and more spans than a request holds.
			local, remote := f.here(carvedGPU, p.large), f.there(pooledGPU, p.large)
			f.roundTrip(local, remote, 10_000, 3)
			must(remote.Read(f.ctx, local.Region, whole(p.large)))(f)
			wantBytes(f, "one large read", local.all(), remote.all())
		})
	}
}

// The lab has no GPU, so the double decides what the adapter finds.
func TestGPUDirectRDMA(t *testing.T) {
	needLab(t)
	for peerMemory, reason := range map[string]string{"works": "", "": "peer memory: ibv_reg_mr", "broken": "see different bytes"} {
		t.Run("peer memory "+peerMemory, func(t *testing.T) {
			t.Setenv("HEADRACE_TEST_PEERMEM", peerMemory)
			var log syncBuffer
			f := newGPUFixture(t, softRoCE)
			config := f.config()
			config.RDMADevices, config.Logger = nearDevices[:1], slog.New(slog.NewTextHandler(&log, nil))
			f.engine = newEngine(t, config)
			f.peer = must(f.engine.Connect(f.ctx, f.child.address))(t)
			f.gpuPairs([]kind{carvedGPU, allocated, oneFile}, 300_003, func(local, remote kind) (read, write bool) {
				direct := reason == "" && local != oneFile && remote != oneFile
				return direct, direct
			})
			if warnings := strings.Count(log.text(), "GPUDirect RDMA does not work"); warnings != min(len(reason), 1) || !strings.Contains(log.text(), reason) {
				t.Errorf("the log has:\n%s", log.text())
			}
		})
	}
}

func TestGPUSoak(t *testing.T) {
	for name, p := range map[string]profile{"SharedMemory": sharedMemory, "TCP": trustedTCP} {
		t.Run(name, func(t *testing.T) {
			startGPU(t)
			runSoak(t, p, faults, []kind{allocatedGPU, carvedGPU, carvedGPU, pooledGPU, own})
		})
	}
}

func TestGPUMemoryIsReleasedOnlyOnceNoPeerMapsIt(t *testing.T) {
	const size = 1 << 20
	for name, letGo := range map[string]func(*child){"wakes": (*child).thaw, "dies": func(c *child) { c.kill() }} {
		t.Run(name, func(t *testing.T) {
			f := newGPUFixture(t, sharedMemory)
			block, released := testhost.GPUAlloc(2*size, false), make(chan int, 2)
			var regions []*headrace.Region
			for i := range 2 {
				region := must(f.engine.RegisterGPU(block+uintptr(i*size), size, func() { released <- i }))(t)
				must(f.there(allocatedGPU, size).Write(f.ctx, region, whole(size)))(t)
				regions = append(regions, region)
			}
			if name == "wakes" {
				defer holdDescriptors()()
			}
			f.child.freeze()
			check(t, errors.Join(regions[0].Close(), regions[1].Close()))
			time.Sleep(quietPeriod)
			if len(released) != 1 || <-released != 0 {
				t.Fatal("the last region of a block that a peer maps must wait, and only that")
			}
			letGo(f.child)
			eventually(t, "the release", func() bool { return len(released) == 1 })
			testhost.GPUFree(block)
		})
	}
}

func TestGPUBetweenEnginesOfOneProcess(t *testing.T) {
	const size = 1 << 20
	f := newGPUFixture(t, sharedMemory)
	source, other := f.here(carvedGPU, size), newEngine(t, f.config())
	source.put(0, pattern(1, size))
	remote := must(must(other.Connect(f.ctx, f.engine.Addr()))(t).Attach(f.ctx, must(source.Export(headrace.ExportConfig{Rights: headrace.Read}))(t).Token()))(t)
	local := must(newStore(other, allocatedGPU, size, ""))(t)
	if !must(remote.Read(f.ctx, local.Region, whole(size)))(t).Direct {
		t.Error("the read was staged")
	}
	wantBytes(t, "the copy", local.all(), source.all())
}

func TestGPUStagingIsLoggedOnce(t *testing.T) {
	const size = 1 << 20
	var log syncBuffer
	f := newGPUFixture(t, sharedMemory)
	config := f.config()
	config.Logger = slog.New(slog.NewTextHandler(&log, nil))
	f.engine = newEngine(t, config)
	f.peer = must(f.engine.Connect(f.ctx, f.child.address))(t)
	remote := f.there(allocatedGPU, size)
	for i, k := range []kind{carvedGPU, pooledGPU, pooledGPU} {
		must(remote.Write(f.ctx, f.here(k, size).Region, whole(size)))(t)
		if strings.Count(log.text(), "staged through the host") != min(i, 1) {
			t.Fatalf("after a write from %s memory the log has %q", k, log.text())
		}
	}
}

// The double's GPUs cannot map each other's memory. Real ones may.
func TestGPUToAnotherGPU(t *testing.T) {
	const size = 1 << 20
	f := newGPUFixture(t, sharedMemory)
	if len(must(headrace.GPUs())(t)) < 2 {
		t.Skip("needs two GPUs")
	}
	local, remote := must(f.engine.AllocGPU(1, size))(t), f.there(allocatedGPU, size)
	remote.put(0, pattern(1, size))
	must(remote.Read(f.ctx, local, whole(size)))(t)
	remote.fill(0)
	must(remote.Write(f.ctx, local, whole(size)))(t)
	wantBytes(t, "there and back", remote.all(), pattern(1, size))
}

func TestGPUWorkOnTheCallersStream(t *testing.T) {
	const size = 1 << 20
	f := newGPUFixture(t, sharedMemory)
	local, remote := f.here(carvedGPU, size), f.there(allocated, size)
	later := func(value byte) uintptr { return testhost.GPUFillLater(local.GPUPointer(), size, value, quietPeriod) }

	must(remote.StartWrite(f.ctx, local.Region, whole(size), headrace.AfterStream(later(1))).Wait())(t)
	wantBytes(t, "what the stream computed", remote.all(), bytes.Repeat([]byte{1}, size))

	stream := later(2)
	must(remote.Read(f.ctx, local.Region, whole(size), headrace.AfterStream(stream)))(t)
	check(t, local.WaitStream(f.ctx, stream))
	wantBytes(t, "what was read after the stream's work", local.all(), remote.all())

	ctx, cancel := context.WithCancel(f.ctx)
	cancel()
	stream = later(3)
	wantError(t, local.WaitStream(ctx, stream), context.Canceled)
	if check(t, local.WaitStream(f.ctx, stream)); !local.holdsOnly(3) {
		t.Error("WaitStream returned before the work was done")
	}
}

func TestGPUWrongCalls(t *testing.T) {
	f := newGPUFixture(t, sharedMemory)
	if !f.here(allocatedGPU, 1000).holdsOnly(0) {
		t.Error("new memory is not zeroed")
	}
	block := testhost.GPUAlloc(1<<20, false)
	defer testhost.GPUFree(block)
	for want, call := range map[string]func() (*headrace.Region, error){
		"there is no GPU 99":        func() (*headrace.Region, error) { return f.engine.AllocGPU(99, 1) },
		"out of memory":             func() (*headrace.Region, error) { return f.engine.AllocGPU(0, 1<<50) },
		"not the memory of one GPU": func() (*headrace.Region, error) { return f.engine.RegisterGPU(block, 1<<45, nil) },
		"at 0x1000 are not":         func() (*headrace.Region, error) { return f.engine.RegisterGPU(0x1000, 1, nil) },
		"the size is -1":            func() (*headrace.Region, error) { return f.engine.RegisterGPU(block, -1, nil) },
	} {
		if _, err := call(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestCopy(t *testing.T) { testCopy(t, kinds) }

func TestGPUCopy(t *testing.T) {
	testhost.NeedGPU(t)
	testCopy(t, []kind{carvedGPU, allocated, own, fileSet})
}

func testCopy(t *testing.T, among []kind) {
	const size = 10<<20 + 3 // each worker has more than a slot
	f, random := &fixture{T: t, engine: newEngine(t, headrace.Config{})}, rand.New(rand.NewPCG(1, 1))
	for _, from := range among {
		source, content := f.here(from, size), pattern(1, size)
		source.put(0, content)
		for _, to := range among {
			target, want := f.here(to, size), make([]byte, size)
			target.put(0, want)
			for _, spans := range [][]headrace.Span{scatter(random, size, 300, true), {{Local: 1, Length: size - 1}}, nil} {
				check(t, f.engine.Copy(t.Context(), target.Region, source.Region, spans))
				for _, s := range spans {
					copy(want[s.Local:][:s.Length], content[s.Remote:])
				}
				wantBytes(t, string(from+" to "+to), target.all(), want)
			}
		}

		tail := make([]byte, 10)
		must(source.WriteAt([]byte("end"), size-3))(t)
		if n, err := source.ReadAt(tail, size-3); string(tail[:n]) != "end" || !errors.Is(err, io.EOF) {
			t.Errorf("the end of %s memory is %q: %v", from, tail[:n], err)
		}
		_, err := source.WriteAt(tail, size-3)
		wantError(t, err, headrace.ErrRange)
		_, err = source.ReadAt(tail, -1)
		wantError(t, err, headrace.ErrRange)
	}

	target, shrunk := f.here(among[0], size), f.here(oneFile, size)
	check(t, shrunk.files[0].Truncate(size/2))
	wantError(t, f.engine.Copy(t.Context(), target.Region, shrunk.Region, whole(size)), headrace.ErrStorage)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, f.engine.Copy(ctx, target.Region, shrunk.Region, whole(1)), context.Canceled)
	check(t, shrunk.Close())
	wantError(t, f.engine.Copy(t.Context(), target.Region, shrunk.Region, whole(1)), headrace.ErrClosed)
}
