package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/time/rate"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/chmod"
	"github.com/headrace/headrace/dispatch/internal/dirsink"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

// maxChanges is how often a pull starts again because its source or its
// destination changed.
const maxChanges = 3

// A Result describes a pull that succeeded.
type Result struct {
	Version      string
	Commit       string // of the Hub, if the files come from there
	Files, Bytes int64
	FetchedBytes int64 // moved in this run
	Changed      bool  // a file was added, replaced or removed, even with nothing fetched
	Duration     time.Duration
	Transport    string // shm, rdma, tcp, local, https, http, mixed, or none if nothing moved
	Encrypted    bool   // bytes moved, and all of them under TLS
	Sources      []SourceResult
}

// A SourceResult is the share of a source, or of a relay that gave any bytes.
type SourceResult struct {
	Address string
	Bytes   int64
}

// An origin is a source for the length of a pull.
type origin interface {
	// list starts an attempt with the tree as it is now. disputed holds the
	// offsets of chunks that failed their check in earlier attempts.
	list(ctx context.Context, disputed []int64) (offer, error)
	// regain returns nil if err was the loss of the source, and it is back.
	regain(ctx context.Context, err error) error
	close()
}

// An offer is one attempt's view of an origin.
type offer interface {
	pipeline.Catalog
	supplies() []pipeline.Supply
	// tracker returns the offer of the server that introduces its pullers, or nil.
	tracker() *remoteOffer
	// lookahead is for pipeline.Plan.
	lookahead() int
	// acknowledge tells the origin that the pull has succeeded.
	acknowledge()
	Close()
}

// A pull is one call of Pull or Relay, or an open checkpoint, which has no dest.
type pull struct {
	PullOptions
	verb   string // for messages
	dest   string
	sink   dirsink.Options
	limit  *rate.Limiter
	paths  pathsUsed
	shares shares
	// furthest and waits rise with progress that fetches nothing.
	furthest, waits int64
}

// Pull makes dest a verified copy of the sources, which are copies of one tree, and
// moves only what dest lacks. If it fails or is cancelled, dest is as it was and the
// next call resumes; one that fails within its commit leaves that for the next call
// to finish. Of several pulls into one dest, one writes while the others wait.
//
// Once dest is whole, Progress says PhaseDone. Pull may then stay up to ten seconds for
// pullers that fetch from it. engine may be nil unless a source is a peer.
func Pull(ctx context.Context, engine *headrace.Engine, sources []Source, dest string, opts PullOptions) (result Result, _ error) {
	began := time.Now()
	p, err := newPull(sources, dest, opts)
	if err != nil {
		return Result{}, err
	}
	if err := cmp.Or(checkLink(p.Link), dirsink.Recover(ctx, dest, p.sink)); err != nil {
		return Result{}, err
	}
	// conclude follows the commit, while what it leaves open still relays.
	conclude := func(done Result) error {
		if err := switchLink(p.Link, dest); err != nil {
			return err
		}
		result = done
		result.FetchedBytes, result.Duration, result.Sources = p.Progress.counters.Fetched.Load(), time.Since(began), p.shares.list(len(sources))
		result.Transport, result.Encrypted = p.paths.summary()
		p.Progress.enter(PhaseDone)
		return nil
	}
	if err := p.fetch(ctx, engine, sources, conclude); err != nil {
		return Result{}, cmp.Or(ctx.Err(), err)
	}
	return result, nil
}

func (p *pull) fetch(ctx context.Context, engine *headrace.Engine, sources []Source, conclude func(Result) error) error {
	if result, whole := p.findWhole(ctx, engine, sources); whole {
		return conclude(result)
	}
	if sources[0].scheme != nil {
		result, err := p.pullUpstream(ctx, engine, sources[0])
		if err != nil {
			return err
		}
		return conclude(result)
	}
	from, err := p.openOrigin(ctx, engine, sources)
	if err != nil {
		return err
	}
	defer from.close()
	// Each attempt keeps what the last had staged, as far as that matches the source as it is then.
	return p.persist(ctx, from, func(disputed []int64) error { return p.attempt(ctx, engine, from, disputed, conclude) })
}

func (p *pull) openOrigin(ctx context.Context, engine *headrace.Engine, sources []Source) (origin, error) {
	switch {
	case len(sources) > 1:
		return newCopies(p, engine, sources), nil
	case sources[0].IsLocal():
		return &localOrigin{p, sources[0]}, nil
	}
	return connect(ctx, p, engine, sources[0], p.Wait)
}

func newPull(sources []Source, dest string, opts PullOptions) (*pull, error) {
	if dest == "" {
		return nil, errors.New("the destination is empty")
	}
	if err := CheckSources(sources); err != nil {
		return nil, err
	}
	p, err := prepare("pull", dest, opts)
	if err != nil {
		return nil, err
	}
	for _, source := range sources {
		p.shares.of(source.name())
	}
	p.sink.Selection = fmt.Sprintf("%q %q %t", sources[0].subdir, opts.Filter, sources[0].IsPeer())
	return p, nil
}

// prepare checks the options, and fills in their defaults.
func prepare(verb, dest string, opts PullOptions) (*pull, error) {
	if err := opts.Validate(); err != nil {
		return nil, err
	}
	opts.Logger, opts.Timeout = orSilent(opts.Logger), cmp.Or(opts.Timeout, headrace.DefaultTimeout)
	if opts.Progress == nil {
		opts.Progress = new(Progress)
	}
	opts.Progress.reset()
	p := &pull{PullOptions: opts, verb: verb, dest: dest, limit: pipeline.NewLimit(opts.Rate)}
	filter, errFilter := opts.Filter.compile()
	modes, errModes := chmod.Parse(opts.Chmod)
	p.sink = dirsink.Options{
		DeleteStale: p.Stale == StaleDelete, KeepStale: p.Stale == StaleKeep, Filter: filter, Chmod: modes, Reuse: p.Reuse,
		Patience: p.Timeout, OnWait: p.noteWait, Logger: p.Logger,
	}
	return p, cmp.Or(errFilter, errModes)
}

func (p *pull) noteWait() {
	p.waits++
	p.Progress.enter(PhaseWaiting)
	p.Logger.Info("waiting for another pull into the same destination", "dest", p.dest)
}

// advance returns a number that rises unless attempts only repeat one another.
func (p *pull) advance() int64 {
	now := p.Progress.Snapshot()
	p.furthest = max(p.furthest, now.DoneBytes)
	return now.FetchedBytes + p.furthest + p.waits
}

// persist makes attempts until one succeeds, while the source is lost or changes.
func (p *pull) persist(ctx context.Context, from origin, attempt func(disputed []int64) error) error {
	var disputed []int64
	for changes := 0; ; {
		err := attempt(disputed)
		switch {
		case err == nil || ctx.Err() != nil:
			return err
		case !errors.Is(err, ErrChanged) && !errors.Is(err, headrace.ErrStorage) && !errors.Is(err, dirsink.ErrAgain):
			if err := from.regain(ctx, err); err != nil {
				return err
			}
			continue
		case changes == maxChanges:
			return err
		}
		changes++
		p.Logger.Info("listing the source again", "reason", err)
		if mismatch, ok := errors.AsType[*pipeline.MismatchError](err); ok {
			disputed = append(disputed, mismatch.Offset)
		}
	}
}

func (p *pull) attempt(ctx context.Context, engine *headrace.Engine, from origin, disputed []int64, conclude func(Result) error) error {
	p.Progress.enter(PhaseListing)
	offered, err := from.list(ctx, disputed)
	if err != nil {
		return err
	}
	defer offered.Close()
	listing := offered.Listing()
	sink, err := p.openSink(ctx, listing)
	if err != nil {
		return err
	}
	defer sink.Close()

	p.Progress.start(PhaseTransferring, listing.Files, listing.Bytes)
	run := p.startRun(ctx, engine, offered, pipeline.Plan{Sink: sink}, sinkStore{sink})
	defer run.leave()
	if err = run.Wait(); err == nil {
		err = listing.CheckVersion(offered.Version(), p.expected())
	}
	if err == nil {
		p.Progress.enter(PhaseCommitting)
		err = sink.Commit(offered.Version())
	}
	if err != nil {
		return sink.Explain(err)
	}
	offered.acknowledge()
	if err = conclude(Result{Version: offered.Version(), Commit: listing.Commit(), Files: listing.Files, Bytes: listing.Bytes, Changed: sink.Changed()}); err == nil {
		run.linger()
	}
	return err
}

// workers is twice the cores, so that one waits for the network or the disk
// while another has the core. It is settled before a program can raise GOMAXPROCS
// past them.
var workers = min(max(2*runtime.GOMAXPROCS(0), 4), 32)

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
