package dispatch

import (
	"cmp"
	"context"
	"sync"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/live"
)

// A demand is the bytes that one read asks of each rank so far.
type demand struct {
	*contents
	bytes []int64 // empty unless there are several ranks
}

func newDemand(all *contents) demand {
	if all.listing == nil {
		return demand{}
	}
	return demand{all, make([]int64, len(all.listing.Ranks))}
}

// choose takes the copy of the rank that has least to give. The same reads make
// the same choices, so that their attachments serve again.
func (d demand) choose(copies []live.Place, size int64) live.Place {
	if len(d.bytes) == 0 {
		return copies[0]
	}
	rank := func(p live.Place) int32 { return d.listing.Exports[p.Export].Rank }
	best := copies[d.favourite%len(copies)]
	for i := range copies {
		if next := copies[(d.favourite+i)%len(copies)]; d.bytes[rank(next)] < d.bytes[rank(best)] {
			best = next
		}
	}
	d.bytes[rank(best)] += size
	return best
}

// A rankPeer is connected on first use, and again if it was lost.
type rankPeer struct {
	sync.Mutex
	peer *headrace.Peer
}

func (r *rankPeer) close() {
	if r.peer != nil {
		_ = r.peer.Close()
	}
}

func (s *subscription) reach(ctx context.Context, rank int32) (_ *headrace.Peer, err error) {
	if rank == 0 {
		return s.peer, nil
	}
	address := s.listing.Ranks[rank]
	r := s.ranks[address]
	r.Lock()
	defer r.Unlock()
	if r.peer == nil || r.peer.Err() != nil {
		r.close()
		r.peer, err = s.engine.Connect(ctx, address)
	}
	return r.peer, err
}

// keepRanks closes the connections to all others.
func (s *subscription) keepRanks(addresses []string) {
	kept := make(map[string]*rankPeer, len(addresses))
	for _, address := range addresses {
		kept[address] = cmp.Or(s.ranks[address], new(rankPeer))
	}
	for address, r := range s.ranks {
		if kept[address] != r {
			r.close()
		}
	}
	s.ranks = kept
}
