package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
)

// A usageError is a wrong call.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

var errMetrics = errors.New("metrics")

// explain words a failure, with the remedy where that is an option or a command.
func explain(ctx context.Context, cmd *cobra.Command, err error) string {
	var remedy string
	switch {
	case ctx.Err() != nil && cmd.Name() == "pull":
		return "interrupted; the same command resumes the pull"
	case ctx.Err() != nil:
		return "interrupted"
	case errors.Is(err, headrace.ErrKeyMismatch) && os.Getenv("HEADRACE_KEY") != "":
		remedy = "run `headrace key` on the other machine, and set HEADRACE_KEY here to what it prints"
	case errors.Is(err, headrace.ErrKeyMismatch):
		remedy = "copy the other machine's with `ssh HOST headrace key | headrace key --set`"
	case errors.Is(err, syscall.ECONNREFUSED):
		remedy = "check that the other end is running, or give it time with --wait"
	case cmd.Name() == "pull" && (errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)):
		remedy = "make room, and the same command resumes the pull"
	case errors.Is(err, errMetrics):
		remedy = "choose another address with --metrics"
	case errors.Is(err, syscall.EADDRINUSE):
		remedy = "stop what listens there, or choose another port with --listen"
	default:
		return err.Error()
	}
	return err.Error() + "; " + remedy
}
