package headrace

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/wire"
)

const (
	// minStripe is the least that pays for a second worker.
	minStripe = 1 << 20
	// maxPiece keeps a lane's turn short, so that transfers share lanes fairly.
	maxPiece = 16 << 20
)

// A piece is a run of bytes through the spans, from skip bytes into the first.
type piece struct {
	first       int
	skip, bytes int64
}

// A cutter cuts spans into pieces for several workers.
type cutter struct {
	spans     []Span
	pieceSize int64

	mu   sync.Mutex
	next piece // its bytes are all that are left
}

// A crew counts the workers of all operations that compete for some cores or lanes.
type crew struct{ busy atomic.Int32 }

// share has work done on each piece of the spans: by one worker, and as many more,
// up to most, as other operations leave idle now or later.
func (c *crew) share(ctx context.Context, spans []Span, total int64, most int, pieceLimit int64, work func(context.Context, piece) error) error {
	workers := max(min(int64(most)-int64(c.busy.Load()), total/minStripe), 1)
	pieces := &cutter{spans: spans, pieceSize: min((total-1)/workers+1, pieceLimit), next: piece{bytes: total}}
	var group *errgroup.Group
	var run func() error
	run = func() error {
		defer c.busy.Add(-1)
		for p, left := pieces.take(); p.bytes > 0; p, left = pieces.take() {
			if busy := c.busy.Load(); group != nil && left >= minStripe && int(busy) < most && c.busy.CompareAndSwap(busy, busy+1) {
				group.Go(run)
			}
			if err := work(ctx, p); err != nil {
				return err
			}
		}
		return nil
	}
	if c.busy.Add(int32(workers)); total <= pieces.pieceSize {
		return run()
	}
	group, ctx = errgroup.WithContext(ctx)
	for range workers {
		group.Go(run)
	}
	return group.Wait()
}

// take cuts off the next piece, which has no bytes if none are left.
func (c *cutter) take() (_ piece, left int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p, next := piece{first: c.next.first, skip: c.next.skip}, &c.next
	for ranges := 0; next.bytes > 0 && p.bytes < c.pieceSize && ranges < wire.MaxRanges; {
		rest := c.spans[next.first].Length - next.skip
		length := min(rest, c.pieceSize-p.bytes)
		p.bytes, next.bytes, next.skip = p.bytes+length, next.bytes-length, next.skip+length
		if length == rest {
			next.first, next.skip = next.first+1, 0
		}
		if length > 0 {
			ranges++
		}
	}
	return p, next.bytes
}

// ranges appends the piece's two sides. Spans that touch on both become one.
func (p piece) ranges(spans []Span, local, remote []memory.Range) (_, _ []memory.Range) {
	for i, skip, left := p.first, p.skip, p.bytes; left > 0; i, skip = i+1, 0 {
		s := Span{spans[i].Local + skip, spans[i].Remote + skip, min(spans[i].Length-skip, left)}
		left -= s.Length
		switch last := len(local) - 1; {
		case s.Length == 0:
		case last >= 0 && local[last].Offset+local[last].Length == s.Local && remote[last].Offset+remote[last].Length == s.Remote:
			local[last].Length += s.Length
			remote[last].Length += s.Length
		default:
			local = append(local, memory.Range{Offset: s.Local, Length: s.Length})
			remote = append(remote, memory.Range{Offset: s.Remote, Length: s.Length})
		}
	}
	return local, remote
}

// measure checks the spans and adds them up.
func measure(spans []Span, localSize, remoteSize int64) (total int64, err error) {
	for i, s := range spans {
		switch total += s.Length; {
		case !memory.Range{Offset: s.Local, Length: s.Length}.Within(localSize):
			return 0, fmt.Errorf("%w: span %d is %d bytes at %d of a local region of %d", ErrRange, i, s.Length, s.Local, localSize)
		case !memory.Range{Offset: s.Remote, Length: s.Length}.Within(remoteSize):
			return 0, fmt.Errorf("%w: span %d is %d bytes at %d of an export or source of %d", ErrRange, i, s.Length, s.Remote, remoteSize)
		case total < 0:
			return 0, fmt.Errorf("%w: the spans' lengths overflow", ErrRange)
		}
	}
	return total, nil
}
