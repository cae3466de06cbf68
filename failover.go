package headrace

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/wire"
)

// laneTries is how many lanes of each rail may break under one request before
// its batch gives up the path.
const laneTries = 3

func (b *batch) features(t Transport) (_ Features, supported bool) {
	features, supported := table[pair{t, b.local.Location(), Location(b.attachment.Location)}]
	return features, supported
}

// acquire returns a lane of the best path that the transfer allows and that works.
func (b *batch) acquire(ctx context.Context, bytes int64) (*lane, error) {
	paths, candidates := &b.remote.peer.paths, b.via.candidates()
	var history wire.History
	var failed *PathError
	for i, t := range candidates {
		if _, supported := b.features(t); !supported {
			continue
		}
		if failed != nil {
			if paths[failed.Transport].logFallback(failed); !failed.Absent {
				history = wire.Fallback
			}
		}
		if failed = b.givenUp[t].Load(); failed != nil {
			continue
		}
		l, err := paths[t].acquire(ctx, claim{bytes: bytes, patient: i == len(candidates)-1})
		if err == nil {
			l.history = history
			return l, nil
		}
		if failed, _ = errors.AsType[*PathError](err); failed == nil {
			return nil, err
		}
	}
	return nil, failed
}

// onLane runs exchange on a lane and, with retry, on another if that one breaks.
// An owner breaks the lanes that are using an export when it closes it, and the
// next lane's answer then says so.
func (b *batch) onLane(ctx context.Context, bytes int64, retry bool, exchange func(*lane) error) error {
	peer := b.remote.peer
	var breaks [transportCount]int
	for history := wire.History(0); ; history = wire.Retry {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		l, err := b.acquire(ctx, bytes)
		if err != nil {
			return err
		}
		l.history |= history
		path := l.rail.path
		broke, err := b.try(ctx, l, exchange)
		if !broke {
			return err
		}
		peer.log(slog.LevelDebug, "a lane broke", "transport", path.transport, "error", err)
		if b.access == Write { // or the retry could be overtaken by what it replaces
			if err := peer.settleWrites(ctx); err != nil {
				return err
			}
		}
		breaks[path.transport]++
		if _, rails := path.shape(); retry && breaks[path.transport] < laneTries*rails {
			continue
		}
		// The fault may be the peer's or the export's, and no other path would help.
		if _, err := peer.describe(ctx, b.attachment.id); err != nil {
			return err
		}
		if !retry {
			return fmt.Errorf("the %v lane broke: %w", path.transport, err)
		}
		b.givenUp[path.transport].Store(&PathError{Transport: path.transport, Err: fmt.Errorf("its lanes keep breaking: %w", err)})
	}
}

// try runs exchange and gives the lane back. broke means that another lane might succeed.
func (b *batch) try(ctx context.Context, l *lane, exchange func(*lane) error) (broke bool, _ error) {
	peer := b.remote.peer
	err := l.use(ctx, b.attachment, exchange)
	if l.loan.bytes > 0 {
		l.meter.count(b.access, l.history, l.loan.bytes, l.loan.began, err)
	}
	if err == nil {
		l.giveBack(carried)
		return false, nil
	}
	if !l.inStep && b.access == Write {
		peer.engine.unsettled.add(peer.ID(), l.id)
	}
	if l.inStep || ctx.Err() != nil || peer.Err() != nil || errors.Is(err, transport.ErrRevoked) {
		l.giveBack(unused)
		return false, err
	}
	l.giveBack(broken)
	return !errors.Is(err, ErrTimeout), err
}
