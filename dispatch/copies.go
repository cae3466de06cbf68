package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

const (
	// MaxSources is the most that one pull takes.
	MaxSources = 16
	// copyGrace is how long the other sources have to name their versions, once one has.
	copyGrace       = 3 * time.Second
	copyReceiptWait = 250 * time.Millisecond
)

// ErrCopiesDiffer means that the sources of a pull are not copies of one tree.
var ErrCopiesDiffer = errors.New("the sources are not copies of one tree")

// CheckSources reports why sources cannot be those of one pull, without reaching any.
func CheckSources(sources []Source) error {
	if len(sources) == 0 || len(sources) > MaxSources {
		return fmt.Errorf("a pull takes 1 to %d sources, not %d", MaxSources, len(sources))
	}
	seen := map[string]bool{}
	for _, source := range sources {
		if source.scheme != nil && len(sources) > 1 {
			return fmt.Errorf("source %q has no chunk hashes to compare with a copy's, so it must be the only one; or serve it, and name that server", source)
		} else if seen[source.name()] {
			return fmt.Errorf("source %q is named twice", source.name())
		}
		seen[source.name()] = true
	}
	return nil
}

// copies is the origin of several sources. Each attempt connects anew, and uses
// those that answer.
type copies struct {
	*pull
	engine  *headrace.Engine
	sources []Source
	patience
}

func newCopies(p *pull, engine *headrace.Engine, sources []Source) *copies {
	return &copies{pull: p, engine: engine, sources: sources}
}

func (c *copies) close() {}

func (c *copies) regain(ctx context.Context, lost error) error {
	if !c.outlasts(c.pull, "all of them", lost) || sleep(ctx, regainPause) != nil || time.Now().After(c.giveUp) {
		return lost
	}
	return nil
}

// A sealedCopy is one source's whole manifest, or why there is none.
type sealedCopy struct {
	offer
	origin origin
	name   string
	hashes []manifest.Hash
	err    error
}

func (s sealedCopy) close() {
	if s.offer != nil {
		s.offer.Close()
	}
	if s.origin != nil {
		s.origin.close()
	}
}

func (c *copies) seal(ctx context.Context, source Source, disputed []int64) (s sealedCopy) {
	s.name, s.origin = source.name(), &localOrigin{c.pull, source}
	if source.IsPeer() {
		wait := c.Wait
		if !c.giveUp.IsZero() {
			wait = time.Until(c.giveUp)
		}
		remote, err := connect(ctx, c.pull, c.engine, source, wait)
		if err != nil {
			return sealedCopy{name: s.name, err: err}
		}
		s.origin = remote
	}
	offered, err := s.origin.list(ctx, disputed)
	if err == nil {
		s.offer = offered
		s.hashes, err = allHashes(ctx, offered)
	}
	if err != nil {
		s.close()
		return sealedCopy{name: s.name, err: err}
	}
	return s
}

// allHashes reads a catalog up to its seal.
func allHashes(ctx context.Context, catalog pipeline.Catalog) (all []manifest.Hash, _ error) {
	for {
		next, err := catalog.Hashes(ctx)
		if err == io.EOF { //nolint:errorlint // only a bare EOF is the seal
			return all, nil
		} else if err != nil {
			return nil, err
		}
		all = append(all, next...)
	}
}

var errLate = fmt.Errorf("it had not named its version %v after another source had", copyGrace)

func (c *copies) list(ctx context.Context, disputed []int64) (offer, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	grace := time.AfterFunc(time.Duration(math.MaxInt64), func() { cancel(errLate) })
	defer grace.Stop()
	startGrace := sync.OnceFunc(func() { grace.Reset(copyGrace) })
	all := make([]sealedCopy, len(c.sources))
	var sealing sync.WaitGroup
	for i, source := range c.sources {
		sealing.Go(func() {
			if all[i] = c.seal(ctx, source, disputed); all[i].err == nil {
				startGrace()
			} else if ctx.Err() != nil {
				all[i].err = context.Cause(ctx)
			}
		})
	}
	sealing.Wait()

	o := new(copiesOffer)
	var failures error
	for _, s := range all {
		if s.err == nil {
			o.copies = append(o.copies, s)
		} else if failures == nil {
			failures = fmt.Errorf("no source can be used: %s: %w", s.name, s.err)
		} else {
			failures = fmt.Errorf("%w; %s: %w", failures, s.name, s.err)
		}
	}
	if len(o.copies) == 0 {
		return nil, failures
	}
	o.sealedCopy = o.copies[0]
	if err := o.compare(); err != nil {
		o.Close()
		return nil, err
	}
	for _, s := range all {
		if s.err != nil {
			c.Logger.Warn("going on without a source", "source", s.name, "reason", s.err)
		}
	}
	return o, nil
}

// A copiesOffer has the listing of the first copy, and the supplies of all.
type copiesOffer struct {
	sealedCopy
	copies []sealedCopy
}

// compare does not take a vote: only an expected version can say which copy is right.
func (o *copiesOffer) compare() error {
	var versions []string
	same := true
	for _, s := range o.copies {
		versions = append(versions, fmt.Sprintf("%s has %.12s", s.name, s.Version()))
		same = same && s.Version() == o.Version()
	}
	if same {
		return nil
	}
	return fmt.Errorf("%w: %s; leave out the wrong ones, or choose with --expect", ErrCopiesDiffer, strings.Join(versions, ", "))
}

func (o *copiesOffer) Hashes(context.Context) (hashes []manifest.Hash, _ error) {
	if hashes, o.hashes = o.hashes, nil; len(hashes) == 0 {
		return nil, io.EOF
	}
	return hashes, nil
}

func (o *copiesOffer) lookahead() int { return remoteLookahead }

func (o *copiesOffer) supplies() (all []pipeline.Supply) {
	for _, s := range o.copies {
		all = append(all, s.supplies()...)
	}
	return all
}

func (o *copiesOffer) tracker() (first *remoteOffer) {
	for _, s := range o.copies {
		first = cmp.Or(first, s.tracker())
	}
	return first
}

// acknowledge waits only a moment for the servers' answers, since one may be frozen.
func (o *copiesOffer) acknowledge() {
	o.each(func(s sealedCopy) {
		if server := s.tracker(); server != nil {
			server.acknowledgeWithin(copyReceiptWait)
		}
	})
}

func (o *copiesOffer) Close() { o.each(sealedCopy.close) }

func (o *copiesOffer) each(do func(sealedCopy)) {
	var doing sync.WaitGroup
	for _, s := range o.copies {
		doing.Go(func() { do(s) })
	}
	doing.Wait()
}
