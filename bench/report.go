package main

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
)

func (f figure) title() string {
	if f.Setting == "" {
		return f.Entrant
	}
	return f.Entrant + " (" + f.Setting + ")"
}

// describe gives a whole command's time, and otherwise the rate.
func describe(rate float64, bytes int64) string {
	switch {
	case bytes > 0:
		return fmt.Sprintf("%.3f s", float64(bytes)/rate)
	case rate < 1e9:
		return fmt.Sprintf("%.1f MB/s", rate/1e6)
	default:
		return fmt.Sprintf("%.2f GB/s", rate/1e9)
	}
}

// verdict judges a rate against the one wanted. A target beyond the machine's
// limit gives way to 90% of that limit; a limit of 0 is none.
func verdict(rate, wanted, limit float64) string {
	switch {
	case rate >= wanted:
		return "met"
	case limit == 0 || wanted <= limit:
		return "**missed**"
	case rate >= 0.9*limit:
		return "beyond the limit; within 10% of it"
	default:
		return "**missed**; beyond the limit"
	}
}

func printTables(w io.Writer, outcomes []outcome) {
	line := func(cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }

	line("Work", "Headrace", "Peer", "Ratio", "Target", "Limit", "Of the limit", "Result")
	fmt.Fprintln(w, "|---|--:|---|--:|--:|---|--:|---|")
	for _, o := range outcomes {
		named := func(f figure) string { return f.title() + ": " + describe(f.median(), o.Bytes) }
		ours := o.Ours.median()
		var limit float64
		var limitText, share string
		if len(o.Limits) > 0 {
			best := fastest(o.Limits)
			limit, limitText, share = best.median(), named(best), fmt.Sprintf("%.0f%%", 100*ours/best.median())
		}
		for _, peer := range o.Peers {
			line(o.Work, describe(ours, o.Bytes), named(peer), fmt.Sprintf("%.2f", ours/peer.median()),
				fmt.Sprint(peer.Target), limitText, share, verdict(ours, peer.Target*peer.median(), limit))
		}
	}

	fmt.Fprintln(w)
	line("Work", "Entrant", "Median", "Worst", "Best")
	fmt.Fprintln(w, "|---|---|--:|--:|--:|")
	for _, o := range outcomes {
		work := o.Work
		for _, f := range o.All {
			line(work, f.title(), describe(f.median(), o.Bytes), describe(f.Rates[0], o.Bytes), describe(f.Rates[len(f.Rates)-1], o.Bytes))
			work = ""
		}
	}
}

func printMachine(ctx context.Context, w io.Writer) error {
	binary, err := headraceBinary()
	if err != nil {
		return err
	}
	fmt.Fprintf(w, "\n- Rounds: %d\n- Cores: %d\n", *rounds, runtime.GOMAXPROCS(0))
	for _, fact := range []struct {
		name, pattern string
		argv          []string
	}{
		{"Processor", `Model name:\s*(.*)`, []string{"lscpu"}},
		{"Kernel", `(.*)`, []string{"uname", "-srm"}},
		{"File system of -tmpfs", `\n(.*)`, []string{"df", "--output=fstype", *tmpfsDir}},
		{"File system of -disk", `\n(.*)`, []string{"df", "--output=fstype", *diskDir}},
		{"Headrace", `headrace (.*)`, []string{binary, "version"}},
		{"UCX", `version: (.*)`, []string{filepath.Join(*ucxDir, "bin", "ucx_info"), "-v"}},
		{"Debian packages", `(.*), `, []string{"dpkg-query", "-Wf", "${Package} ${Version}, ", "nginx", "curl", "rsync", "perftest"}},
	} {
		out, err := output(ctx, []string{"LC_ALL=C"}, fact.argv...)
		if err != nil {
			return err
		}
		if match := regexp.MustCompile(fact.pattern).FindStringSubmatch(out); match != nil {
			fmt.Fprintf(w, "- %s: %s\n", fact.name, match[1])
		}
	}
	return nil
}
