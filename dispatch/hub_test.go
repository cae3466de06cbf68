package dispatch_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/hubtest"
)

const (
	onHub       = "hf://" + hubtest.Repo
	weightsName = "model.safetensors"
)

// hubModel has names whose order as paths is not their order in a tree.
func hubModel() files {
	return files{
		weightsName: random(1, 9*mib+5), "config.json": "{}", ".gitattributes": "*.bin", "empty": "",
		"onnx/model.onnx": random(2, mib+1), "onnx.txt": "beside", "a b/100% #1?.txt": "odd", "a b/deep/copy.json": "{}",
	}
}

func (f files) size() (bytes int64) {
	for _, content := range f {
		bytes += int64(len(content))
	}
	return bytes
}

// A standIn is the Hub of the test's environment.
type standIn struct {
	*hubtest.Hub
	commit string
	cache  string // of the Hub's client
}

func startHub(t *testing.T, model files, opts hubtest.Options) standIn {
	h := standIn{Hub: hubtest.Start(opts)}
	t.Cleanup(h.Close)
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "HF_") || strings.HasPrefix(name, "HUGGING") || name == "TRANSFORMERS_OFFLINE" {
			t.Setenv(name, "")
		}
	}
	home := tempDir(t)
	t.Setenv("HF_HOME", home)
	t.Setenv("HF_ENDPOINT", h.URL+"/")
	h.commit, h.cache = h.Push("main", model), home+"/hub"
	return h
}

func (h standIn) snapshot(cache string) string {
	return cache + "/models--org--name/snapshots/" + h.commit
}

// holdBack sends nothing of the weights from an offset on, until release is called.
func (h standIn) holdBack(from int64) (release func()) {
	released := make(chan struct{})
	h.Tamper(func(ctx context.Context, path string, offset int64, _ []byte) error {
		if path == weightsName && offset >= from {
			select {
			case <-released:
			case <-ctx.Done():
			}
		}
		return ctx.Err()
	})
	return sync.OnceFunc(func() { close(released) })
}

// spoil changes a byte of a file, the next so many times that it is sent.
func (h standIn) spoil(name string, at, times int64) {
	var count atomic.Int64
	h.Tamper(func(_ context.Context, path string, offset int64, block []byte) error {
		if path == name && offset <= at && at < offset+int64(len(block)) && count.Add(1) <= times {
			block[at-offset]++
		}
		return nil
	})
}

func TestHubPullIsThatOfAPeer(t *testing.T) {
	model := hubModel()
	h, local := startHub(t, model, hubtest.Options{PageSize: 3}), model.write(t)
	dest := newDest(t)
	result := pull(t, " "+onHub+"/\n", dest, options{})
	wantFiles(t, dest, model)
	want(t, "version", result.Version, pull(t, local, newDest(t), options{}).Version)
	want(t, "result", fmt.Sprint(result.Commit, result.Files, result.Bytes, result.FetchedBytes, result.Transport, result.Encrypted),
		fmt.Sprint(h.commit, int64(len(model)), model.size(), model.size(), "http", false))
	want(t, "requests that count against the quota", h.Resolves.Load(), int64(len(model)-1))
	info, err := os.Stat(dest + "/config.json")
	check(t, err)
	want(t, "time", info.ModTime().UTC(), hubtest.Modified)
	want(t, "what is left beside it", exists(filepath.Dir(dest)+"/.headrace-partial.dest"), false)
	want(t, "fetched again", pull(t, onHub, dest, options{}).FetchedBytes, 0)

	for _, filter := range []dispatch.Filter{{Include: []string{"*.json"}}, {Exclude: []string{"*.onnx", "*.safetensors"}}} {
		h.Sent.Store(0)
		part := pull(t, onHub, newDest(t), options{Filter: filter})
		want(t, "version of a part", part.Version, pull(t, local, newDest(t), options{Filter: filter}).Version)
		want(t, "sent for a part", h.Sent.Load(), part.Bytes)
	}
}

func TestHubPullPinsOneCommit(t *testing.T) {
	model := hubModel()
	h, dest := startHub(t, model, hubtest.Options{PageSize: 2}), newDest(t)
	next := files{weightsName: model[weightsName], "config.json": "[]"}
	h.Intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		if strings.Contains(r.URL.Path, "/tree/") {
			h.Push("main", next)
		}
		return false
	})
	first := pull(t, onHub, dest, options{Expect: h.commit[:12]})
	wantFiles(t, dest, model)

	h.Sent.Store(0)
	wantError(t, tryPull(t, onHub, newDest(t), options{Expect: h.commit}), dispatch.ErrUnexpected, "it has commit")
	want(t, "the commit that dest has whole", pull(t, onHub, dest, options{Expect: h.commit}).Commit, h.commit)
	other := dispatch.Filter{Include: []string{"*.json"}}
	wantError(t, tryPull(t, onHub, dest, options{Expect: h.commit, Filter: other}), dispatch.ErrUnexpected, "it has commit")
	wantError(t, tryPull(t, onHub, dest, options{}), dispatch.ErrStale)
	want(t, "sent", h.Sent.Load(), 0)
	wantError(t, tryPull(t, onHub, dest, options{Expect: strings.Repeat("0", 64), Stale: dispatch.StaleDelete}), dispatch.ErrUnexpected)
	wantFiles(t, dest, model)
	pull(t, onHub, dest, options{Stale: dispatch.StaleDelete})
	wantFiles(t, dest, next)
	want(t, "sent for the next commit", h.Sent.Load(), 2)

	h.Push("refs/pr/1", model)
	for _, revision := range []string{h.commit, "refs/pr/1", "refs%2Fpr%2F1"} {
		want(t, "version", pull(t, onHub+"@"+revision, dest, options{Expect: first.Version}).Commit, h.commit)
	}
}

func TestHubPullResumes(t *testing.T) {
	model := files{weightsName: hubModel()[weightsName]}
	interrupted := func(t *testing.T) (h standIn, dest, state string) {
		h, dest = startHub(t, model, hubtest.Options{}), newDest(t)
		release := h.holdBack(5 * mib)
		r := startPull(t, nil, onHub, dest, options{})
		eventually(t, "half has arrived", func() bool { return r.Snapshot().DoneBytes == 5*mib })
		r.cancel()
		_, err := r.wait()
		wantError(t, err, context.Canceled)
		want(t, "dest exists", exists(dest), false)
		release()
		return h, dest, filepath.Dir(dest) + "/.headrace-partial.dest"
	}
	for name, c := range map[string]struct {
		meanwhile func(t *testing.T, dest, state string)
		lost      int64
	}{
		"as it was":     {func(*testing.T, string, string) {}, 0},
		"dest was made": {func(t *testing.T, dest, _ string) { check(t, os.Mkdir(dest, 0o755)) }, 0},
		"torn chunk":    {func(t *testing.T, _, state string) { overwrite(t, state+"/stage/"+weightsName, mib+7, "torn") }, mib},
		"torn ledger": {func(t *testing.T, _, state string) {
			info, err := os.Stat(state + "/ledger")
			check(t, errors.Join(err, os.Truncate(state+"/ledger", info.Size()-1)))
		}, mib},
		"ledger of another version": {func(t *testing.T, _, state string) { overwrite(t, state+"/ledger", 16, "9") }, 5 * mib},
	} {
		t.Run(name, func(t *testing.T) {
			_, dest, state := interrupted(t)
			c.meanwhile(t, dest, state)
			want(t, "fetched", pull(t, onHub, dest, options{}).FetchedBytes, model.size()-5*mib+c.lost)
			wantFiles(t, dest, model)
			want(t, "state is left", exists(state), false)
		})
	}
	t.Run("the file has changed", func(t *testing.T) {
		h, dest, _ := interrupted(t)
		next := files{weightsName: random(9, len(model[weightsName]))}
		h.Push("main", next)
		want(t, "fetched", pull(t, onHub, dest, options{}).FetchedBytes, next.size())
		wantFiles(t, dest, next)
	})
	t.Run("an earlier run got wrong bytes", func(t *testing.T) {
		h, dest := startHub(t, model, hubtest.Options{}), newDest(t)
		h.Tamper(func(ctx context.Context, _ string, offset int64, block []byte) error {
			if block[0]++; offset >= mib {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		r := startPull(t, nil, onHub, dest, options{})
		eventually(t, "a chunk has arrived", func() bool { return r.Snapshot().DoneBytes == mib })
		r.cancel()
		_, _ = r.wait()
		h.Tamper(nil)
		pull(t, onHub, dest, options{})
		wantFiles(t, dest, model)
	})
}

func TestHubFilesAreChecked(t *testing.T) {
	model := hubModel()
	h := startHub(t, model, hubtest.Options{})
	for name, hash := range map[string]string{weightsName: "SHA-256", "onnx.txt": "git hash"} {
		dest := newDest(t)
		h.spoil(name, 3, 2)
		wantError(t, tryPull(t, onHub, dest, options{}), dispatch.ErrCorrupt, name, hash)
		want(t, "dest exists", exists(dest), false)
		h.spoil(name, 3, 1)
		pull(t, onHub, dest, options{})
		wantFiles(t, dest, model)
	}
}

func TestHubPullKeepsWhatIsRight(t *testing.T) {
	model := hubModel()
	h := startHub(t, model, hubtest.Options{})
	dest := model.writeTo(t, newDest(t)) // as another tool would leave it
	overwrite(t, dest+"/onnx.txt", 0, "B")
	want(t, "fetched", pull(t, onHub, dest, options{}).FetchedBytes, int64(len("beside")))
	overwrite(t, dest+"/"+weightsName, 4*mib, "rot")
	want(t, "fetched", pull(t, onHub, dest, options{}).FetchedBytes, mib)
	wantFiles(t, dest, model)

	pull(t, onHub, h.cache, options{HubCache: true})
	overwrite(t, h.snapshot(h.cache)+"/onnx/model.onnx", 1, "rot")
	dest = newDest(t)
	want(t, "fetched beside the Hub's cache", pull(t, onHub, dest, options{}).FetchedBytes, mib+1)
	wantFiles(t, dest, model)

	t.Setenv("HF_HUB_OFFLINE", "1")
	h.Intercept(func(http.ResponseWriter, *http.Request) bool { t.Error("a request was made"); return false })
	wantError(t, tryPull(t, onHub, newDest(t), options{}), nil, "HF_HUB_OFFLINE", "model.onnx")
	wantError(t, tryPull(t, onHub+"@other", newDest(t), options{}), fs.ErrNotExist, "HF_HUB_OFFLINE")
	dest = newDest(t)
	want(t, "commit", pull(t, onHub, dest, options{Filter: dispatch.Filter{Exclude: []string{"onnx"}}}).Commit, h.commit)
	delete(model, "onnx/model.onnx")
	wantFiles(t, dest, model)
}

func TestHubPullOutlivesFaults(t *testing.T) {
	model := hubModel()
	arrives := func(t *testing.T) {
		dest := newDest(t)
		pull(t, onHub, dest, options{})
		wantFiles(t, dest, model)
	}
	t.Run("connections break and addresses expire", func(t *testing.T) {
		h := startHub(t, model, hubtest.Options{})
		var broken sync.Map
		h.Tamper(func(_ context.Context, path string, offset int64, _ []byte) error {
			if offset%mib > mib/2 && offset < 3*mib {
				if _, again := broken.LoadOrStore(fmt.Sprint(path, offset/mib), true); !again {
					h.Expire()
					return errors.New("broken")
				}
			}
			return nil
		})
		arrives(t)
		want(t, "sent", h.Sent.Load(), model.size())
	})
	t.Run("a connection stalls", func(t *testing.T) {
		h := startHub(t, model, hubtest.Options{})
		var stalled atomic.Bool
		h.Tamper(func(ctx context.Context, _ string, offset int64, _ []byte) error {
			if offset > mib && !stalled.Swap(true) {
				<-ctx.Done()
			}
			return ctx.Err()
		})
		// A machine that is slow enough can use up so short a timeout.
		dest := newDest(t)
		for timeout := time.Second; tryPull(t, onHub, dest, options{Timeout: timeout}) != nil; timeout *= 4 {
			if stalled.Store(false); timeout > patience {
				t.Fatal("the stalled connection was never replaced")
			}
			removeAll(t, filepath.Dir(dest))
		}
		wantFiles(t, dest, model)
	})
	t.Run("all stall", func(t *testing.T) {
		t.Cleanup(startHub(t, model, hubtest.Options{}).holdBack(mib))
		t.Setenv("HF_HUB_DOWNLOAD_TIMEOUT", "90")
		wantError(t, tryPull(t, onHub, newDest(t), options{Timeout: 200 * time.Millisecond}), headrace.ErrTimeout, "no progress")
	})
	t.Run("no ranges", func(t *testing.T) {
		startHub(t, model, hubtest.Options{NoRanges: true})
		arrives(t)
	})
}

func TestHubNamesStayInDest(t *testing.T) {
	h := startHub(t, files{"ok": "1"}, hubtest.Options{})
	for _, name := range []string{"../escape", "/escape", "a//b", "ok/below", strings.Repeat("n", 256)} {
		h.Push("main", files{"ok": "1", name: "2"})
		for _, hubCache := range []bool{false, true} {
			dest := newDest(t)
			wantError(t, tryPull(t, onHub, dest, options{HubCache: hubCache}), nil, name[:4])
			wantFiles(t, filepath.Dir(dest), files{})
		}
	}
	h.Push("main", files{"ok": "1", ".headrace/record": "2"})
	dest := newDest(t)
	want(t, "files", pull(t, onHub, dest, options{}).Files, 1)
}

// wantCached checks the layout: relative links to blobs, and a ref without a newline.
func (h standIn) wantCached(t *testing.T, cache string, model files) {
	t.Helper()
	got := files{}
	walk(t, h.snapshot(cache), func(path string, info fs.FileInfo, target []byte) {
		if name, isLink := strings.CutSuffix(path, "@"); !info.IsDir() {
			content, err := os.ReadFile(h.snapshot(cache) + "/" + name)
			check(t, err)
			got[name] = string(content)
			want(t, name+" is a link to a blob", isLink && strings.HasPrefix(strings.TrimLeft(string(target), "./"), "blobs/"), true)
		}
	})
	wantSame(t, got, model)
	wantFiles(t, cache+"/models--org--name/refs", files{"main": h.commit})
	want(t, "a stage is left, which no other user could open", exists(cache+"/models--org--name/.headrace/stage"), false)
}

func TestPullIntoHubCache(t *testing.T) {
	model := hubModel()
	for _, served := range []bool{false, true} {
		t.Run(fmt.Sprint("served=", served), func(t *testing.T) {
			h, source, cache := startHub(t, model, hubtest.Options{}), onHub, newDest(t)
			if served {
				source = serve(t, onHub).addr
			}
			pull(t, source, cache, options{HubCache: true, Filter: dispatch.Filter{Include: []string{"*.json"}}})
			h.wantCached(t, cache, files{"config.json": "{}", "a b/deep/copy.json": "{}"})
			want(t, "fetched", pull(t, source, cache, options{HubCache: true, Expect: h.commit}).FetchedBytes, model.size()-4)
			h.wantCached(t, cache, model)

			// Newer clients keep a blob in a store that repositories share.
			blob, err := filepath.EvalSymlinks(h.snapshot(cache) + "/onnx/model.onnx")
			check(t, errors.Join(err, os.Rename(blob, cache+"/shared"), os.Symlink("../../shared", blob)))
			overwrite(t, h.snapshot(cache)+"/"+weightsName, 2*mib, "rot")
			check(t, os.Remove(h.snapshot(cache)+"/onnx.txt"))
			want(t, "fetched to mend it", pull(t, source, cache, options{HubCache: true}).FetchedBytes, mib)
			h.wantCached(t, cache, model)
			_, err = os.Readlink(blob)
			check(t, err)

			if served {
				cache = newDest(t)
				pull(t, source+"/a b/deep", cache, options{HubCache: true})
				pull(t, source+"/onnx/model.onnx", cache, options{HubCache: true})
				h.wantCached(t, cache, files{"a b/deep/copy.json": "{}", "onnx/model.onnx": model["onnx/model.onnx"]})
			}
		})
	}
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		wantError(t, tryPull(t, sourceOf(files{"a": "1"}.write(t)), newDest(t), options{HubCache: true}), nil, "which model")
	})
}

func TestServedHubRelaysWhileItDownloads(t *testing.T) {
	model := hubModel()
	h := startHub(t, model, hubtest.Options{})
	release := h.holdBack(5 * mib)
	defer release()
	s, dests := serve(t, onHub), []string{newDest(t), newDest(t)}
	var pulls []*running
	for _, dest := range dests {
		r := startPull(t, overTCP(t), s.addr, dest, options{Expect: h.commit})
		eventually(t, "the first chunks have been relayed", func() bool { return r.Snapshot().FetchedBytes >= 5*mib })
		pulls = append(pulls, r)
	}
	want(t, "ready", s.IsReady(), false)
	want(t, "files that are whole", pull(t, s.addr, newDest(t), options{Filter: dispatch.Filter{Include: []string{"*.json"}}}).Files, 2)
	wantError(t, tryPull(t, s.addr, newDest(t), options{Expect: strings.Repeat("0", 40)}), dispatch.ErrUnexpected, h.commit)
	release()
	version := pull(t, model.write(t), newDest(t), options{}).Version
	for i, r := range pulls {
		result := r.succeeds(t)
		want(t, "version and commit", result.Version+result.Commit, version+h.commit)
		wantFiles(t, dests[i], model)
	}
	want(t, "the server's version", s.ready(t).Progress().Version, version)
	wantFiles(t, s.Progress().Dir, model)
	pull(t, s.addr, newDest(t), options{Expect: version})
	wantError(t, tryPull(t, s.addr, newDest(t), options{Expect: "0123456789ab"}), dispatch.ErrUnexpected, version)
	want(t, "sent by the Hub", h.Sent.Load(), model.size())
}

func TestACommitIsNotWholeWhileItsServerHasMore(t *testing.T) {
	model, dest := hubModel(), newDest(t)
	h := startHub(t, model, hubtest.Options{})
	narrow, pinned := serveWith(t, onHub, dispatch.ServeOptions{Filter: dispatch.Filter{Include: []string{"config.json"}}}), options{Expect: h.commit}
	for _, wider := range []string{onHub, serve(t, onHub).addr} {
		removeAll(t, dest)
		pull(t, narrow.addr, dest, pinned)
		want(t, "files with the server down", pull(t, "127.0.0.1:1", dest, pinned).Files, 1)
		want(t, "changed", pull(t, wider, dest, pinned).Changed, true)
		wantFiles(t, dest, model)
		want(t, "changed again", pull(t, wider, dest, pinned).Changed, false)
	}
}

func TestServedHubNeverSealsWrongBytes(t *testing.T) {
	model := files{weightsName: hubModel()[weightsName]}
	for _, times := range []int64{1, 2} {
		h, dest := startHub(t, model, hubtest.Options{}), newDest(t)
		relayed := make(chan struct{})
		var count atomic.Int64
		h.Tamper(func(ctx context.Context, _ string, offset int64, block []byte) error {
			if offset == 0 && count.Add(1) <= times {
				block[0]++
			} else if offset >= 5*mib {
				select {
				case <-relayed:
				case <-ctx.Done():
				}
			}
			return ctx.Err()
		})
		r := startPull(t, overTCP(t), serve(t, onHub).addr, dest, options{})
		eventually(t, "the wrong chunk has been relayed", func() bool { return r.Snapshot().DoneBytes == 5*mib })
		close(relayed)
		if _, err := r.wait(); times == 1 {
			check(t, err)
			wantFiles(t, dest, model)
		} else {
			wantError(t, err, nil, "SHA-256")
			want(t, "dest exists", exists(dest), false)
		}
	}
}

func TestServedHubResumesAndMends(t *testing.T) {
	model := files{weightsName: hubModel()[weightsName], "z.json": "{}"}
	h, opts := startHub(t, model, hubtest.Options{}), dispatch.ServeOptions{CacheDir: tempDir(t)}
	release := h.holdBack(5 * mib)
	first, err := dispatch.Serve(listening(t), onHub, opts)
	check(t, err)
	eventually(t, "half has arrived", func() bool { return first.Progress().HashedBytes == 5*mib+2 })
	check(t, first.Close())
	release()
	s := serveWith(t, onHub, opts).ready(t)
	want(t, "fetched", s.Progress().FetchedBytes, model.size()-5*mib-2)

	h.Push("main", files{"other": "1"})
	for _, harm := range []func(dir string){
		func(dir string) { overwrite(t, dir+"/"+weightsName, 3*mib, "rot") },
		func(dir string) { check(t, os.Truncate(dir+"/z.json", 1)) },
		func(dir string) { removeAll(t, dir) },
	} {
		eventually(t, "the last pull has left", func() bool { return s.Stats().ActivePulls == 0 })
		harm(s.Progress().Dir)
		dest := newDest(t)
		pull(t, s.addr, dest, options{})
		wantFiles(t, dest, model)
		// The commit of what was mended may follow the puller's.
		eventually(t, "the server has committed", func() bool { return exists(s.Progress().Dir + "/.headrace/lock/token.free") })
	}
}

func TestServedHubExplainsARefusal(t *testing.T) {
	startHub(t, hubModel(), hubtest.Options{Gated: true, Token: "right"})
	s := serve(t, onHub)
	wantError(t, tryPull(t, s.addr, newDest(t), options{}), fs.ErrPermission, "is gated")
	wantError(t, s.Ready(t.Context()), fs.ErrPermission, "is gated")
}

func TestLoadFromHub(t *testing.T) {
	m := newModel(1)
	repo := m.sharded()
	needed := repo.size() - int64(len(repo["config.json"]))
	repo["pytorch_model.bin"] = random(3, 2*mib)
	h, engine := startHub(t, repo, hubtest.Options{}), overTCP(t)
	c := open(t, engine, onHub)
	want(t, "transport", c.wantRead(t, m).Transport, "local")
	want(t, "version", c.Version().ID, h.commit)
	open(t, engine, onHub).wantRead(t, m)
	want(t, "sent for two loads", h.Sent.Load(), needed)
	_, err := tryOpen(t, engine, onHub, dispatch.OpenOptions{Expect: strings.Repeat("0", 40)})
	wantError(t, err, dispatch.ErrUnexpected, h.commit)
	_, err = tryOpen(t, engine, onHub, dispatch.OpenOptions{Filter: dispatch.Filter{Exclude: []string{"*-00002-of-*"}}})
	wantError(t, err, fs.ErrNotExist, "00002-of-00002")

	served, err := tryOpen(t, engine, serve(t, onHub).addr, dispatch.OpenOptions{Expect: h.commit})
	check(t, err)
	served.wantRead(t, m)

	next := newModel(50)
	numbered := next.sharded()
	delete(numbered, "model.safetensors.index.json")
	for _, repo := range []files{{"sub/[x].safetensors": next.file()}, numbered} {
		h.Push("main", repo)
		check(t, c.Refresh(t.Context(), dispatch.Want{}))
		c.wantRead(t, next)
	}

	t.Setenv("HF_HUB_OFFLINE", "1")
	open(t, engine, onHub).wantRead(t, next)
}

func TestPullsFromTheHubShareADownload(t *testing.T) {
	model := hubModel()
	for _, hubCache := range []bool{false, true} {
		h, dest := startHub(t, model, hubtest.Options{}), newDest(t)
		release := h.holdBack(mib)
		pulls := []*running{startPull(t, nil, onHub, dest, options{HubCache: hubCache})}
		eventually(t, "the first has begun", func() bool { return pulls[0].Snapshot().FetchedBytes > 0 })
		for range 3 {
			r := startPull(t, nil, onHub, dest, options{HubCache: hubCache})
			eventually(t, "another waits", func() bool { return r.Snapshot().Phase == dispatch.PhaseWaiting })
			pulls = append(pulls, r)
		}
		release()
		for _, r := range pulls {
			want(t, "version", r.succeeds(t).Version, pulls[0].succeeds(t).Version)
		}
		want(t, "sent", h.Sent.Load(), model.size())
	}
}
