package headrace_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/testhost"
)

// The other end of a conformance test is a second process of this test binary,
// which the test drives by RPC over its standard streams.

const (
	testKey      = "0123456789abcdef0123456789abcdef"
	childEnv     = "HEADRACE_TEST_CHILD"
	patience     = 60 * time.Second // for what must happen; never a speed target
	quietPeriod  = 150 * time.Millisecond
	canary       = 0xCA
	poison       = 0xBD
	fileSetFiles = 37
)

var silent = slog.New(slog.DiscardHandler)

func TestMain(m *testing.M) {
	denyProcessReadsIfAsked()
	if os.Getenv(childEnv) != "" {
		server := rpc.NewServer()
		if err := server.Register(new(Child)); err != nil {
			panic(err)
		}
		server.ServeConn(stdio{os.Stdin, os.Stdout})
		return
	}
	goleak.VerifyTestMain(m)
}

type stdio struct {
	io.Reader
	io.WriteCloser
}

// resources counts what an engine could leak, other than goroutines.
func resources() string {
	if runtime.GOOS != "linux" {
		return ""
	}
	var sockets, others int
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		switch target, _ := os.Readlink(link); {
		case strings.HasPrefix(target, "socket:"):
			sockets++
		case strings.Contains(target, "memfd:") || strings.Contains(target, "infiniband") || strings.HasPrefix(target, os.TempDir()):
			others++
		}
	}
	maps, _ := os.ReadFile("/proc/self/maps")
	return fmt.Sprintf("%d sockets, %d files, %d mappings", sockets, others, bytes.Count(maps, []byte("memfd:headrace")))
}

// settledResources gives GPU memory that a peer had mapped time to come back.
func settledResources(want string) string {
	for deadline := time.Now().Add(patience / 10); resources() != want && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	return resources()
}

// Child is what the second process can be told to do.
type Child struct {
	engine  *headrace.Engine
	before  string
	dir     string
	stores  []*store
	exports map[string]*headrace.Export
	loop    func() LoopReport
}

// Args has the fields of all of Child's methods.
type Args struct {
	Encrypt        headrace.Encryption
	Transport      headrace.Transport
	Dir, Address   string
	Token          string
	Kind           kind
	Store          int
	Offset, Length int64
	Rights         headrace.Rights
	Lifetime       time.Duration
	Bytes          []byte
	Value          byte
	Seed           uint64
	GPU            bool
}

func (c *Child) Start(a Args, address *string) (err error) {
	if a.GPU { // the driver keeps what it opens at first
		testhost.GPUFree(testhost.GPUAlloc(1, false))
	}
	c.before, c.dir, c.exports = resources(), a.Dir, map[string]*headrace.Export{}
	config := profile{transport: a.Transport, encrypt: a.Encrypt}.config()
	config.Listen = a.Address
	if c.engine, err = headrace.New(config); err == nil {
		*address = c.engine.Addr()
	}
	return err
}

func (c *Child) Stop(Args, *bool) error {
	if err := c.engine.Close(); err != nil {
		return err
	}
	for _, s := range c.stores {
		s.discard()
	}
	if after := settledResources(c.before); after != c.before {
		return fmt.Errorf("the child had %s and now has %s", c.before, after)
	}
	return goleak.Find(goleak.IgnoreAnyFunction("net/rpc.(*Server).ServeCodec"))
}

func (c *Child) Dial(a Args, _ *bool) error {
	_, err := c.engine.Connect(context.Background(), a.Address)
	return err
}

func (c *Child) NewStore(a Args, index *int) error {
	s, err := newStore(c.engine, a.Kind, a.Length, c.dir)
	*index, c.stores = len(c.stores), append(c.stores, s)
	return err
}

func (c *Child) Put(a Args, _ *bool) error {
	c.stores[a.Store].put(a.Offset, a.Bytes)
	return nil
}

func (c *Child) Get(a Args, b *[]byte) error {
	*b = c.stores[a.Store].get(a.Offset, a.Length)
	return nil
}

func (c *Child) Fill(a Args, _ *bool) error {
	c.stores[a.Store].fill(a.Value)
	return nil
}

func (c *Child) PutPattern(a Args, _ *bool) error {
	c.stores[a.Store].put(0, pattern(a.Seed, c.stores[a.Store].Size()))
	return nil
}

func (c *Child) HoldsPattern(a Args, holds *bool) error {
	*holds = c.stores[a.Store].holdsPattern(a.Seed)
	return nil
}

func (c *Child) Contains(a Args, contains *bool) error {
	*contains = bytes.Contains(c.stores[a.Store].all(), a.Bytes)
	return nil
}

func (c *Child) CloseRegion(a Args, _ *bool) error { return c.stores[a.Store].Close() }

func (c *Child) Discard(a Args, _ *bool) error {
	s := c.stores[a.Store]
	c.stores[a.Store] = new(store)
	defer s.discard()
	return s.Close()
}

func (c *Child) Truncate(a Args, _ *bool) error { return c.stores[a.Store].files[0].Truncate(a.Length) }

func (c *Child) Export(a Args, token *string) error {
	x, err := c.stores[a.Store].Export(headrace.ExportConfig{Offset: a.Offset, Length: a.Length, Rights: a.Rights, Lifetime: a.Lifetime})
	if err == nil {
		*token, c.exports[x.Token()] = x.Token(), x
	}
	return err
}

func (c *Child) Update(a Args, _ *bool) error {
	return c.exports[a.Token].Update(c.stores[a.Store].Region, a.Offset, a.Length)
}

func (c *Child) CloseExport(a Args, _ *bool) error { return c.exports[a.Token].Close() }

func (c *Child) CPUTime(_ Args, used *time.Duration) error {
	*used = cpuTime()
	return nil
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// Notified is a notification, and the store as it was when that arrived.
type Notified struct{ Message, Store []byte }

func (c *Child) Notification(a Args, got *Notified) error {
	ctx, cancel := context.WithTimeout(context.Background(), a.Lifetime)
	defer cancel()
	n, err := c.exports[a.Token].Notification(ctx)
	*got = Notified{n.Message, c.stores[a.Store].all()}
	return err
}

// LoopReport is how a loop of transfers ended.
type LoopReport struct {
	SawPoison    bool // in a read that succeeded
	ExportClosed bool
	Err          string
}

// StartLoop reads or writes a whole export until that fails. It returns once
// the first transfer has succeeded.
func (c *Child) StartLoop(a Args, _ *bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	peer, err := c.engine.Connect(ctx, a.Address)
	var remote *headrace.Remote
	if err == nil {
		remote, err = peer.Attach(ctx, a.Token)
	}
	var local *store
	if err == nil {
		local, err = newStore(c.engine, allocated, remote.Size(), "")
	}
	move := func() (err error) {
		if a.Rights == headrace.Read {
			_, err = remote.Read(ctx, local.Region, whole(local.Size()))
		} else {
			_, err = remote.Write(ctx, local.Region, whole(local.Size()))
		}
		return err
	}
	if err == nil {
		err = move()
	}
	if err != nil {
		cancel()
		return err
	}
	done := make(chan LoopReport, 1)
	c.loop = func() LoopReport { return <-done }
	go func() {
		defer cancel()
		var report LoopReport
		err := move()
		for ; err == nil; err = move() {
			report.SawPoison = report.SawPoison || bytes.IndexByte(local.memory, poison) >= 0
		}
		report.ExportClosed, report.Err = errors.Is(err, headrace.ErrExportClosed), err.Error()
		_, _ = peer.Close(), local.Close()
		done <- report
	}()
	return nil
}

func (c *Child) WaitLoop(_ Args, report *LoopReport) error {
	*report = c.loop()
	return nil
}

func whole(size int64) []headrace.Span { return []headrace.Span{{Length: size}} }

// A child is the test's handle on the second process.
type child struct {
	t       *testing.T
	process *exec.Cmd
	client  *rpc.Client
	address string
	kill    func()
	killed  bool
}

func startChild(t *testing.T, p profile, address string) *child {
	t.Helper()
	c := &child{t: t, process: exec.Command(os.Args[0])}
	c.process.Env, c.process.Stderr = append(os.Environ(), childEnv+"=1", "GORACE=atexit_sleep_ms=0 halt_on_error=1"), os.Stderr
	in, out := must(c.process.StdinPipe())(t), must(c.process.StdoutPipe())(t)
	check(t, c.process.Start())
	c.client = rpc.NewClient(stdio{out, in})
	c.kill = sync.OnceFunc(func() {
		c.killed = true
		_ = c.process.Process.Kill()
		_ = c.process.Wait()
		_ = c.client.Close()
	})
	dir := t.TempDir()
	t.Cleanup(func() {
		defer c.kill()
		if !c.killed {
			c.thaw()
			c.do("Stop", Args{})
		}
	})
	c.address = call[string](c, "Start", Args{Transport: p.transport, Encrypt: p.encrypt, Dir: dir, Address: address, GPU: strings.Contains(t.Name(), "GPU")})
	return c
}

func call[T any](c *child, method string, args Args) (result T) {
	c.t.Helper()
	if err := c.client.Call("Child."+method, args, &result); err != nil {
		if !errors.As(err, new(rpc.ServerError)) {
			c.kill()
			err = fmt.Errorf("%w (%v)", err, c.process.ProcessState)
		}
		c.t.Fatalf("%s in the child: %v", method, err)
	}
	return result
}

func (c *child) do(method string, args Args) {
	c.t.Helper()
	call[bool](c, method, args)
}

// freeze returns once every thread of the child has stopped.
func (c *child) freeze() {
	c.t.Helper()
	check(c.t, c.process.Process.Signal(syscall.SIGSTOP))
	for {
		var status syscall.WaitStatus
		if _, err := syscall.Wait4(c.process.Process.Pid, &status, syscall.WUNTRACED, nil); !errors.Is(err, syscall.EINTR) {
			check(c.t, err)
			return
		}
	}
}

func (c *child) thaw() { _ = c.process.Process.Signal(syscall.SIGCONT) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func wantError(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %q, want %q", got, want)
	}
}

func wantBytes(t testing.TB, what string, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	t.Fatalf("%s: %d bytes differ from the %d wanted, first at %d", what, len(got), len(want), at)
}

func newEngine(t testing.TB, config headrace.Config) *headrace.Engine {
	t.Helper()
	if config.Key == "" {
		config.Key = testKey
	}
	if config.Logger == nil {
		config.Logger = silent
	}
	engine := must(headrace.New(config))(t)
	t.Cleanup(func() { check(t, engine.Close()) })
	return engine
}
