package dispatch_test

import (
	"errors"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/hubtest"
)

func (h standIn) repoDir() string { return h.cache + "/models--org--name" }

func TestHubCacheKeepsWhatItsUserEdited(t *testing.T) {
	model := files{"through.json": "{1}", "longer.json": "{2}", "saved.json": "{3}", "copied.json": "{4}"}
	h, log := startHub(t, model, hubtest.Options{}), new(logBuffer)
	pull(t, onHub, h.cache, options{HubCache: true})
	at := h.snapshot(h.cache) + "/"
	check(t, errors.Join(os.Remove(at+"saved.json"), os.Remove(at+"copied.json")))
	edited := files{"through.json": "[1]", "longer.json": "{2} and more", "saved.json": "[3]", "copied.json": "{4}"}
	for name, content := range edited {
		check(t, os.WriteFile(at+name, []byte(content), 0o644))
	}
	pull(t, onHub, h.cache, options{HubCache: true, Logger: log.logger()})
	h.wantCached(t, h.cache, model)

	aside := files{}
	walk(t, h.repoDir()+"/.headrace/replaced", func(_ string, info fs.FileInfo, content []byte) {
		if !info.IsDir() {
			aside[string(content)] = ""
		}
	})
	wantSame(t, aside, files{"[1]": "", "{2} and more": "", "[3]": ""})
	want(t, "warned", log.has("set aside"), true)
}

func TestLoadLeavesAWholeSnapshotUsable(t *testing.T) {
	old, next := files{weightsName: newModel(1).file(), "config.json": "{}"}, newModel(2)
	h, engine := startHub(t, old, hubtest.Options{}), overTCP(t)
	pull(t, onHub, h.cache, options{HubCache: true})
	commit := h.Push("main", files{weightsName: next.file(), "config.json": "[]"})
	open(t, engine, onHub).wantRead(t, next)
	h.wantCached(t, h.cache, old)

	pull(t, onHub+"@"+commit, h.cache, options{HubCache: true})
	open(t, engine, onHub)
	wantFiles(t, h.repoDir()+"/refs", files{"main": commit})
}

func TestLoadVerifiesOnlyWhatHasChanged(t *testing.T) {
	m := newModel(1)
	h, engine := startHub(t, m.sharded(), hubtest.Options{}), overTCP(t)
	stamps, seen := h.repoDir()+"/.headrace/stamps", tempDir(t)+"/seen"
	// A load that verifies files replaces their stamps.
	verifies := func() bool {
		check(t, errors.Join(os.RemoveAll(seen), os.Link(stamps, seen)))
		open(t, engine, onHub)
		before, errBefore := os.Stat(seen)
		after, errAfter := os.Stat(stamps)
		check(t, errors.Join(errBefore, errAfter))
		return !os.SameFile(before, after)
	}
	open(t, engine, onHub)
	want(t, "the second load verifies", verifies(), false)

	shard, err := filepath.EvalSymlinks(h.snapshot(h.cache) + "/model-00001-of-00002.safetensors")
	check(t, errors.Join(err, os.Chtimes(shard, time.Time{}, time.Now())))
	want(t, "a load after a touch verifies", verifies(), true)
	eventually(t, "a load knows the file again", func() bool { return !verifies() })

	overwrite(t, shard, mib, "rot")
	open(t, engine, onHub).wantRead(t, m)
}

func TestPartOfACommitIsNotTakenForAll(t *testing.T) {
	model := files{"config.json": "{}", "weights": "1"}
	h, dest := startHub(t, model, hubtest.Options{}), newDest(t)
	pull(t, onHub, h.cache, options{HubCache: true, Filter: dispatch.Filter{Include: []string{"*.json"}}})
	t.Setenv("HF_HUB_OFFLINE", "1")
	want(t, "files offline", pull(t, onHub, dest, options{}).Files, 1)
	t.Setenv("HF_HUB_OFFLINE", "")
	pull(t, onHub, dest, options{Expect: h.commit})
	wantFiles(t, dest, model)
}

func TestServedHubRestartsWithTheHubDown(t *testing.T) {
	model := hubModel()
	h, opts := startHub(t, model, hubtest.Options{}), dispatch.ServeOptions{CacheDir: tempDir(t)}
	restart := func(source string) error {
		engine := listening(t)
		s, err := dispatch.Serve(engine, source, opts)
		check(t, err)
		defer s.Close()
		if err = s.Ready(t.Context()); err == nil {
			dest := newDest(t)
			pull(t, engine.Addr(), dest, options{Expect: h.commit})
			wantFiles(t, dest, model)
		}
		return err
	}
	pinned := onHub + "@" + h.commit
	check(t, errors.Join(restart(pinned), restart(onHub)))

	h.Intercept(func(http.ResponseWriter, *http.Request) bool { t.Error("a request was made"); return false })
	check(t, restart(pinned))

	h.Intercept(func(w http.ResponseWriter, _ *http.Request) bool { w.WriteHeader(http.StatusNotFound); return true })
	wantError(t, restart(onHub), fs.ErrNotExist)

	h.Close()
	log := new(logBuffer)
	opts.Logger = log.logger()
	check(t, restart(onHub))
	want(t, "warned", log.has("pinned last"), true)
}
