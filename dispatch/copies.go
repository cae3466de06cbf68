package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

const (
	// MaxSources is the most that one pull takes.
	MaxSources      = 16
	copyReceiptWait = 250 * time.Millisecond
)

// copyGrace is how long the other sources have to name their versions, once one has.
var copyGrace = 3 * time.Second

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

// A sealedCopy is one source's whole manifest, or why there is none. It must be closed either way.
type sealedCopy struct {
	offer
	origin origin
	name   string
	hashes []manifest.Hash
	err    error
}

func (s sealedCopy) close() {
	if s.offer != nil {
		s.Close()
	}
	if s.origin != nil {
		s.origin.close()
	}
}

// seal gives up when timely ends, but for a local tree, which it lists in any case.
func (c *copies) seal(ctx, timely context.Context, source Source, disputed []int64) sealedCopy {
	s := sealedCopy{name: source.name()}
	if source.IsPeer() {
		s.origin, s.offer, s.err = c.listServer(timely, source, disputed)
	} else {
		s.offer, s.err = c.listLocal(ctx, source)
	}
	if s.err == nil {
		s.hashes, s.err = allHashes(timely, s.offer)
	}
	if s.err == nil {
		s.err = s.Listing().CheckVersion(s.Version(), c.expected())
	} else if timely.Err() != nil {
		s.err = context.Cause(timely)
	}
	return s
}

func (c *copies) listServer(ctx context.Context, source Source, disputed []int64) (origin, offer, error) {
	wait := c.Wait
	if !c.giveUp.IsZero() {
		wait = time.Until(c.giveUp)
	}
	server, err := connect(ctx, c.pull, c.engine, source, wait)
	if err != nil {
		return nil, nil, err
	}
	offered, err := server.request(ctx, c.expected(), disputed)
	if err != nil {
		return server, nil, err
	}
	return server, offered, nil
}

// listLocal expects no version, for which the whole tree would be hashed first.
func (c *copies) listLocal(ctx context.Context, source Source) (offer, error) {
	lister := &pull{PullOptions: PullOptions{FollowLinks: c.FollowLinks, Logger: c.Logger}, dest: c.dest, sink: c.sink}
	offered, err := (&localOrigin{lister, source}).list(ctx, nil)
	if local, ok := offered.(*localOffer); ok {
		local.origin.pull = c.pull
	}
	return offered, err
}

// canStandIn reports whether s is a local tree that was too large to hash in time, and
// has the names and sizes of l. Each of its chunks is verified as it is fetched.
func (s sealedCopy) canStandIn(l *manifest.Listing) bool {
	_, isLocal := s.offer.(*localOffer)
	return isLocal && errors.Is(s.err, errLate) && manifest.NewDigest(s.Listing()).Version() == manifest.NewDigest(l).Version()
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
	timely, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	grace := time.AfterFunc(time.Duration(math.MaxInt64), func() { cancel(errLate) })
	defer grace.Stop()
	startGrace := sync.OnceFunc(func() { grace.Reset(copyGrace) })
	all := make([]sealedCopy, len(c.sources))
	var sealing sync.WaitGroup
	for i, source := range c.sources {
		sealing.Go(func() {
			if all[i] = c.seal(ctx, timely, source, disputed); all[i].err == nil {
				startGrace()
			}
		})
	}
	sealing.Wait()

	o := new(copiesOffer)
	err := compare(all)
	if err == nil {
		o.sealedCopy = all[slices.IndexFunc(all, func(s sealedCopy) bool { return s.err == nil })]
	}
	for _, s := range all {
		if err == nil && (s.err == nil || s.canStandIn(o.Listing())) {
			o.copies = append(o.copies, s)
		} else if s.close(); err == nil {
			c.Logger.Warn("going on without a source", "source", s.name, "reason", s.err)
		}
	}
	if err != nil {
		return nil, err
	}
	return o, nil
}

// compare returns nil if some are sealed, and those are alike. It does not take a vote:
// only an expected version can say which copy is right.
func compare(all []sealedCopy) (failures error) {
	var named []string
	versions := map[string]bool{}
	for _, s := range all {
		switch {
		case s.err == nil:
			named, versions[s.Version()] = append(named, fmt.Sprintf("%s has %.12s", s.name, s.Version())), true
		case failures == nil:
			failures = fmt.Errorf("no source can be used: %s: %w", s.name, s.err)
		default:
			failures = fmt.Errorf("%w; %s: %w", failures, s.name, s.err)
		}
	}
	switch len(versions) {
	case 0:
		return failures
	case 1:
		return nil
	}
	return fmt.Errorf("%w: %s; leave out the wrong ones, or choose with --expect", ErrCopiesDiffer, strings.Join(named, ", "))
}

// A copiesOffer has the listing of the first sealed copy, and the supplies of all.
type copiesOffer struct {
	sealedCopy
	copies []sealedCopy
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
