// Command headrace serves, pulls and pushes trees of files, is an S3 gateway,
// and tests and times the paths between machines. docs/command.md is its manual.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

func main() { os.Exit(run()) }

func run() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // so that a second signal kills

	// Whatever goes wrong before the options have been read is a wrong call.
	accepted := false
	root := newRoot()
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := readEnvironment(cmd.Flags())
		accepted = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if _, misuse := errors.AsType[usageError](err); misuse || !accepted {
		logs.failure(fmt.Sprintf("%v (see `%s --help`)", err, cmd.CommandPath()))
		return exitUsage
	}
	logs.failure(explain(ctx, cmd, err))
	return exitFailure
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "headrace",
		Short: "Move files and memory over the fastest path that works",
		Long: `Headrace moves files and memory over the fastest path that works: shared memory, RDMA or TCP.

Every option is also an environment variable: --rdma-devices is HEADRACE_RDMA_DEVICES.
The exit status is 0 on success, 1 on failure and 2 for a wrong call.`,
		Version:                    version(),
		SilenceErrors:              true,
		SilenceUsage:               true,
		SuggestionsMinimumDistance: 2,
	}
	root.SetVersionTemplate("headrace {{.Version}}\n")
	root.AddCommand(serveCommand(), pullCommand(), pushCommand(), s3Command(), benchCommand(), doctorCommand(), keyCommand(), versionCommand(), childCommand())

	// Left alone, cobra answers a missing or unknown subcommand with help and status 0.
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	for _, cmd := range append(root.Commands(), root) {
		switch {
		case cmd.HasSubCommands():
			cmd.Args, cmd.RunE = cobra.ArbitraryArgs, needSubcommand
		case cmd.Name() == "help":
			cmd.Args = func(_ *cobra.Command, args []string) error {
				if _, rest, _ := root.Find(args); len(rest) > 0 {
					return needSubcommand(root, rest)
				}
				return nil
			}
		}
	}
	return root
}

func needSubcommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		fmt.Fprintln(stderr, cmd.UsageString())
		return usagef("a command is missing")
	}
	if similar := cmd.SuggestionsFor(args[0]); len(similar) > 0 {
		return usagef("there is no command %q; did you mean %s?", args[0], similar[0])
	}
	return usagef("there is no command %q", args[0])
}

// takes checks that a command has least to most arguments, which what describes.
func takes(least, most int, what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) == 0 && least > 0:
			return fmt.Errorf("%s takes %s", cmd.Name(), what)
		case len(args) < least || len(args) > most:
			return fmt.Errorf("%s takes %s, but got %q", cmd.Name(), what, args)
		}
		return nil
	}
}
