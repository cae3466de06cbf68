package main

import (
	"fmt"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
)

// logs is plain text until a command's options have been read.
var logs journal

// A journal is all that a command says on standard error. In JSON, remarks and the
// failure are records too, so that a collector can parse every line.
type journal struct {
	level  slog.Level
	format string
	logger *slog.Logger
}

func logOptions(cmd *cobra.Command, config *headrace.Config) {
	var chosen journal
	choice(cmd, &chosen.level, "log-level", "debug|info|warn|error", "info", "the least that is logged; progress counts as info")
	choice(cmd, &chosen.format, "log-format", "text|json", "text", "the form of standard error")
	cmd.PreRun = func(*cobra.Command, []string) {
		chosen.logger = slog.New(chosen.handler())
		logs, config.Logger = chosen, chosen.logger
	}
}

func (j journal) isJSON() bool { return j.format == "json" }

// quiet reports whether remarks and progress are unwanted.
func (j journal) quiet() bool { return j.level > slog.LevelInfo }

func (j journal) handler() slog.Handler {
	opts := &slog.HandlerOptions{Level: j.level}
	if j.isJSON() {
		opts.ReplaceAttr = spellOut
		return slog.NewJSONHandler(inertJSON{stderr}, opts)
	}
	if stderr.isScreen() {
		opts.ReplaceAttr = dropTime
	}
	return slog.NewTextHandler(stderr, opts)
}

// spellOut keeps an address from becoming an object, and a duration a bare number.
func spellOut(_ []string, attr slog.Attr) slog.Attr {
	if named, ok := attr.Value.Any().(fmt.Stringer); ok && attr.Value.Kind() != slog.KindTime {
		return slog.String(attr.Key, named.String())
	}
	return attr
}

// dropTime is for someone who is watching.
func dropTime(_ []string, attr slog.Attr) slog.Attr {
	if attr.Key == slog.TimeKey {
		return slog.Attr{}
	}
	return attr
}

func (j journal) remark(format string, args ...any) {
	if j.isJSON() {
		j.logger.Info(fmt.Sprintf(format, args...))
	} else if !j.quiet() {
		stderr.line(format, args...)
	}
}

func (j journal) failure(text string) {
	if j.isJSON() {
		j.logger.Error(text)
	} else {
		stderr.line("headrace: %s", text)
	}
}
