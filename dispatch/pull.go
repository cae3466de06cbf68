package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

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
	Duration     time.Duration
	Transport    string // shm, rdma, tcp, local, https, http, mixed, or none if nothing moved
	Encrypted    bool   // bytes moved, and all of them under TLS
	Sources      []SourceResult
}

// A SourceResult is one source's share of a pull.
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
	pipeline.Source
	// lookahead is for pipeline.Plan.
	lookahead() int
	// acknowledge tells the origin that the pull has succeeded.
	acknowledge()
	Close()
}

// A pull is one call of Pull, or an open checkpoint, which has no dest.
type pull struct {
	PullOptions
	verb  string // for messages
	dest  string
	sink  dirsink.Options
	paths pathsUsed
	// furthest and waits rise with progress that fetches nothing.
	furthest, waits int64
}

// Pull makes dest a verified copy of the source, and moves only what dest lacks.
// If it fails or is cancelled, dest is as it was and the next call resumes; one
// that fails within its commit leaves that for the next call to finish. Of
// several pulls into one dest, one writes while the others wait.
// engine may be nil unless the source is a peer. There can be only one source.
func Pull(ctx context.Context, engine *headrace.Engine, sources []Source, dest string, opts PullOptions) (Result, error) {
	began := time.Now()
	p, err := newPull(sources, dest, opts)
	if err != nil {
		return Result{}, err
	}
	if err := dirsink.Recover(ctx, dest, p.sink); err != nil {
		return Result{}, err
	}
	source := sources[0]
	if source.scheme != nil {
		return p.pullUpstream(ctx, engine, source, began)
	}
	var from origin = &localOrigin{p, source}
	if !source.IsLocal() {
		if from, err = connect(ctx, p, engine, source); err != nil {
			return Result{}, err
		}
	}
	defer from.close()

	// Each attempt keeps what the last had staged, as far as that matches the source as it is then.
	var result Result
	err = p.persist(ctx, from, func(disputed []int64) (err error) {
		result, err = p.attempt(ctx, from, disputed)
		return err
	})
	if err != nil {
		return Result{}, cmp.Or(ctx.Err(), err)
	}
	p.Progress.enter(PhaseDone)
	result.FetchedBytes, result.Duration = p.Progress.counters.Fetched.Load(), time.Since(began)
	result.Transport, result.Encrypted = p.paths.summary()
	result.Sources = []SourceResult{{cmp.Or(source.address, source.text), result.FetchedBytes}}
	return result, nil
}

func newPull(sources []Source, dest string, opts PullOptions) (*pull, error) {
	switch {
	case len(sources) != 1:
		return nil, fmt.Errorf("a pull takes one source, not %d", len(sources))
	case dest == "":
		return nil, errors.New("the destination is empty")
	}
	return prepare("pull", dest, opts)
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
	p := &pull{PullOptions: opts, verb: verb, dest: dest}
	filter, errFilter := opts.Filter.compile()
	modes, errModes := chmod.Parse(opts.Chmod)
	p.sink = dirsink.Options{
		DeleteStale: p.Stale == StaleDelete, KeepStale: p.Stale == StaleKeep, Filter: filter, Chmod: modes,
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

func (p *pull) attempt(ctx context.Context, from origin, disputed []int64) (Result, error) {
	p.Progress.enter(PhaseListing)
	offered, err := from.list(ctx, disputed)
	if err != nil {
		return Result{}, err
	}
	defer offered.Close()
	listing := offered.Listing()
	sink, err := p.openSink(ctx, listing)
	if err != nil {
		return Result{}, err
	}
	defer sink.Close()

	p.Progress.start(PhaseTransferring, listing.Files, listing.Bytes)
	err = pipeline.Run(ctx, pipeline.Plan{
		Catalog: offered, Supplies: []pipeline.Supply{{Source: offered, Workers: workers}}, Sink: sink,
		Lookahead: offered.lookahead(), Counters: &p.Progress.counters,
	})
	if err == nil {
		err = listing.CheckVersion(offered.Version(), p.expected())
	}
	if err == nil {
		p.Progress.enter(PhaseCommitting)
		err = sink.Commit(offered.Version())
	}
	if err != nil {
		return Result{}, sink.Explain(err)
	}
	offered.acknowledge()
	return Result{Version: offered.Version(), Commit: listing.Commit(), Files: listing.Files, Bytes: listing.Bytes}, nil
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
