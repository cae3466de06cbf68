package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/metrics"
)

func metricsOption(cmd *cobra.Command, address *string) {
	option(cmd, address, parseMetrics, "metrics", "HOST:PORT", "", "where to answer /metrics and /ready over HTTP (default nowhere)")
}

// A metricsPort does nothing if --metrics was not given.
type metricsPort struct{ endpoint *metrics.Endpoint }

func listenForMetrics(address string, config headrace.Config) (port metricsPort, err error) {
	if address == "" {
		return port, nil
	}
	if port.endpoint, err = metrics.Listen(address, config.Logger); err != nil {
		return port, fmt.Errorf("%w: %w", errMetrics, err)
	}
	return port, nil
}

func (p metricsPort) start(engine *headrace.Engine, subject metrics.Subject) {
	if p.endpoint != nil {
		p.endpoint.Start(engine, subject)
		logs.remark("Metrics are at http://%[1]s/metrics, and readiness at http://%[1]s/ready", p.endpoint.Addr())
	}
}

func (p metricsPort) close() {
	if p.endpoint != nil {
		p.endpoint.Close()
	}
}
