package main

import (
	"math"
	"slices"
	"strings"
	"testing"
)

func TestPullThroughAPortForward(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	forward := newRelay(t, math.MaxInt64, server.address())
	p := sh.pulls(record{"transport": "tcp", "sources": []record{{"address": forward.address, "bytes": treeBytes}}}, forward.address, "--transport=tcp")
	match(t, p.stderr, `^`+progressLines+`$`)
	if forwarded := math.MaxInt64 - forward.left.Load(); forwarded < treeBytes {
		t.Errorf("only %d bytes went through the forward", forwarded)
	}
}

func TestPullThroughALoadBalancer(t *testing.T) {
	t.Parallel()
	sh := newShell(t).with("HEADRACE_TRANSPORT=tcp", "HEADRACE_ENCRYPT=never")
	sh.writeTree()
	replicas := []*process{sh.serve("tree", withMetrics), sh.serve("tree", withMetrics), sh.serve("tree", withMetrics)}
	a, b, c := replicas[0].address(), replicas[1].address(), replicas[2].address()

	// The first lane is dialled until its turn falls on the first replica. Unlike the
	// control channel, it is not encrypted.
	sh.pulls(record{"fetched_bytes": treeBytes, "encrypted": false}, newRelay(t, math.MaxInt64, a, b, c).address)
	replicas[0].awaitMetric("served_bytes_total", treeBytes, treeBytes)
	replicas[1].awaitMetric("refused_connections_total", 1, math.MaxInt64)

	// No second connection reaches the first replica, so the lanes go inside the control channel.
	never := newRelay(t, math.MaxInt64, append([]string{a}, slices.Repeat([]string{b, c}, 1000)...)...)
	p := sh.pulls(record{"fetched_bytes": treeBytes, "encrypted": true}, never.address)
	if strings.Count(p.stderr.String(), "give it client affinity") != 1 {
		t.Errorf("want the remedy once in %q", p.stderr)
	}
	replicas[0].awaitMetric("served_bytes_total", 2*treeBytes, 2*treeBytes)
}

func TestASecondPullShowsThatItWaits(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	server := sh.serveBig()
	args, relay := sh.stallingPullFrom(server)
	first := sh.start(args...)
	first.await(first.stderr, partway)
	again := []string{"pull", server.address(), "dest", "--timeout=5m"}
	lines, bar := sh.start(again...), sh.onTerminal(80, again...)
	lines.await(lines.stderr, `msg="waiting for another pull into the same destination" dest=dest\n(?:.*\n)*waiting\n`)
	bar.await(bar.stdout, redraw+`waiting \[`)
	relay.release()
	match(t, first.exits(0).stdout, `^Pulled 1 file, 32 MiB in `)
	match(t, lines.exits(0).stdout, `^Up to date: `)
	bar.exits(0)
	sh.same("big", "dest")
}
