package headrace

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/wire"
)

const (
	// minStripe is the least that pays for a second lane.
	minStripe = 1 << 20
	// maxPiece keeps a lane's turn short, so that transfers share lanes fairly.
	maxPiece = 16 << 20
	// maxRailPiece is smaller, since a slow rail's last piece holds up the whole.
	maxRailPiece = 4 << 20
)

// A batch is one attempt at a transfer. It cuts the spans into pieces, which its
// workers move on as many lanes, each over the best path that works just then.
type batch struct {
	*transfer
	attachment *attachment
	// givenUp holds the paths whose lanes kept breaking.
	givenUp [transportCount]atomic.Pointer[PathError]

	lent atomic.Bool

	mu        sync.Mutex
	next      piece // its bytes are all that are left
	pieceSize int64
	result    Result // so far
}

// A piece is a run of bytes through the spans, from skip bytes into the first.
type piece struct {
	first       int
	skip, bytes int64
}

func (b *batch) run(ctx context.Context, total int64) (Result, error) {
	if _, err := Supports(b.via, b.local.Location(), Location(b.attachment.Location)); err != nil {
		return Result{}, err
	}
	if b.access == Write {
		if err := b.remote.peer.settleWrites(ctx); err != nil {
			return Result{}, err
		}
	}
	b.result = Result{Bytes: total, Encrypted: true, Direct: total > 0}
	err := b.stripe(ctx, total)
	switch {
	case err != nil:
	case b.notify:
		err = b.sendNotification(ctx)
	case b.lent.Load() && !b.callerChecks || total == 0 || b.attachment.mayHaveExpired():
		err = b.confirm(ctx)
	}
	if err != nil {
		return Result{}, err
	}
	return b.result, nil
}

// note adds a lane that has done its part to the result.
func (b *batch) note(l *lane, direct bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	r := &b.result
	r.Transport, r.Encrypted, r.Direct = max(r.Transport, l.rail.path.transport), r.Encrypted && l.encrypted, r.Direct && direct
}

// converse is onLane for an exchange without payload.
func (b *batch) converse(ctx context.Context, retry bool, exchange func(*lane) error) error {
	return b.onLane(ctx, 0, retry, func(l *lane) error {
		if b.result.Bytes == 0 {
			b.note(l, false)
		}
		return exchange(l)
	})
}

func (b *batch) sendNotification(ctx context.Context) error {
	notifying := b.remote.peer.notifying.enter(nil)
	if notifying == nil {
		return fmt.Errorf("%w: it is closing the connection", ErrPeerLost)
	}
	defer notifying.leave()
	// A second try could deliver it twice.
	return b.converse(ctx, false, func(l *lane) error { return l.notify(b.attachment, b.message) })
}

// confirm checks that the grant outlived the transfer. Bytes that went by
// reference were read when they arrived, not when the owner checked.
func (b *batch) confirm(ctx context.Context) error {
	return b.converse(ctx, true, func(l *lane) error { return l.check(b.attachment) })
}

// stripe moves all the pieces, with one worker for each core or rail that other
// transfers to the peer leave idle.
func (b *batch) stripe(ctx context.Context, total int64) error {
	peer, workers, pieceLimit := b.remote.peer, int64(1), int64(maxPiece)
	if total >= 2*minStripe {
		l, err := b.acquire(ctx, 0)
		if err != nil {
			return err
		}
		stripes, rails := l.rail.path.shape()
		if l.giveBack(unused); rails > 1 {
			pieceLimit = maxRailPiece
		}
		workers = max(min(int64(stripes)-int64(peer.workers.Load()), total/minStripe), 1)
	}
	b.next, b.pieceSize = piece{bytes: total}, min((total-1)/workers+1, pieceLimit)
	peer.workers.Add(int32(workers))
	if workers == 1 {
		return b.work(ctx)
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var failed atomic.Bool
	work := func() {
		if err := b.work(ctx); err != nil {
			failed.Store(true)
			fail(err)
		}
	}
	var others sync.WaitGroup
	for range workers - 1 {
		others.Go(work)
	}
	work()
	if others.Wait(); failed.Load() {
		return context.Cause(ctx)
	}
	return nil
}

func (b *batch) work(ctx context.Context) error {
	defer b.remote.peer.workers.Add(-1)
	for p := b.take(); p.bytes > 0; p = b.take() {
		if err := b.onLane(ctx, p.bytes, true, func(l *lane) error { return b.move(l, p) }); err != nil {
			return err
		}
	}
	return nil
}

// take cuts off the next piece, which has no bytes if none are left.
func (b *batch) take() piece {
	b.mu.Lock()
	defer b.mu.Unlock()
	p, next := piece{first: b.next.first, skip: b.next.skip}, &b.next
	for ranges := 0; next.bytes > 0 && p.bytes < b.pieceSize && ranges < wire.MaxRanges; {
		rest := b.spans[next.first].Length - next.skip
		length := min(rest, b.pieceSize-p.bytes)
		p.bytes, next.bytes, next.skip = p.bytes+length, next.bytes-length, next.skip+length
		if length == rest {
			next.first, next.skip = next.first+1, 0
		}
		if length > 0 {
			ranges++
		}
	}
	return p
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

// move carries one piece: directly if both ends allow it, or else through the owner.
func (b *batch) move(l *lane, p piece) error {
	l.local, l.remote = p.ranges(b.spans, l.local[:0], l.remote[:0])
	features, _ := b.features(l.rail.path.transport)
	if direct := b.access == Read && features.DirectRead || b.access == Write && features.DirectWrite; direct && !b.attachment.mayHaveExpired() {
		handle, err := b.attachment.handle(l)
		if err != nil {
			return err
		}
		if handle != nil {
			if err := l.copyDirect(b.access, b.local.memory, handle); !errors.Is(err, transport.ErrNotDirect) {
				b.note(l, true)
				return err
			}
		}
	}
	b.note(l, false)
	if b.access == Write {
		return l.write(b.attachment, b.local.memory)
	}
	lent, err := l.read(b.attachment, b.local.memory)
	if lent {
		b.lent.Store(true)
	}
	return err
}
