package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/metrics"
)

func serveCommand() *cobra.Command {
	var config headrace.Config
	var opts dispatch.ServeOptions
	var metricsAddress string
	cmd := &cobra.Command{
		Use:   "serve SOURCE",
		Short: "Serve a directory or a file to holders of the key",
		Long: `Serve a directory or a file to holders of the key, until interrupted.

It listens at once and prints the command that pulls from it. Files are hashed
while they are served, and the hashes are kept in the user's cache directory.`,
		Example: "  headrace serve ./llama\n  headrace serve ./llama --listen 10.0.0.1:9000 --exclude '*.bin'",
		Args:    takes(1, 1, "one SOURCE"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if args[0] == "" || strings.Contains(args[0], "://") {
				return usagef("serve takes a local directory or file, not %q", args[0])
			}
			if err := opts.Filter.Validate(); err != nil {
				return usageError{err}
			}
			opts.Logger = config.Logger
			return serve(cmd.Context(), config, args[0], opts, metricsAddress)
		},
	}
	engineOptions(cmd, &config)
	listenOptions(cmd, &config, defaultListen, "where to listen; port 0 takes a free one")
	treeOptions(cmd, &opts.Filter, &opts.FollowLinks)
	option(cmd, &metricsAddress, parseMetrics, "metrics", "HOST:PORT", "", "where to answer /metrics and /ready over HTTP (default nowhere)")
	return cmd
}

func serve(ctx context.Context, config headrace.Config, path string, opts dispatch.ServeOptions, metricsAddress string) (err error) {
	var endpoint *metrics.Endpoint
	if metricsAddress != "" {
		if endpoint, err = metrics.Listen(metricsAddress, config.Logger); err != nil {
			return fmt.Errorf("%w: %w", errMetrics, err)
		}
		defer endpoint.Close() // last, so that it says 503 while the rest stops
	}
	engine, err := headrace.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()
	server, err := dispatch.Serve(engine, path, opts)
	if err != nil {
		return err
	}
	defer server.Close()
	if endpoint != nil {
		endpoint.Start(engine, server)
		logs.remark("Metrics are at http://%[1]s/metrics, and readiness at http://%[1]s/ready", endpoint.Addr())
	}
	logs.remark("Serving %s. On a machine with the same key, run:", path)
	if err := stdout.print("headrace pull %s DEST", shellWord(engine.Addr())); err != nil {
		return err
	}

	err = withProgress(func() status {
		p := server.Progress()
		if !p.Listed {
			return status{doing: "listing"}
		}
		return status{"hashing", p.HashedBytes, p.Bytes, p.HashedBytes}
	}, func() error { return server.Ready(ctx) })
	if ctx.Err() != nil {
		return nil // a signal is how a server is meant to end
	}
	if err != nil {
		return err
	}
	p := server.Progress()
	logs.remark("Hashed %s, %s; version %s", formatFiles(p.Files), formatSize(p.Bytes), p.Version)
	<-ctx.Done()
	return nil
}
