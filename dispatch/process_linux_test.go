package dispatch_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

const (
	jobEnv = "HEADRACE_TEST_JOB"
	nobody = 65534
)

// A job is what a child process of this test binary does: serve, publish, hold or pull.
type job struct {
	Serve, Listen string
	Source, Dest  string
	// Publish is the seed of a model, and Hold a source to keep open.
	Publish   uint64
	OnGPU     bool
	Hold      string
	Options   options
	Transport headrace.Transport
	// Unprivileged has root become nobody.
	Unprivileged bool
	Threads      int
	// Fake gives system calls a result without making them.
	Fake map[uint32]unix.Errno
	// Hang lists system calls that never return. It cannot be used with Step.
	Hang []uint32
	// Signal is sent to the process as it makes its Step-th call that changes a file.
	Signal unix.Signal
	Step   int
}

// A report is a line of a child's output.
type report struct {
	Addr     string
	Stats    dispatch.ServeStats
	Progress dispatch.Snapshot
	Result   dispatch.Result
	Error    string
	Ended    bool
	// BytesRead and PeakMemory come with a pull's last line.
	BytesRead, PeakMemory int64
}

func init() {
	runChild = func() {
		text := os.Getenv(jobEnv)
		if text == "" {
			return
		}
		var j job
		must(json.Unmarshal([]byte(text), &j))
		j.run(json.NewEncoder(os.Stdout))
		os.Exit(0)
	}
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func (j job) run(out *json.Encoder) {
	go func() { // so that no child outlives its test
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	runtime.GOMAXPROCS(j.Threads)
	if j.Unprivileged && os.Geteuid() == 0 {
		must(errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody)))
	}
	j.filterCalls()
	engine, err := headrace.New(headrace.Config{Key: testKey, Listen: j.Listen, Transport: j.Transport, Timeout: patience, Logger: discard})
	must(err)
	if j.Publish != 0 || j.Hold != "" {
		j.standBy(engine, out)
	}
	if j.Serve != "" {
		s, err := dispatch.Serve(engine, j.Serve, dispatch.ServeOptions{})
		must(err)
		must(s.Ready(context.Background()))
		for ; ; time.Sleep(100 * time.Millisecond) {
			must(out.Encode(report{Addr: engine.Addr(), Stats: s.Stats(), PeakMemory: peakMemory()}))
		}
	}
	j.Options.Progress = new(dispatch.Progress)
	ended := make(chan report)
	go func() {
		result, err := pullWith(context.Background(), engine, j.Source, j.Dest, j.Options)
		last := report{Result: result, Progress: j.Options.Progress.Snapshot(), Ended: true}
		last.BytesRead, last.PeakMemory = procNumber("io", "rchar"), peakMemory()
		if err != nil {
			last.Error = err.Error()
		}
		ended <- last
	}()
	for {
		select {
		case last := <-ended:
			must(out.Encode(last))
			return
		case <-time.After(10 * time.Millisecond):
			must(out.Encode(report{Progress: j.Options.Progress.Snapshot()}))
		}
	}
}

// procNumber is 0 if the file cannot be read, as by a process that has changed its user.
func procNumber(file, field string) (number int64) {
	text, _ := os.ReadFile("/proc/self/" + file)
	_, rest, _ := strings.Cut(string(text), field+":")
	_, _ = fmt.Sscan(rest, &number)
	return number
}

// peakMemory is the peak of resident memory. The race detector multiplies that,
// so with it this is all that the Go runtime has taken from the system.
func peakMemory() int64 {
	if build, ok := debug.ReadBuildInfo(); ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		return int64(memory.Sys)
	}
	return procNumber("status", "VmHWM") << 10
}

var changingCalls = []uint32{
	unix.SYS_MKDIRAT, unix.SYS_RENAMEAT, unix.SYS_RENAMEAT2, unix.SYS_UNLINKAT, unix.SYS_LINKAT, unix.SYS_PWRITE64, unix.SYS_FCHMOD, unix.SYS_UTIMENSAT,
}

// filterCalls stages the job's faults with seccomp.
func (j job) filterCalls() {
	filter := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}} // the call's number
	answer := func(call, action uint32) {
		filter = append(filter, unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1}, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: action})
	}
	for call, errno := range j.Fake {
		answer(call, unix.SECCOMP_RET_ERRNO|uint32(errno))
	}
	flags := uintptr(unix.SECCOMP_FILTER_FLAG_TSYNC)
	held := j.Hang
	if j.Step > 0 {
		held = changingCalls
	}
	for _, call := range held {
		flags |= unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH | unix.SECCOMP_FILTER_FLAG_NEW_LISTENER
		answer(call, unix.SECCOMP_RET_USER_NOTIF)
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	must(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		panic(errno)
	}
	if j.Step > 0 {
		go j.countSteps(listener)
	}
}

func (j job) countSteps(listener uintptr) {
	runtime.LockOSThread()
	for step := 0; ; {
		var call [10]uint64 // struct seccomp_notif, which starts with its id
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&call))); errno != 0 {
			continue
		}
		if step++; step == j.Step {
			must(unix.Tgkill(os.Getpid(), unix.Gettid(), j.Signal))
		}
		response := [3]uint64{call[0], 0, unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE << 32}
		_, _, _ = unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&response)))
	}
}

type child struct {
	*exec.Cmd
	stderr logBuffer
	exited chan struct{}

	mu     sync.Mutex
	latest report
}

// start runs a job with no HOME, nor anything else of the environment but where libcuda is.
func start(t testing.TB, j job) *child {
	text, err := json.Marshal(j)
	check(t, err)
	c := &child{Cmd: exec.Command("/proc/self/exe"), exited: make(chan struct{})}
	c.Env, c.Stderr = []string{jobEnv + "=" + string(text), "GORACE=atexit_sleep_ms=0 halt_on_error=1", "LD_LIBRARY_PATH=" + os.Getenv("LD_LIBRARY_PATH")}, &c.stderr
	_, errIn := c.StdinPipe()
	out, errOut := c.StdoutPipe()
	check(t, errors.Join(errIn, errOut, c.Start()))
	go func() {
		defer close(c.exited)
		var next report
		for lines := json.NewDecoder(out); lines.Decode(&next) == nil; {
			c.mu.Lock()
			c.latest = next
			c.mu.Unlock()
		}
		_ = c.Wait()
	}()
	t.Cleanup(func() {
		if c.kill(); c.stderr.String() != "" {
			t.Errorf("a child said: %s", &c.stderr)
		}
	})
	return c
}

func startServer(t testing.TB, j job) (_ *child, addr string) {
	if j.Listen == "" {
		j.Listen = "127.0.0.1:0"
	}
	c := start(t, j)
	eventually(t, "the server is up", func() bool { return c.report().Addr != "" || c.hasExited() })
	return c, c.report().Addr
}

func (c *child) report() report {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.latest
}

func (c *child) kill() {
	_ = c.Process.Kill()
	<-c.exited
}

func (c *child) hasExited() bool {
	select {
	case <-c.exited:
		return true
	default:
		return false
	}
}

func (c *child) isStopped() bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.Process.Pid))
	return strings.Contains(string(status), "State:\tT")
}

func (c *child) freeze(t testing.TB) {
	_ = c.Process.Signal(unix.SIGSTOP)
	eventually(t, "the child has stopped", func() bool { return c.isStopped() || c.hasExited() })
}

func (c *child) thaw() { _ = c.Process.Signal(unix.SIGCONT) }

func (c *child) end(t testing.TB) report {
	t.Helper()
	eventually(t, "the child has exited", c.hasExited)
	return c.report()
}

func (c *child) succeeds(t testing.TB) dispatch.Result {
	t.Helper()
	last := c.end(t)
	if !last.Ended || last.Error != "" {
		t.Fatalf("the pull failed: %v: %s", c.ProcessState, last.Error)
	}
	return last.Result
}

func mountTmpfs(t *testing.T, dir, settings string) string {
	check(t, os.MkdirAll(dir, 0o755))
	check(t, unix.Mount("tmpfs", dir, "tmpfs", 0, settings))
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}
