package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
)

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "version",
		Short:             "Print the version of the program and of its protocol",
		Args:              takes(0, 0, "no arguments"),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(*cobra.Command, []string) error { return stdout.print("headrace %s", version()) },
	}
}

// version gives the tag or commit that the go command recorded, or "devel".
func version() string {
	module := "devel"
	if info, ok := debug.ReadBuildInfo(); ok && strings.HasPrefix(info.Main.Version, "v") {
		module = info.Main.Version
	}
	return fmt.Sprintf("%s (protocol %d, %s, %s/%s)", module, headrace.ProtocolVersion, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}
