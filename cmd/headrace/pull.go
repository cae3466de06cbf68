package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"runtime"
	"runtime/debug"
	"slices"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/hub"
	"github.com/headrace/headrace/internal/metrics"
)

func pullCommand() *cobra.Command {
	var config headrace.Config
	var opts dispatch.PullOptions
	var fleet fleetOptions
	cmd := &cobra.Command{
		Use:   "pull SOURCE... DEST",
		Short: "Make DEST a verified copy of a served or local tree, or of a model of the Hub",
		Long: `Make DEST a verified copy of a served or local tree, moving only what it lacks.

A SOURCE is HOST[:PORT][/SUBDIR], hf://ORG/NAME[@REV], or a local directory or
file. Text that could be either a host or a path is a path if it exists;
headrace://HOST is always a host. A pull that was stopped resumes.

Pullers of one server relay to each other, so that it sends the tree about once.
Several SOURCEs are copies of one tree, and share the work by their speed.`,
		Example: "  headrace pull gpu-01 ./llama\n  headrace pull '[fd00::1]:9000/tokenizer' ./tokenizer --transport rdma --wait 2m",
	}
	dialOptions(cmd, &config, &opts.Wait)
	treeOptions(cmd, &opts.Filter, &opts.FollowLinks)
	cmd.Flags().StringVar(&opts.Expect, "expect", "", "take only the version or Hub commit with this `ID`")
	cmd.Flags().BoolVar(&opts.HubCache, "hub-cache", false, "write the layout of the Hub's cache; DEST, if it is left out, is the one that from_pretrained reads")
	choice(cmd, &opts.Stale, "stale", "delete|keep", "", "what to do with files that an earlier pull wrote and the source lacks")
	cmd.Flags().StringVar(&opts.Chmod, "chmod", "", "change the modes that arrive by `RULES` such as a+rX or D755,F644")
	cmd.Flags().StringVar(&opts.Reuse, "reuse", "", "take unchanged chunks from the older tree in `DIR`, if it exists")
	cmd.Flags().StringVar(&opts.Link, "link", "", "once DEST is whole, switch the symbolic link at `PATH` to it")
	option(cmd, &opts.Rate, parseRate, "rate", "SIZE", "", "the most bytes a second to fetch, and again to relay (default no limit)")
	cmd.Flags().BoolVar(&opts.Direct, "direct", false, "use only the named sources, and relay to nobody")
	cmd.Flags().BoolVar(&fleet.stay, "stay", false, "go on relaying after the pull, until interrupted")
	listenOptions(cmd, &config, ":0", "where to listen for other pullers; port 0 takes a free one")
	metricsOption(cmd, &fleet.metrics)
	asJSON := jsonOption(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if cache := hub.DefaultCache(); opts.HubCache && len(args) == 1 && cache != "" {
			args = append(args, string(cache))
		}
		if err := takes(2, math.MaxInt, "SOURCE and DEST")(cmd, args); err != nil {
			return usageError{err}
		}
		dest := args[len(args)-1]
		if dest == "" {
			return usagef("DEST is empty")
		}
		sources := make([]dispatch.Source, len(args)-1)
		for i := range sources {
			var err error
			if sources[i], err = dispatch.ParseSource(args[i]); err != nil {
				return usageError{err}
			}
		}
		if err := cmp.Or(opts.Validate(), dispatch.CheckSources(sources)); err != nil {
			return usageError{err}
		}
		if err := settleTransport(&config); err != nil {
			return err
		}
		// A worker in a long write keeps its turn at the scheduler, so that with only
		// one for each core, others would wait while a core is idle.
		runtime.GOMAXPROCS(2 * runtime.GOMAXPROCS(0))
		debug.SetGCPercent(50) // the heap is the listing, which lives as long as the pull
		return pull(cmd.Context(), config, sources, dest, opts, fleet, func(result dispatch.Result) error {
			if *asJSON {
				return stdout.json(newPullRecord(result))
			}
			return stdout.print("%s", describePull(result))
		})
	}
	return cmd
}

type fleetOptions struct {
	stay    bool
	metrics string
}

func pull(ctx context.Context, config headrace.Config, sources []dispatch.Source, dest string, opts dispatch.PullOptions, fleet fleetOptions, report func(dispatch.Result) error) error {
	endpoint, err := listenForMetrics(fleet.metrics, config)
	if err != nil {
		return err
	}
	defer endpoint.close()
	hasPeer := slices.ContainsFunc(sources, dispatch.Source.IsPeer)
	if !hasPeer {
		config.Key = headrace.NewKey() // nobody will ask for it, and the user may have none
	}
	if !hasPeer || opts.Direct {
		config.Listen = ""
	}
	var engine *headrace.Engine
	if hasPeer || !sources[0].IsLocal() {
		if engine, err = newPullEngine(config, fleet); err != nil {
			return err
		}
		defer engine.Close()
	} else if config.Transport != headrace.Auto {
		logs.remark("%s is a local path, so --transport and --encrypt do not apply", sources[0])
	}
	opts.Timeout, opts.Logger, opts.Progress = config.Timeout, config.Logger, new(dispatch.Progress)
	endpoint.start(engine, metrics.Pull{Progress: opts.Progress})
	var result dispatch.Result
	err = withProgress(func() status {
		s := opts.Progress.Snapshot()
		return status{s.Phase.String(), s.DoneBytes, s.TotalBytes, s.FetchedBytes}
	}, func() error {
		result, err = dispatch.Pull(ctx, engine, sources, dest, opts)
		return err
	})
	if err == nil {
		err = report(result)
	}
	if err != nil || !fleet.stay {
		return err
	}
	logs.remark("Staying until interrupted")
	opts.Expect = result.Version
	return dispatch.Relay(ctx, engine, sources, dest, opts)
}

// newPullEngine does without a port that it cannot have, unless the pull is to stay and relay.
func newPullEngine(config headrace.Config, fleet fleetOptions) (*headrace.Engine, error) {
	engine, err := headrace.New(config)
	if failure, ok := errors.AsType[*net.OpError](err); !ok || failure.Op != "listen" || fleet.stay {
		return engine, err
	}
	config.Logger.Warn("relaying to nobody; --listen chooses another port", "reason", err)
	config.Listen = ""
	return headrace.New(config)
}

func formatVersion(commit, version string) string {
	if commit == "" {
		return "version " + version
	}
	return "commit " + commit + ", version " + version
}

func describePull(r dispatch.Result) string {
	version := formatVersion(r.Commit, r.Version)
	tree := fmt.Sprintf("%s, %s", formatFiles(r.Files), formatSize(r.Bytes))
	if r.Bytes == 0 { // that nothing moved does not mean that nothing was made
		return fmt.Sprintf("Pulled %s; %s", tree, version)
	}
	if r.FetchedBytes == 0 && r.Changed {
		return fmt.Sprintf("Pulled %s from what this machine had; %s", tree, version)
	} else if r.FetchedBytes == 0 {
		return fmt.Sprintf("Up to date: %s, nothing to move; %s", tree, version)
	}
	if r.FetchedBytes != r.Bytes {
		tree += fmt.Sprintf(" (%s moved)", formatSize(r.FetchedBytes))
	}
	path := fmt.Sprintf("over %s, %s", r.Transport, formatEncrypted(r.Encrypted))
	if r.Transport == "local" {
		path = "by local copy"
	}
	if givers := slices.DeleteFunc(slices.Clone(r.Sources), func(s dispatch.SourceResult) bool { return s.Bytes == 0 }); len(givers) > 1 {
		path += fmt.Sprintf(", from %d sources and relays", len(givers))
	}
	return fmt.Sprintf("Pulled %s in %.2f s at %s %s; %s",
		tree, r.Duration.Seconds(), formatRate(float64(r.FetchedBytes)/r.Duration.Seconds()), path, version)
}

type pullRecord struct {
	Version      string         `json:"version"`
	Commit       string         `json:"commit,omitempty"`
	Files        int64          `json:"files"`
	Bytes        int64          `json:"bytes"`
	FetchedBytes int64          `json:"fetched_bytes"`
	Seconds      float64        `json:"seconds"`
	Transport    string         `json:"transport"`
	Encrypted    bool           `json:"encrypted"`
	Sources      []sourceRecord `json:"sources"`
}

type sourceRecord struct {
	Address string `json:"address"`
	Bytes   int64  `json:"bytes"`
}

func newPullRecord(r dispatch.Result) pullRecord {
	sources := make([]sourceRecord, len(r.Sources))
	for i, source := range r.Sources {
		sources[i] = sourceRecord(source)
	}
	return pullRecord{r.Version, r.Commit, r.Files, r.Bytes, r.FetchedBytes, r.Duration.Seconds(), r.Transport, r.Encrypted, sources}
}
