package shm

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/transport/cudaipc"
	"github.com/headrace/headrace/internal/wire"
)

// grantSlots bounds the exports that are read directly at one time. The table
// is sparse, and exports past it are served by their owner.
const grantSlots = 1 << 20

// A grantTable lets a reader check a grant without asking the owner. A slot
// holds its grant's serial number while the grant stands.
type grantTable struct {
	sync.Mutex
	words  *memory.Region
	used   int64
	free   []int64
	serial uint64
}

type grant struct {
	table  *grantTable
	slot   int64
	serial uint64
}

func (t *grantTable) add() (_ io.Closer, err error) {
	t.Lock()
	defer t.Unlock()
	if t.words == nil {
		if t.words, err = memory.Alloc(grantSlots * wordSize); err != nil {
			return nil, err
		}
	}
	g := &grant{table: t, slot: t.used, serial: t.serial + 1}
	switch last := len(t.free) - 1; {
	case last >= 0:
		g.slot, t.free = t.free[last], t.free[:last]
	case t.used < grantSlots:
		t.used++
	default:
		return nil, errors.New("the grant table is full")
	}
	t.serial++
	word(t.words.Bytes(), g.slot).Store(g.serial)
	return g, nil
}

func (g *grant) Close() error {
	g.table.Lock()
	defer g.table.Unlock()
	// Swap, unlike Store, also keeps the owner's later writes from passing it.
	word(g.table.words.Bytes(), g.slot).Swap(0)
	g.table.free = append(g.table.free, g.slot)
	return nil
}

func (t *grantTable) close() error {
	if t.words == nil {
		return nil
	}
	return t.words.Close()
}

// An offer comes with the grant table's descriptor, and for frameMapped and frameGPU
// the memory's. frameSlot declines.
type offer struct {
	Kind   frameKind `json:"kind"`
	Base   int64     `json:"base"`
	Slot   int64     `json:"slot"`
	Serial uint64    `json:"serial"`

	GPU cudaipc.Reference `json:"gpu,omitzero"`
}

func (l *lane) Offer(view *memory.Region, access transport.Access) error {
	declined := offer{Kind: frameSlot}
	kind, base, fds := l.locate(view)
	var reference cudaipc.Reference
	if view.IsGPU() && access&transport.Read != 0 {
		if lent, fd, ok := l.transport.lender.Lend(view); ok {
			kind, reference, fds = frameGPU, lent, []int{fd}
		}
	}
	if kind == frameSlot || access&transport.Read == 0 {
		return wire.WriteMessage(l.pipe, declined)
	}
	registration, err := view.Registration(l.transport, l.transport.grants.add)
	if err != nil {
		return wire.WriteMessage(l.pipe, declined)
	}
	g := registration.(*grant)
	if err := wire.WriteMessage(l.pipe, offer{kind, base, g.slot, g.serial, reference}); err != nil {
		return err
	}
	table, _, _ := g.table.words.Backing()
	return l.flushWith(append([]int{table}, fds...)...)
}

type handle struct {
	source
	gpu    *cudaipc.Source // in its place, for GPU memory
	table  *mapping
	slot   *atomic.Uint64
	serial uint64
}

func (h *handle) Close() error {
	h.mapping.release()
	h.table.release()
	return nil
}

func (l *lane) Import() (_ transport.Handle, err error) {
	var o offer
	if err := wire.ReadMessage(l.pipe, &o); err != nil {
		return nil, err
	}
	if o.Kind == frameSlot {
		return nil, transport.ErrNotDirect
	}
	h := &handle{source: source{base: o.Base}, serial: o.Serial}
	h.table, err = l.transport.mappings.open(l.conn)
	if err == nil && o.Kind == frameMapped {
		h.mapping, err = l.transport.mappings.open(l.conn)
	}
	if err == nil && o.Kind == frameGPU {
		h.gpu, err = l.borrow(o.GPU)
	}
	if err == nil && (o.Base < 0 || o.Slot < 0 || o.Slot >= int64(len(h.table.bytes)/wordSize)) {
		err = errors.New("malformed offer")
	}
	if err != nil {
		_ = h.Close()
		return nil, err
	}
	h.slot = word(h.table.bytes, o.Slot)
	return h, nil
}

func (l *lane) Copy(access transport.Access, region *memory.Region, local []memory.Range, from transport.Handle, remote []memory.Range) error {
	if access != transport.Read || region.IsFiles() {
		return transport.ErrNotDirect
	}
	h := from.(*handle)
	if h.slot.Load() != h.serial {
		return transport.ErrRevoked
	}
	l.dst.Start(region, local)
	defer l.dst.Finish() //nolint:errcheck // for a fault in the caller's memory; otherwise it is called below
	var err error
	if h.gpu != nil {
		err = l.copyFromGPU(h.gpu, remote, &l.dst)
	} else {
		err = l.copyFrom(h.source, remote, &l.dst)
	}
	if l.dst.Finish() != nil && err == nil {
		err = transport.ErrNotDirect // the owner-driven way meets it too, and can report it
	}
	if h.slot.Load() != h.serial {
		return transport.ErrRevoked
	}
	return err
}
