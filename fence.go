package headrace

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/internal/wire"
)

// A write that was given up may still lie in a socket or a NIC, and land later.
// So its lane is unsettled until the owner has confirmed that it is dead, and
// until then no other write goes to that engine, over any connection.

const (
	// settleWait is how long a failed write waits for that confirmation before it
	// returns all the same.
	settleWait = 500 * time.Millisecond
	// maxUnsettled bounds the list, which keeps the lanes of engines that died.
	maxUnsettled = 1 << 16
	// fenceBatch lanes fit in one call.
	fenceBatch = 512
)

type unsettledWrites struct {
	count atomic.Int32 // spares each write the lock
	mu    sync.Mutex
	lanes []unsettledLane // oldest first
}

type unsettledLane struct {
	engine string
	lane   wire.ID
}

func (u *unsettledWrites) add(engine string, lane wire.ID) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.lanes = append(u.lanes[max(len(u.lanes)-maxUnsettled, 0):], unsettledLane{engine, lane})
	u.count.Store(int32(len(u.lanes)))
}

func (u *unsettledWrites) of(engine string) (lanes []wire.ID) {
	if u.count.Load() == 0 {
		return nil
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, l := range u.lanes {
		if l.engine == engine {
			lanes = append(lanes, l.lane)
		}
	}
	return lanes
}

func (u *unsettledWrites) remove(lanes []wire.ID) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.lanes = slices.DeleteFunc(u.lanes, func(l unsettledLane) bool { return slices.Contains(lanes, l.lane) })
	u.count.Store(int32(len(u.lanes)))
}

// settleWrites returns once no write that this engine gave up can land at the peer.
func (p *Peer) settleWrites(ctx context.Context) error {
	for lanes := range slices.Chunk(p.engine.unsettled.of(p.ID()), fenceBatch) {
		if _, err := p.ask(ctx, wire.Call{Fence: lanes}); err != nil {
			return err
		}
		p.engine.unsettled.remove(lanes)
	}
	return nil
}

// killLanes is the owner's half of settleWrites.
func (e *Engine) killLanes(ctx context.Context, lanes []wire.ID) error {
	for _, id := range lanes {
		if s, ok := e.served.get(id); ok {
			s.abort()
			select {
			case <-s.dead:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	}
	return nil
}
