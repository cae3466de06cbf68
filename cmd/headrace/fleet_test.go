package main

import (
	"net/http"
	"syscall"
	"testing"
)

// relayedBy starts a puller that stays, and returns it once it is in the server's ring.
func (s shell) relayedBy(server *process, options ...string) *process {
	s.t.Helper()
	stayer := s.start(append([]string{"pull", server.address(), "kept", "--stay", "--listen=127.0.0.1:0", withMetrics}, options...)...)
	stayer.await(stayer.stderr, "Staying until interrupted")
	server.awaitMetric(`pulls_total{result="finished"}`, 2, 2)
	server.awaitMetric("ring_members", 1, 1)
	return stayer
}

func TestAPullStaysToRelay(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.write("tree/weights", 9<<20)
	server := sh.serve("tree", withMetrics)
	stayer := sh.relayedBy(server, "--link=current")
	stayer.get("/ready", http.StatusOK)
	stayer.awaitMetric("pull_done_bytes", 9<<20, 9<<20)
	sh.same("tree", "kept")
	sh.runs("cmp", "tree/weights", "current/weights")

	sh.succeeds("pull", server.address(), "late", "--transport=tcp", "--rate=1GB/s")
	sh.same("tree", "late")
	stayer.awaitMetric(`served_bytes_total{rail="",transport="tcp"}`, 1<<20, 10<<20)
	server.signal(syscall.SIGTERM).exits(0)
	stayer.get("/ready", http.StatusOK)
	stayer.signal(syscall.SIGTERM).exits(0)

	for _, bits := range []string{"100Mb", "1Gbit", "400Mbps"} {
		sh.fails(exitUsage, "bytes a second", "pull", "tree", "dest", "--rate", bits)
	}
}

// One HEADRACE_LISTEN often stands for all the commands of a host.
func TestAPullDoesWithoutATakenPort(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.write("tree/weights", 9<<20)
	server := sh.serve("tree")
	sh = sh.with("HEADRACE_LISTEN=" + server.address())
	match(t, sh.succeeds("pull", server.address(), "dest").stderr, `WARN msg="relaying to nobody.*address already in use`)
	sh.same("tree", "dest")
	sh.fails(exitFailure, "address already in use", "pull", server.address(), "dest", "--stay")
}

func TestRelayOverRDMAInLab(t *testing.T) {
	needLab(t)
	sh := newShell(t)
	sh.write("tree/weights", 9<<20)
	server := sh.serve("tree", withMetrics, "--rdma-devices=rxe0")
	sh.relayedBy(server, "--rdma-devices=rxe2", "--transport=tcp")
	// Only the relay is on the rail of rxe3.
	crosses(t, "rxe3", func() int64 {
		sh.succeeds("pull", server.address(), "late", "--transport=rdma", "--rdma-devices=rxe1,rxe3")
		return 1 << 20
	})
	sh.same("tree", "late")
}
