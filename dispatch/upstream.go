package dispatch

import (
	"context"
	"errors"
	"fmt"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/dirsink"
	"github.com/headrace/headrace/dispatch/internal/upstream"
)

// A scheme is a kind of source that has no chunk hashes. An adapter to package
// upstream is all that one needs to be pulled, served and loaded.
type scheme struct {
	// check refuses what follows "NAME://" if it is malformed. It does no I/O.
	check func(rest string) error
	// open does not connect, either.
	open func(rest string, opts upstream.Options) (upstream.Source, error)
}

// schemes has them by name. Each adds itself, in the init function of its own file.
var schemes = map[string]*scheme{}

// An upstreamPull is such a source for the length of a pull, a checkpoint or a server.
type upstreamPull struct {
	*pull
	source Source
	from   upstream.Source
	// snapshot is kept from attempt to attempt, unless the source no longer has it.
	snapshot   *upstream.Snapshot
	wholeFiles bool
	pulse      upstream.Pulse
}

func (p *pull) openUpstream(engine *headrace.Engine, source Source, stateDir string) (*upstreamPull, error) {
	tlsOnly := engine != nil && engine.Config().Encrypt == headrace.EncryptAlways
	from, err := source.scheme.open(source.rest(), upstream.Options{
		Engine: engine, Wait: p.Wait, Timeout: p.Timeout, TLSOnly: tlsOnly, Logger: p.Logger, Used: p.paths.add, StateDir: stateDir,
	})
	if err != nil {
		return nil, err
	}
	return &upstreamPull{pull: p, source: source, from: from}, nil
}

// pullUpstream is Pull for an upstream.
func (p *pull) pullUpstream(ctx context.Context, engine *headrace.Engine, source Source) (result Result, _ error) {
	u, err := p.openUpstream(engine, source, "")
	if err != nil {
		return Result{}, err
	}
	defer u.from.Close()
	err = u.repeat(ctx, func(selected *upstream.Selection) (err error) {
		result, err = u.download(ctx, selected)
		return err
	})
	p.shares.of(source.name()).Store(p.Progress.counters.Fetched.Load())
	return result, err
}

// repeat makes attempts until one succeeds, for as long as another could.
func (u *upstreamPull) repeat(ctx context.Context, attempt func(*upstream.Selection) error) error {
	for changes, wasCorrupt := 0, false; ; changes++ {
		selected, err := u.selectFiles(ctx)
		if err == nil {
			err = attempt(selected)
		}
		if errors.Is(err, ErrChanged) {
			u.snapshot = nil
		}
		switch {
		case err == nil || ctx.Err() != nil || changes == maxChanges:
			return err
		case errors.Is(err, ErrCorrupt) && !wasCorrupt: // twice is no accident
			wasCorrupt = true
		case errors.Is(err, upstream.ErrNoRanges) && !u.wholeFiles:
			u.wholeFiles = true
		case !errors.Is(err, ErrChanged) && !errors.Is(err, dirsink.ErrAgain):
			return err
		}
		u.Logger.Warn("starting again, with what can be kept", "reason", err)
	}
}

func (u *upstreamPull) selectFiles(ctx context.Context) (_ *upstream.Selection, err error) {
	defer u.pulse.Wait()()
	u.Progress.enter(PhaseListing)
	if u.snapshot == nil {
		if u.snapshot, err = u.from.List(ctx); err != nil {
			return nil, err
		}
		if u.snapshot.Partial { // so that no later pull takes dest for all of the commit
			u.sink.Selection += " in part"
		}
	}
	selected, err := u.snapshot.Select(ctx, u.sink.Filter, upstream.ReadOptions{Timeout: u.Timeout, WholeFiles: u.wholeFiles, Pulse: &u.pulse})
	if err == nil {
		_, err = selected.Listing.CheckCommit(u.expected())
	}
	if err != nil {
		return nil, fmt.Errorf("%s %q: %w", u.verb, u.source, err)
	}
	if selected.Omitted != "" {
		u.Logger.Warn("left out of the tree", "reason", fmt.Sprintf("%q is named like a pull's own state", selected.Omitted))
	}
	return selected, nil
}

// download is one attempt to make dest a copy of the selection.
func (u *upstreamPull) download(ctx context.Context, selected *upstream.Selection) (Result, error) {
	d, err := u.begin(ctx, selected)
	if err != nil {
		return Result{}, err
	}
	defer d.Close(nil)
	d.Spread = selected.Streams
	return u.finish(ctx, d)
}

func (u *upstreamPull) begin(ctx context.Context, selected *upstream.Selection) (*upstream.Download, error) {
	defer u.pulse.Wait()() // perhaps for another pull, which shows its own life
	sink, err := u.openSink(ctx, selected.Listing)
	if err != nil {
		return nil, err
	}
	u.Progress.start(PhaseTransferring, selected.Listing.Files, selected.Listing.Bytes)
	d := upstream.NewDownload(selected, sink, &u.Progress.counters)
	d.Limit = u.limit
	return d, nil
}

func (u *upstreamPull) finish(ctx context.Context, d *upstream.Download) (Result, error) {
	version, err := d.Run(ctx)
	if err == nil {
		err = d.Listing.CheckVersion(version, u.expected())
	}
	if err == nil {
		u.Progress.enter(PhaseCommitting)
		err = d.Sink.Commit(version)
	}
	if err != nil {
		return Result{}, d.Sink.Explain(err)
	}
	return Result{Version: version, Commit: d.Listing.Commit(), Files: d.Listing.Files, Bytes: d.Listing.Bytes, Changed: d.Sink.Changed()}, nil
}
