package group

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/headrace/headrace"
)

const (
	rankVariable = "HEADRACE_TEST_RANK"
	modelSize    = 6 * minPiece
)

// A script is what a rank in a process of its own does: it joins, and takes part in
// one broadcast. With Fate, it sends itself that signal once half the bytes have moved.
type script struct {
	Place
	Root      int
	Transport headrace.Transport
	Fate      syscall.Signal
	// Abrupt has it end after a barrier instead, without closing the group.
	Abrupt bool
}

// A tripwire is a file that calls trip when its second half is first used.
type tripwire struct {
	*os.File
	trip func()
}

func (tripwire) Size() int64             { return modelSize }
func (tripwire) Release(headrace.Extent) {}
func (w tripwire) Acquire(offset int64) (headrace.Extent, error) {
	if offset >= modelSize/2 {
		w.trip()
	}
	return headrace.Extent{FD: int(w.Fd()), Size: modelSize}, nil
}

func runRank(text string) int {
	var s script
	must(0, json.Unmarshal([]byte(text), &s))
	go func() { // it must not outlive the test
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(2)
	}()
	config, ctx := newConfig(0), context.Background()
	config.Place, config.Engine.Transport = s.Place, s.Transport
	g := must(Join(ctx, config))
	defer g.Close()
	if s.Abrupt {
		must(0, errors.Join(g.Barrier(ctx), syscall.Kill(os.Getpid(), syscall.SIGKILL)))
	}
	file := must(os.CreateTemp("", "rank"))
	must(0, errors.Join(os.Remove(file.Name()), file.Truncate(modelSize)))
	if s.Rank == s.Root {
		must(file.Write(pattern(1, modelSize)))
	}
	region := must(g.Engine().RegisterFiles(tripwire{file, sync.OnceFunc(func() {
		if s.Fate != 0 {
			must(0, syscall.Kill(os.Getpid(), s.Fate))
			select {}
		}
	})}))
	if err := g.Broadcast(ctx, s.Root, Buffer{Region: region}); err != nil || !bytes.Equal(contents(region), pattern(1, modelSize)) {
		fmt.Fprintln(os.Stderr, "the broadcast has failed:", err)
		return 1
	}
	return 0
}

func (s script) start(t *testing.T) *exec.Cmd {
	cmd := exec.Command(os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), rankVariable+"="+string(must(json.Marshal(s))), "GORACE=atexit_sleep_ms=0"), os.Stderr
	must(cmd.StdinPipe())
	must(0, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return cmd
}

func TestRankIsLostDuringABroadcastAndReplaced(t *testing.T) {
	t.Parallel()
	for name, victim := range map[string]script{
		"killed in the middle": {Place: Place{Rank: 2}, Fate: syscall.SIGKILL},
		"killed as rank 0":     {Place: Place{Rank: 0}, Fate: syscall.SIGKILL, Transport: headrace.TCP},
		"frozen":               {Place: Place{Rank: 1}, Fate: syscall.SIGSTOP, Root: 3},
	} {
		t.Run(name, func(t *testing.T) {
			config, ctx := newConfig(4), t.Context()
			config.Rank, config.Engine.Transport = victim.Rank, victim.Transport
			victim.Place = config.Place
			victim.start(t)
			survivors, want := newRanks(t, config).without(victim.Rank), pattern(1, modelSize)
			must(0, errors.Join(survivors.connect(t)...))
			kind := headrace.ErrPeerLost
			if victim.Fate == syscall.SIGSTOP {
				kind, survivors[0].config.Timeout = headrace.ErrTimeout, time.Second
			}

			var given, fresh [4][]byte
			broadcast := func(g *Group, into *[]byte) error {
				if *into = make([]byte, modelSize); g.Rank() == victim.Root {
					*into = slices.Clone(want)
				}
				return g.Broadcast(ctx, victim.Root, buffer(g, *into))
			}
			blamed(t, victim.Rank, kind, survivors.try(func(g *Group) error {
				err := broadcast(g, &given[g.Rank()])
				clear(given[g.Rank()]) // a late write would show
				return err
			})...)

			survivors[0].config.Timeout, victim.Fate = patience, 0
			replacement := victim.start(t)
			survivors.do(t, func(g *Group) error {
				return errors.Join(g.Update(ctx, g.Place()), broadcast(g, &fresh[g.Rank()]), same("the model", fresh[g.Rank()], want),
					same("the memory of the failed call", given[g.Rank()], make([]byte, modelSize)))
			})
			if err := replacement.Wait(); err != nil || survivors[0].Epoch() != 2 {
				t.Errorf("the replacement ended with %v, in epoch %d", err, survivors[0].Epoch())
			}
		})
	}
}

func TestDyingAfterACollectiveDoesNotFailIt(t *testing.T) {
	for range 5 {
		config := newConfig(3)
		script{Place: config.Place, Abrupt: true}.start(t)
		others := newRanks(t, config)[1:]
		others.do(t, func(g *Group) error { return errors.Join(g.Update(t.Context(), g.Place()), g.Barrier(t.Context())) })
		blamed(t, 0, headrace.ErrPeerLost, others.barrier(t)...)
	}
}
