package dispatch_test

import (
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

func TestChangesWhileServedNeverMix(t *testing.T) {
	old, fresh := random(1, 12*mib), random(2, 12*mib)
	for name, c := range map[string]struct {
		change func(path string)
		wanted files
	}{
		"rewritten": {func(path string) { overwrite(t, path, 0, fresh) }, files{"w": fresh}},
		"shrunk":    {func(path string) { check(t, os.Truncate(path, mib+1)) }, files{"w": old[:mib+1]}},
		"grown":     {func(path string) { overwrite(t, path, 12*mib, "more") }, files{"w": old + "more"}},
		"removed":   {func(path string) { check(t, os.Remove(path)) }, files{}},
		"replaced": {func(path string) {
			check(t, os.Rename(files{"w": fresh}.write(t)+"/w", path))
		}, files{"w": fresh}},
	} {
		t.Run(name, func(t *testing.T) {
			source, dest := files{"w": old}.write(t), newDest(t)
			addr := serve(t, source).ready(t).addr
			gate := newProxy(t, 2*mib, addr)
			r := startPull(t, overTCP(t), gate.addr, dest, options{})
			gate.awaitStop(t)
			c.change(source + "/w")
			gate.open()
			r.succeeds(t)
			if got, _ := os.ReadFile(dest + "/w"); string(got) != old {
				wantFiles(t, dest, c.wanted)
			}
			pull(t, addr, dest, options{Stale: dispatch.StaleDelete})
			wantFiles(t, dest, c.wanted)
		})
	}
}

// mapped returns a file's memory, through which a write changes none of its times.
func mapped(t *testing.T, path string) []byte {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	check(t, err)
	defer file.Close()
	memory, err := syscall.Mmap(int(file.Fd()), 0, 1, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	check(t, err)
	t.Cleanup(func() { check(t, syscall.Munmap(memory)) })
	memory[0] = 'a' // only the first write to a clean page sets them
	return memory
}

func TestChangeThatLeavesTheTimes(t *testing.T) {
	source, dest := files{"w": "a"}.write(t), newDest(t)
	memory := mapped(t, source+"/w")
	addr := serve(t, source).ready(t).addr
	memory[0] = 'b'
	pull(t, addr, dest, options{})
	wantFiles(t, dest, files{"w": "b"})
}

func TestHashesOutliveTheServer(t *testing.T) {
	source, cache := files{"w": random(1, 20*mib), "d/small": "s"}.write(t), tempDir(t)
	before := describe(t, source)
	// A server that has hashed nothing leaves the cache's file as it is.
	restart := func() (version string, kept fs.FileInfo) {
		s := serveWith(t, source, dispatch.ServeOptions{CacheDir: cache}).ready(t)
		check(t, s.Close())
		names, _ := filepath.Glob(cache + "/hashes/*")
		want(t, "files in the cache", len(names), 1)
		kept, err := os.Stat(names[0])
		check(t, err)
		return s.Progress().Version, kept
	}
	version, first := restart()
	again, second := restart()
	want(t, "version", again, version)
	want(t, "nothing was hashed", os.SameFile(first, second), true)
	wantSame(t, describe(t, source), before)

	overwrite(t, cache+"/hashes/"+first.Name(), first.Size()-12, "junk")
	again, _ = restart()
	want(t, "version with a damaged cache", again, version)

	overwrite(t, source+"/w", 17*mib, "same size and time")
	again, _ = restart()
	want(t, "version after a change", again, pull(t, source, newDest(t), options{}).Version)
}

func TestServingNeedsNoCache(t *testing.T) {
	source := files{"w": "w"}.write(t)
	for _, cache := range []string{source + "/.cache", files{"file": ""}.write(t) + "/file"} {
		s, dest := serveWith(t, source, dispatch.ServeOptions{CacheDir: cache}).ready(t), newDest(t)
		pull(t, s.addr, dest, options{})
		check(t, s.Close())
		wantFiles(t, source, files{"w": "w"})
		wantCopy(t, dest, source)
	}
}

func TestServesWhileHashing(t *testing.T) {
	source, dest := files{"a/config": "c", "huge": ""}.write(t), newDest(t)
	check(t, os.Truncate(source+"/huge", 8<<40))
	s := serve(t, source)
	pull(t, s.addr+"/a", dest, options{})
	wantFiles(t, dest, files{"config": "c"})
	eventually(t, "hashing shows progress", func() bool { return s.Progress().HashedBytes > 0 })
	want(t, "ready", s.IsReady(), false)

	// With nothing to send until all is hashed, it sends signs of life.
	stream, records := openStream(t, connect(t, overTCP(t), s.addr)), make([]byte, 3)
	check(t, manifest.Request{Expect: "000000000000", Timeout: 40 * time.Millisecond}.Write(stream))
	check(t, stream.SetReadDeadline(time.Now().Add(patience)))
	_, err := io.ReadFull(stream, records)
	check(t, err)
	want(t, "records", string(records), "\x00\x00\x00")
}

func TestReadinessAndCounters(t *testing.T) {
	t.Parallel()
	source := files{"w": random(1, 4*mib), "bad@": "nothing"}.write(t)
	s := serve(t, source)
	wantStats := func(wanted dispatch.ServeStats) {
		t.Helper()
		eventually(t, "the counters are right", func() bool { return s.Stats() == wanted })
	}
	wantError(t, s.Ready(t.Context()), fs.ErrNotExist, "bad")
	want(t, "ready", s.IsReady(), false)
	wantError(t, tryPull(t, s.addr, newDest(t), options{}), fs.ErrNotExist, "bad")
	wantStats(dispatch.ServeStats{FailedPulls: 1})
	check(t, os.Remove(source+"/bad"))
	eventually(t, "the mended tree is ready", s.IsReady)

	gate := newProxy(t, mib, s.addr)
	r := startPull(t, overTCP(t), gate.addr, newDest(t), options{})
	wantStats(dispatch.ServeStats{ActivePulls: 1, FailedPulls: 1})
	gate.open()
	r.succeeds(t)
	wantStats(dispatch.ServeStats{FinishedPulls: 1, FailedPulls: 1})
	wantError(t, tryPull(t, s.addr, files{"w/mine": ""}.write(t), options{}), dispatch.ErrConflict)
	wantStats(dispatch.ServeStats{FinishedPulls: 1, FailedPulls: 2})
	check(t, s.Close())
	want(t, "ready", s.IsReady(), false)
}

func connect(t *testing.T, engine *headrace.Engine, addr string) *headrace.Peer {
	peer, err := engine.Connect(t.Context(), addr)
	check(t, err)
	return peer
}

func openStream(t *testing.T, peer *headrace.Peer) *headrace.Stream {
	stream, err := peer.OpenStream(t.Context(), "dispatch")
	check(t, err)
	return stream
}

func TestBadRequests(t *testing.T) {
	s := serve(t, files{"w": "w"}.write(t))
	peer := connect(t, overTCP(t), s.addr)
	for request, word := range map[string]string{
		"\x01": "same release", "\x02\xff\xff\x7f": "over the limit", "\x02\x00\xff\x7f": "over the limit",
		"\x02\x00\x01\x01[\x00\x00\x00\x00": "not closed", "\x02\x02..\x00\x00\x00\x00\x00": "not in the served tree",
	} {
		stream := openStream(t, peer)
		_, err := io.WriteString(stream, request)
		check(t, err)
		_, _, err = manifest.NewReader(stream).Listing()
		wantError(t, err, nil, word)
	}
	pull(t, s.addr, newDest(t), options{})
}

func TestLimitOnPulls(t *testing.T) {
	s, engine := serve(t, files{"w": "w"}.write(t)), overTCP(t)
	var peer *headrace.Peer
	for i := range 2048 {
		if i%64 == 0 {
			peer = connect(t, engine, s.addr)
		}
		openStream(t, peer)
	}
	eventually(t, "all are being served", func() bool { return s.Stats().ActivePulls == 2048 })
	wantError(t, tryPull(t, s.addr, newDest(t), options{}), nil, "limit of 2048 pulls")
	check(t, peer.Close())
	eventually(t, "there is room", func() bool { return s.Stats().ActivePulls < 2048 })
	pull(t, s.addr, newDest(t), options{})
}

func TestLimitsOfATree(t *testing.T) {
	wantError(t, tryPull(t, files{strings.Repeat("d/", 1024) + "f": ""}.write(t), newDest(t), options{}), manifest.ErrTooDeep)
	// Each level doubles the tree, to a billion files.
	bomb := files{"0/f": ""}
	for i := range 30 {
		below, here := string(rune('0'+i)), string(rune('1'+i))
		bomb[here+"/a@"], bomb[here+"/b@"] = "../"+below, "../"+below
	}
	wantError(t, tryPull(t, bomb.write(t), newDest(t), options{}), nil, "limit of 20000 links")
}
