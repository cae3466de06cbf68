package dispatch_test

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

const memoryLimit = 256 * mib

func wantWithin(t *testing.T, what string, bytes, limit int64) {
	t.Helper()
	t.Logf("%s: %d MiB", what, bytes/mib)
	if bytes <= 0 || bytes > limit {
		t.Fatalf("%s: got %d bytes, want some and at most %d MiB", what, bytes, limit/mib)
	}
}

// sparseTree returns files of zeros that take no space.
func sparseTree(t *testing.T, count int, size int64) string {
	source := tempDir(t)
	for i := range count {
		path := fmt.Sprint(source, "/", i)
		check(t, os.WriteFile(path, nil, 0o644))
		check(t, os.Truncate(path, size))
	}
	return source
}

func TestMemoryForManyFiles(t *testing.T) {
	t.Parallel()
	const dirs, perDir = 200, 1000
	top := tempDirIn(t, "/dev/shm")
	for d := range dirs {
		dir := files{"first": "x", "empty": ""}.writeTo(t, fmt.Sprint(top, "/src/", d))
		for i := range perDir - 2 {
			check(t, os.Link(dir+"/empty", fmt.Sprintf("%s/model-%05d-of-%05d.safetensors", dir, i, perDir)))
		}
	}
	_, addr := startServer(t, job{Serve: top + "/src"})
	for _, into := range []string{"a new DEST", "an existing one"} {
		puller := start(t, job{Source: addr, Dest: top + "/dest"})
		want(t, "files", puller.succeeds(t).Files, dirs*perDir)
		wantWithin(t, "peak memory into "+into, puller.report().PeakMemory, memoryLimit)
	}
}

func TestMemoryForManyBytes(t *testing.T) {
	t.Parallel()
	source, dest := sparseTree(t, 2, 3*memoryLimit/4), newDest(t)
	addr := serve(t, source).addr
	for _, into := range []string{"a new DEST", "an existing one"} {
		puller := start(t, job{Source: addr, Dest: dest, Transport: headrace.TCP, Threads: 64})
		puller.succeeds(t)
		wantWithin(t, "peak memory into "+into, puller.report().PeakMemory, memoryLimit)
	}
}

func TestFleetOfPullers(t *testing.T) {
	t.Parallel()
	const pullers = 256
	source := files{"a": random(1, mib)}.write(t)
	server, addr := startServer(t, job{Serve: source})
	// Each puller stops short of its last bytes, so all are in the middle at once.
	gates, fleet, parent := make([]*proxy, pullers), make([]*running, pullers), tempDir(t)
	for i := range fleet {
		gates[i] = newProxy(t, mib/8, addr)
		fleet[i] = startPull(t, overTCP(t), gates[i].addr, parent+"/"+strconv.Itoa(i), options{})
	}
	for _, gate := range gates {
		gate.awaitStop(t)
	}
	eventually(t, "all are being served", func() bool { return server.report().Stats.ActivePulls == pullers })
	for _, gate := range gates {
		gate.open()
	}
	for i, r := range fleet {
		want(t, "fetched", r.succeeds(t).FetchedBytes, mib)
		wantSame(t, describe(t, parent+"/"+strconv.Itoa(i)), describe(t, source))
	}
	eventually(t, "all are counted", func() bool { return server.report().Stats == dispatch.ServeStats{FinishedPulls: pullers} })
	wantWithin(t, "the server's peak memory", server.report().PeakMemory, memoryLimit)
}

// The disk is as slow as can be: no sync ever returns.
func TestSlowDiskHoldsThePullBack(t *testing.T) {
	t.Parallel()
	// The budgets for finished and for unfinished files, and a chunk for each worker.
	const unwritten = 128*mib + 128*mib + 4*mib
	for _, size := range []int64{mib, 4 * mib, 512 * mib} {
		t.Run(fmt.Sprint(size/mib, " MiB files"), func(t *testing.T) {
			puller := start(t, job{
				Source: sparseTree(t, int(512*mib/size), size), Dest: newDest(t), Threads: 2,
				Hang: []uint32{unix.SYS_FSYNC, unix.SYS_SYNCFS}, Fake: map[uint32]unix.Errno{unix.SYS_SYNC_FILE_RANGE: 0},
			})
			done := func() int64 { return puller.report().Progress.DoneBytes }
			eventually(t, "the pull has used its budget", func() bool { return done() >= 100*mib })
			for before := int64(0); done() != before; time.Sleep(500 * time.Millisecond) {
				before = done()
			}
			wantWithin(t, "written and not synced", done(), unwritten)
		})
	}
}

func TestNothingAppearsUnsynced(t *testing.T) {
	t.Parallel()
	many := files{}
	for i := range 100 {
		many[strconv.Itoa(i)] = "new"
	}
	old := files{"0": "old"}
	// A few files get a sync each, and many share one of the file system.
	for call, source := range map[uint32]string{unix.SYS_FSYNC: files{"0": "new"}.write(t), unix.SYS_SYNCFS: many.write(t)} {
		fresh, existing := newDest(t), old.write(t)
		for _, dest := range []string{fresh, existing} {
			last := start(t, job{Source: source, Dest: dest, Fake: map[uint32]unix.Errno{call: unix.EIO}}).end(t)
			wantError(t, errors.New(last.Error), nil, dest, unix.EIO.Error())
		}
		want(t, "DEST exists", exists(fresh), false)
		wantFiles(t, existing, old)
	}
}
