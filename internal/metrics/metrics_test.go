package metrics

import (
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/goleak"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = 2 * time.Minute

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T) (*Endpoint, *dispatch.Server) {
	engine, err := headrace.New(headrace.Config{Key: headrace.NewKey()})
	check(t, err)
	t.Cleanup(func() { engine.Close() })
	server, err := dispatch.Serve(engine, t.TempDir(), dispatch.ServeOptions{CacheDir: t.TempDir()})
	check(t, err)
	t.Cleanup(func() { server.Close() })
	check(t, server.Ready(t.Context()))
	endpoint, err := Listen("127.0.0.1:0", slog.Default())
	check(t, err)
	t.Cleanup(endpoint.Close)
	endpoint.Start(engine, Server{server})
	return endpoint, server
}

func (e *Endpoint) answers(t *testing.T, path string, status int) {
	t.Helper()
	response, err := (&http.Client{Timeout: patience}).Get("http://" + e.Addr() + path)
	check(t, err)
	if response.Body.Close(); response.StatusCode != status {
		t.Errorf("%s gives %s, want %d", path, response.Status, status)
	}
}

func TestAServerThatIsStoppingIsNotReady(t *testing.T) {
	endpoint, server := start(t)
	endpoint.answers(t, "/ready", http.StatusOK)
	check(t, server.Close())
	endpoint.answers(t, "/ready", http.StatusServiceUnavailable)
	endpoint.answers(t, "/metrics", http.StatusOK)
}

func TestClientsThatNeverFinishAreDropped(t *testing.T) {
	endpoint, _ := start(t)
	var conns []net.Conn
	for range maxConnections {
		conn, err := net.Dial("tcp", endpoint.Addr())
		check(t, err)
		defer conn.Close()
		check(t, conn.SetDeadline(time.Now().Add(patience)))
		_, err = io.WriteString(conn, "GET /ready HTTP/1.1\r\n")
		check(t, err)
		conns = append(conns, conn)
	}
	endpoint.answers(t, "/ready", http.StatusOK)
	for _, conn := range conns {
		_, err := io.ReadAll(conn)
		check(t, err)
	}
}

func TestEachCounterHasItsOwnMetric(t *testing.T) {
	rail := headrace.Traffic{
		Transport: headrace.RDMA, Rail: "mlx5_0:1", Served: true, Op: headrace.Read,
		Requests: 7, Bytes: 100, Errors: 4, Retries: 5, Fallbacks: 6, TotalLatency: 90 * time.Second,
		Latency: [headrace.LatencyBuckets]int64{0: 1, 2: 2, headrace.LatencyBuckets - 1: 4},
	}
	write, own := rail, rail
	write.Op, own.Served = headrace.Write, false
	stats := prometheus.CollectorFunc(func(metrics chan<- prometheus.Metric) {
		sample(metrics).addEngine(headrace.Stats{Peers: 1, RefusedConnections: 2, RailFailures: 3, Traffic: []headrace.Traffic{rail, write, own}})
	})
	registry := prometheus.NewRegistry()
	registry.MustRegister(stats)
	page := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/", nil))
	const path = `{rail="mlx5_0:1",transport="rdma"`
	for _, want := range []string{
		"peers 1", "refused_connections_total 2", "rail_failures_total 3", "served_bytes_total" + path + "} 100",
		"request_errors_total" + path + "} 4", "request_retries_total" + path + "} 5", "request_fallbacks_total" + path + "} 6",
		"request_duration_seconds_bucket" + path + `,le="4e-06"} 1`, "request_duration_seconds_bucket" + path + `,le="1.6e-05"} 3`,
		"request_duration_seconds_bucket" + path + `,le="+Inf"} 7`, "request_duration_seconds_sum" + path + "} 90",
	} {
		if !strings.Contains(page.Body.String(), "\nheadrace_"+want+"\n") {
			t.Errorf("%s is not in\n%s", want, page.Body)
		}
	}
}
