package dispatch_test

import (
	"io/fs"
	"os"
	"syscall"
	"testing"

	"github.com/headrace/headrace/dispatch"
)

func TestLinksInsideArriveAsFiles(t *testing.T) {
	source := files{"real/w": "w", "file@": "real/w", "dir@": "real", "chain@": "file", "real/up@": "../file", "round@": "../src/real/w"}.write(t)
	files{"absolute@": source + "/real/w"}.writeTo(t, source)
	top := files{"latest@": source}.write(t) + "/latest"
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		dest := newDest(t)
		pull(t, sourceOf(top), dest, options{})
		wantFiles(t, dest, files{"real/w": "w", "real/up": "w", "dir/w": "w", "dir/up": "w", "file": "w", "chain": "w", "round": "w", "absolute": "w"})
	})
}

func TestBadLinksAreRefusedByName(t *testing.T) {
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		for target, word := range map[string]string{
			"../../secret": "--follow-links", "../..": "--follow-links", "../../src2/f": "--follow-links", "../../blobs/b": "--follow-links",
			"nothing": "no such file", "bad": "too many levels", "..": "never ends", "../.headrace/record": "own state",
		} {
			top := files{"secret": "s", "src2/f": "f", "blobs/b": "b", "src/ok": "ok", "src/d/bad@": target, "src/.headrace/record": "r"}.write(t)
			from, dest := sourceOf(top+"/src"), newDest(t)
			wantError(t, tryPull(t, from, dest, options{}), nil, "d/bad", word)
			want(t, "DEST exists", exists(dest), false)
		}
	})
}

func TestLinksOutOnRequest(t *testing.T) {
	source := files{"elsewhere/w": "w", "src/ok": "ok", "src/out@": "../elsewhere"}.write(t) + "/src"
	for from, opts := range map[string]options{source: {FollowLinks: true}, serveWith(t, source, dispatch.ServeOptions{FollowLinks: true}).addr: {}} {
		dest := newDest(t)
		pull(t, from, dest, opts)
		wantFiles(t, dest, files{"ok": "ok", "out/w": "w"})
	}
	wantError(t, tryPull(t, serve(t, source).addr, newDest(t), options{FollowLinks: true}), nil, "leads out")

	dest := newDest(t)
	pull(t, source, dest, options{Filter: dispatch.Filter{Exclude: []string{"out"}}})
	wantFiles(t, dest, files{"ok": "ok"})
}

func TestHubCacheSnapshot(t *testing.T) {
	hub := files{
		"models--org--name/blobs/aa": "config", "models--org--name/blobs/bb@": "../../blobs/cc/ccdd", "blobs/cc/ccdd": "weights",
		"models--org--name/refs/main": "rev", "models--org--other/blobs/ee": "another model",
		"models--org--name/snapshots/rev/config.json@": "../../blobs/aa",
		"models--org--name/snapshots/rev/onnx/w@":      "../../../blobs/bb",
		"models--org--name/snapshots/refs/x@":          "../../refs/main",
		"models--org--name/snapshots/other/x@":         "../../../models--org--other/blobs/ee",
	}.write(t)
	snapshots := hub + "/models--org--name/snapshots/"
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		dir := tempDir(t)
		pull(t, sourceOf(snapshots+"rev"), dir+"/all", options{})
		pull(t, sourceOf(snapshots+"rev/onnx"), dir+"/part", options{})
		pull(t, sourceOf(snapshots+"rev/config.json"), dir, options{})
		wantError(t, tryPull(t, sourceOf(snapshots+"refs"), dir+"/x", options{}), nil, "leads out")
		wantError(t, tryPull(t, sourceOf(snapshots+"other"), dir+"/x", options{}), nil, "leads out")
		wantFiles(t, dir, files{"all/config.json": "config", "all/onnx/w": "weights", "part/w": "weights", "config.json": "config"})
	})
}

func TestWhatIsNeverServed(t *testing.T) {
	source := files{
		"ok": "ok", "key": testKey, "alias@": "key", ".headrace/record": "r", "d/.headrace/record": "r", "d/.headrace-partial.x/stage/f": "f",
	}.write(t)
	check(t, syscall.Mkfifo(source+"/pipe", 0o600))
	t.Setenv("HEADRACE_KEY_FILE", source+"/key")
	var log logBuffer
	addr, dest := serveWith(t, source, dispatch.ServeOptions{Logger: log.logger()}).ready(t).addr, newDest(t)
	pull(t, addr, dest, options{})
	wantFiles(t, dest, files{"ok": "ok", "d/": ""})
	want(t, "the state of a nested pull arrived", exists(dest+"/d/.headrace"), false)
	for _, name := range []string{"key", "alias", "pipe", ".headrace-partial.x"} {
		want(t, "the log names "+name, log.has(name), true)
	}
	wantError(t, tryPull(t, addr+"/.headrace", newDest(t), options{}), fs.ErrNotExist)
	wantError(t, tryPull(t, source+"/.headrace", newDest(t), options{}), nil, "own state")
}

func TestLinkSwappedInWhileServed(t *testing.T) {
	top := files{"secret/z": "secret", "src/a": random(1, 40*mib), "src/d/z": "public"}.write(t)
	gate, dest := newProxy(t, 1, serve(t, top+"/src").ready(t).addr), newDest(t)
	r := startPull(t, overTCP(t), gate.addr, dest, options{})
	gate.passUntil(t, func() bool { return r.Snapshot().Phase == dispatch.PhaseTransferring })
	check(t, os.Rename(top+"/src/d", top+"/d"))
	check(t, os.Symlink("../secret", top+"/src/d"))
	gate.open()
	if _, err := r.wait(); err != nil {
		wantError(t, err, nil, "leads out")
		return
	}
	content, err := os.ReadFile(dest + "/d/z")
	check(t, err)
	want(t, "d/z", string(content), "public")
}
