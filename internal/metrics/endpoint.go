// Package metrics answers Prometheus scrapes and readiness probes for a server or a pull.
// docs/operating.md lists the metrics.
package metrics

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"

	"github.com/headrace/headrace"
)

// Clients need no key, so what they can hold is bounded: descriptors are the pullers' too.
const (
	maxConnections = 64
	maxHeaderBytes = 16 << 10
	readTimeout    = 5 * time.Second
	writeTimeout   = 10 * time.Second
)

// An Endpoint is a port that speaks HTTP.
type Endpoint struct {
	listener net.Listener
	logger   *slog.Logger
	http     http.Server
	serving  sync.WaitGroup
}

// Listen takes the port. Clients wait until Start.
func Listen(address string, logger *slog.Logger) (*Endpoint, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	return &Endpoint{listener: netutil.LimitListener(listener, maxConnections), logger: logger, http: http.Server{
		ReadTimeout: readTimeout, WriteTimeout: writeTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog: slog.NewLogLogger(logger.Handler(), slog.LevelWarn),
	}}, nil
}

// Addr returns the address that is listened on.
func (e *Endpoint) Addr() string { return e.listener.Addr().String() }

// A Subject is what an endpoint reports on, besides its engine.
type Subject interface {
	isReady() bool
	addTo(sample)
}

// Start answers /metrics and /ready until Close, even after the subject has ended. engine may be nil.
func (e *Endpoint) Start(engine *headrace.Engine, subject Subject) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{engine, subject}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorLog: e.http.ErrorLog}))
	routes.HandleFunc("GET /ready", func(w http.ResponseWriter, _ *http.Request) {
		if subject.isReady() {
			fmt.Fprintln(w, "ready")
		} else {
			http.Error(w, "not ready", http.StatusServiceUnavailable)
		}
	})
	e.http.Handler = routes
	e.http.SetKeepAlivesEnabled(false) // an idle connection would hold one of the few
	e.serving.Go(func() {
		if err := e.http.Serve(e.listener); !errors.Is(err, http.ErrServerClosed) {
			e.logger.Error("metrics are no longer served", "error", err)
		}
	})
}

// Close drops all connections. No client can hold it up.
func (e *Endpoint) Close() {
	_ = e.http.Close()
	_ = e.listener.Close() // which that has not, if nothing was served yet
	e.serving.Wait()
}
