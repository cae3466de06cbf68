package dispatch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/tree"
)

const (
	// streamName is the engine stream on which a puller asks for a manifest.
	streamName = "dispatch"
	// rehashPause spaces out attempts to hash a tree that is being written.
	rehashPause = time.Second
	// mendPause spaces out attempts to hash a tree that cannot be served.
	mendPause = 5 * time.Second
	// saveInterval bounds the hashing that a crash can waste.
	saveInterval = 30 * time.Second
)

// A Server offers one tree or file to the peers of an engine.
type Server struct {
	engine    *headrace.Engine
	listeners listeners
	logger    *slog.Logger
	hasher    *tree.Hasher
	lister    *tree.Lister
	cachePath string // empty if hashes are not kept

	stop    context.CancelFunc
	running sync.WaitGroup

	progress  atomic.Pointer[ServeProgress]
	ready     chan struct{}
	readyErr  error
	closed    atomic.Bool
	offers    sync.Map // from the token of each export of files to its *tree.Tree
	gatherers atomic.Int64
	pulls     struct{ active, finished, failed atomic.Int64 }
}

// ServeStats counts pulls since the server started. A pull that lists the tree
// again, after a change or a lost connection, counts again.
type ServeStats struct {
	ActivePulls int64
	// FinishedPulls have told the server that they succeeded.
	FinishedPulls int64
	// FailedPulls ended in any other way, at either end.
	FailedPulls int64
}

// ServeProgress says how far a server has come with its first reading of the tree.
type ServeProgress struct {
	Files, Bytes, HashedBytes int64
	Listed                    bool   // Files and Bytes are known
	Version                   string // empty until all is hashed
}

// Serve returns as soon as pullers may connect, and hashes in the background.
// Each pull gets the tree as it is when that pull starts. An engine can have one
// server or publisher at a time.
func Serve(engine *headrace.Engine, path string, opts ServeOptions) (*Server, error) {
	filter, err := opts.Filter.compile()
	if err != nil {
		return nil, err
	}
	if path, err = tree.Check(path); err != nil {
		return nil, err
	}
	listeners, err := listen(engine, gatherStream)
	if err != nil {
		return nil, fmt.Errorf("serve %q: %w", path, err)
	}
	s := &Server{engine: engine, listeners: listeners, logger: orSilent(opts.Logger), hasher: tree.NewHasher(true), ready: make(chan struct{})}
	s.progress.Store(new(ServeProgress))
	if s.cachePath, err = cachePath(opts, path); err != nil {
		s.logger.Info("hashes will not be kept across restarts; set XDG_CACHE_HOME to a directory for them", "reason", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.lister = tree.NewLister(ctx, path, scanOptions(filter, opts.FollowLinks, &s.hasher.Activity))
	s.running.Go(func() {
		s.loadHashes()
		listeners.accept(ctx, &s.running, s.answer, s.answerGather)
		s.readyErr = s.hashAll(ctx)
		close(s.ready)
		for err := s.readyErr; err != nil && sleep(ctx, mendPause) == nil; {
			err = s.hashAll(ctx)
		}
	})
	return s, nil
}

// Progress returns the current state.
func (s *Server) Progress() ServeProgress { return *s.progress.Load() }

// Stats returns the current counts.
func (s *Server) Stats() ServeStats {
	return ServeStats{s.pulls.active.Load(), s.pulls.finished.Load(), s.pulls.failed.Load()}
}

// IsReady reports, without waiting, whether the tree has been hashed once and the
// server is not closed.
func (s *Server) IsReady() bool { return s.Progress().Version != "" && !s.closed.Load() }

// Ready waits until the tree has been hashed once. If that failed, the server
// goes on, and tells each puller what is wrong until it has been mended.
func (s *Server) Ready(ctx context.Context) error {
	select {
	case <-s.ready:
		return s.readyErr
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close ends the pulls under way. No puller can hold it up.
func (s *Server) Close() error {
	s.closed.Store(true)
	s.stop()
	s.running.Wait()
	s.lister.Close()
	s.saveHashes()
	return s.listeners.close()
}

func (s *Server) hashAll(ctx context.Context) error {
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

func (s *Server) hashOnce(ctx context.Context) error {
	t, err := s.lister.Current(ctx)
	if err != nil {
		return err
	}
	logOmitted(s.logger, t)
	catalog := s.hasher.Catalog(t)
	defer catalog.Close()
	report := func(version string) {
		s.progress.Store(&ServeProgress{t.Listing.Files, t.Listing.Bytes, catalog.HashedBytes(), true, version})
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
	dir := opts.CacheDir
	if dir == "" {
		user, err := os.UserCacheDir()
		if err != nil {
			return "", err
		}
		dir = filepath.Join(user, "headrace")
	}
	if dir = filepath.Join(dir, "hashes"); tree.Contains(served, dir) {
		return "", fmt.Errorf("%q is inside the served tree", dir)
	}
	name := sha256.Sum256(fmt.Appendf(nil, "%q %q", filepath.Clean(served), opts.Filter))
	return filepath.Join(dir, fmt.Sprintf("%x", name[:16])), nil
}

func (s *Server) loadHashes() {
	if err := s.hasher.Load(s.cachePath); err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.logger.Warn("the kept hashes cannot be used, so the tree is hashed again", "file", s.cachePath, "error", err)
	}
}

// keepHashesOf drops the hashes of files that have left the tree, and stores the rest.
func (s *Server) keepHashesOf(t *tree.Tree) {
	s.hasher.Retain(t)
	s.saveHashes()
}

func (s *Server) saveHashes() {
	if s.cachePath == "" {
		return
	}
	if err := s.hasher.Save(s.cachePath); err != nil {
		s.logger.Warn("the hashes could not be kept; set XDG_CACHE_HOME to a directory that can be written", "error", err)
	}
}
