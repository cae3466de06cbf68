package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/headrace/headrace"
)

// A stage owns the servers and directories of one row.
type stage struct {
	ctx      context.Context // ends the servers
	stop     context.CancelFunc
	servers  sync.WaitGroup
	dirs     []string
	tmpfs    string
	headrace string
	env      []string // for headrace
}

func newStage(ctx context.Context) (*stage, error) {
	binary, err := headraceBinary()
	if err != nil {
		return nil, err
	}
	s := &stage{headrace: binary}
	if s.tmpfs, err = s.tempDir(*tmpfsDir); err != nil {
		return nil, err
	}
	s.env = []string{"HEADRACE_KEY=" + headrace.NewKey(), "XDG_CONFIG_HOME=" + s.tmpfs, "XDG_CACHE_HOME=" + s.tmpfs}
	s.ctx, s.stop = context.WithCancel(ctx)
	return s, nil
}

func headraceBinary() (string, error) {
	self, err := os.Executable()
	return filepath.Join(filepath.Dir(self), "headrace"), err
}

func (s *stage) close() {
	s.stop()
	s.servers.Wait()
	for _, dir := range s.dirs {
		if err := os.RemoveAll(dir); err != nil {
			log.Print(err)
		}
	}
}

func (s *stage) tempDir(parent string) (string, error) {
	dir, err := os.MkdirTemp(parent, "headrace-race-")
	if err != nil {
		return "", err
	}
	s.dirs = append(s.dirs, dir)
	return filepath.Abs(dir)
}

// command leaves out the user's settings for Headrace and UCX, so that both run
// with only those that the row names.
func command(ctx context.Context, env []string, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "HEADRACE_") || strings.HasPrefix(variable, "UCX_")
	}), env...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 30 * time.Second
	return cmd
}

// output runs a command to its end and returns its standard output.
func output(ctx context.Context, env []string, argv ...string) (string, error) {
	cmd := command(ctx, env, argv...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", strings.Join(argv, " "), err, out, &stderr)
	}
	return string(out), nil
}

// listen starts a server and returns once it listens on port. The channel is
// closed when the server has ended.
func (s *stage) listen(port int, env []string, argv ...string) (<-chan struct{}, error) {
	cmd := command(s.ctx, env, argv...)
	var said bytes.Buffer
	cmd.Stdout, cmd.Stderr = &said, &said
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	ended := make(chan struct{})
	var status error
	s.servers.Go(func() {
		status = cmd.Wait()
		close(ended)
	})

	// The kernel's table tells without a connection, which a one-shot server would take for its client.
	listening := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port))
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		table, err := os.ReadFile("/proc/net/tcp")
		if err != nil {
			return nil, err
		}
		if listening.Match(table) {
			return ended, nil
		}
		select {
		case <-ended:
			return nil, fmt.Errorf("%s ended before it listened: %w\n%s", argv[0], status, &said)
		case <-time.After(20 * time.Millisecond):
		}
	}
	return nil, fmt.Errorf("%s did not listen on port %d within a minute", argv[0], port)
}

// serve starts a headrace subcommand that listens, and returns its address.
func (s *stage) serve(args ...string) (string, error) {
	port, err := freePort()
	if err != nil {
		return "", err
	}
	address := "127.0.0.1:" + strconv.Itoa(port)
	_, err = s.listen(port, s.env, slices.Concat([]string{s.headrace}, args, []string{"--listen", address})...)
	return address, err
}

// pair runs a tool that takes -p PORT as a one-shot server and as its client,
// and returns what the client printed.
func (s *stage) pair(ctx context.Context, env, server, client []string) (string, error) {
	port, err := freePort()
	if err != nil {
		return "", err
	}
	ended, err := s.listen(port, env, slices.Concat(server, []string{"-p", strconv.Itoa(port)})...)
	if err != nil {
		return "", err
	}
	out, err := output(ctx, env, slices.Concat(client, []string{"-p", strconv.Itoa(port), "127.0.0.1"})...)
	if err == nil {
		<-ended // it polls, and would take a core from the next trial
	}
	return out, err
}

func freePort() (int, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}
