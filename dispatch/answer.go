package dispatch

import (
	"context"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

const (
	// signsPerTimeout is how often a busy server speaks within a puller's timeout.
	signsPerTimeout = 4
	minSignInterval = 10 * time.Millisecond
	// maxPulls is how many a server answers at once.
	maxPulls = 2048
)

// answer serves one pull. Its files stay exported until the puller closes the stream.
func (s *Server) answer(ctx context.Context, stream *headrace.Stream) {
	active, outcome := s.pulls.active.Add(1), &s.pulls.failed
	defer func() {
		outcome.Add(1)
		s.pulls.active.Add(-1)
	}()
	var helpers sync.WaitGroup
	defer helpers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	helpers.Go(func() {
		<-ctx.Done()
		_ = stream.Close()
	})

	out := manifest.NewWriter(stream)
	working, stopWorking := context.WithCancel(ctx)
	finish := func(err error) {
		// A server that is closing gives no reason, so that the puller waits for the next.
		if stopWorking(); err != nil && ctx.Err() == nil && !s.closed.Load() {
			s.logger.Warn("a pull could not be served", "peer", stream.Peer().Addr(), "error", err)
			_ = out.Fail(err)
		}
	}
	_ = stream.SetReadDeadline(time.Now().Add(headrace.DefaultTimeout))
	request, err := manifest.ReadRequest(stream)
	if err == nil && active > maxPulls {
		err = fmt.Errorf("the server is at its limit of %d pulls at once", maxPulls)
	}
	if err != nil {
		finish(err)
		return
	}
	_ = stream.SetReadDeadline(time.Time{})
	helpers.Go(func() {
		if _, err := io.ReadFull(stream, make([]byte, len(manifest.Receipt))); err == nil {
			outcome = &s.pulls.finished
		}
		cancel()
	})
	helpers.Go(func() { s.showLife(working, out, request.Timeout) })
	finish(s.offer(ctx, request, out, finish))
}

// showLife speaks only while work goes on, so that a hung disk times the puller out.
func (s *Server) showLife(ctx context.Context, out *manifest.Writer, timeout time.Duration) {
	for seen := s.stock.activity(); sleep(ctx, max(timeout/signsPerTimeout, minSignInterval)) == nil; {
		if now := s.stock.activity(); now != seen {
			seen = now
			_ = out.Alive()
		}
	}
}

// offer sends the manifest, calls finish with the outcome, and holds the export
// until ctx ends. It returns an error only if it does not get that far.
func (s *Server) offer(ctx context.Context, request manifest.Request, out *manifest.Writer, finish func(error)) error {
	taken, err := s.stock.take(ctx, request)
	if err != nil {
		return err
	}
	part := taken.tree
	files := part.Open()
	defer files.Close()
	region, err := s.engine.RegisterFiles(files)
	if err != nil {
		return err
	}
	defer region.Close()
	export, err := region.Export(headrace.ExportConfig{Rights: headrace.Read})
	if err != nil {
		return err
	}
	s.offers.Store(export.Token(), part)
	defer s.offers.Delete(export.Token())
	// The export outlasts a failure too, so that the puller learns of that from
	// the manifest, with its reason, and not from a read.
	if finish(taken.sendManifest(ctx, export.Token(), out)); taken.sent != nil {
		taken.sent()
	}
	<-ctx.Done()
	return nil
}

func (l lot) sendManifest(ctx context.Context, token string, out *manifest.Writer) error {
	if err := out.Listing(l.tree.Listing, token); err != nil {
		return err
	}
	version, err := l.send(ctx, out)
	if err != nil {
		return err
	}
	return out.Seal(version)
}
