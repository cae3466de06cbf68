package group

import (
	"context"
	"fmt"
	"slices"

	"github.com/headrace/headrace"
)

// Broadcast copies the root's buffers into those of every other rank, which must have
// the same sizes and labels in the same order. Give it all the tensors of a model at
// once. Buffers that are the same memory at every rank travel once.
//
// A rank's buffers are written only by that rank itself, so however the call returns,
// nothing touches them afterwards. After ErrMismatch or ErrInvalid they are unchanged,
// and the group goes on. After any other error they are undefined, but for the root's.
func (g *Group) Broadcast(ctx context.Context, root int, buffers ...Buffer) error {
	return g.collective(ctx, "broadcast", func(work context.Context, e *epoch) error {
		if err := checkRank(root, e.place.Size); err != nil {
			return e.refuse(work, err)
		}
		if err := g.checkBuffers(buffers); err != nil {
			return e.refuse(work, err)
		}
		distinct, ties := untie(buffers)
		shared, err := e.agree(work, vote{Call: fmt.Sprintf("broadcasts %s from rank %d", describe(buffers), root)}, ties)
		if err != nil || e.place.Size == 1 {
			return err
		}
		if shared != "" {
			return e.broadcast(ctx, work, root, distinct)
		}
		return e.broadcast(ctx, work, root, buffers)
	})
}

func (e *epoch) broadcast(ctx, work context.Context, root int, buffers []Buffer) error {
	rank, size := e.place.Rank, e.place.Size
	var apart []bool
	if rank != root {
		apart = overlapping(buffers) // or one would spoil what another has to pass on
	}
	l, err := e.layOut(buffers, apart)
	if err != nil {
		return err
	}
	defer l.close()

	r, total := relay{epoch: e, layout: l}, l.size()
	step := pieceSize(total, size)
	for i, s := range l.stores {
		r.cut(slot{i, 0}, s.size, step)
	}
	r.wanted = len(r.pieces)
	source, followers := route(rank, size, root, total)
	if rank == root {
		if err := l.stage(work); err != nil {
			return err
		}
		r.own, r.ready = len(r.pieces), len(r.pieces)
	}
	if err := r.run(work, source, followers); err != nil || rank == root {
		return err
	}
	return l.deliver(ctx)
}

// route returns whom a rank reads a broadcast from, which is itself for the root, and
// who reads from it. Along a chain each rank sends the bytes once, but the first piece
// takes a step for each rank. So little data goes along the tree.
func route(rank, size, root int, total int64) (source int, followers []int) {
	if (fanOut-1)*total > int64(size)*minPiece {
		if next := (rank + 1) % size; next != root {
			followers = []int{next}
		}
		if rank == root {
			return rank, followers
		}
		return (rank + size - 1) % size, followers
	}
	source = rank
	if rank != root {
		for source = root; source > rank && parentOf(source) != rank; {
			source = parentOf(source)
		}
		if source < rank { // the root is not below this rank
			source = parentOf(rank)
		}
	}
	return source, slices.DeleteFunc(neighboursOf(rank, size), func(neighbour int) bool { return neighbour == source })
}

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
		return e.allGather(ctx, work, input, output, inPlace)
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

// allGather passes the parts round the ring: each rank has its own first, and then
// those of its predecessor, in the order in which that gets them.
func (e *epoch) allGather(ctx, work context.Context, input Buffer, output []Buffer, inPlace bool) error {
	rank, size, each := e.place.Rank, e.place.Size, input.size()
	l, err := e.layOut(output, nil)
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
