package group

import (
	"context"
	"math/bits"

	"github.com/headrace/headrace"
)

const (
	// Up to maxParcelled bytes, two copies cost less than exporting a buffer and attaching to it.
	maxParcelled = 256 << 10
	minParcel    = 64 << 10
	maxParcel    = 64 << 20
	// parcelStore is the parcel's index among the stores.
	parcelStore = 0
)

// A parcel holds the small buffers of a collective end to end. It stays exported
// through the epoch, so its readers attach once.
type parcel struct {
	region *headrace.Region
	export *headrace.Export
}

func (p *parcel) grow(engine *headrace.Engine, size int64) error {
	if p.region != nil && p.region.Size() >= size {
		return nil
	}
	p.close()
	region, err := engine.Alloc(1 << bits.Len64(uint64(max(size, minParcel)-1)))
	if err != nil {
		return err
	}
	p.region = region
	p.export, err = region.Export(headrace.ExportConfig{Rights: headrace.Read})
	return err
}

func (p *parcel) close() {
	if p.region != nil {
		_ = p.region.Close()
	}
	*p = parcel{}
}

// A layout says where a collective keeps each buffer's bytes while they travel. It
// follows from their sizes alone, so a slot means the same at every rank.
type layout struct {
	engine  *headrace.Engine
	buffers []Buffer
	slots   []slot // of each buffer
	stores  []store
	spares  []*headrace.Region
}

// A store is the parcel, a buffer's own region, or a spare that stands in for that.
type store struct {
	region *headrace.Region
	size   int64
}

type slot struct {
	store  int
	offset int64
}

// layOut parcels the buffers of up to small bytes, and gives a spare to each other that apart marks.
func (e *epoch) layOut(buffers []Buffer, apart []bool, small int64) (_ *layout, err error) {
	l := &layout{engine: e.group.engine, buffers: buffers, slots: make([]slot, len(buffers)), stores: make([]store, 1)}
	var parcelled int64
	for i, b := range buffers {
		if b.size() <= small && parcelled+b.size() <= maxParcel {
			l.slots[i] = slot{parcelStore, parcelled}
			parcelled += b.size()
			continue
		}
		region := b.Region
		if apart != nil && apart[i] {
			if region, err = l.engine.Alloc(b.size()); err != nil {
				l.close()
				return nil, err
			}
			l.spares = append(l.spares, region)
		}
		l.slots[i] = slot{len(l.stores), 0}
		l.stores = append(l.stores, store{region, b.size()})
	}
	if err := e.parcel.grow(l.engine, parcelled); err != nil {
		l.close()
		return nil, err
	}
	l.stores[parcelStore] = store{e.parcel.region, parcelled}
	return l, nil
}

func (l *layout) size() (total int64) {
	for _, s := range l.stores {
		total += s.size
	}
	return total
}

// stage copies the buffers into their slots, and deliver copies them out.
func (l *layout) stage(ctx context.Context) error {
	return l.eachStaged(func(b, store *headrace.Region, offset int64) error {
		return l.engine.Copy(ctx, store, b, []headrace.Span{{Local: offset, Length: b.Size()}})
	})
}

func (l *layout) deliver(ctx context.Context) error {
	return l.eachStaged(func(b, store *headrace.Region, offset int64) error {
		return l.engine.Copy(ctx, b, store, []headrace.Span{{Remote: offset, Length: b.Size()}})
	})
}

func (l *layout) eachStaged(move func(b, store *headrace.Region, offset int64) error) error {
	for i, b := range l.buffers {
		if at := l.slots[i]; b.size() > 0 && l.stores[at.store].region != b.Region {
			if err := move(b.Region, l.stores[at.store].region, at.offset); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *layout) close() {
	for _, spare := range l.spares {
		_ = spare.Close()
	}
}
