package main

import (
	"encoding"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

// readEnvironment gives each option that is not on the command line the value
// of its variable. An empty variable counts as unset, and a list has commas.
func readEnvironment(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		name := "HEADRACE_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		text := strings.TrimSpace(os.Getenv(name))
		if err != nil || text == "" || flag.Changed || flag.Annotations[cobra.FlagSetByCobraAnnotation] != nil {
			return
		}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			err = list.Replace(splitList(text))
		} else if err = flag.Value.Set(text); err != nil && flag.Value.Type() == "bool" {
			err = errNotASwitch
		}
		if err != nil {
			err = fmt.Errorf("invalid value %q in %s: %w", text, name, err)
		}
	})
	return err
}

func splitList(text string) []string {
	items := strings.Split(text, ",")
	for i := range items {
		items[i] = strings.TrimSpace(items[i])
	}
	return slices.DeleteFunc(items, func(item string) bool { return item == "" })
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
	v := &value{kind: kind, parse: func(text string) (err error) {
		*target, err = parse(text)
		return err
	}}
	cmd.Flags().Var(v, name, usage)
	if initial != "" {
		must(v.Set(initial))
		cmd.Flags().Lookup(name).DefValue = initial
	}
	must(cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(words(kind), cobra.ShellCompDirectiveNoFileComp)))
}

// words returns the choices of a kind such as "read|write", and none for one such as "SIZE".
func words(kind string) []string {
	if !strings.Contains(kind, "|") {
		return nil
	}
	return strings.Split(kind, "|")
}

// must is for errors that only a mistake in this package can cause.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

// choice adds an option that takes one of the words of kind.
func choice[T any](cmd *cobra.Command, target *T, name, kind, initial, usage string) {
	option(cmd, target, func(text string) (chosen T, err error) {
		if text = strings.ToLower(text); !slices.Contains(words(kind), text) {
			return chosen, fmt.Errorf("use one of %s", strings.Join(words(kind), ", "))
		}
		if named, ok := any(&chosen).(encoding.TextUnmarshaler); ok {
			err = named.UnmarshalText([]byte(text))
		} else {
			_, err = fmt.Sscan(text, &chosen)
		}
		return chosen, err
	}, name, kind, initial, usage)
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

var errNotASwitch = errors.New("use true or false")

func parseSwitch(text string) (bool, error) {
	on, err := strconv.ParseBool(text)
	if err != nil {
		return false, errNotASwitch
	}
	return on, nil
}

// parseDuration takes a bare number as seconds.
func parseDuration(text string) (time.Duration, error) {
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	duration, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(text, " ", "")))
	if err != nil || duration < 0 {
		return 0, errors.New("use a time such as 500ms, 30s or 5m")
	}
	return duration, nil
}

func parseTimeout(text string) (time.Duration, error) {
	timeout, err := parseDuration(text)
	if err == nil && timeout == 0 {
		err = errors.New("every operation has a deadline, so use a time above 0")
	}
	return timeout, err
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
	choice(cmd, &config.Encrypt, "encrypt", "auto|always|never", "auto", "when to use TLS; auto encrypts TCP that leaves the host")
	option(cmd, &config.RDMADevices, func(text string) ([]string, error) {
		return append(config.RDMADevices, splitList(text)...), nil
	}, "rdma-devices", "A,B", "", "the RDMA devices to use (default all usable ones)")
	option(cmd, &config.Timeout, parseTimeout, "timeout", "TIME", headrace.DefaultTimeout.String(), "how long to go without progress")
	config.RDMA = new(headrace.DefaultRDMATuning())
	listApart(cmd, "RDMA tuning, which docs/rdma.md explains", func() { tuningOptions(cmd, config.RDMA) })
}

// dialOptions adds the options of a command that connects.
func dialOptions(cmd *cobra.Command, config *headrace.Config, wait *time.Duration) {
	engineOptions(cmd, config)
	choice(cmd, &config.Transport, "transport", "auto|rdma|shm|tcp", "auto", "require a path")
	option(cmd, wait, parseDuration, "wait", "TIME", "", "how long to wait for the other end to come up (default not at all)")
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
	option(cmd, &config.Listen, parseListen, "listen", "HOST:PORT", initial, usage)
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
