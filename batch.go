package headrace

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/internal/transport"
)

const (
	// maxRailPiece is below maxPiece, since a slow rail's last piece holds up the whole.
	maxRailPiece = 4 << 20
	// maxDevicePiece is above it, since a GPU copies maxPiece in the time of a few calls.
	maxDevicePiece = 256 << 20
)

// A batch is one attempt at a transfer. It cuts the spans into pieces, which its
// workers move on as many lanes, each over the best path that works just then.
type batch struct {
	*transfer
	attachment *attachment
	// givenUp holds the paths whose lanes kept breaking.
	givenUp [transportCount]atomic.Pointer[PathError]

	lent atomic.Bool

	mu     sync.Mutex
	result Result // so far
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

// maxNotifyPause is the longest wait before a full export is tried again.
const maxNotifyPause = 20 * time.Millisecond

func (b *batch) sendNotification(ctx context.Context) error {
	engine := b.remote.peer.engine
	for began := time.Now(); ; {
		err := b.offerNotification(ctx)
		if !errors.Is(err, errFull) {
			return err
		} else if time.Since(began) > engine.config.Timeout {
			return fmt.Errorf("%w: %w", engine.timeoutError(), err)
		}
		select {
		case <-time.After(min(time.Since(began), maxNotifyPause)):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (b *batch) offerNotification(ctx context.Context) error {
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
	stripes, pieceLimit := 1, int64(maxPiece)
	if total >= 2*minStripe {
		l, err := b.acquire(ctx, 0)
		if err != nil {
			return err
		}
		rails, shared := 0, l.rail.path.transport == SharedMemory
		stripes, rails = l.rail.path.shape()
		if l.giveBack(unused); rails > 1 {
			pieceLimit = maxRailPiece
		} else if shared && b.local.Location() == GPU && Location(b.attachment.Location) == GPU {
			pieceLimit = maxDevicePiece
		}
	}
	return b.remote.peer.workers.share(ctx, b.spans, total, stripes, pieceLimit, func(ctx context.Context, p piece) error {
		return b.onLane(ctx, p.bytes, true, func(l *lane) error { return b.move(l, p) })
	})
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
