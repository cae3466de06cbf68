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
	// maxPiece keeps a lane's turn short, so that transfers share lanes fairly.
	maxPiece = 16 << 20
	// laneTries is how many lanes a piece is given, if they break under it.
	laneTries = 3
)

// minStripe is the least that pays for a second lane. A NIC needs no second
// thread to fill its link, so RDMA's is only for owner-driven copies.
var minStripe = [transportCount]int64{SharedMemory: 1 << 20, RDMA: 4 << 20, TCP: 1 << 20}

// A batch is one attempt at a transfer over one path. It cuts the spans into
// pieces, which its workers move on as many lanes.
type batch struct {
	*transfer
	attachment *attachment
	path       *path
	features   Features

	lent, ownerDriven atomic.Bool

	mu        sync.Mutex
	next      piece // its bytes are all that are left
	pieceSize int64
}

// A piece is a run of bytes through the spans, from skip bytes into the first.
type piece struct {
	first       int
	skip, bytes int64
}

func (b *batch) run(ctx context.Context, total int64) error {
	if b.access == Write {
		if err := b.remote.peer.settleWrites(ctx); err != nil {
			return err
		}
	}
	if err := b.stripe(ctx, total); err != nil {
		return err
	}
	if b.notify {
		return b.sendNotification(ctx)
	}
	if b.lent.Load() && !b.callerChecks || total == 0 || b.attachment.mayHaveExpired() {
		return b.confirm(ctx)
	}
	return nil
}

func (b *batch) sendNotification(ctx context.Context) error {
	notifying := b.remote.peer.notifying.enter(nil)
	if notifying == nil {
		return fmt.Errorf("%w: it is closing the connection", ErrPeerLost)
	}
	defer notifying.leave()
	// A second try could deliver it twice.
	return b.onLane(ctx, 1, func(l *lane) error { return l.notify(b.attachment, b.message) })
}

// confirm checks that the grant outlived the transfer. Bytes that went by
// reference were read when they arrived, not when the owner checked.
func (b *batch) confirm(ctx context.Context) error {
	return b.onLane(ctx, laneTries, func(l *lane) error { return l.check(b.attachment) })
}

// stripe moves all the pieces, with one worker for each core that other
// transfers on the path leave idle.
func (b *batch) stripe(ctx context.Context, total int64) error {
	if total == 0 {
		b.ownerDriven.Store(true)
		return nil
	}
	idle := int64(b.path.stripes) - int64(b.path.workers.Load())
	workers := max(min(idle, total/minStripe[b.path.transport]), 1)
	b.next, b.pieceSize = piece{bytes: total}, min((total-1)/workers+1, maxPiece)
	b.path.workers.Add(int32(workers))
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
	defer b.path.workers.Add(-1)
	for p := b.take(); p.bytes > 0; p = b.take() {
		if err := b.onLane(ctx, laneTries, func(l *lane) error { return b.move(l, p) }); err != nil {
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
	direct := b.features.DirectRead
	if b.access == Write {
		direct = b.features.DirectWrite
	}
	if direct && !b.attachment.mayHaveExpired() {
		handle, err := b.attachment.handle(b.path.transport, l)
		if err != nil {
			return err
		}
		if handle != nil {
			if err := l.copyDirect(b.access, b.local.memory, handle); !errors.Is(err, transport.ErrNotDirect) {
				return err
			}
		}
	}
	b.ownerDriven.Store(true)
	if b.access == Write {
		return l.write(b.attachment, b.local.memory)
	}
	lent, err := l.read(b.attachment, b.local.memory)
	if lent {
		b.lent.Store(true)
	}
	return err
}

// onLane runs exchange on a lane of the path, and on another if that one breaks.
// An owner breaks the lanes that are using an export when it closes it, and the
// next lane's answer then says so.
func (b *batch) onLane(ctx context.Context, tries int, exchange func(*lane) error) error {
	peer := b.remote.peer
	for {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		l, err := b.path.acquire(ctx)
		if err != nil {
			return err
		}
		err = l.use(ctx, exchange)
		broke := err != nil && !l.inStep
		if broke && b.access == Write {
			peer.engine.unsettled.add(peer.ID(), l.id)
		}
		b.path.release(l)
		if !broke || ctx.Err() != nil || peer.Err() != nil || errors.Is(err, ErrTimeout) || errors.Is(err, transport.ErrRevoked) {
			return err
		}
		if b.access == Write {
			if err := peer.settleWrites(ctx); err != nil {
				return err
			}
		}
		if tries--; tries == 0 {
			return b.blame(ctx, err)
		}
	}
}

// blame finds out whether a lane broke because the peer or the export is gone.
func (b *batch) blame(ctx context.Context, broken error) error {
	if _, err := b.remote.peer.describe(ctx, b.attachment.id); err != nil {
		return err
	}
	return fmt.Errorf("the %v lane broke: %w", b.path.transport, broken)
}
