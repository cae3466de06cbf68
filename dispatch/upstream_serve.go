package dispatch

import (
	"context"
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/tree"
	"github.com/headrace/headrace/dispatch/internal/upstream"
)

// maxMendPause is how far apart the downloads of a source that keeps failing come to be.
const maxMendPause = 10 * time.Minute

// An upstreamStock pulls an upstream into the cache directory, and offers each
// chunk as soon as it is there.
type upstreamStock struct {
	*upstreamPull
	cacheDir string
	spoiled  chan struct{} // has a signal if the committed files need mending

	mu sync.Mutex
	// With neither an edition nor a failure, pullers wait until posted is closed.
	edition *edition
	failure error
	posted  chan struct{}
	latest  ServeProgress
}

// An edition is one attempt's download, under way or committed.
type edition struct {
	*upstream.Download
	tree        *tree.Tree
	isCommitted bool // under upstreamStock.mu
}

func newUpstreamStock(engine *headrace.Engine, source Source, opts ServeOptions) (*upstreamStock, error) {
	dir, err := opts.cacheDir()
	if err == nil {
		dir, err = filepath.Abs(dir)
	}
	if err != nil {
		return nil, fmt.Errorf("serve %q: there is no directory to download into; give one with --cache-dir: %w", source, err)
	}
	p, err := prepare("serve", "", PullOptions{Filter: opts.Filter, Stale: StaleDelete, Timeout: opts.Timeout, Logger: opts.Logger})
	if err != nil {
		return nil, err
	}
	u, err := p.openUpstream(engine, source, filepath.Join(dir, "listings"))
	if err != nil {
		return nil, err
	}
	return &upstreamStock{upstreamPull: u, cacheDir: filepath.Join(dir, "sources"), spoiled: make(chan struct{}, 1), posted: make(chan struct{})}, nil
}

func (s *upstreamStock) keep(ctx context.Context, ready func(error)) {
	for pause := mendPause; ; {
		err := s.repeat(ctx, func(selected *upstream.Selection) error { return s.fill(ctx, selected) })
		if err != nil {
			s.post(func() { s.failure = err })
		}
		if ready(err); err != nil {
			if sleep(ctx, pause) != nil {
				return
			}
			pause = min(2*pause, maxMendPause)
			continue
		}
		select {
		case <-s.spoiled:
			s.Logger.Warn("the downloaded files have changed on the disk, so they are verified and mended", "dir", s.dest)
		case <-ctx.Done():
			return
		}
	}
}

var unfitForNames = regexp.MustCompile(`[^A-Za-z0-9_.@-]+`)

// dirName is for people to read and, with its hash, unique.
func dirName(name string) string {
	plain := unfitForNames.ReplaceAllString(name, "--")
	return fmt.Sprintf("%.200s.%.6x", plain, sha256.Sum256([]byte(name)))
}

func (s *upstreamStock) fill(ctx context.Context, selected *upstream.Selection) error {
	dest, listing := filepath.Join(s.cacheDir, dirName(selected.Name))+"/", selected.Listing
	s.dest = dest
	d, err := s.begin(ctx, selected)
	if err != nil {
		return err
	}
	e := &edition{Download: d}
	e.tree = d.Tree(func(entry int32) (int, error) {
		fd, err := fsys.OpenBelow(unix.AT_FDCWD, dest+listing.Path(entry), unix.O_RDONLY)
		if err != nil {
			s.spoil(e)
		} else if info, err := fsys.Stat(fd); err == nil && info.Size != listing.Entries[entry].Size {
			s.spoil(e)
		}
		return fd, fsys.PathError("read", dest+listing.Path(entry), err)
	})
	s.post(func() {
		s.edition, s.failure = e, nil
		s.latest.Files, s.latest.Bytes, s.latest.Listed, s.latest.Commit, s.latest.Dir = listing.Files, listing.Bytes, true, listing.Commit(), filepath.Clean(dest)
	})
	result, err := s.finish(ctx, d)
	if err != nil {
		// Its pullers ask again, and then get the next edition or the failure.
		s.post(func() { s.edition = nil })
		d.Close(fmt.Errorf("%w: the server's download has failed: %w", ErrChanged, err))
		return err
	}
	s.post(func() { e.isCommitted, s.latest.Version = true, result.Version })
	d.Close(nil)
	return nil
}

func (s *upstreamStock) post(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	close(s.posted)
	s.posted = make(chan struct{})
}

// spoil withdraws an edition that has been committed, and reports whether it is withdrawn.
func (s *upstreamStock) spoil(e *edition) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.edition == e && e.isCommitted {
		s.edition = nil
		s.spoiled <- struct{}{} // keep takes it before there is another edition
	}
	return s.edition != e
}

func (s *upstreamStock) current(ctx context.Context) (*edition, error) {
	for {
		s.mu.Lock()
		e, failure, posted := s.edition, s.failure, s.posted
		s.mu.Unlock()
		if e != nil || failure != nil {
			return e, failure
		}
		select {
		case <-posted:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (s *upstreamStock) take(ctx context.Context, request manifest.Request) (lot, error) {
	e, err := s.current(ctx)
	if err != nil {
		return lot{}, err
	}
	part, err := e.tree.Part(ctx, request.Subdir, request.Include, request.Exclude)
	if err != nil {
		return lot{}, err
	}
	if slices.ContainsFunc(request.Disputed, func(offset int64) bool { return !e.IsIntact(part, offset) }) && s.spoil(e) {
		request.Disputed = nil
		return s.take(ctx, request)
	}
	expect, err := part.Listing.CheckCommit(request.Expect)
	if expect != "" {
		version, errFollow := e.Follow(ctx, part, func([]manifest.Hash) error { return nil })
		if err = errFollow; err == nil {
			err = part.Listing.CheckVersion(version, expect)
		}
	}
	return lot{tree: part, send: func(ctx context.Context, out *manifest.Writer) (string, error) {
		return e.Follow(ctx, part, func(hashes []manifest.Hash) error { return out.Hashes(hashes, false) })
	}}, err
}

func (s *upstreamStock) progress() ServeProgress {
	s.mu.Lock()
	defer s.mu.Unlock()
	p, now := s.latest, s.Progress.Snapshot()
	p.HashedBytes, p.FetchedBytes = now.DoneBytes, now.FetchedBytes
	return p
}

func (s *upstreamStock) activity() int64 { return s.pulse.Count() }
func (s *upstreamStock) close()          { s.from.Close() }
