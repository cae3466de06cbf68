package group

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace"
)

// The ring takes a step for each rank. The tree takes two for each of its levels, but
// sends the whole output several times at each. That pays for inputs up to maxTreeInput,
// and from minTreeSize ranks on.
const (
	maxTreeInput = 32 << 10
	minTreeSize  = 4
)

// AllGather gives every rank the inputs of all, in the order of their ranks. The inputs
// must have one size and label. The output is one buffer that holds them end to end, or
// one for each rank. The input may be this rank's own part of the output. What Broadcast
// says of failure holds for the output.
func (g *Group) AllGather(ctx context.Context, input Buffer, output ...Buffer) error {
	return g.collective(ctx, "all-gather", func(work context.Context, e *epoch) error {
		inPlace, err := e.checkGather(input, output)
		if err != nil {
			return e.refuse(work, err)
		}
		call := "gathers " + describe([]Buffer{input})
		if len(output) > 1 {
			call += " into a buffer for each rank"
		}
		if err := e.barrier(work, call); err != nil || input.size() == 0 {
			return err
		}
		if size, each := e.place.Size, input.size(); size >= minTreeSize && each <= min(maxTreeInput, maxParcel/int64(size)) {
			return e.gatherOverTree(ctx, work, input, output)
		}
		return e.gatherRoundRing(ctx, work, input, output, inPlace)
	})
}

func (e *epoch) checkGather(input Buffer, output []Buffer) (inPlace bool, _ error) {
	rank, size, each := e.place.Rank, e.place.Size, input.size()
	all := append([]Buffer{input}, output...)
	if err := e.group.checkBuffers(all); err != nil {
		return false, err
	}
	var ownPart uintptr
	switch {
	case len(output) == 1 && output[0].size() != each*int64(size):
		return false, invalidf("the output has %d bytes, where %d ranks with %d each need %d", output[0].size(), size, each, each*int64(size))
	case len(output) == 1:
		ownPart = output[0].address() + uintptr(each)*uintptr(rank)
	case len(output) != size || slices.ContainsFunc(output, func(b Buffer) bool { return b.size() != each }):
		return false, invalidf("the output must be one buffer, or %d of the input's %d bytes", size, each)
	default:
		ownPart = output[rank].address()
	}
	if inPlace = ownPart != 0 && ownPart == input.address(); inPlace {
		all = output
	}
	if slices.Contains(overlapping(all), true) {
		return false, invalidf("the buffers overlap; only the input may be this rank's own part of the output")
	}
	return inPlace, nil
}

// In gatherRoundRing each rank has its own part first, and then those of its
// predecessor, in the order in which that gets them.
func (e *epoch) gatherRoundRing(ctx, work context.Context, input Buffer, output []Buffer, inPlace bool) error {
	rank, size, each := e.place.Rank, e.place.Size, input.size()
	l, err := e.layOut(output, nil, maxParcelled)
	if err != nil {
		return err
	}
	defer l.close()
	partOf := func(rank int) slot {
		if len(output) == 1 {
			return slot{l.slots[0].store, l.slots[0].offset + int64(rank)*each}
		}
		return l.slots[rank]
	}
	r := relay{epoch: e, layout: l}
	for behind := range size {
		r.cut(partOf((rank+size-behind)%size), each, pieceSize(each, 1))
	}
	r.own = len(r.pieces) / size
	r.wanted = len(r.pieces) - r.own
	own := partOf(rank)
	if inPlace && own.store != parcelStore {
		r.ready = r.own
	}
	r.fill = func(ctx context.Context, p piece) error {
		span := headrace.Span{Local: p.offset, Remote: p.offset - own.offset, Length: p.length}
		return e.group.engine.Copy(ctx, l.stores[p.store].region, input.Region, []headrace.Span{span})
	}
	var followers []int
	if size > 1 {
		followers = []int{(rank + 1) % size}
	}
	if err := r.run(work, (rank+size-1)%size, followers); err != nil {
		return err
	}
	return l.deliver(ctx)
}

// gatherOverTree collects the parts at rank 0, and spreads them from there. They lie in
// each rank's parcel in the order of the ranks.
func (e *epoch) gatherOverTree(ctx, work context.Context, input Buffer, output []Buffer) error {
	rank, size, each := e.place.Rank, e.place.Size, input.size()
	l, err := e.layOut(output, nil, maxParcel)
	if err != nil {
		return err
	}
	defer l.close()
	if err := l.engine.Copy(work, e.parcel.region, input.Region, []headrace.Span{{Local: int64(rank) * each, Length: each}}); err != nil {
		return err
	}
	readers, reading := errgroup.WithContext(work)
	for _, child := range childrenOf(rank, size) {
		readers.Go(func() error { return e.link(child).collect(reading, subtreeSpans(child, size, each)) })
	}
	if err := readers.Wait(); err != nil {
		return err
	}
	if rank > 0 {
		if err := e.link(parentOf(rank)).send(work, message{Offer: &offer{Tokens: []string{e.parcel.export.Token()}}}); err != nil {
			return err
		}
	}
	if err := e.spread(work, l, 0); err != nil {
		return err
	}
	return l.deliver(ctx)
}

// collect reads spans of the other rank's parcel into this one's, once it has offered them.
func (l *link) collect(ctx context.Context, spans []headrace.Span) error {
	o, err := l.receiveOffer(ctx, 1)
	if err != nil {
		return err
	}
	remote, err := l.attachParcel(ctx, o.Tokens[parcelStore])
	if err == nil {
		err = l.read(ctx, remote, l.epoch.parcel.region, spans)
	}
	return l.explain(ctx, err)
}

// subtreeSpans has a span for each level from top down, where ranks are consecutive.
func subtreeSpans(top, size int, each int64) (spans []headrace.Span) {
	for first, count := top, 1; first < size; first, count = fanOut*first+1, fanOut*count {
		at := int64(first) * each
		spans = append(spans, headrace.Span{Local: at, Remote: at, Length: int64(min(count, size-first)) * each})
	}
	return spans
}
