package group

import (
	"context"
	"fmt"
	"slices"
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
	rank := e.place.Rank
	var apart []bool
	if rank != root {
		apart = overlapping(buffers) // or one would spoil what another has to pass on
	}
	l, err := e.layOut(buffers, apart, maxParcelled)
	if err != nil {
		return err
	}
	defer l.close()
	if rank == root {
		if err := l.stage(work); err != nil {
			return err
		}
	}
	if err := e.spread(work, l, root); err != nil || rank == root {
		return err
	}
	return l.deliver(ctx)
}

// spread copies the root's stores into those of every other rank.
func (e *epoch) spread(ctx context.Context, l *layout, root int) error {
	r, total := relay{epoch: e, layout: l}, l.size()
	step := pieceSize(total, e.place.Size)
	for i, s := range l.stores {
		r.cut(slot{i, 0}, s.size, step)
	}
	if r.wanted = len(r.pieces); e.place.Rank == root {
		r.own, r.ready = r.wanted, r.wanted
	}
	source, followers := route(e.place.Rank, e.place.Size, root, total)
	return r.run(ctx, source, followers)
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
