package dispatch_test

import (
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

// An upgrade is two versions of a tree that differ in every way that a commit knows.
type upgrade struct{ old, next string }

func newUpgrade(t *testing.T) upgrade {
	big := random(1, mib+9)
	u := upgrade{
		files{"big": big, "same": "same", "edited": "1", "locked/f": "1", "stale/f": "1", "to-dir": "1", "to-file/f": "1"}.write(t),
		files{"big": big[:mib] + "different", "same": "same", "edited": "2", "locked/f": "2", "new/empty/": "", "to-dir/f": "2", "to-file": "2"}.write(t),
	}
	for _, dir := range []string{u.old + "/locked", u.next + "/locked", u.next + "/new"} {
		check(t, os.Chmod(dir, 0o555))
	}
	check(t, os.Chmod(u.next+"/same", 0o444))
	return u
}

// oldDest returns a DEST, fit for an unprivileged job, that has the old version with a file edited.
func (u upgrade) oldDest(t *testing.T) string {
	dest := newDest(t)
	_, err := pullWith(t.Context(), nil, u.old, dest, options{})
	check(t, err)
	files{"edited": "my work"}.writeTo(t, dest)
	if os.Geteuid() == 0 {
		check(t, filepath.WalkDir(dest, func(path string, _ fs.DirEntry, _ error) error { return os.Chown(path, nobody, nobody) }))
	}
	return dest
}

func (u upgrade) job(dest string) job {
	return job{Source: u.next, Dest: dest, Options: options{Stale: dispatch.StaleDelete}, Unprivileged: true}
}

func TestKilledAtEveryStepIntoANewDest(t *testing.T) {
	t.Parallel()
	u := newUpgrade(t)
	for step := 1; ; step++ {
		dest := newDest(t)
		doomed := u.job(dest)
		doomed.Signal, doomed.Step = unix.SIGKILL, step
		survived := start(t, doomed).end(t).Ended
		if exists(dest) {
			wantSame(t, describe(t, dest), describe(t, u.next))
		}
		start(t, u.job(dest)).succeeds(t)
		wantCopy(t, dest, u.next)
		if survived {
			want(t, fmt.Sprint("a pull has more steps than 20; it ended at ", step), step > 20, true)
			return
		}
	}
}

func TestKilledAtEveryStepIntoAnExistingDest(t *testing.T) {
	t.Parallel()
	u, journals := newUpgrade(t), 0
	for step, survived := 1, false; !survived; step++ {
		dest := u.oldDest(t)
		before, doomed := describe(t, dest), u.job(dest)
		doomed.Signal, doomed.Step = unix.SIGKILL, step
		survived = start(t, doomed).end(t).Ended

		next := u.job(dest)
		if exists(dest + "/.headrace/journal") {
			journals++
			wantError(t, tryPull(t, dest, newDest(t), options{}), nil, "has not finished its commit")
			next.Source = "/nonexistent" // finishing needs no source
			start(t, next).end(t)
		} else {
			if now := describe(t, dest); !maps.Equal(now, before) {
				wantSame(t, now, describe(t, u.next))
			}
			start(t, next).succeeds(t)
		}
		wantCopy(t, dest, u.next)
		wantFiles(t, setAside(t, dest), files{"edited": "my work"})
	}
	want(t, fmt.Sprint("more than 10 kills hit the commit; they were ", journals), journals > 10, true)
}

func TestResumeVerifiesAndFetchesOnlyWhatItLacks(t *testing.T) {
	t.Parallel()
	tree := files{"a": random(1, 9*mib), "b": random(2, 7*mib+5)}
	for i := range 40 {
		tree[fmt.Sprint("small/", i)] = random(uint64(i), 100_000)
	}
	source, rng := tree.write(t), rand.New(rand.NewPCG(3, 4))
	s := serve(t, source).ready(t)
	for range 4 {
		dest, gate, moment := newDest(t), newProxy(t, 0, s.addr), 1+rng.Int64N(8*mib)
		doomed := start(t, job{Source: gate.addr, Dest: dest, Transport: headrace.TCP, Threads: 2})
		gate.passUntil(t, func() bool { return doomed.report().Progress.DoneBytes >= moment })
		doomed.kill()
		want(t, "DEST exists", exists(dest), false)

		// Count the chunks that are staged and right, and spoil one of them.
		stages, _ := filepath.Glob(filepath.Dir(dest) + "/.headrace-partial.dest/stage.*")
		want(t, "stages", len(stages), 1)
		lacking, spoiled := s.Progress().Bytes, false
		walk(t, stages[0], func(path string, _ fs.FileInfo, content []byte) {
			for at := 0; at < len(content); at += mib {
				switch chunk := tree[path][at:min(at+mib, len(tree[path]))]; {
				case string(content[at:min(at+mib, len(content))]) != chunk:
				case spoiled:
					lacking -= int64(len(chunk))
				default:
					overwrite(t, stages[0]+"/"+path, int64(at), "rot")
					spoiled = true
				}
			}
		})
		want(t, "something was staged", spoiled, true)
		want(t, "fetched", pull(t, s.addr, dest, options{}).FetchedBytes, lacking)
		wantCopy(t, dest, source)
	}
}

func TestSourceRestarts(t *testing.T) {
	t.Parallel()
	source, dest := files{"a": random(1, 32*mib)}.write(t), newDest(t)
	server, addr := startServer(t, job{Serve: source})
	gate := newProxy(t, 0, addr)
	r := startPull(t, overTCP(t), gate.addr, dest, options{})
	for _, moment := range []int64{2 * mib, 12 * mib} {
		gate.passUntil(t, func() bool { return r.Snapshot().DoneBytes >= moment })
		server.kill()
		gate.passUntil(t, func() bool { return r.Snapshot().Phase == dispatch.PhaseConnecting })
		server, _ = startServer(t, job{Serve: source, Listen: addr})
	}
	gate.open()
	want(t, "fetched", r.succeeds(t).FetchedBytes, 32*mib)
	wantCopy(t, dest, source)
}

func TestSourceRestartsUnderEachTransport(t *testing.T) {
	t.Parallel()
	source := files{"a": random(1, 48*mib)}.write(t)
	for _, transport := range []headrace.Transport{headrace.Auto, headrace.SharedMemory, headrace.TCP} {
		server, addr := startServer(t, job{Serve: source})
		dest := newDest(t)
		puller := start(t, job{Source: addr, Dest: dest, Transport: transport, Signal: unix.SIGSTOP, Step: 12, Threads: 2})
		eventually(t, "the pull has stopped midway", puller.isStopped)
		server.kill()
		puller.thaw()
		eventually(t, "the pull has lost its source", func() bool { return puller.report().Progress.Phase == dispatch.PhaseConnecting || puller.hasExited() })
		startServer(t, job{Serve: source, Listen: addr})
		want(t, "fetched", puller.succeeds(t).FetchedBytes, 48*mib)
		wantCopy(t, dest, source)
	}
}

func TestSourceFreezesOrDiesForGood(t *testing.T) {
	t.Parallel()
	source := files{"a": random(1, 32*mib)}.write(t)
	for kind, fail := range map[error]func(*child){headrace.ErrTimeout: func(c *child) { c.freeze(t) }, headrace.ErrPeerLost: (*child).kill} {
		server, addr := startServer(t, job{Serve: source})
		dest, gate := newDest(t), newProxy(t, 2*mib, addr)
		engine := newEngine(t, headrace.Config{Transport: headrace.TCP, Timeout: 3 * time.Second})
		r := startPull(t, engine, gate.addr, dest, options{Timeout: 3 * time.Second})
		gate.awaitStop(t)
		fail(server)
		gate.open()
		_, err := r.wait()
		wantError(t, err, kind, "resumes")
		want(t, "DEST exists", exists(dest), false)
		pull(t, source, dest, options{})
		wantCopy(t, dest, source)
	}
}

func TestStuckPullersHoldUpNobody(t *testing.T) {
	t.Parallel()
	source := files{"a": random(1, 24*mib)}.write(t)
	s := serve(t, source).ready(t)
	for _, transport := range []headrace.Transport{headrace.SharedMemory, headrace.TCP} {
		frozen := start(t, job{Source: s.addr, Dest: newDest(t), Transport: transport, Signal: unix.SIGSTOP, Step: 12})
		eventually(t, "the pull has stopped midway", frozen.isStopped)
		start(t, job{Source: s.addr, Dest: newDest(t), Transport: transport, Signal: unix.SIGKILL, Step: 12}).end(t)
	}
	gate := newProxy(t, mib, s.addr)
	startPull(t, overTCP(t), gate.addr, newDest(t), options{})
	gate.awaitStop(t)
	openStream(t, connect(t, overTCP(t), s.addr)) // and never asks

	dest := newDest(t)
	pull(t, s.addr, dest, options{})
	wantCopy(t, dest, source)
	began := time.Now()
	check(t, s.Close())
	want(t, "Close waited for a timeout", time.Since(began) > headrace.DefaultTimeout/2, false)
	want(t, "counters", s.Stats(), dispatch.ServeStats{FinishedPulls: 1, FailedPulls: 6})
}
