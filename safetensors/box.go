package safetensors

import (
	"fmt"
	"iter"
	"slices"
	"strings"
)

// A Box is Shape indices from Start on, in each dimension of a tensor. Its bytes
// lie end to end in row-major order. A nil *Box is the whole tensor.
type Box struct{ Start, Shape []int64 }

// String returns the box as NumPy would index it: [0:4, 8:16].
func (b Box) String() string {
	ranges := make([]string, min(len(b.Start), len(b.Shape)))
	for d := range ranges {
		ranges[d] = fmt.Sprintf("%d:%d", b.Start[d], b.Start[d]+b.Shape[d])
	}
	return "[" + strings.Join(ranges, ", ") + "]"
}

// Whole returns the box that holds all of t.
func (t Tensor) Whole() *Box { return &Box{make([]int64, len(t.Shape)), slices.Clone(t.Shape)} }

// Box returns the box that s selects, which is nil if s is.
func (t Tensor) Box(s *Slice) (*Box, error) {
	switch {
	case s == nil:
		return nil, nil //nolint:nilnil // nil is the whole tensor
	case s.Dim < 0 || s.Dim >= len(t.Shape):
		return nil, fmt.Errorf("tensor %q of shape %v has no dimension %d", t.Name, t.Shape, s.Dim)
	case s.Start < 0 || s.Start > s.Stop || s.Stop > t.Shape[s.Dim]:
		return nil, fmt.Errorf("%d:%d is not within dimension %d of tensor %q of shape %v", s.Start, s.Stop, s.Dim, t.Name, t.Shape)
	}
	b := t.Whole()
	b.Start[s.Dim], b.Shape[s.Dim] = s.Start, s.Stop-s.Start
	return b, nil
}

// BoxSize returns the length of b in bytes. It fails unless t is valid, and b lies
// within it and starts and ends on whole bytes.
func (t Tensor) BoxSize(b *Box) (int64, error) {
	size, err := t.Size()
	if err != nil || b == nil {
		return size, err
	} else if len(b.Start) != len(t.Shape) || len(b.Shape) != len(t.Shape) {
		return 0, fmt.Errorf("tensor %q of shape %v can have no part of shape %v at %v", t.Name, t.Shape, b.Shape, b.Start)
	}
	cut := -1 // the innermost dimension that b does not span
	for d, n := range t.Shape {
		if b.Start[d] < 0 || b.Shape[d] < 0 || b.Start[d] > n-b.Shape[d] {
			return 0, fmt.Errorf("%v is not within tensor %q of shape %v", b, t.Name, t.Shape)
		} else if b.Shape[d] != n {
			cut = d
		}
	}
	if cut < 0 {
		return size, nil
	} else if slices.Contains(b.Shape, 0) {
		return 0, nil
	}
	step, _ := product(t.Shape[cut+1:], t.DType.Bits())
	if (step*uint64(b.Start[cut])|step*uint64(b.Shape[cut])|step*uint64(t.Shape[cut]))%8 != 0 {
		return 0, fmt.Errorf("%v of tensor %q starts or ends within a byte of %s", b, t.Name, t.DType)
	}
	bits, _ := product(b.Shape, t.DType.Bits())
	return int64(bits / 8), nil
}

// An axis is count steps through two boxes, of so many bits in each.
type axis struct{ count, from, to uint64 }

// Overlap yields the elements that two boxes have in common, as runs of the bytes
// of from and as many like them of to. Both boxes must have passed BoxSize. If one
// is the whole tensor and the other a slice, there is at most one pair.
func (t Tensor) Overlap(from, to *Box) iter.Seq2[Runs, Runs] {
	return func(yield func(Runs, Runs) bool) {
		length := uint64(t.DType.Bits())
		step, first := axis{1, length, length}, axis{}
		var axes []axis // innermost first, and without those that only lengthen a run
		for d := len(t.Shape) - 1; d >= 0; d-- {
			fromStart, fromCount := t.span(from, d)
			toStart, toCount := t.span(to, d)
			start, stop := max(fromStart, toStart), min(fromStart+fromCount, toStart+toCount)
			if start >= stop {
				return
			}
			step.count = stop - start
			first.from, first.to = first.from+(start-fromStart)*step.from, first.to+(start-toStart)*step.to
			switch last := len(axes) - 1; {
			case step.count == 1:
			case step.from == length && step.to == length:
				length *= step.count
			case last >= 0 && step.from == axes[last].count*axes[last].from && step.to == axes[last].count*axes[last].to:
				axes[last].count *= step.count
			default:
				axes = append(axes, step)
			}
			step.from, step.to = step.from*fromCount, step.to*toCount
		}
		inner := axis{1, length, length}
		if len(axes) > 0 {
			inner, axes = axes[0], axes[1:]
		}
		runs := func(offset, stride uint64) Runs {
			return Runs{int64(offset / 8), int64(length / 8), int64(stride / 8), int64(inner.count)}
		}
		walk(axes, first.from, first.to, func(from, to uint64) bool { return yield(runs(from, inner.from), runs(to, inner.to)) })
	}
}

func (t Tensor) span(b *Box, d int) (start, count uint64) {
	if b == nil {
		return 0, uint64(t.Shape[d])
	}
	return uint64(b.Start[d]), uint64(b.Shape[d])
}

// walk visits the offsets of every combination of steps, until visit returns false.
func walk(axes []axis, from, to uint64, visit func(from, to uint64) bool) bool {
	if len(axes) == 0 {
		return visit(from, to)
	}
	outer := axes[len(axes)-1]
	for i := range outer.count {
		if !walk(axes[:len(axes)-1], from+i*outer.from, to+i*outer.to, visit) {
			return false
		}
	}
	return true
}
