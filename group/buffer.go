package group

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"unsafe"

	"github.com/headrace/headrace"
)

// MaxBuffers is the most that one collective takes.
const MaxBuffers = 1 << 18

// A Buffer is memory that a collective reads or fills.
type Buffer struct {
	// Region belongs to the group's engine. It is nil for no bytes. Each rank may have
	// it in host or GPU memory, whatever the others do.
	Region *headrace.Region
	// Label, such as a tensor's name, type and shape, must be the same at every rank.
	Label string
}

func (b Buffer) size() int64 {
	if b.Region == nil {
		return 0
	}
	return b.Region.Size()
}

// address is 0 for no bytes and for files. Host and GPU memory share one address space.
func (b Buffer) address() uintptr {
	if b.size() == 0 {
		return 0
	}
	return cmp.Or(b.Region.GPUPointer(), uintptr(unsafe.Pointer(unsafe.SliceData(b.Region.Bytes()))))
}

func (g *Group) checkBuffers(buffers []Buffer) error {
	if len(buffers) > MaxBuffers {
		return invalidf("%d buffers are over the limit of %d", len(buffers), MaxBuffers)
	}
	for _, b := range buffers {
		if b.Region != nil {
			if err := g.checkRegion(b.Region); err != nil {
				return err
			}
		}
	}
	return nil
}

func (g *Group) checkRegion(r *headrace.Region) error {
	// An empty copy makes just these checks.
	if g.engine.Copy(context.Background(), r, r, nil) != nil {
		return invalidf("a region must be open, and belong to the group's engine")
	}
	return nil
}

// describe gives the same text only for the same sizes and labels.
func describe(buffers []Buffer) string {
	if len(buffers) == 1 {
		switch b := buffers[0]; {
		case b.Label == "":
			return fmt.Sprintf("%d bytes", b.size())
		case len(b.Label) < maxText/4 && printable(b.Label) == b.Label:
			return fmt.Sprintf("%d bytes (%s)", b.size(), b.Label)
		}
	}
	var total int64
	digest := sha256.New()
	for _, b := range buffers {
		total += b.size()
		fmt.Fprintf(digest, "%d %d %s", b.size(), len(b.Label), b.Label)
	}
	return fmt.Sprintf("%d bytes in %d buffers (whose sizes and labels hash to %x)", total, len(buffers), digest.Sum(nil)[:8])
}

// untie drops the buffers that are the very memory of an earlier one. ties says which,
// and is empty if there are none.
func untie(buffers []Buffer) (distinct []Buffer, ties string) {
	type extent struct {
		address uintptr
		size    int64
	}
	first := make(map[extent]int, len(buffers))
	var pairs []byte
	for i, b := range buffers {
		at := extent{b.address(), b.size()}
		if earlier, tied := first[at]; tied && at.address != 0 {
			pairs = binary.AppendUvarint(binary.AppendUvarint(pairs, uint64(i)), uint64(earlier))
		} else {
			first[at], distinct = i, append(distinct, b)
		}
	}
	if pairs == nil {
		return buffers, ""
	}
	return distinct, fmt.Sprintf("%x", sha256.Sum256(pairs))
}

// overlapping marks enough buffers that the rest share no byte.
func overlapping(buffers []Buffer) []bool {
	var order []int
	for i, b := range buffers {
		if b.address() != 0 {
			order = append(order, i)
		}
	}
	slices.SortFunc(order, func(a, b int) int {
		return cmp.Or(cmp.Compare(buffers[a].address(), buffers[b].address()), cmp.Compare(buffers[b].size(), buffers[a].size()))
	})
	marked := make([]bool, len(buffers))
	var end uintptr
	for _, i := range order {
		if marked[i] = buffers[i].address() < end; !marked[i] {
			end = buffers[i].address() + uintptr(buffers[i].size())
		}
	}
	return marked
}
