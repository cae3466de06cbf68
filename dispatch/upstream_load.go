package dispatch

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/upstream"
)

const (
	// A load reads an upstream in windows of windowSize, and holds up to maxWindows.
	windowSize = 8 * manifest.ChunkSize
	maxWindows = 16
)

// upstreamLibrary returns nil for a source that is a path or a peer.
func (s Source) upstreamLibrary(_ context.Context, p *pull, engine *headrace.Engine, index string) (library, error) {
	if s.scheme == nil {
		return nil, nil
	}
	u, err := p.openUpstream(engine, s, "")
	if err != nil {
		return nil, err
	}
	return &upstreamCheckpoint{upstreamPull: u, engine: engine, index: index}, nil
}

// An upstreamCheckpoint is read from the Hub's cache, or else as it is downloaded.
type upstreamCheckpoint struct {
	*upstreamPull
	engine  *headrace.Engine
	index   string
	current tensorReader
}

type tensorReader interface {
	read(ctx context.Context, version Version, l *load) error
	close()
}

func (c *upstreamCheckpoint) open(ctx context.Context, want Want) (found *contents, _ error) {
	if err := refuseWant(want, c.source); err != nil {
		return nil, err
	}
	c.snapshot = nil
	err := c.repeat(ctx, func(selected *upstream.Selection) error {
		if rest, _ := selected.Listing.CheckCommit(c.expected()); rest != "" {
			return fmt.Errorf("load %q: %w: a load knows only a Hub commit; for the version id %s, pull or serve the source", c.source, ErrUnexpected, rest)
		}
		next, surveyed, err := c.openCached(ctx, selected)
		if errors.Is(err, errNotCached) {
			next, surveyed, err = c.openStreamed(ctx, selected)
		}
		if err != nil {
			return err
		}
		if c.current != nil {
			c.current.close()
		}
		c.current, found = next, surveyed
		found.version = Version{ID: selected.Listing.Commit()}
		return nil
	})
	return found, err
}

func (c *upstreamCheckpoint) read(ctx context.Context, version Version, l *load) error {
	return c.current.read(ctx, version, l)
}

func (c *upstreamCheckpoint) release() {}

func (c *upstreamCheckpoint) close() {
	if c.current != nil {
		c.current.close()
	}
	c.from.Close()
}

// streamedFiles go from an upstream to their destinations, and touch no disk.
//
// The first read of a file that has a checksum downloads all of it, and fails
// unless that passes. Other reads, and its header, are held to the same bytes by
// the hashes of their chunks.
type streamedFiles struct {
	*upstream.Selection
	pull  *pull
	known map[int32]*streamedFile
}

type streamedFile struct {
	hashes []manifest.Hash // zero for chunks that have not been seen
	// isSettled means that it has passed its check, or has none.
	isSettled bool
}

// A window is chunks of one file, and the pieces in them.
type window struct {
	entry      int32
	start, end int64
	pieces     []piece
	hashes     []manifest.Hash // of the file
	// With a check, the window waits for its turn at it, and then closes done.
	check      upstream.Check
	turn, done chan struct{}
}

func (c *upstreamCheckpoint) openStreamed(ctx context.Context, selected *upstream.Selection) (tensorReader, *contents, error) {
	s := &streamedFiles{Selection: selected, pull: c.pull, known: map[int32]*streamedFile{}}
	read := func(l *load) error { return s.fill(ctx, l, true) }
	found, err := surveyor{engine: c.engine, listing: selected.Listing, read: read}.survey(c.source, c.index)
	return s, found, err
}

func (s *streamedFiles) read(ctx context.Context, _ Version, l *load) error {
	return s.fill(ctx, l, false)
}
func (s *streamedFiles) close() {}

// fill checks a file from which it reads only headers if it reads all of that anyway.
func (s *streamedFiles) fill(ctx context.Context, l *load, headers bool) error {
	var entries []int32
	byEntry := map[int32][]piece{}
	for _, p := range l.pieces {
		if byEntry[p.part] == nil {
			entries = append(entries, p.part)
		}
		byEntry[p.part] = append(byEntry[p.part], p)
	}
	var all []*window
	learnt := map[int32]*streamedFile{}
	for _, entry := range entries {
		size := s.Listing.Entries[entry].Size
		next := &streamedFile{hashes: make([]manifest.Hash, manifest.Chunks(size))}
		if known := s.known[entry]; known != nil {
			next.hashes, next.isSettled = slices.Clone(known.hashes), known.isSettled
		}
		var check upstream.Check
		if !next.isSettled && (!headers || byEntry[entry][0].runs.Size() == size) {
			var err error
			if check, err = s.File(entry).NewCheck(ctx); err != nil {
				return err
			}
			next.isSettled = true
		}
		learnt[entry], all = next, append(all, windowsOf(window{entry: entry, hashes: next.hashes, check: check}, size, byEntry[entry])...)
	}
	if err := s.move(ctx, l, all); err != nil {
		return err
	}
	for entry, file := range learnt {
		s.known[entry] = file
	}
	return nil
}

// windowsOf covers the pieces, or the whole file if the pattern has a check.
func windowsOf(pattern window, size int64, pieces []piece) []*window {
	windows := make([]*window, (size+windowSize-1)/windowSize)
	cover := func(start, end int64) *window {
		start, end = start/manifest.ChunkSize*manifest.ChunkSize, min(manifest.Chunks(end)*manifest.ChunkSize, size)
		w := windows[start/windowSize]
		if w == nil {
			w = new(pattern)
			windows[start/windowSize], w.start = w, start
		}
		w.start, w.end = min(w.start, start), max(w.end, end)
		return w
	}
	if pattern.check != nil {
		turn := make(chan struct{})
		close(turn)
		for start := int64(0); start < size; start += windowSize {
			w := cover(start, start+windowSize)
			w.turn, w.done = turn, make(chan struct{})
			turn = w.done
		}
	}
	for _, whole := range pieces {
		for p := range whole.cut(windowSize) {
			w := cover(p.runs.Offset, p.runs.End())
			w.pieces = append(w.pieces, p)
		}
	}
	return slices.DeleteFunc(windows, func(w *window) bool { return w == nil })
}

// move starts windows in order, so the one whose turn it is always has a worker.
func (s *streamedFiles) move(ctx context.Context, l *load, windows []*window) error {
	queue, longest := make(chan *window, len(windows)), int64(0)
	for _, w := range windows {
		queue <- w
		longest = max(longest, w.end-w.start)
	}
	close(queue)
	group, ctx := errgroup.WithContext(ctx)
	for range min(s.Streams, maxWindows, len(windows)) {
		group.Go(func() error {
			buffer, err := l.engine.Register(make([]byte, longest))
			if err != nil {
				return err
			}
			defer buffer.Close()
			for w := range queue {
				if err := s.moveWindow(ctx, l, w, buffer); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func (s *streamedFiles) moveWindow(ctx context.Context, l *load, w *window, buffer *headrace.Region) error {
	file, data := s.File(w.entry), buffer.Bytes()[:w.end-w.start]
	local, err := s.ReadAt(ctx, w.entry, data, w.start)
	if err != nil {
		return err
	} else if local {
		s.pull.paths.add("local", false)
	}
	s.pull.Progress.counters.Fetched.Add(int64(len(data)))
	hashes := w.hashes[w.start/manifest.ChunkSize:]
	for chunk := range slices.Chunk(data, manifest.ChunkSize) {
		hash := manifest.Sum(chunk)
		if hashes[0] != (manifest.Hash{}) && hashes[0] != hash {
			return fmt.Errorf("download %q: %w: they differ from those of an earlier read", file.Path, ErrCorrupt)
		}
		hashes[0], hashes = hash, hashes[1:]
	}
	if err := l.deliver(ctx, buffer, -w.start, w.pieces); err != nil || w.check == nil {
		return err
	}
	select {
	case <-w.turn:
	case <-ctx.Done():
		return ctx.Err()
	}
	_, _ = w.check.Write(data)
	if close(w.done); w.end < file.Size {
		return nil
	}
	if err = file.Verify(w.check); err != nil && local {
		return fmt.Errorf("%w; they were read from %q", err, file.Local)
	}
	return err
}
