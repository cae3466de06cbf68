package live

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/headrace/headrace/safetensors"
)

// Merge makes one listing of each rank's own. Shards that have the same box are
// copies, and the others must make up their tensor exactly. Of metadata, the
// lowest rank with a key wins.
func Merge(shares []*Listing, addresses []string) (*Listing, error) {
	all := &Listing{ID: rand.Text(), Metadata: map[string]string{}}
	if len(shares) > 1 {
		all.Ranks = addresses
	}
	for _, share := range slices.Backward(shares) {
		maps.Copy(all.Metadata, share.Metadata)
	}
	type entry struct{ index, rank int }
	byName := map[string]entry{}
	for rank, share := range shares {
		base := int32(len(all.Exports))
		for _, x := range share.Exports {
			all.Exports = append(all.Exports, Export{int32(rank), x.Token})
		}
		for _, t := range share.Tensors {
			first, ok := byName[t.Name]
			if !ok {
				first = entry{len(all.Tensors), rank}
				byName[t.Name], all.Tensors = first, append(all.Tensors, Tensor{Tensor: t.Tensor})
			}
			merged := &all.Tensors[first.index]
			if merged.DType != t.DType || !slices.Equal(merged.Shape, t.Shape) {
				return nil, fmt.Errorf("%w: tensor %q is %s %v at rank %d and %s %v at rank %d",
					ErrShards, t.Name, merged.DType, merged.Shape, first.rank, t.DType, t.Shape, rank)
			}
			for _, s := range t.Shards {
				for _, p := range s.Copies {
					merged.Shards = append(merged.Shards, Shard{s.Box, []Place{{base + p.Export, p.Offset}}})
				}
			}
		}
	}
	for i := range all.Tensors {
		if err := all.fit(&all.Tensors[i]); err != nil {
			return nil, fmt.Errorf("%w: %w", ErrShards, err)
		}
	}
	return all, all.CheckLimits()
}

// fit joins the copies among t's shards, and checks that each element is in one of the rest.
func (l *Listing) fit(t *Tensor) error {
	if slices.Contains(t.Shape, 0) || len(t.Shards) == 1 && t.Shards[0].Box == nil {
		return nil
	}
	whole := t.Whole()
	for i := range t.Shards {
		t.Shards[i].Box = cmp.Or(t.Shards[i].Box, whole)
	}
	order := func(a, b Shard) int {
		return cmp.Or(slices.Compare(a.Box.Start, b.Box.Start), slices.Compare(a.Box.Shape, b.Box.Shape))
	}
	slices.SortStableFunc(t.Shards, order)
	var distinct []Shard
	for _, s := range t.Shards {
		if last := len(distinct) - 1; last >= 0 && order(distinct[last], s) == 0 {
			distinct[last].Copies = append(distinct[last].Copies, s.Copies...)
		} else {
			distinct = append(distinct, s)
		}
	}
	t.Shards = distinct
	cell := t.Whole()
	switch covering, ok := sweep(t.Shape, slices.Clone(distinct), cell, 0); {
	case ok:
		return nil
	case len(covering) > 0:
		return fmt.Errorf("tensor %q has the shard %v at %s, which overlaps %v at %s",
			t.Name, covering[0].Box, l.holders(covering[:1]), covering[1].Box, l.holders(covering[1:2]))
	}
	return fmt.Errorf("no rank has %v of tensor %q of shape %v, which has shards at %s", cell, t.Name, t.Shape, l.holders(distinct))
}

// sweep cuts cell along dim and those after it wherever one of shards, which span
// it in the dimensions before, starts or ends. It stops with cell at the first
// part that is not in exactly one shard, and returns those that it is in.
func sweep(shape []int64, shards []Shard, cell *safetensors.Box, dim int) (covering []Shard, ok bool) {
	if len(shards) == 0 || dim == len(shape) {
		return shards, len(shards) == 1
	}
	end := func(s Shard) int64 { return s.Box.Start[dim] + s.Box.Shape[dim] }
	slices.SortStableFunc(shards, func(a, b Shard) int { return cmp.Compare(a.Box.Start[dim], b.Box.Start[dim]) })
	var active []Shard
	for at := int64(0); at < shape[dim]; at += cell.Shape[dim] {
		active = slices.DeleteFunc(active, func(s Shard) bool { return end(s) == at })
		for ; len(shards) > 0 && shards[0].Box.Start[dim] == at; shards = shards[1:] {
			active = append(active, shards[0])
		}
		stop := shape[dim]
		if len(shards) > 0 {
			stop = shards[0].Box.Start[dim]
		}
		for _, s := range active {
			stop = min(stop, end(s))
		}
		cell.Start[dim], cell.Shape[dim] = at, stop-at
		if covering, ok := sweep(shape, active, cell, dim+1); !ok {
			return covering, false
		}
	}
	cell.Start[dim], cell.Shape[dim] = 0, shape[dim]
	return nil, true
}

func (l *Listing) holders(shards []Shard) string {
	var ranks []int
	for _, s := range shards {
		for _, p := range s.Copies {
			ranks = append(ranks, int(l.Exports[p.Export].Rank))
		}
	}
	slices.Sort(ranks)
	return NameRanks(slices.Compact(ranks))
}

// NameRanks returns "rank 2", or "ranks 0, 1, 5" with no more than fit a message.
func NameRanks(ranks []int) string {
	const most = 16
	var names []string
	for _, rank := range ranks[:min(len(ranks), most)] {
		names = append(names, strconv.Itoa(rank))
	}
	switch list := strings.Join(names, ", "); {
	case len(ranks) == 0:
		return "no rank"
	case len(ranks) == 1:
		return "rank " + list
	case len(ranks) > most:
		return fmt.Sprintf("ranks %s and %d more", list, len(ranks)-most)
	default:
		return "ranks " + list
	}
}
