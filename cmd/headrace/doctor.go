package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/doctor"
)

func doctorCommand() *cobra.Command {
	var config headrace.Config
	var wait time.Duration
	cmd := &cobra.Command{
		Use:   "doctor [HOST:PORT]",
		Short: "Test what works, and say how to mend the rest",
		Long: `Test each transport with real bytes between two processes on this host, and say
how to mend what fails. With an address, probe each path and RDMA rail to the
engine there.

Absent hardware is a failure only if --transport or --rdma-devices asks for it.`,
		Args:              takes(0, 1, "at most one address"),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	dialOptions(cmd, &config, &wait)
	asJSON := jsonOption(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		address, err := optionalAddress(args)
		if err := cmp.Or(err, settleTransport(&config)); err != nil {
			return err
		}
		var failed []string
		var printErr error
		err = examine(cmd.Context(), config, address, wait, func(check doctor.Check) {
			if check.Status == doctor.Failed {
				failed = append(failed, check.Name)
			}
			if *asJSON {
				printErr = stdout.json(check)
			} else {
				printErr = stdout.print("%-7s  %-25s  %s", check.Status, check.Name, check.Detail)
			}
		})
		if err == nil && len(failed) > 0 {
			err = fmt.Errorf("these checks failed: %s", strings.Join(failed, "; "))
		}
		return cmp.Or(err, printErr)
	}
	return cmd
}

func examine(ctx context.Context, config headrace.Config, address string, wait time.Duration, report func(doctor.Check)) error {
	if !config.Logger.Enabled(ctx, slog.LevelDebug) {
		config.Logger = slog.New(slog.DiscardHandler) // the report says all that the log would
	}
	if address == "" {
		return doctor.Host(ctx, config, report)
	}
	return doctor.Peer(ctx, config, address, wait, report)
}
