package main

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

const withMetrics = "--metrics=127.0.0.1:0"

func (p *process) endpoint() string {
	p.t.Helper()
	return p.await(p.stderr, `Metrics are at http://(\S+)/metrics`)
}

func (p *process) get(path string, status int) *bytes.Buffer {
	p.t.Helper()
	response, err := (&http.Client{Timeout: patience}).Get("http://" + p.endpoint() + path)
	check(p.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if check(p.t, err); response.StatusCode != status {
		p.t.Fatalf("%s gives %s, want %d: %s", path, response.Status, status, body)
	}
	return bytes.NewBuffer(body)
}

// metric sums the series that start with headrace_ and then prefix.
func (p *process) metric(prefix string) (sum int64) {
	p.t.Helper()
	for line := range strings.Lines(p.get("/metrics", http.StatusOK).String()) {
		if strings.HasPrefix(line, "headrace_"+prefix) {
			value, err := strconv.ParseFloat(strings.Fields(line)[1], 64)
			check(p.t, err)
			sum += int64(value)
		}
	}
	return sum
}

// awaitMetric polls, since a server may count something after its puller has ended.
func (p *process) awaitMetric(prefix string, least, most int64) {
	p.t.Helper()
	until(p.t, fmt.Sprintf("%s to be from %d to %d", prefix, least, most), func() bool {
		got := p.metric(prefix)
		return least <= got && got <= most
	})
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t, withMetrics)
	address := server.address()
	server.version()
	match(t, server.get("/ready", http.StatusOK), `^ready\n$`)
	sh.pulls(nil, address, "--transport=tcp")
	sh.pulls(nil, address)
	sh.fails(exitFailure, `not in the served tree`, "pull", address+"/missing", "dest")
	sh.with("HEADRACE_KEY="+otherKey).fails(exitFailure, `different cluster keys`, "pull", address, "dest")
	for prefix, want := range map[string]int64{
		"ready": 1, "tree_files": treeFiles, "tree_bytes": treeBytes, "tree_hashed_bytes": treeBytes,
		`pulls_total{result="finished"}`: 2, `pulls_total{result="failed"}`: 1, "pulls_active": 0,
		"served_bytes_total": 2 * treeBytes, "peers": 0,
	} {
		server.awaitMetric(prefix, want, want)
	}
	server.awaitMetric("refused_connections_total", 1, math.MaxInt64)
	server.awaitMetric(`served_bytes_total{rail="",transport="`+sameHost+`"}`, treeBytes, 2*treeBytes)
	server.awaitMetric(`request_duration_seconds_count{rail="",transport="tcp"}`, 1, treeBytes)

	page := server.get("/metrics", http.StatusOK).String()
	for _, secret := range []string{testKey, "weights", "tokenizer", "missing", sh.dir, "127.0.0.1"} {
		if strings.Contains(page, secret) {
			t.Errorf("%q is in\n%s", secret, page)
		}
	}
	manual, err := os.ReadFile("../../docs/operating.md")
	check(t, err)
	for _, name := range regexp.MustCompile(`(?m)^# TYPE (headrace_\w+)`).FindAllStringSubmatch(page, -1) {
		if !bytes.Contains(manual, []byte("`"+name[1]+"`")) {
			t.Errorf("docs/operating.md lacks %s", name[1])
		}
	}
	server.get("/debug/pprof/", http.StatusNotFound)
	sh.with("HEADRACE_METRICS="+server.endpoint()).fails(exitFailure, `already in use; .*--metrics`, "serve", "tree", "--listen=127.0.0.1:0")
}

func TestNotReadyWhileHashing(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.write("hole", 0)
	check(t, os.Truncate(sh.path("hole"), 1<<40))
	server := sh.serve("hole", withMetrics)
	server.awaitMetric("tree_hashed_bytes", 1, 1<<40-1)
	match(t, server.get("/ready", http.StatusServiceUnavailable), `^not ready\n$`)
	match(t, server.get("/metrics", http.StatusOK), `\nheadrace_ready 0\n`)
	server.signal(syscall.SIGTERM).exits(0)
}

// The timeouts are longer than the test's patience, so a server that waited would fail it.
func TestSIGTERMWithPullsInFlight(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	server := sh.serveBig(withMetrics, "--timeout=1h")
	start := func(dest, timeout string) (*process, *relay) {
		args, relay := sh.stallingPullFrom(server)
		args[2] = dest
		pull := sh.start(append(args, "--timeout", timeout)...)
		pull.await(pull.stderr, partway)
		return pull, relay
	}
	frozen, _ := start("frozen", "1h")
	frozen.signal(syscall.SIGSTOP)
	waiting, relay := start("dest", "1h")
	scraper, err := net.Dial("tcp", server.endpoint())
	check(t, err)
	defer scraper.Close()
	server.awaitMetric("pulls_active", 2, 2)
	server.awaitMetric("peers", 2, 2)

	began := time.Now()
	server.signal(syscall.SIGTERM).exits(0)
	t.Logf("the server stopped in %v", time.Since(began))
	relay.release()
	waiting.await(waiting.stderr, `(?m)^connecting`)
	sh.lacks("dest")
}
