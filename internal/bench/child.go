package bench

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/headrace/headrace"
)

// ChildCommand is the hidden subcommand with which a program that calls
// StartChild must call RunChild.
const ChildCommand = "bench-child"

// A Child is a second process on this host, with a Listener.
type Child struct {
	Addr string
	Key  string // a throwaway, which reaches the child through a pipe

	cmd      *exec.Cmd
	lifeline io.Closer
	stderr   bytes.Buffer
}

// StartChild runs this program again, with the given RDMA devices.
func StartChild(ctx context.Context, rdmaDevices []string) (*Child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	c := &Child{Key: headrace.NewKey(), cmd: exec.CommandContext(ctx, self, slices.Concat([]string{ChildCommand, "--"}, rdmaDevices)...)}
	c.cmd.Stderr = &c.stderr
	stdin, err := c.cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	c.lifeline = stdin
	stdout, err := c.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := c.cmd.Start(); err != nil {
		return nil, fmt.Errorf("starting a second process: %w", err)
	}
	if _, err = fmt.Fprintln(stdin, c.Key); err == nil {
		_, err = fmt.Fscanln(stdout, &c.Addr)
	}
	if err != nil {
		return nil, cmp.Or(c.Close(), err)
	}
	return c, nil
}

// Close ends the child and waits for it.
func (c *Child) Close() error {
	c.lifeline.Close()
	if err := c.cmd.Wait(); err != nil {
		if said := strings.TrimSpace(c.stderr.String()); said != "" {
			err = fmt.Errorf("%w: %s", err, said)
		}
		return fmt.Errorf("the second process failed: %w", err)
	}
	return nil
}

// RunChild reads a key, prints its address, and serves until its input ends,
// which it does however the parent dies.
func RunChild(in io.Reader, out io.Writer, rdmaDevices []string) error {
	lifeline := bufio.NewReader(in)
	config := headrace.Config{
		Listen:      "127.0.0.1:0",
		Encrypt:     headrace.EncryptNever, // the stricter end wins, so this leaves it to the parent
		RDMADevices: rdmaDevices,
		Logger:      slog.New(slog.DiscardHandler),
	}
	if _, err := fmt.Fscanln(lifeline, &config.Key); err != nil {
		return fmt.Errorf("reading the key: %w", err)
	}
	engine, err := headrace.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()
	listener, err := Listen(engine)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- listener.Serve(ctx) }()
	if _, err = fmt.Fprintln(out, engine.Addr()); err == nil {
		_, err = io.Copy(io.Discard, lifeline)
	}
	cancel()
	return errors.Join(err, <-served)
}
