package bench

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/zeebo/xxh3"

	"github.com/headrace/headrace"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// connect returns a client, and its connection to a Listener.
func connect(t *testing.T) (*headrace.Engine, *headrace.Peer) {
	config := headrace.Config{Key: headrace.NewKey(), Transport: headrace.TCP}
	client, err := headrace.New(config)
	must(t, err)
	t.Cleanup(func() { must(t, client.Close()) })
	config.Listen = "127.0.0.1:0"
	server, err := headrace.New(config)
	must(t, err)
	listener, err := Listen(server)
	must(t, err)
	served := make(chan error)
	go func() { served <- listener.Serve(t.Context()) }()
	t.Cleanup(func() { must(t, errors.Join(<-served, server.Close())) })
	peer, err := client.Connect(t.Context(), server.Addr())
	must(t, err)
	return client, peer
}

func TestEveryMemoryAndDirection(t *testing.T) {
	engine, peer := connect(t)
	for _, memory := range []Memory{Host, Caller, File} {
		for _, op := range []Op{Read, Write} {
			r, err := Run(t.Context(), engine, peer, Cell{Op: op, Memory: memory, Block: 100_003, Batch: 3, InFlight: 2})
			if err != nil || r.Bytes != 6*100_003 || r.Transport != "tcp" {
				t.Errorf("%s of %s: %+v, %v", op, memory, r, err)
			}
		}
	}
}

// The transfers here are doubles, since a real one cannot be made to lie.
func TestTransferThatLiesIsCaught(t *testing.T) {
	engine, _ := connect(t)
	for name, c := range map[string]struct {
		spoil func(spans []headrace.Span)
		right bool
	}{
		"honest":       {func([]headrace.Span) {}, true},
		"a byte short": {func(s []headrace.Span) { s[2].Length-- }, false},
		"a byte long":  {func(s []headrace.Span) { s[2].Length, s[2].Remote = s[2].Length+1, s[2].Remote+1 }, false},
		"swapped":      {func(s []headrace.Span) { s[0].Remote, s[1].Remote = s[1].Remote, s[0].Remote }, false},
	} {
		for _, op := range []Op{Read, Write} {
			cell := Cell{Op: op, Block: 13, Batch: 4, InFlight: 1}
			local, err := newBuffer(engine, Host, cell.size())
			must(t, err)
			remote, err := newBuffer(engine, Host, cell.size())
			must(t, err)
			_, want, err := measure(t.Context(), cell, local, func(_ context.Context, spans []headrace.Span) (headrace.Result, error) {
				spans = slices.Clone(spans)
				c.spoil(spans)
				for _, s := range spans {
					to, from := local.Bytes()[s.Local:][:s.Length], remote.Bytes()[s.Remote:][:s.Length]
					if op == Write {
						to, from = from, to
					}
					copy(to, from)
				}
				return headrace.Result{}, nil
			})
			if err != nil && !errors.Is(err, ErrWrongBytes) {
				t.Fatal(err)
			}
			if passed := err == nil && xxh3.Hash(remote.Bytes()) == want; passed != c.right {
				t.Errorf("%s, %s: passed is %v", op, name, passed)
			}
		}
	}
}

func TestSummary(t *testing.T) {
	tallies := make([]tally, 2)
	for i := range 200 {
		tallies[i%2].add(headrace.Result{Bytes: 10, Transport: headrace.TCP, Encrypted: true}, time.Duration(200-i)*time.Microsecond)
	}
	want := Result{Transport: "tcp", Encrypted: true, Bytes: 2000, Seconds: 4, BytesPerSecond: 500, LatencyP50: 100, LatencyP99: 198}
	if got := summarize(Cell{}, tallies, 4*time.Second); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	for range 2 * maxSamples {
		tallies[1].add(headrace.Result{Transport: headrace.RDMA}, time.Second)
	}
	if got := summarize(Cell{}, tallies, time.Second); got.Transport != "mixed" || got.Encrypted || len(tallies[1].latencies) != maxSamples {
		t.Errorf("got %+v from %d samples", got, len(tallies[1].latencies))
	}
}

func TestListenerRefusesBadRequests(t *testing.T) {
	engine, peer := connect(t)
	for request, want := range map[string]string{
		`{"Memory":"host","Size":8589934593}`: "all clients together may have",
		`{"Memory":"host","Size":-1}`:         "cannot lend -1 bytes",
		`{"Memory":"tape","Size":8589934592}`: `no memory of kind "tape"`,
		`hello`:                               "reading the request",
		strings.Repeat(" ", maxMessage):       "reading the request",
	} {
		stream, err := peer.OpenStream(t.Context(), streamName)
		must(t, err)
		_, err = io.WriteString(stream, request)
		must(t, err)
		if _, err := receive(json.NewDecoder(stream)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %q", request, err, want)
		}
		stream.Close()
	}
	// None of them has kept any of the budget.
	_, err := Run(t.Context(), engine, peer, Cell{Op: Read, Memory: Host, Block: 8, Batch: 1, InFlight: 1})
	must(t, err)
}
