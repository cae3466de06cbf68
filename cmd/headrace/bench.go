package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/bench"
	"github.com/headrace/headrace/internal/setting"
)

func benchCommand() *cobra.Command {
	var config headrace.Config
	var wait time.Duration
	var cell bench.Cell
	cmd := &cobra.Command{
		Use:   "bench [HOST:PORT]",
		Short: "Time reads and writes, here or between two machines",
		Long: `Time reads and writes of memory, and check the bytes.

With no address the other end is a second process on this host. For two
machines, run "headrace bench --listen" on one and name it on the other.
Any of --op, --block and --batch chooses one cell instead of the table.`,
		Example:           "  headrace bench\n  headrace bench gpu-01 --transport rdma --op write --block 4KiB --batch 1024",
		Args:              takes(0, 1, "at most one address"),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	dialOptions(cmd, &config, &wait)
	listenOptions(cmd, &config, "", "be the other end, until interrupted")
	listen := cmd.Flags().Lookup("listen")
	listen.NoOptDefVal = defaultListen
	choice(cmd, &cell.Op, "op", "read|write", "", "the direction (default read)")
	option(cmd, &cell.Block, parseSize, "block", "SIZE", "", "the size of a block (default 1MiB)")
	option(cmd, &cell.Batch, parseCount, "batch", "N", "", "scattered blocks in one operation (default 1)")
	choice(cmd, &cell.Memory, "memory", "host|cuda", "host", "where the bytes lie")
	option(cmd, &cell.InFlight, parseCount, "in-flight", "N", "1", "operations under way at once")
	option(cmd, &cell.Duration, setting.Duration, "duration", "TIME", "1s", "how long to time each cell")
	asJSON := jsonOption(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		// The value of --listen is optional, so one that follows a space arrives as an argument.
		if len(args) == 1 && listen.Changed {
			if config.Listen != defaultListen {
				return usagef("bench takes an address or --listen, not both")
			}
			if err := listen.Value.Set(args[0]); err != nil {
				return usagef("invalid argument %q for --listen: %w", args[0], err)
			}
			args = nil
		}
		if err := settleTransport(&config); err != nil {
			return err
		}
		if len(args) == 0 && config.Listen != "" {
			return benchListen(cmd.Context(), config)
		}
		config.Listen, config.Advertise = "", ""
		address, err := optionalAddress(args)
		if err != nil {
			return err
		}

		cells := bench.Table(cell)
		if cell.Op != "" || cell.Block != 0 || cell.Batch != 0 {
			cell.Op, cell.Block, cell.Batch = cmp.Or(cell.Op, bench.Read), cmp.Or(cell.Block, 1<<20), cmp.Or(cell.Batch, 1)
			cells = []bench.Cell{cell}
		}
		for _, cell := range cells {
			if err := cell.Check(); err != nil {
				return usageError{err}
			}
		}
		return runCells(cmd.Context(), config, address, wait, cells, *asJSON)
	}
	return cmd
}

func runCells(ctx context.Context, config headrace.Config, address string, wait time.Duration, cells []bench.Cell, asJSON bool) (err error) {
	if address == "" {
		config.Key = headrace.NewKey()
	}
	engine, err := headrace.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()
	if address == "" {
		child, startErr := bench.StartChild(ctx, config)
		if startErr != nil {
			return startErr
		}
		defer func() { err = cmp.Or(child.Close(), err) }() // its death would be the cause
		address = child.Addr
	}
	peer, err := engine.Await(ctx, address, wait)
	if err != nil {
		return err
	}
	defer peer.Close()

	const columns = "%-5s  %8s  %5v  %11s  %10s  %10s  %s"
	for i, cell := range cells {
		r, err := bench.Run(ctx, engine, peer, cell)
		switch {
		case err != nil:
		case asJSON:
			err = stdout.json(r)
		default:
			if i == 0 {
				stdout.line(columns, "OP", "BLOCK", "BATCH", "RATE", "P50", "P99", "PATH")
			}
			err = stdout.print(columns, r.Op, formatSize(r.Block), r.Batch, formatRate(r.BytesPerSecond),
				formatLatency(r.LatencyP50), formatLatency(r.LatencyP99), r.Transport+", "+formatEncrypted(r.Encrypted))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func formatLatency(microseconds float64) string {
	if microseconds >= 1000 {
		return fmt.Sprintf("%.2f ms", microseconds/1000)
	}
	return fmt.Sprintf("%.2f µs", microseconds)
}

func benchListen(ctx context.Context, config headrace.Config) error {
	engine, err := headrace.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()
	listener, err := bench.Listen(engine)
	if err != nil {
		return err
	}
	logs.remark("Listening. On a machine with the same key, run:")
	if err := stdout.print("headrace bench %s", shellWord(engine.Addr())); err != nil {
		return err
	}
	return listener.Serve(ctx)
}

// childCommand is the second process of bench and doctor.
func childCommand() *cobra.Command {
	return &cobra.Command{
		Use:    bench.ChildCommand,
		Hidden: true,
		RunE:   func(*cobra.Command, []string) error { return bench.RunChild(os.Stdin, stdout) },
	}
}
