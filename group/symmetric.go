package group

import (
	"context"
	"errors"
	"fmt"
	"unicode/utf8"

	"github.com/headrace/headrace"
)

const (
	// MaxRegions is the most symmetric regions that a group can have at once.
	MaxRegions = 4096
	maxName    = 255
)

// A Symmetric is a region that every rank has, with one name and size. Any rank can
// read and write any other's. It lasts through updates of the group.
type Symmetric struct {
	group  *Group
	name   string
	region *headrace.Region
}

// Share makes a region of the group's engine symmetric. It may be host memory at some
// ranks and GPU memory at others. It stays the caller's to close.
//
// Share is a collective, with two exceptions in which it waits for nobody. Before the
// first Prepare, it adds to what that publishes. And a rank that has joined a running
// group catches up with the regions that the others already have; their puts and gets
// wait for that. So a replacement can run the same code as the rank that it replaces.
func (g *Group) Share(ctx context.Context, name string, region *headrace.Region) (*Symmetric, error) {
	s := &Symmetric{g, name, region}
	done, err := s.shareAlone()
	if err != nil {
		err = fmt.Errorf("share: %w", err)
	} else if !done {
		err = g.collective(ctx, "share", s.shareTogether)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func sharing(name string, size int64) string { return fmt.Sprintf("shares %d bytes as %q", size, name) }

// check is called with the group locked.
func (s *Symmetric) check() error {
	switch {
	case s.name == "" || len(s.name) > maxName || !utf8.ValidString(s.name) || printable(s.name) != s.name:
		return invalidf("a region's name must be 1 to %d bytes of printable UTF-8", maxName)
	case s.group.regions[s.name] != nil:
		return invalidf("a region is already shared as %q", s.name)
	case len(s.group.regions) == MaxRegions:
		return invalidf("a group can have at most %d regions", MaxRegions)
	}
	return s.group.checkRegion(s.region)
}

func (s *Symmetric) shareAlone() (done bool, _ error) {
	g := s.group
	g.mu.Lock()
	defer g.mu.Unlock()
	e := g.current
	var owed *share
	switch {
	case g.closed:
		return false, errClosed
	case e != nil && !e.connected.Load():
		return false, errNotConnected
	case e != nil:
		if owed = e.share(s.name); owed == nil || owed.isFilled() {
			return false, nil
		}
	}
	if err := s.check(); err != nil {
		return false, err
	}
	if owed != nil {
		if s.region.Size() != owed.size {
			// Unlike a mismatch in a collective, this ends the epoch.
			odd := blame(e.place.Rank, failed, "%s, but the others have %d", sharing(s.name, s.region.Size()), owed.size)
			e.fail(odd)
			return false, odd
		}
		owed.fill(s)
	}
	g.regions[s.name] = s
	return true, nil
}

func (s *Symmetric) shareTogether(ctx context.Context, e *epoch) error {
	g := s.group
	g.mu.Lock()
	err := s.check()
	if err == nil {
		// It is in place before the verdict, which another rank may hear first.
		fresh := e.newShare(regionKey{s.name, e.entered.Load()}, s.region.Size())
		fresh.fill(s)
		e.mu.Lock()
		g.regions[s.name], e.shares[s.name] = s, fresh
		e.mu.Unlock()
	}
	g.mu.Unlock()
	if err != nil {
		return e.refuse(ctx, err)
	}
	if err = e.barrier(ctx, sharing(s.name, s.region.Size())); err != nil {
		_ = s.Close()
	}
	return err
}

// Region returns this rank's own memory.
func (s *Symmetric) Region() *headrace.Region { return s.region }

// Close withdraws this rank's region, and ends its own calls on it. It waits for no
// other rank, so have a barrier first. Once it has returned, no rank writes the memory.
func (s *Symmetric) Close() error {
	g := s.group
	var current *share
	g.mu.Lock()
	if g.regions[s.name] == s {
		delete(g.regions, s.name)
		if e := g.current; e != nil {
			e.mu.Lock()
			current = e.shares[s.name]
			delete(e.shares, s.name)
			e.mu.Unlock()
		}
	}
	g.mu.Unlock()
	if current != nil {
		current.close()
	}
	return nil
}

var errRegionClosed = fmt.Errorf("the symmetric region is %w", headrace.ErrClosed)

// enter admits a call to the region's share in the current epoch, which it must then leave.
func (s *Symmetric) enter() (*share, error) {
	e, err := s.group.enter()
	if err != nil {
		return nil, err
	}
	if current := e.share(s.name); current != nil && current.isFilled() && current.symmetric == s && current.calls.enter() {
		return current, nil
	}
	e.tasks.leave()
	return nil, errRegionClosed
}

// Get copies spans of a rank's region into local, and returns when they are there.
// However it returns, nothing more is written to local.
func (s *Symmetric) Get(ctx context.Context, rank int, local *headrace.Region, spans []headrace.Span) error {
	current, err := s.enter()
	if err == nil {
		defer current.leave()
		if err = current.check(rank, local, spans); err == nil {
			work, release := either(ctx, current.ctx)
			defer release()
			err = current.transfer(work, headrace.Read, rank, local, spans)
		}
	}
	if err != nil {
		return fmt.Errorf("get from rank %d: %w", rank, callerError(ctx, err))
	}
	return nil
}

// callerError gives a caller whose context has ended that context's own error.
func callerError(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, context.Cause(ctx)) {
		return ctx.Err()
	}
	return err
}
