package dispatch_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/zeebo/xxh3"
	"go.uber.org/goleak"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

const (
	testKey  = "0123456789abcdef0123456789abcdef"
	patience = 90 * time.Second // for what must happen; never a speed target
	mib      = 1 << 20
)

var (
	discard = slog.New(slog.DiscardHandler)
	// runChild, if a platform sets it, does not return in a test's child process.
	runChild = func() {}
)

type options = dispatch.PullOptions

func TestMain(m *testing.M) {
	runChild()
	goleak.VerifyTestMain(m)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError wants err to be kind, unless that is nil, and to hold each of words.
func wantError(t testing.TB, err, kind error, words ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		t.Fatalf("got error %v, want %v with %q", err, kind, words)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Fatalf("error %q lacks %q", err, word)
		}
	}
}

func want[T comparable](t testing.TB, what string, got, wanted T) {
	t.Helper()
	if got != wanted {
		t.Fatalf("%s: got %v, want %v", what, got, wanted)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for end := time.Now().Add(patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// tempDir is open to other users, and may come to hold read-only directories.
func tempDir(t testing.TB) string { return tempDirIn(t, "") }

func tempDirIn(t testing.TB, parent string) string {
	dir, err := os.MkdirTemp(parent, "headrace-test")
	check(t, err)
	check(t, os.Chmod(dir, 0o777))
	t.Cleanup(func() { removeAll(t, dir) })
	return dir
}

func removeAll(t testing.TB, dir string) {
	if os.RemoveAll(dir) == nil {
		return
	}
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
		if entry != nil && entry.IsDir() {
			_ = os.Chmod(path, 0o700)
		}
		return nil
	})
	check(t, os.RemoveAll(dir))
}

func newDest(t testing.TB) string { return tempDir(t) + "/dest" }

func random(seed uint64, size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	return string(data)
}

// files maps paths to contents. A path that ends in a slash is a directory, and
// one that ends in @ a link.
type files map[string]string

func (f files) writeTo(t testing.TB, dir string) string {
	t.Helper()
	check(t, os.MkdirAll(dir, 0o755))
	root, err := os.OpenRoot(dir) // which takes paths of any length
	check(t, err)
	defer root.Close()
	for name, content := range f {
		check(t, root.MkdirAll(path.Dir(name), 0o755))
		if link, ok := strings.CutSuffix(name, "@"); ok {
			check(t, root.Symlink(content, link))
		} else if !strings.HasSuffix(name, "/") {
			check(t, root.WriteFile(name, []byte(content), 0o644))
		}
	}
	return dir
}

func (f files) write(t testing.TB) string { return f.writeTo(t, tempDir(t)+"/src") }

// walk visits all below dir but the state of pulls.
func walk(t testing.TB, dir string, visit func(path string, info fs.FileInfo, content []byte)) {
	t.Helper()
	var descend func(root *os.Root, prefix string)
	descend = func(root *os.Root, prefix string) {
		defer root.Close()
		self, err := root.Open(".")
		check(t, err)
		names, err := self.Readdirnames(0)
		check(t, errors.Join(err, self.Close()))
		for _, name := range names {
			info, err := root.Lstat(name)
			check(t, err)
			switch {
			case name == ".headrace":
			case info.IsDir():
				visit(prefix+name+"/", info, nil)
				sub, err := root.OpenRoot(name)
				check(t, err)
				descend(sub, prefix+name+"/")
			case info.Mode().IsRegular():
				content, err := root.ReadFile(name)
				check(t, err)
				visit(prefix+name, info, content)
			default:
				target, _ := root.Readlink(name)
				visit(prefix+name+"@", info, []byte(target))
			}
		}
	}
	root, err := os.OpenRoot(dir)
	check(t, err)
	descend(root, "")
}

// describe gives the mode, time and content of all below dir.
func describe(t testing.TB, dir string) files {
	t.Helper()
	found := files{}
	walk(t, dir, func(path string, info fs.FileInfo, content []byte) {
		found[path] = fmt.Sprintf("%v %v %x", info.Mode(), info.ModTime().UTC(), xxh3.Hash(content))
	})
	return found
}

func wantSame(t testing.TB, got, wanted files) {
	t.Helper()
	brief := func(f files, name string) string {
		text, ok := f[name]
		if !ok {
			return "nothing"
		} else if len(text) > 80 {
			return fmt.Sprintf("%d bytes with SHA-256 %.6x", len(text), sha256.Sum256([]byte(text)))
		}
		return fmt.Sprintf("%q", text)
	}
	for _, name := range slices.Concat(slices.Sorted(maps.Keys(wanted)), slices.Sorted(maps.Keys(got))) {
		if got[name] != wanted[name] || brief(got, name) != brief(wanted, name) {
			t.Fatalf("%q: got %s, want %s", name, brief(got, name), brief(wanted, name))
		}
	}
}

// wantCopy also wants that nothing of the pull is left beside dest or staged in it.
func wantCopy(t testing.TB, dest, source string) {
	t.Helper()
	wantSame(t, describe(t, dest), describe(t, source))
	for _, pattern := range []string{"/../.headrace-partial.*", "/.headrace/s*/*", "/.headrace/journal"} {
		if left, _ := filepath.Glob(filepath.Clean(dest + pattern)); len(left) > 0 {
			t.Fatalf("the pull left %q", left)
		}
	}
}

// wantFiles compares contents only. A directory that holds something may be left out of wanted.
func wantFiles(t testing.TB, dir string, wanted files) {
	t.Helper()
	got, all := files{}, maps.Clone(wanted)
	walk(t, dir, func(path string, _ fs.FileInfo, content []byte) { got[path] = string(content) })
	for name := range wanted {
		for above := path.Dir(name); above != "."; above = path.Dir(above) {
			all[above+"/"] = ""
		}
	}
	wantSame(t, got, all)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func modeOf(t testing.TB, path string) fs.FileMode {
	t.Helper()
	info, err := os.Stat(path)
	check(t, err)
	return info.Mode() &^ fs.ModeDir
}

// overwrite changes bytes of a file in place, and leaves its size and time.
func overwrite(t testing.TB, path string, offset int64, text string) {
	t.Helper()
	info, err := os.Stat(path)
	check(t, err)
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	check(t, err)
	_, err = file.WriteAt([]byte(text), offset)
	check(t, errors.Join(err, file.Close(), os.Chtimes(path, time.Time{}, info.ModTime())))
}

func newEngine(t testing.TB, config headrace.Config) *headrace.Engine {
	config.Key, config.Logger = testKey, discard
	if config.Timeout == 0 {
		config.Timeout = patience
	}
	engine, err := headrace.New(config)
	check(t, err)
	t.Cleanup(func() { check(t, engine.Close()) })
	return engine
}

func listening(t testing.TB) *headrace.Engine {
	return newEngine(t, headrace.Config{Listen: "127.0.0.1:0"})
}

func overTCP(t testing.TB) *headrace.Engine {
	return newEngine(t, headrace.Config{Transport: headrace.TCP})
}

type server struct {
	*dispatch.Server
	addr string
}

func serve(t testing.TB, path string) server { return serveWith(t, path, dispatch.ServeOptions{}) }

func serveWith(t testing.TB, path string, opts dispatch.ServeOptions) server {
	t.Helper()
	if opts.CacheDir == "" {
		opts.CacheDir = tempDir(t)
	}
	engine := listening(t)
	s, err := dispatch.Serve(engine, path, opts)
	check(t, err)
	t.Cleanup(func() { check(t, s.Close()) })
	return server{s, engine.Addr()}
}

func (s server) ready(t testing.TB) server {
	t.Helper()
	check(t, s.Ready(t.Context()))
	return s
}

func pullWith(ctx context.Context, engine *headrace.Engine, text, dest string, opts options) (dispatch.Result, error) {
	source, err := dispatch.ParseSource(text)
	if err != nil {
		return dispatch.Result{}, err
	}
	if opts.Timeout == 0 {
		opts.Timeout = patience
	}
	return dispatch.Pull(ctx, engine, []dispatch.Source{source}, dest, opts)
}

func tryPull(t testing.TB, source, dest string, opts options) error {
	_, err := pullWith(t.Context(), overTCP(t), source, dest, opts)
	return err
}

func pull(t testing.TB, source, dest string, opts options) dispatch.Result {
	t.Helper()
	result, err := pullWith(t.Context(), overTCP(t), source, dest, opts)
	check(t, err)
	return result
}

// A running pull goes on in the background.
type running struct {
	dispatch.Progress
	cancel func()
	wait   func() (dispatch.Result, error)
}

func startPull(t testing.TB, engine *headrace.Engine, source, dest string, opts options) *running {
	ctx, cancel := context.WithCancel(t.Context())
	r := &running{cancel: cancel}
	opts.Progress = &r.Progress
	r.wait = sync.OnceValues(func() (dispatch.Result, error) { return pullWith(ctx, engine, source, dest, opts) })
	go r.wait() //nolint:errcheck // the test's own call gets the result
	t.Cleanup(func() { _, _ = r.wait() })
	return r
}

func (r *running) succeeds(t testing.TB) dispatch.Result {
	t.Helper()
	result, err := r.wait()
	check(t, err)
	return result
}

// forLocalAndServed runs test with both ways to name a path as a source.
func forLocalAndServed(t *testing.T, test func(t *testing.T, sourceOf func(path string) string)) {
	t.Run("local", func(t *testing.T) { test(t, func(path string) string { return path }) })
	t.Run("served", func(t *testing.T) { test(t, func(path string) string { return serve(t, path).addr }) })
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func (b *logBuffer) logger() *slog.Logger { return slog.New(slog.NewTextHandler(b, nil)) }
func (b *logBuffer) has(text string) bool { return strings.Contains(b.String(), text) }
