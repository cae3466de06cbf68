package dispatch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/tree"
)

const (
	// rehashPause spaces out attempts to hash a tree that is being written.
	rehashPause = time.Second
	// saveInterval bounds the hashing that a crash can waste.
	saveInterval = 30 * time.Second
)

// A treeStock is a directory or file on this machine, which is listed anew for each pull.
type treeStock struct {
	logger    *slog.Logger
	hasher    *tree.Hasher
	lister    *tree.Lister
	cachePath string // empty if hashes are not kept
	loaded    sync.Once
	latest    atomic.Pointer[ServeProgress]
}

// newTreeStock returns a stock whose scans end with ctx.
func newTreeStock(ctx context.Context, path string, opts ServeOptions) (*treeStock, error) {
	filter, err := opts.Filter.compile()
	if err != nil {
		return nil, err
	}
	if path, err = tree.Check(path); err != nil {
		return nil, err
	}
	s := &treeStock{logger: orSilent(opts.Logger), hasher: tree.NewHasher(true)}
	s.latest.Store(new(ServeProgress))
	if s.cachePath, err = cachePath(opts, path); err != nil {
		s.logger.Info("hashes will not be kept across restarts; set XDG_CACHE_HOME to a directory for them", "reason", err)
	}
	s.lister = tree.NewLister(ctx, path, scanOptions(filter, opts.FollowLinks, &s.hasher.Activity))
	return s, nil
}

func (s *treeStock) progress() ServeProgress { return *s.latest.Load() }
func (s *treeStock) activity() int64         { return s.hasher.Activity.Load() }

func (s *treeStock) close() {
	s.lister.Close()
	s.saveHashes()
}

func (s *treeStock) keep(ctx context.Context, ready func(error)) {
	s.loaded.Do(s.loadHashes)
	err := s.hashAll(ctx)
	for ready(err); err != nil && sleep(ctx, mendPause) == nil; {
		err = s.hashAll(ctx)
	}
}

func (s *treeStock) take(ctx context.Context, request manifest.Request) (lot, error) {
	s.loaded.Do(s.loadHashes)
	whole, err := s.lister.Current(ctx)
	if err != nil {
		return lot{}, err
	}
	part, err := whole.Part(ctx, request.Subdir, request.Include, request.Exclude)
	if err != nil {
		return lot{}, err
	}
	for _, offset := range request.Disputed {
		if path, forgot := s.hasher.Recheck(ctx, part, offset); forgot {
			s.logger.Warn("a file changed though its size and times did not, so the tree is hashed again", "file", path)
		}
	}
	_, err = s.hasher.CheckVersion(ctx, part, request.Expect)
	return lot{tree: part, sent: func() { s.keepHashesOf(whole) }, send: func(ctx context.Context, out *manifest.Writer) (string, error) {
		catalog := s.hasher.Catalog(part)
		defer catalog.Close()
		err := catalog.Each(ctx, func(hashes []manifest.Hash) error { return out.Hashes(hashes, catalog.IsReady()) })
		return catalog.Version(), err
	}}, err
}

func (s *treeStock) hashAll(ctx context.Context) error {
	for warned := false; ; warned = true {
		err := s.hashOnce(ctx)
		if !errors.Is(err, manifest.ErrChanged) && !errors.Is(err, tree.ErrUnfinished) {
			return err
		}
		if !warned {
			s.logger.Warn("waiting for the tree to stop changing", "reason", err)
		}
		if err := sleep(ctx, rehashPause); err != nil {
			return err
		}
	}
}

func (s *treeStock) hashOnce(ctx context.Context) error {
	t, err := s.lister.Current(ctx)
	if err != nil {
		return err
	}
	logOmitted(s.logger, t)
	catalog := s.hasher.Catalog(t)
	defer catalog.Close()
	report := func(version string) {
		s.latest.Store(&ServeProgress{Files: t.Listing.Files, Bytes: t.Listing.Bytes, HashedBytes: catalog.HashedBytes(), Listed: true, Version: version})
	}
	report("")
	saved := time.Now()
	err = catalog.Each(ctx, func([]manifest.Hash) error {
		if report(""); time.Since(saved) > saveInterval {
			s.saveHashes()
			saved = time.Now()
		}
		return nil
	})
	if err == nil {
		s.keepHashesOf(t)
		report(catalog.Version())
	}
	return err
}

// cachePath names the file for the hashes of one served path and filter.
func cachePath(opts ServeOptions, served string) (string, error) {
	dir, err := opts.cacheDir()
	if err != nil {
		return "", err
	}
	if dir = filepath.Join(dir, "hashes"); tree.Contains(served, dir) {
		return "", fmt.Errorf("%q is inside the served tree", dir)
	}
	name := sha256.Sum256(fmt.Appendf(nil, "%q %q", filepath.Clean(served), opts.Filter))
	return filepath.Join(dir, fmt.Sprintf("%x", name[:16])), nil
}

func (s *treeStock) loadHashes() {
	if err := s.hasher.Load(s.cachePath); err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.logger.Warn("the kept hashes cannot be used, so the tree is hashed again", "file", s.cachePath, "error", err)
	}
}

// keepHashesOf drops the hashes of files that have left the tree, and stores the rest.
func (s *treeStock) keepHashesOf(t *tree.Tree) {
	s.hasher.Retain(t)
	s.saveHashes()
}

func (s *treeStock) saveHashes() {
	if s.cachePath == "" {
		return
	}
	if err := s.hasher.Save(s.cachePath); err != nil {
		s.logger.Warn("the hashes could not be kept; set XDG_CACHE_HOME to a directory that can be written", "error", err)
	}
}
