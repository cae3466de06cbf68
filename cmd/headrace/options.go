package main

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/setting"
)

// readEnvironment gives each option that is not on the command line the value
// of its variable. An empty variable counts as unset, and a list has commas.
func readEnvironment(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		name, text := setting.Variable(flag.Name)
		if err != nil || text == "" || flag.Changed || flag.Annotations[cobra.FlagSetByCobraAnnotation] != nil {
			return
		}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			err = list.Replace(setting.List(text))
		} else if err = flag.Value.Set(text); err != nil && flag.Value.Type() == "bool" {
			err = setting.ErrNotASwitch
		}
		if err != nil {
			err = fmt.Errorf("invalid value %q in %s: %w", text, name, err)
		}
	})
	return err
}

// A value is an option that a function parses.
type value struct {
	kind, text string
	parse      func(string) error
}

func (v *value) Type() string   { return v.kind }
func (v *value) String() string { return v.text }
func (v *value) Set(text string) error {
	v.text = strings.TrimSpace(text)
	return v.parse(v.text)
}

// option adds an option that parse stores in target. Its default is initial, unless that is empty.
func option[T any](cmd *cobra.Command, target *T, parse func(string) (T, error), name, kind, initial, usage string) {
	addOptions(cmd, setting.New(target, parse, name, kind, initial, usage))
}

func addOptions(cmd *cobra.Command, settings ...setting.Setting) {
	for _, s := range settings {
		v := &value{kind: s.Kind, parse: s.Set}
		cmd.Flags().Var(v, s.Name, s.Usage)
		if s.Default != "" {
			must(v.Set(s.Default))
			cmd.Flags().Lookup(s.Name).DefValue = s.Default
		}
		must(cmd.RegisterFlagCompletionFunc(s.Name, cobra.FixedCompletions(setting.Words(s.Kind), cobra.ShellCompDirectiveNoFileComp)))
	}
}

// must is for errors that only a mistake in this package can cause.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

// choice adds an option that takes one of the words of kind.
func choice[T any](cmd *cobra.Command, target *T, name, kind, initial, usage string) {
	addOptions(cmd, setting.Choice(target, name, kind, initial, usage))
}

// listApart gives the options that add adds a section of their own in the help.
func listApart(cmd *cobra.Command, heading string, add func()) {
	flags, common, apart := cmd.Flags(), new(pflag.FlagSet), pflag.NewFlagSet(heading, pflag.ContinueOnError)
	common.AddFlagSet(flags)
	add()
	flags.VisitAll(func(flag *pflag.Flag) {
		if common.Lookup(flag.Name) == nil {
			apart.AddFlag(flag)
		}
	})
	usage := cmd.UsageFunc()
	cmd.SetUsageFunc(func(cmd *cobra.Command) error {
		section := apart.FlagUsages()
		apart.VisitAll(func(flag *pflag.Flag) { flag.Hidden = true })
		defer apart.VisitAll(func(flag *pflag.Flag) { flag.Hidden = false })
		err := usage(cmd)
		cmd.Printf("\n%s:\n%s", heading, section)
		return err
	})
}

func parseSize(text string) (int64, error) {
	size, err := humanize.ParseBytes(text)
	switch {
	case err != nil || size < 1 || size > math.MaxInt64:
		return 0, errors.New("use a size such as 512, 4KiB or 256MiB")
	case strings.Contains(text, ","):
		return 0, errors.New("a comma could mean thousands or a fraction; write the size without it")
	}
	if unit := strings.ToUpper(text[len(text)-1:]); strings.ContainsAny(unit, "KMGTPE") {
		return 0, fmt.Errorf("%[1]s could count in 1000s or 1024s; write %[1]sB or %[1]siB", unit)
	}
	return int64(size), nil
}

// parseRate takes bytes a second. A small b, as in 100Mb or 1Gbit, usually means bits.
func parseRate(text string) (int64, error) {
	size := strings.TrimSuffix(text, "/s")
	if lower := strings.ToLower(size); strings.HasSuffix(size, "b") || strings.Contains(lower, "bit") || strings.HasSuffix(lower, "bps") {
		return 0, errors.New("the rate is in bytes a second, such as 200MB; divide bits by 8")
	}
	return parseSize(size)
}

func parseCount(text string) (int, error) {
	count, err := strconv.Atoi(text)
	if err != nil || count < 1 {
		return 0, errors.New("use a whole number above 0")
	}
	return count, nil
}

// engineOptions adds the options of every command that has an engine.
func engineOptions(cmd *cobra.Command, config *headrace.Config) {
	logOptions(cmd, config)
	addOptions(cmd, setting.Engine(config)...)
	config.RDMA = new(headrace.DefaultRDMATuning())
	listApart(cmd, "RDMA tuning, which docs/rdma.md explains", func() { addOptions(cmd, setting.Tuning(config.RDMA)...) })
}

// dialOptions adds the options of a command that connects.
func dialOptions(cmd *cobra.Command, config *headrace.Config, wait *time.Duration) {
	engineOptions(cmd, config)
	addOptions(cmd, setting.Transport(&config.Transport))
	option(cmd, wait, setting.Duration, "wait", "TIME", "", "how long to wait for the other end to come up (default not at all)")
}

// settleTransport makes --encrypt always ask for TCP, which is then no fallback to log.
func settleTransport(config *headrace.Config) error {
	if config.Encrypt != headrace.EncryptAlways {
		return nil
	}
	if config.Transport != headrace.Auto && config.Transport != headrace.TCP {
		return usagef("--encrypt always uses only TLS over TCP, so it cannot go with --transport %s", config.Transport)
	}
	config.Transport = headrace.TCP
	return nil
}

var defaultListen = ":" + strconv.Itoa(headrace.DefaultPort)

func listenOptions(cmd *cobra.Command, config *headrace.Config, initial, usage string) {
	option(cmd, &config.Listen, setting.Listen, "listen", "HOST:PORT", initial, usage)
	option(cmd, &config.Advertise, parseAdvertise, "advertise", "HOST[:PORT]", "", "the address to give others (default one of this host's)")
}

func treeOptions(cmd *cobra.Command, filter *dispatch.Filter, followLinks *bool) {
	flags := cmd.Flags()
	flags.StringArrayVar(&filter.Include, "include", nil, "take only files that match `GLOB`, in which * crosses slashes (repeatable)")
	flags.StringArrayVar(&filter.Exclude, "exclude", nil, "leave out files that match `GLOB` (repeatable)")
	flags.BoolVar(followLinks, "follow-links", false, "follow links that lead out of a local tree")
}

func jsonOption(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("json", false, "print results as JSON, one object a line")
}
