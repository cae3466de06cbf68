package safetensors_test

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/headrace/headrace/safetensors"
)

// numbers returns the place in the tensor of each element of b, plus one, or 0 where mask lacks it.
func numbers(shape []int64, b, mask *safetensors.Box) (found []byte) {
	var visit func(d int, place int64, masked bool)
	visit = func(d int, place int64, masked bool) {
		switch {
		case d < len(shape):
			for i := b.Start[d]; i < b.Start[d]+b.Shape[d]; i++ {
				visit(d+1, place*shape[d]+i, masked || i < mask.Start[d] || i >= mask.Start[d]+mask.Shape[d])
			}
		case masked:
			found = append(found, 0, 0)
		default:
			found = append(found, byte(place+1), byte((place+1)>>8))
		}
	}
	visit(0, 0, false)
	return found
}

func TestOverlapMovesExactlyTheCommonElements(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		tensor := safetensors.Tensor{DType: "U16"}
		for range random.IntN(5) {
			tensor.Shape = append(tensor.Shape, 1+random.Int64N(5))
		}
		from, to := tensor.Whole(), tensor.Whole()
		for _, b := range []*safetensors.Box{from, to} {
			for d, n := range tensor.Shape {
				if random.IntN(2) == 0 {
					b.Start[d] = random.Int64N(n)
					b.Shape[d] = 1 + random.Int64N(n-b.Start[d])
				}
			}
		}
		size, err := tensor.BoxSize(to)
		source, got := numbers(tensor.Shape, from, from), make([]byte, size)
		for a, b := range tensor.Overlap(from, to) {
			for i := range a.Count {
				copy(got[b.Offset+i*b.Stride:][:b.Length], source[a.Offset+i*a.Stride:][:a.Length])
			}
		}
		if wanted := numbers(tensor.Shape, to, from); err != nil || !bytes.Equal(got, wanted) {
			t.Fatalf("from %v to %v of %v: got %v and %v, and want %v", from, to, tensor.Shape, got, err, wanted)
		}
	}
}

func TestBoxesOutsideATensorOrWithinAByteAreRefused(t *testing.T) {
	tensor := safetensors.Tensor{Name: "w", DType: "F4", Shape: []int64{4, 6}}
	for _, c := range []struct {
		start, shape []int64
		words        string
	}{
		{[]int64{0}, []int64{4}, "can have no part"},
		{[]int64{2, 0}, []int64{3, 6}, "[2:5, 0:6] is not within"},
		{[]int64{-1, 0}, []int64{1, 6}, "not within"},
		{[]int64{1<<63 - 1, 0}, []int64{2, 6}, "not within"},
		{[]int64{1, 1}, []int64{1, 2}, "within a byte"},
	} {
		if _, err := tensor.BoxSize(&safetensors.Box{Start: c.start, Shape: c.shape}); err == nil || !strings.Contains(err.Error(), c.words) {
			t.Errorf("%v at %v gave %v", c.shape, c.start, err)
		}
	}
}
