package main

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

func serveCommand() *cobra.Command {
	var config headrace.Config
	var opts dispatch.ServeOptions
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
			return serve(cmd.Context(), config, args[0], opts)
		},
	}
	engineOptions(cmd, &config)
	listenOptions(cmd, &config, defaultListen, "where to listen; port 0 takes a free one")
	treeOptions(cmd, &opts.Filter, &opts.FollowLinks)
	return cmd
}

func serve(ctx context.Context, config headrace.Config, path string, opts dispatch.ServeOptions) error {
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
