// Package deploy_test tests the files of this directory. scripts/test-deploy runs it.
package deploy_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/testhost"
)

const (
	// patience bounds each wait, on a machine that may be badly overloaded.
	patience = 2 * time.Minute
	// gateway is the test's own address on the hosts' bridge.
	gateway = "10.244.0.1"
	// scratch is a tmpfs that ends with the test's namespaces. Nothing walks it to
	// clean up, since the machine's own directories are mounted inside.
	scratch  = "/run"
	binary   = scratch + "/bin/headrace"
	weights  = 16 << 20 // the size of each of a model's two large files
	anyModel = 2 * weights
)

// setting returns a variable that scripts/test-deploy sets.
func setting(t *testing.T, name string) string {
	t.Helper()
	if os.Getenv(name) == "" {
		t.Skipf("scripts/test-deploy runs this test, with %s", name)
	}
	return os.Getenv(name)
}

// isolate is testhost.Isolated, and also sets up scratch, the binary and the bridge.
func isolate(t *testing.T) bool {
	built := setting(t, "HEADRACE_TEST_BINARY")
	if !testhost.Isolated(t) {
		return false
	}
	program, err := os.ReadFile(built)
	check(t, err)
	unix.Umask(0o022)
	check(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	check(t, unix.Mount("tmpfs", scratch, "tmpfs", 0, "mode=755"))
	check(t, writeFile(binary, program, 0o755))
	t.Setenv("HOME", scratch+"/home")
	check(t, ip("", "link add hosts type bridge", "address add "+gateway+"/24 dev hosts", "link set hosts up"))
	return true
}

func needRoot(t *testing.T) {
	t.Helper()
	testhost.Need(t, os.Chown(binary, 1, 1) == nil, "root, to run processes as other users")
}

// ip runs commands of ip(8) in the named network namespace, or else the test's.
func ip(namespace string, commands ...string) error {
	cmd := exec.Command("ip", "-batch", "-")
	if namespace != "" {
		cmd = exec.Command("nsenter", "--net=/run/netns/"+namespace, "ip", "-batch", "-")
	}
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n"))
	_, err := output(cmd)
	return err
}

var hosts atomic.Int32

// newHost makes a network namespace on the bridge, which is named by its address.
func newHost() (address string, err error) {
	n := hosts.Add(1) + 1
	address, link := fmt.Sprint("10.244.0.", n), fmt.Sprint("host", n)
	return address, errors.Join(
		ip("", "netns add "+address, "link add "+link+" type veth peer name eth0 netns "+address, "link set "+link+" master hosts up"),
		ip(address, "link set lo up", "address add "+address+"/24 dev eth0", "link set eth0 up", "route add default via "+gateway))
}

// output returns standard output, and an error that holds standard error.
func output(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%q: %w\n%s%s", cmd.Args, err, stdout, &stderr)
	}
	return string(stdout), err
}

func try(ctx context.Context, input string, line ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, line[0], line[1:]...)
	cmd.Stdin = strings.NewReader(input)
	return output(cmd)
}

func run(t *testing.T, line ...string) string {
	t.Helper()
	stdout, err := try(t.Context(), "", line...)
	check(t, err)
	return stdout
}

// start runs a command, with its output added to log, until ctx sends it SIGTERM.
func start(ctx context.Context, log string, env []string, line ...string) (*exec.Cmd, error) {
	file, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	cmd := exec.CommandContext(ctx, line[0], line[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = env, file, file
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, patience
	return cmd, cmd.Start()
}

// daemon runs a command until the test ends, and shows the end of its log if that fails.
func daemon(t *testing.T, name string, line ...string) {
	t.Helper()
	log := filepath.Join(scratch, name+".log")
	cmd, err := start(context.WithoutCancel(t.Context()), log, nil, line...)
	check(t, err)
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // it may have died, as its log then shows
		_ = cmd.Wait()
		if t.Failed() {
			t.Logf("%s:\n%s", name, tail(log))
		}
	})
}

func tail(log string) []byte {
	text, _ := os.ReadFile(log) // a missing log is an empty one
	return text[max(0, len(text)-1500):]
}

// pause reports whether ctx has outlived a short sleep.
func pause(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(100 * time.Millisecond):
		return true
	}
}

func until(ctx context.Context, t *testing.T, what string, done func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for !done() {
		if !pause(ctx) {
			t.Fatalf("waiting for %s: %v", what, context.Cause(ctx))
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	check(t, err)
	return string(text)
}

func writeFile(path string, content []byte, mode os.FileMode) error {
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, mode))
}

func noise(seed string, size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8(sha256.Sum256([]byte(seed))).Read(content)
	return content
}

// writeModel makes a tree that has half its bytes in common with each other revision.
func writeModel(t *testing.T, dir, revision string) {
	t.Helper()
	check(t, writeFile(dir+"/config.json", []byte(revision), 0o644))
	check(t, writeFile(dir+"/base.bin", noise("base", weights), 0o644))
	check(t, writeFile(dir+"/tuned.bin", noise(revision, weights), 0o644))
}

func same(t *testing.T, want, got string) {
	t.Helper()
	run(t, "diff", "--recursive", "--brief", "--exclude=.headrace", want+"/", got+"/")
}
