package dispatch

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/ring"
	"github.com/headrace/headrace/dispatch/internal/tree"
)

const (
	// streamName is the engine stream on which a puller asks for a manifest.
	streamName = "dispatch"
	// mendPause spaces out attempts to hash a tree that cannot be served.
	mendPause = 5 * time.Second
)

// A Server offers one tree or file to the peers of an engine.
type Server struct {
	engine    *headrace.Engine
	listeners listeners
	logger    *slog.Logger
	stock     stock
	tracker   *ring.Tracker

	stop    context.CancelFunc
	running sync.WaitGroup

	ready     chan struct{}
	readyErr  error
	closed    atomic.Bool
	offers    sync.Map // from the token of each export of files to its *tree.Tree
	gatherers atomic.Int64
	pulls     struct{ active, finished, failed atomic.Int64 }
}

// A stock is what a server offers.
type stock interface {
	// keep reads the whole tree, calls ready at least once, and then tries to mend
	// what is wrong until ctx ends.
	keep(ctx context.Context, ready func(error))
	// take returns what a request selects, if that has the version it expects.
	take(ctx context.Context, request manifest.Request) (lot, error)
	progress() ServeProgress
	// activity differs from call to call while work goes on.
	activity() int64
	close()
}

// A lot is the part of a stock that one pull gets.
type lot struct {
	tree *tree.Tree
	// send writes the hashes in order, as their chunks become readable.
	send func(ctx context.Context, out *manifest.Writer) (version string, _ error)
	// sent, if not nil, is called when the puller has had all that it will get.
	sent func()
}

// ServeStats counts pulls since the server started. A pull that lists the tree
// again, after a change or a lost connection, counts again.
type ServeStats struct {
	ActivePulls int64
	// FinishedPulls have told the server that they succeeded.
	FinishedPulls int64
	// FailedPulls ended in any other way, at either end.
	FailedPulls int64
	// RingMembers is how many pullers are relaying to each other now.
	RingMembers int64
}

// ServeProgress says how far a server has come with its first reading of the tree.
type ServeProgress struct {
	Files, Bytes, HashedBytes int64
	Listed                    bool   // Files and Bytes are known
	Version                   string // empty until all is hashed
	// For a source that is downloaded, hashed bytes are those that Dir has so far.
	Dir          string
	FetchedBytes int64
	Commit       string // of the Hub
}

// Serve returns as soon as pullers may connect, and hashes in the background.
// Each pull of a path gets the tree as it is when that pull starts. A source such
// as hf://ORG/NAME is pinned once and downloaded into the cache directory, and
// pullers follow the download. An engine can have one server or publisher at a time.
func Serve(engine *headrace.Engine, source string, opts ServeOptions) (_ *Server, err error) {
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{engine: engine, logger: orSilent(opts.Logger), stop: stop, ready: make(chan struct{})}
	if s.stock, err = newStock(ctx, engine, source, opts); err != nil {
		stop()
		return nil, err
	}
	if s.listeners, err = listen(engine, gatherStream); err == nil {
		if s.tracker, err = ring.Track(engine); err != nil {
			_ = s.listeners.close()
		}
	}
	if err != nil {
		stop()
		s.stock.close()
		return nil, fmt.Errorf("serve %q: %w", source, err)
	}
	s.listeners.accept(ctx, &s.running, s.answer, s.answerGather)
	var first sync.Once
	s.running.Go(func() {
		s.stock.keep(ctx, func(err error) {
			first.Do(func() {
				s.readyErr = err
				close(s.ready)
			})
		})
	})
	return s, nil
}

func newStock(ctx context.Context, engine *headrace.Engine, text string, opts ServeOptions) (stock, error) {
	source, err := ParseServed(text)
	switch {
	case err != nil:
		return nil, err
	case source.IsLocal():
		return newTreeStock(ctx, text, opts)
	}
	return newUpstreamStock(engine, source, opts)
}

// Progress returns the current state.
func (s *Server) Progress() ServeProgress { return s.stock.progress() }

// Stats returns the current counts.
func (s *Server) Stats() ServeStats {
	return ServeStats{s.pulls.active.Load(), s.pulls.finished.Load(), s.pulls.failed.Load(), int64(s.tracker.Members())}
}

// IsReady reports, without waiting, whether the tree has been hashed once and the
// server is not closed.
func (s *Server) IsReady() bool { return s.Progress().Version != "" && !s.closed.Load() }

// Ready waits until the tree has been hashed, or downloaded, once. If that failed, the server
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
	s.tracker.Close()
	s.stock.close()
	return s.listeners.close()
}
