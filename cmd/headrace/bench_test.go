package main

import (
	"io"
	"math"
	"os"
	"syscall"
	"testing"
	"time"
)

// benches checks that a short run of one cell reports want, and figures that agree.
func (s shell) benches(want record, args ...string) record {
	s.t.Helper()
	r := s.succeeds(append([]string{"bench", "--json"}, args...)...).reports(want)
	number := func(field string) float64 {
		value, _ := r[field].(float64)
		if value <= 0 {
			s.t.Errorf("%s is %v", field, r[field])
		}
		return value
	}
	if math.Abs(number("bytes_per_second")*number("seconds")-number("bytes")) > 1 ||
		math.Mod(number("bytes"), number("block")*number("batch")) != 0 ||
		number("latency_p50_us") > number("latency_p99_us") || number("latency_p99_us") > number("seconds")*1e6 {
		s.t.Errorf("the figures disagree: %v", r)
	}
	return r
}

func TestBenchCell(t *testing.T) {
	t.Parallel()
	// Its second process has a throwaway key.
	sh := newShell(t).with("HEADRACE_KEY=", "HOME=", "HEADRACE_DURATION=10ms")
	sh.benches(record{"op": "read", "block": 1 << 20, "batch": 1, "in_flight": 1, "transport": sameHost, "encrypted": false}, "--op=read")
	for _, c := range []struct {
		option, value string
		want          record
	}{
		{"op", "write", record{"op": "write"}},
		{"batch", "3", record{"batch": 3}},
		{"in-flight", "2", record{"in_flight": 2}},
		{"transport", "tcp", record{"transport": "tcp", "encrypted": false}},
		{"encrypt", "always", record{"transport": "tcp", "encrypted": true}},
	} {
		sh.with("HEADRACE_BLOCK=4KiB").eitherWay(c.option, c.value, func(sh shell, flag ...string) {
			c.want["block"] = 4096
			sh.benches(c.want, flag...)
		})
	}
	if r := sh.benches(record{"block": 1000}, "--block=1KB", "--duration=0.2"); r["seconds"].(float64) < 0.2 {
		t.Errorf("it was timed for only %v s", r["seconds"])
	}
	sh.eitherWay("memory", "cuda", func(sh shell, flag ...string) {
		sh.with("CUDA_VISIBLE_DEVICES=").fails(exitFailure, `there is no CUDA GPU`, append([]string{"bench"}, flag...)...)
	})
}

func TestBenchTable(t *testing.T) {
	t.Parallel()
	const row = ` +\d+ (B|KiB|MiB) +\d+ +[\d.]+ [kMG]?B/s( +[\d.]+ (µs|ms)){2}  (shm|tcp), not encrypted\n`
	match(t, newShell(t).succeeds("bench", "--duration=0").stdout, `^OP +BLOCK +BATCH +RATE +P50 +P99  PATH\n(read`+row+`){5}(write`+row+`){5}$`)
}

func TestBenchAgainstAListener(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	for _, listener := range []*process{sh.start("bench", "--listen", "127.0.0.1:0"), sh.with("HEADRACE_LISTEN=127.0.0.1:0").start("bench")} {
		address := listener.address()
		sh.benches(record{"op": "write", "transport": "tcp"}, address, "--op=write", "--transport=tcp", "--duration=10ms")
		sh.with("HEADRACE_KEY="+otherKey).fails(exitFailure, `different cluster keys`, "bench", address)
		sh.fails(exitFailure, `serves no files`, "pull", address, "dest")
		listener.signal(syscall.SIGTERM).exits(0)
	}
	sh.fails(exitFailure, `run there: headrace bench --listen`, "bench", server.address())
}

func TestBenchTakesItsSecondProcessWithIt(t *testing.T) {
	t.Parallel()
	for signal, status := range map[syscall.Signal]int{syscall.SIGTERM: exitFailure, syscall.SIGKILL: -1} {
		bench := newShell(t).prepare("bench")
		started := bench.watchDescendants()
		bench.start()
		started()
		bench.await(bench.stdout, `\nread `)
		bench.signal(signal).exits(status)
	}
}

// watchDescendants makes the process count as ended only once all that it started
// has ended too: they inherit the writing end of a pipe.
func (p *process) watchDescendants() (started func()) {
	reader, writer, err := os.Pipe()
	check(p.t, err)
	check(p.t, reader.SetReadDeadline(time.Now().Add(patience)))
	p.cmd.ExtraFiles = []*os.File{writer}
	p.relays.Go(func() {
		defer reader.Close()
		if _, err := io.Copy(io.Discard, reader); err != nil {
			p.t.Errorf("a process was left behind: %v", err)
		}
	})
	return func() { writer.Close() }
}
