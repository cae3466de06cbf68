package dispatch_test

import (
	"context"
	"fmt"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

func TestTreeArrivesOverEachTransport(t *testing.T) {
	tree := files{"empty": "", "hollow/deeper/": "", "locked/inner/file": "x", "run.sh": "#!/bin/sh", "shared/": ""}
	for i, size := range []int{1, mib - 1, mib, mib + 1, 2 * mib, 17*mib + 5} {
		tree[fmt.Sprint("sizes/", size)] = random(uint64(i), size)
	}
	for i := range 300 {
		tree[fmt.Sprintf("many/%d/%d", i%3, i)] = random(uint64(i), i)
	}
	source := tree.write(t)
	for name, mode := range map[string]fs.FileMode{
		"run.sh": 0o751, "empty": 0o400, "sizes/1": 0o666, "sizes/2097152": 0o444, "locked/inner": 0o500, "locked": 0o555,
		"shared": 0o777 | fs.ModeSticky, ".": 0o550,
	} {
		check(t, os.Chmod(filepath.Join(source, name), mode))
	}
	for name, when := range map[string]time.Time{"empty": time.Unix(-86400, 0), "run.sh": time.Unix(1, 1000), "hollow": time.Unix(2e9, 999_999_000), ".": time.Unix(5, 0)} {
		check(t, os.Chtimes(filepath.Join(source, name), when, when))
	}
	s := serve(t, source).ready(t)
	for name, way := range map[string]struct {
		config            headrace.Config
		source, transport string
	}{
		"shm":   {headrace.Config{Transport: headrace.SharedMemory}, s.addr, "shm"},
		"tcp":   {headrace.Config{Transport: headrace.TCP}, s.addr, "tcp"},
		"tls":   {headrace.Config{Encrypt: headrace.EncryptAlways}, s.addr, "tcp"},
		"local": {headrace.Config{}, source, "local"},
	} {
		if name == "shm" && runtime.GOOS != "linux" {
			continue
		}
		t.Run(name, func(t *testing.T) {
			engine, dest, progress := newEngine(t, way.config), tempDir(t)+"/made/on/the/way", new(dispatch.Progress)
			first, err := pullWith(t.Context(), engine, way.source, dest, options{Progress: progress})
			check(t, err)
			wantCopy(t, dest, source)
			want(t, "the top's mode", modeOf(t, dest), 0o550)
			top, err := os.Stat(dest)
			check(t, err)
			want(t, "the top's time", top.ModTime().Unix(), 5)
			served := s.Progress()
			want(t, "result", fmt.Sprint(first.Version, first.Files, first.Bytes, first.FetchedBytes, first.Transport, first.Encrypted, first.Sources),
				fmt.Sprint(served.Version, int64(309), served.Bytes, served.Bytes, way.transport, name == "tls", []dispatch.SourceResult{{way.source, served.Bytes}}))
			want(t, "progress", progress.Snapshot(), dispatch.Snapshot{
				Phase: dispatch.PhaseDone, TotalFiles: 309, DoneFiles: 309, TotalBytes: served.Bytes, DoneBytes: served.Bytes, FetchedBytes: served.Bytes,
			})

			before, err := os.Stat(dest + "/sizes/1048577")
			check(t, err)
			second, err := pullWith(t.Context(), engine, way.source, dest, options{Progress: progress})
			check(t, err)
			want(t, "the second pull", fmt.Sprint(second.FetchedBytes, second.Transport, second.Version), fmt.Sprint(0, "none", first.Version))
			after, err := os.Stat(dest + "/sizes/1048577")
			check(t, err)
			want(t, "the file is the same one", os.SameFile(before, after), true)
			wantCopy(t, dest, source)
		})
	}
}

func TestEveryNameAndDeepPaths(t *testing.T) {
	tree := files{
		strings.Repeat("n", 255): "longest", "...": "dots", "-rf": "", " ": "space", "a\nb/\x1b[2J": "controls", "lost+found/x": "x",
		".headrace2": "near a reserved name", strings.Repeat(strings.Repeat("d", 200)+"/", 40) + "f": "past PATH_MAX",
		strings.Repeat("e/", 300) + "f": "deep",
	}
	if runtime.GOOS == "linux" {
		for b := 1; b < 256; b++ {
			if b != '/' {
				tree["bytes/"+string([]byte{byte(b), 'x'})] = fmt.Sprint(b)
			}
		}
		tree["\xff\xfe/é"], tree["\xff\xfe/e\u0301"] = "composed", "decomposed"
	}
	source := tree.write(t)
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		from, dest := sourceOf(source), tempDir(t)+"/"+strings.Repeat("D", 255)
		pull(t, from, dest, options{})
		wantCopy(t, dest, source)
		want(t, "fetched again", pull(t, from, dest, options{}).FetchedBytes, 0)
		existing := tempDir(t)
		pull(t, from, existing, options{})
		wantCopy(t, existing, source)
	})
}

func TestSetIDBitsDoNotTravel(t *testing.T) {
	source, dest := files{"tool": "x"}.write(t), newDest(t)
	check(t, os.Chmod(source+"/tool", 0o755|fs.ModeSetuid|fs.ModeSetgid))
	pull(t, source, dest, options{})
	want(t, "mode", modeOf(t, dest+"/tool"), 0o755)
}

func TestUmaskDoesNotApply(t *testing.T) {
	source := files{"d/a": "1", "d/b": "2", "big": random(1, mib+1)}.write(t)
	dest := newDest(t)
	defer syscall.Umask(syscall.Umask(0o077))
	pull(t, source, dest, options{})
	wantCopy(t, dest, source)
}

func TestSingleFile(t *testing.T) {
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		content := random(1, 3*mib)
		source := files{"model.bin": content}.write(t)
		from, dir := sourceOf(source+"/model.bin"), tempDir(t)
		pull(t, from, dir, options{})
		wantSame(t, describe(t, dir), describe(t, source))
		pull(t, from, dir+"/renamed", options{})
		pull(t, from, dir+"/new/", options{})
		want(t, "fetched again", pull(t, from, dir+"/renamed", options{}).FetchedBytes, 0)
		overwrite(t, dir+"/renamed", mib, "damage")
		want(t, "fetched to mend", pull(t, from, dir+"/renamed", options{}).FetchedBytes, mib)
		wantFiles(t, dir, files{"model.bin": content, "renamed": content, "new/model.bin": content})

		check(t, syscall.Mkfifo(dir+"/pipe", 0o600))
		wantError(t, tryPull(t, from, dir+"/pipe", options{}), nil, "pipe", "regular file")
		wantError(t, tryPull(t, sourceOf(source), dir+"/renamed", options{}), syscall.ENOTDIR, "renamed")
	})
}

func TestSubdirectory(t *testing.T) {
	source := files{"a/b/one": "1", "a/b/c/two": "2", "a/bb": "3", "z": "4"}.write(t)
	addr, dest := serve(t, source).addr, newDest(t)
	part := pull(t, "headrace://"+addr+"/a//b/", dest, options{})
	wantCopy(t, dest, source+"/a/b")
	want(t, "version", part.Version, pull(t, source+"/a/b", newDest(t), options{}).Version)

	dir := tempDir(t)
	pull(t, addr+"/a/bb", dir, options{})
	wantError(t, tryPull(t, addr+"/a/nothing", dir+"/x", options{}), fs.ErrNotExist, "a/nothing")
	wantError(t, tryPull(t, addr+"/z/below", dir+"/x", options{}), fs.ErrNotExist)
	wantFiles(t, dir, files{"bb": "3"})
}

func TestFilters(t *testing.T) {
	source := files{"config.json": "c", "w.bin": "b", "w.safetensors": "s", "onnx/config.json": "o", "onnx/w.onnx": "x", "empty/": ""}.write(t)
	for _, c := range []struct {
		filter dispatch.Filter
		wanted files
	}{
		{dispatch.Filter{Include: []string{"*.json"}}, files{"config.json": "c", "onnx/config.json": "o"}},
		{dispatch.Filter{Include: []string{"*.json", "w.s*"}, Exclude: []string{"onnx"}}, files{"config.json": "c", "w.safetensors": "s"}},
		{dispatch.Filter{Exclude: []string{"w.*", "onnx/"}}, files{"config.json": "c", "empty/": ""}},
		{dispatch.Filter{Include: []string{"onnx"}}, files{"onnx/config.json": "o", "onnx/w.onnx": "x"}},
	} {
		versions := map[string]bool{}
		for from, filter := range map[string]dispatch.Filter{
			source: c.filter, serve(t, source).addr: c.filter, serveWith(t, source, dispatch.ServeOptions{Filter: c.filter}).addr: {},
		} {
			dest := newDest(t)
			versions[pull(t, from, dest, options{Filter: filter}).Version] = true
			wantFiles(t, dest, c.wanted)
		}
		want(t, "different version ids", len(versions), 1)
	}
	hiding := serveWith(t, source, dispatch.ServeOptions{Filter: dispatch.Filter{Exclude: []string{"*.bin"}}})
	wantError(t, tryPull(t, hiding.addr+"/w.bin", newDest(t), options{}), fs.ErrNotExist)
	wantError(t, tryPull(t, hiding.addr, newDest(t), options{Filter: dispatch.Filter{Include: []string{"*.bin"}}}), nil, "no file matches")
}

func TestVersionAndExpect(t *testing.T) {
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		source := files{"a": "one", "d/": ""}.write(t)
		from, dest := sourceOf(source), newDest(t)
		version := pull(t, from, dest, options{}).Version
		check(t, os.Chmod(source+"/a", 0o600))
		check(t, os.Chtimes(source+"/a", time.Time{}, time.Unix(9, 0)))
		want(t, "fetched for a new mode and time", pull(t, from, dest, options{}).FetchedBytes, 0)
		wantCopy(t, dest, source)
		want(t, "version", pull(t, from, newDest(t), options{Expect: strings.ToUpper(version[:12])}).Version, version)

		overwrite(t, source+"/a", 0, "two")
		overwrite(t, dest+"/a", 0, "six")
		wantError(t, tryPull(t, from, dest, options{Expect: version}), dispatch.ErrUnexpected, version)
		wantFiles(t, dest, files{"a": "six", "d/": ""})
		parent := tempDir(t)
		wantError(t, tryPull(t, from, parent+"/new", options{Expect: version}), dispatch.ErrUnexpected)
		wantFiles(t, parent, files{})
	})
}

func TestChmod(t *testing.T) {
	source, dest := files{"d/weights": random(1, mib+1), "d/tool": "x"}.write(t), newDest(t)
	for name, mode := range map[string]fs.FileMode{".": 0o700, "d": 0o700, "d/weights": 0o600, "d/tool": 0o700} {
		check(t, os.Chmod(source+"/"+name, mode))
	}
	addr := serve(t, source).addr
	modes := func(dest string) string {
		return fmt.Sprintf("%o %o %o %o", modeOf(t, dest), modeOf(t, dest+"/d"), modeOf(t, dest+"/d/weights"), modeOf(t, dest+"/d/tool"))
	}
	version := pull(t, addr, dest, options{}).Version
	want(t, "modes", modes(dest), "700 700 600 700")
	want(t, "fetched", pull(t, addr, dest, options{Chmod: "a+rX", Expect: version}).FetchedBytes, 0)
	want(t, "modes", modes(dest), "755 755 644 755")
	fresh := newDest(t)
	pull(t, source, fresh, options{Chmod: "D750,F440"})
	want(t, "modes", modes(fresh), "750 750 440 440")
	want(t, "the source's modes", modes(source), "700 700 600 700")
}

func TestWrongCalls(t *testing.T) {
	source, parent := files{"a": "1"}.write(t), tempDir(t)
	for word, opts := range map[string]options{
		"version id": {Expect: "abc"}, "not closed": {Filter: dispatch.Filter{Include: []string{"["}}}, "stale": {Stale: 7},
		"negative": {Wait: -1}, "D755,F644": {Chmod: "644"}, "at most": {Filter: dispatch.Filter{Exclude: strings.Split(strings.Repeat("x", 4097), "")}},
	} {
		wantError(t, tryPull(t, source, parent+"/dest", opts), nil, word)
	}
	wantError(t, tryPull(t, source+"/missing", parent+"/dest", options{}), fs.ErrNotExist, "missing")
	wantError(t, tryPull(t, source, source+"/inside", options{}), nil, "inside it")
	wantError(t, tryPull(t, source, parent+"/.headrace", options{}), nil, "own state")
	wantError(t, tryPull(t, listening(t).Addr(), parent+"/dest", options{}), headrace.ErrNoListener, "serves no files")
	_, err := pullWith(t.Context(), nil, "127.0.0.1:1", parent+"/dest", options{})
	wantError(t, err, nil, "needs an engine")
	wantFiles(t, parent, files{})
	wantFiles(t, source, files{"a": "1"})
}

func TestCancelLosesNothing(t *testing.T) {
	source := files{"a": random(1, 24*mib), "b": "small"}.write(t)
	addr := serve(t, source).ready(t).addr
	for _, old := range []files{nil, {"a": "old", "mine": "m"}} {
		dest := newDest(t)
		if old != nil {
			old.writeTo(t, dest)
		}
		gate := newProxy(t, 0, addr)
		r := startPull(t, overTCP(t), gate.addr, dest, options{})
		gate.passUntil(t, func() bool { return r.Snapshot().DoneBytes >= 2*mib })
		r.cancel()
		_, err := r.wait()
		wantError(t, err, context.Canceled)
		if want(t, "DEST exists", exists(dest), old != nil); old != nil {
			wantFiles(t, dest, old)
		}
		if fetched, lacked := pull(t, addr, dest, options{}).FetchedBytes, r.Snapshot().TotalBytes-r.Snapshot().DoneBytes; fetched > lacked {
			t.Fatalf("fetched %d bytes where %d were lacking", fetched, lacked)
		}
		_ = os.Remove(dest + "/mine")
		wantCopy(t, dest, source)
	}
}

func TestDestMadeDuringThePull(t *testing.T) {
	source, dest := files{"a": random(1, 4*mib)}.write(t), newDest(t)
	gate := newProxy(t, mib, serve(t, source).addr)
	r := startPull(t, overTCP(t), gate.addr, dest, options{})
	gate.awaitStop(t)
	files{"mine": "m"}.writeTo(t, dest)
	gate.open()
	want(t, "fetched", r.succeeds(t).FetchedBytes, 4*mib)
	check(t, os.Remove(dest+"/mine"))
	wantCopy(t, dest, source)
}

func TestPortForward(t *testing.T) {
	source := files{"a": random(1, 3*mib)}.write(t)
	forward := newProxy(t, math.MaxInt64, serve(t, source).addr)
	for _, config := range []headrace.Config{{}, {Transport: headrace.TCP}, {Encrypt: headrace.EncryptAlways}} {
		dest := newDest(t)
		startPull(t, newEngine(t, config), forward.addr, dest, options{}).succeeds(t)
		wantCopy(t, dest, source)
	}
}

func TestLoadBalancer(t *testing.T) {
	tree := files{"a": random(1, 12*mib), "d/b": "b"}
	var replicas []string
	for range 3 {
		replicas = append(replicas, serve(t, tree.write(t)).addr)
	}
	balancer := newProxy(t, math.MaxInt64, replicas...)
	for _, config := range []headrace.Config{{}, {Transport: headrace.TCP}, {Encrypt: headrace.EncryptAlways}} {
		dest := newDest(t)
		want(t, "fetched", startPull(t, newEngine(t, config), balancer.addr, dest, options{}).succeeds(t).FetchedBytes, 12*mib+1)
		wantFiles(t, dest, tree)
	}
}

// TestRandomHistories turns one DEST into tree after tree, in which names change their kind.
func TestRandomHistories(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // or a finalizer could hide a leak
	open := func() int {
		names, err := os.ReadDir("/dev/fd")
		check(t, err)
		return len(names)
	}
	chunks := []string{random(1, mib), random(2, mib), "", "tail"}
	before, rng, dest := open(), rand.New(rand.NewPCG(1, 2)), newDest(t)
	for range 40 {
		tree := files{}
		var grow func(dir string, depth int)
		grow = func(dir string, depth int) {
			for _, name := range []string{"a", "b", "c"} {
				switch kind := rng.IntN(8); {
				case kind < 3 && depth < 2:
					tree[dir+name+"/"] = ""
					grow(dir+name+"/", depth+1)
				case kind < 6:
					tree[dir+name] = fmt.Sprint(rng.IntN(2))
				case kind == 6:
					tree[dir+name] = chunks[rng.IntN(4)] + chunks[rng.IntN(4)]
				}
			}
		}
		grow("", 0)
		source := tree.write(t)
		walk(t, source, func(path string, info fs.FileInfo, _ []byte) {
			check(t, os.Chtimes(source+"/"+path, time.Time{}, time.Unix(rng.Int64N(2), 0)))
			check(t, os.Chmod(source+"/"+path, info.Mode()&^fs.FileMode(rng.IntN(2)*0o222)))
		})
		_, err := pullWith(t.Context(), nil, source, dest, options{Stale: dispatch.StaleDelete})
		check(t, err)
		wantCopy(t, dest, source)
		want(t, "something was set aside", exists(dest+"/.headrace/replaced"), false)
		removeAll(t, source)
	}
	if after := open(); after > before {
		t.Fatalf("%d descriptors are open, and %d were", after, before)
	}
}
