package main

import (
	"cmp"
	"context"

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
		Short: "Serve a directory, a file or a model of the Hub to holders of the key",
		Long: `Serve a directory, a file or hf://ORG/NAME[@REV] to holders of the key, until interrupted.

It listens at once and prints the command that pulls from it. Files are hashed
while they are served, and the hashes are kept in the cache directory. A model is
downloaded there once, and pullers get each chunk as soon as it has arrived.`,
		Example: "  headrace serve ./llama\n  headrace serve ./llama --listen 10.0.0.1:9000 --exclude '*.bin'\n  headrace serve hf://openai-community/gpt2 --include '*.safetensors' --include '*.json'",
		Args:    takes(1, 1, "one SOURCE"),
		RunE: func(cmd *cobra.Command, args []string) error {
			source, err := dispatch.ParseServed(args[0])
			if err = cmp.Or(err, opts.Filter.Validate()); err != nil {
				return usageError{err}
			}
			opts.Timeout, opts.Logger = config.Timeout, config.Logger
			return serve(cmd.Context(), config, source, opts, metricsAddress)
		},
	}
	engineOptions(cmd, &config)
	listenOptions(cmd, &config, defaultListen, "where to listen; port 0 takes a free one")
	treeOptions(cmd, &opts.Filter, &opts.FollowLinks)
	cmd.Flags().StringVar(&opts.CacheDir, "cache-dir", "", "keep hashes and downloads in `DIR` (default headrace in the user's cache directory)")
	metricsOption(cmd, &metricsAddress)
	return cmd
}

func serve(ctx context.Context, config headrace.Config, source dispatch.Source, opts dispatch.ServeOptions, metricsAddress string) (err error) {
	endpoint, err := listenForMetrics(metricsAddress, config)
	if err != nil {
		return err
	}
	defer endpoint.close() // last, so that it says 503 while the rest stops
	engine, err := headrace.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()
	server, err := dispatch.Serve(engine, source.String(), opts)
	if err != nil {
		return err
	}
	defer server.Close()
	endpoint.start(engine, metrics.Server{Server: server})
	logs.remark("Serving %s. On a machine with the same key, run:", source)
	if err := stdout.print("headrace pull %s DEST", shellWord(engine.Addr())); err != nil {
		return err
	}

	err = withProgress(func() status {
		p := server.Progress()
		if !p.Listed {
			return status{doing: "listing"}
		}
		if !source.IsLocal() {
			return status{"downloading", p.HashedBytes, p.Bytes, p.FetchedBytes}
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
	if source.IsLocal() {
		logs.remark("Hashed %s, %s; version %s", formatFiles(p.Files), formatSize(p.Bytes), p.Version)
	} else {
		logs.remark("Verified %s, %s (%s downloaded) in %s; %s", formatFiles(p.Files), formatSize(p.Bytes), formatSize(p.FetchedBytes), p.Dir, formatVersion(p.Commit, p.Version))
	}
	<-ctx.Done()
	return nil
}
