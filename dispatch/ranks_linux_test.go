package dispatch_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

// flocks are what file systems make of the call.
var flocks = map[string]map[uint32]unix.Errno{
	"works": nil, "does nothing": {unix.SYS_FLOCK: 0}, "ENOLCK": {unix.SYS_FLOCK: unix.ENOLCK}, "ENOSYS": {unix.SYS_FLOCK: unix.ENOSYS},
}

// leaseTime is the Timeout of ranks that are to take over.
const leaseTime = 3 * time.Second

// atOnce runs subtests that mostly wait, without t.Parallel's limit.
func atOnce[T any](t *testing.T, cases map[string]T, test func(*testing.T, T)) {
	var all sync.WaitGroup
	for name, c := range cases {
		all.Go(func() { t.Run(name, func(t *testing.T) { test(t, c) }) })
	}
	all.Wait()
}

func startRanks(t *testing.T, count int, j job) (ranks []*child) {
	for range count {
		ranks = append(ranks, start(t, j))
	}
	return ranks
}

func awaitWaiting(t *testing.T, ranks []*child) {
	for _, rank := range ranks {
		eventually(t, "the rank waits", func() bool { return rank.report().Progress.Phase == dispatch.PhaseWaiting })
	}
}

func fetchedBy(t *testing.T, ranks []*child) (bytes int64) {
	t.Helper()
	for _, rank := range ranks {
		bytes += rank.succeeds(t).FetchedBytes
	}
	return bytes
}

func TestEightRanksRace(t *testing.T) {
	t.Parallel()
	tree := files{"a": random(1, 3*mib)}
	for i := range 30 {
		tree[fmt.Sprintf("%d/%d", i%5, i)] = random(uint64(i), 100)
	}
	source := tree.write(t)
	s := serve(t, source).ready(t)
	for name, fake := range flocks {
		t.Run(name, func(t *testing.T) {
			for _, dest := range []string{newDest(t), tempDir(t)} {
				want(t, "fetched by all", fetchedBy(t, startRanks(t, 8, job{Source: s.addr, Dest: dest, Fake: fake})), s.Progress().Bytes)
				wantCopy(t, dest, source)
			}
		})
	}
	dir := tempDir(t)
	want(t, "fetched of one file", fetchedBy(t, startRanks(t, 8, job{Source: s.addr + "/a", Dest: dir, Fake: flocks["does nothing"]})), 3*mib)
	wantFiles(t, dir, files{"a": tree["a"]})
}

func TestRanksTakeOver(t *testing.T) {
	source := files{"a": random(1, 16*mib), "d/b": "b"}.write(t)
	s := serve(t, source).ready(t)
	type fault struct {
		flock  string
		signal unix.Signal
	}
	atOnce(t, map[string]fault{
		"killed": {"works", unix.SIGKILL}, "killed without flock": {"ENOLCK", unix.SIGKILL},
		"frozen": {"works", unix.SIGSTOP}, "frozen without flock": {"does nothing", unix.SIGSTOP},
	}, func(t *testing.T, f fault) {
		dest, gate := newDest(t), newProxy(t, 0, s.addr)
		writer := start(t, job{Source: gate.addr, Dest: dest, Fake: flocks[f.flock], Transport: headrace.TCP, Threads: 2})
		gate.passUntil(t, func() bool { return writer.report().Progress.DoneBytes >= 2*mib })
		opts := options{Timeout: leaseTime, Wait: patience}
		if f == (fault{"works", unix.SIGKILL}) {
			opts.Timeout = time.Hour // flock shows the death, so nobody waits for this
		}
		others := startRanks(t, 7, job{Source: s.addr, Dest: dest, Fake: flocks[f.flock], Options: opts})
		awaitWaiting(t, others)
		check(t, writer.Process.Signal(f.signal))
		if fetched, lacked := fetchedBy(t, others), s.Progress().Bytes-2*mib; fetched > lacked {
			t.Fatalf("the others fetched %d bytes where %d were lacking", fetched, lacked)
		}
		wantCopy(t, dest, source)
		if f.signal == unix.SIGSTOP {
			writer.thaw()
			gate.open()
			writer.succeeds(t)
			wantCopy(t, dest, source)
		}
	})
}

func TestRanksWaitForASlowWriter(t *testing.T) {
	t.Parallel()
	// On a disk, the syncs of other tests could stall the writer's lease.
	source, dest := files{"a": random(1, 4*mib)}.write(t), tempDirIn(t, "/dev/shm")+"/dest"
	addr := serve(t, source).addr
	gate := newProxy(t, mib, addr)
	writer := start(t, job{Source: gate.addr, Dest: dest, Transport: headrace.TCP, Fake: flocks["does nothing"]})
	gate.awaitStop(t)
	others := startRanks(t, 2, job{Source: addr, Dest: dest, Options: options{Timeout: leaseTime, Wait: patience}, Fake: flocks["does nothing"]})
	awaitWaiting(t, others)
	impatient := startPull(t, overTCP(t), addr, dest, options{})
	time.Sleep(leaseTime + time.Second)
	impatient.cancel()
	_, err := impatient.wait()
	wantError(t, err, context.Canceled)
	gate.open()
	want(t, "fetched by the writer", writer.succeeds(t).FetchedBytes, 4*mib)
	want(t, "fetched by the others", fetchedBy(t, others), 0)
	for _, rank := range others {
		if read := rank.report().BytesRead; read == 0 || read >= 4*mib {
			t.Fatalf("a rank read %d bytes, where the writer had just verified the tree", read)
		}
	}
	wantCopy(t, dest, source)
}

func TestWaiterWantsAnotherVersion(t *testing.T) {
	first, second, dest := files{"a": random(1, 4*mib)}.write(t), files{"a": random(2, 4*mib)}.write(t), newDest(t)
	for _, path := range []string{first, first + "/a", second, second + "/a"} { // only the bytes differ
		check(t, unix.Utimes(path, make([]unix.Timeval, 2)))
	}
	gate := newProxy(t, mib, serve(t, first).addr)
	writer := startPull(t, overTCP(t), gate.addr, dest, options{})
	gate.awaitStop(t)
	waiter := startPull(t, nil, second, dest, options{})
	eventually(t, "it waits", func() bool { return waiter.Snapshot().Phase == dispatch.PhaseWaiting })
	gate.open()
	writer.succeeds(t)
	want(t, "fetched", waiter.succeeds(t).FetchedBytes, 4*mib)
	wantCopy(t, dest, second)
}

// A writer is frozen within each of its steps in turn, after any check that it
// made. Another takes over and finishes, and only then does the step happen.
func TestFrozenAtEveryStep(t *testing.T) {
	u := newUpgrade(t)
	const stride = 16
	firstSteps := map[string]int{}
	for step := 1; step <= stride; step++ {
		firstSteps[fmt.Sprint(step)] = step
	}
	atOnce(t, firstSteps, func(t *testing.T, step int) {
		for ; ; step += stride {
			dest := u.oldDest(t)
			frozen, taker := u.job(dest), u.job(dest)
			frozen.Signal, frozen.Step, frozen.Fake = unix.SIGSTOP, step, flocks["does nothing"]
			taker.Options.Timeout, taker.Fake = time.Second, flocks["does nothing"]
			sleeper := start(t, frozen)
			eventually(t, "the writer has stopped or ended", func() bool { return sleeper.isStopped() || sleeper.hasExited() })
			if sleeper.hasExited() {
				return
			}
			start(t, taker).succeeds(t)
			wantCopy(t, dest, u.next)
			sleeper.thaw()
			sleeper.succeeds(t)
			wantCopy(t, dest, u.next)
			wantFiles(t, setAside(t, dest), files{"edited": "my work"})
		}
	})
}

func TestLateWritesOfAnotherVersionMissDest(t *testing.T) {
	t.Parallel()
	late, source, dest := files{"a": random(1, 16*mib)}.write(t), files{"a": random(2, 16*mib)}.write(t), newDest(t)
	gone := serve(t, late).ready(t)
	sleeper := start(t, job{Source: gone.addr, Dest: dest, Signal: unix.SIGSTOP, Step: 12, Threads: 2, Options: options{Timeout: leaseTime}})
	eventually(t, "the writer has stopped in a write", sleeper.isStopped)
	pull(t, source, dest, options{Timeout: time.Second})
	check(t, gone.Close()) // so that it cannot start again
	sleeper.thaw()
	want(t, "the late writer failed", sleeper.end(t).Error != "", true)
	wantSame(t, describe(t, dest), describe(t, source))
}
