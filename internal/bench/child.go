package bench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/headrace/headrace"
)

// ChildCommand is the hidden subcommand with which a program that calls
// StartChild must call RunChild.
const ChildCommand = "bench-child"

// A Child is a second process on this host, with a Listener.
type Child struct {
	Addr string

	cmd      *exec.Cmd
	lifeline io.Closer
	stderr   bytes.Buffer
	relay    sync.WaitGroup
}

// orders go through a pipe, where other users cannot see the key. The child answers
// with its address and then its log, all as JSON.
type orders struct {
	Key         string
	RDMADevices []string
	RDMA        *headrace.RDMATuning
	Timeout     time.Duration
	Debug       bool
}

// StartChild runs this program again, with config's key, timeout and RDMA settings.
// If config's logger takes debug records, it gets the child's too.
func StartChild(ctx context.Context, config headrace.Config) (*Child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	c := &Child{cmd: exec.CommandContext(ctx, self, ChildCommand)}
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
	logger, answers := cmp.Or(config.Logger, slog.Default()), json.NewDecoder(stdout)
	err = json.NewEncoder(stdin).Encode(orders{config.Key, config.RDMADevices, config.RDMA, config.Timeout, logger.Enabled(ctx, slog.LevelDebug)})
	if err == nil {
		err = answers.Decode(&c.Addr)
	}
	if err != nil {
		return nil, cmp.Or(c.Close(), err)
	}
	c.relay.Go(func() { relayLog(answers, logger.With("process", "second")) })
	return c, nil
}

func relayLog(records *json.Decoder, logger *slog.Logger) {
	for record := map[string]any{}; records.Decode(&record) == nil; clear(record) {
		var attrs []any
		for _, key := range slices.Sorted(maps.Keys(record)) {
			if key != slog.TimeKey && key != slog.LevelKey && key != slog.MessageKey {
				attrs = append(attrs, key, record[key])
			}
		}
		logger.Debug(fmt.Sprint(record[slog.MessageKey]), attrs...)
	}
}

// Close ends the child and waits for it.
func (c *Child) Close() error {
	c.lifeline.Close()
	c.relay.Wait()
	if err := c.cmd.Wait(); err != nil {
		if said := strings.TrimSpace(c.stderr.String()); said != "" {
			err = fmt.Errorf("%w: %s", err, said)
		}
		return fmt.Errorf("the second process failed: %w", err)
	}
	return nil
}

// RunChild reads its orders, prints its address, and serves until its input ends,
// which it does however the parent dies.
func RunChild(in io.Reader, out io.Writer) error {
	var o orders
	if err := json.NewDecoder(in).Decode(&o); err != nil {
		return fmt.Errorf("reading the settings: %w", err)
	}
	level := new(slog.LevelVar)
	level.Set(slog.LevelError + 1) // the address must come first
	engine, err := headrace.New(headrace.Config{
		Key: o.Key, RDMADevices: o.RDMADevices, RDMA: o.RDMA, Timeout: o.Timeout,
		Listen:  "127.0.0.1:0",
		Encrypt: headrace.EncryptNever, // the stricter end wins, so this leaves it to the parent
		Logger:  slog.New(slog.NewJSONHandler(out, &slog.HandlerOptions{Level: level})),
	})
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
	if err = json.NewEncoder(out).Encode(engine.Addr()); err == nil {
		if o.Debug {
			level.Set(slog.LevelDebug)
		}
		_, err = io.Copy(io.Discard, in)
	}
	cancel()
	return errors.Join(err, <-served)
}
