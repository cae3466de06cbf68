// Package safetensors reads the headers and indexes of safetensors checkpoints,
// and says where a tensor or a slice of it lies. It moves no tensor's bytes.
package safetensors

import (
	"fmt"
	"math/bits"
)

// A DType is the type of a tensor's elements, as the format spells it: "BF16".
type DType string

var dtypeBits = map[DType]int{
	"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6,
	"BOOL": 8, "U8": 8, "I8": 8, "F8_E5M2": 8, "F8_E4M3": 8, "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8,
	"I16": 16, "U16": 16, "F16": 16, "BF16": 16,
	"I32": 32, "U32": 32, "F32": 32,
	"C64": 64, "F64": 64, "I64": 64, "U64": 64,
}

// Bits returns the size of an element, or 0 if the format has no such type.
func (d DType) Bits() int { return dtypeBits[d] }

// A Tensor describes little-endian elements in row-major order. A scalar's
// shape is empty.
type Tensor struct {
	Name  string
	DType DType
	Shape []int64
}

// Size returns the tensor's length in bytes. It fails if the type is unknown, or
// the shape is negative, overflows or ends within a byte.
func (t Tensor) Size() (int64, error) {
	if t.DType.Bits() == 0 {
		return 0, fmt.Errorf("tensor %.200q has the unknown dtype %.40q", t.Name, t.DType)
	}
	total, ok := product(t.Shape, t.DType.Bits())
	switch {
	case !ok:
		return 0, fmt.Errorf("the shape of tensor %.200q is negative or overflows", t.Name)
	case total%8 != 0:
		return 0, fmt.Errorf("tensor %.200q has %d bits, which is no whole number of bytes", t.Name, total)
	}
	return int64(total / 8), nil
}

// product multiplies in the reference reader's order, in which a zero does not
// excuse an overflow before it.
func product(shape []int64, last int) (total uint64, ok bool) {
	var high uint64
	total = 1
	for _, n := range shape {
		if high, total = bits.Mul64(total, uint64(n)); high != 0 || n < 0 {
			return 0, false
		}
	}
	high, total = bits.Mul64(total, uint64(last))
	return total, high == 0
}

// A Slice is the indices from Start up to Stop along one dimension, and all of
// the others.
type Slice struct {
	Dim         int
	Start, Stop int64
}

// Runs are Count ranges of Length bytes. The first is at Offset, and each starts
// Stride bytes after the one before.
type Runs struct{ Offset, Length, Stride, Count int64 }

// Run returns the one range of length bytes at offset.
func Run(offset, length int64) Runs { return Runs{offset, length, length, 1} }

// Size returns the length of all the ranges together.
func (r Runs) Size() int64 { return r.Length * r.Count }

// End returns the offset after the last range.
func (r Runs) End() int64 { return r.Offset + (r.Count-1)*r.Stride + r.Length }

// Slice returns the tensor that s selects, and the ranges of t's bytes that make
// it up when laid end to end. A nil s selects all. Ranges that touch are one.
func (t Tensor) Slice(s *Slice) (Tensor, Runs, error) {
	box, err := t.Box(s)
	if err == nil {
		_, err = t.BoxSize(box)
	}
	if err != nil {
		return Tensor{}, Runs{}, err
	}
	part, all := t, Run(0, 0)
	if box != nil {
		part.Shape = box.Shape
	}
	for runs := range t.Overlap(nil, box) {
		all = runs
	}
	return part, all, nil
}
