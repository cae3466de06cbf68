package safetensors_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/headrace/headrace/safetensors"
)

// selectedBytes works bit by bit. It reports false if a byte is selected in part.
func selectedBytes(t safetensors.Tensor, s safetensors.Slice, size int64) (offsets []int64, ok bool) {
	for offset := range size {
		selected := 0
		for bit := range int64(8) {
			element := (8*offset + bit) / int64(t.DType.Bits())
			for dim := len(t.Shape) - 1; dim > s.Dim; dim-- {
				element /= t.Shape[dim]
			}
			if index := element % t.Shape[s.Dim]; s.Start <= index && index < s.Stop {
				selected++
			}
		}
		if selected == 8 {
			offsets = append(offsets, offset)
		} else if selected > 0 {
			return nil, false
		}
	}
	return offsets, true
}

func TestSlicesSelectTheRightBytes(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 3000 {
		tensor := safetensors.Tensor{DType: []safetensors.DType{"F4", "F6_E3M2", "U8", "BF16", "C64"}[r.IntN(5)]}
		for range 1 + r.IntN(4) {
			tensor.Shape = append(tensor.Shape, r.Int64N(7))
		}
		size, err := tensor.Size()
		if err != nil {
			continue
		}
		s := safetensors.Slice{Dim: r.IntN(len(tensor.Shape))}
		s.Stop = r.Int64N(tensor.Shape[s.Dim] + 1)
		s.Start = r.Int64N(s.Stop + 1)
		part, runs, err := tensor.Slice(&s)
		var got []int64
		for i := range runs.Size() {
			got = append(got, runs.Offset+i/runs.Length*runs.Stride+i%runs.Length)
		}
		wanted, ok := selectedBytes(tensor, s, size)
		if partSize, _ := part.Size(); ok != (err == nil) || !slices.Equal(got, wanted) || partSize != runs.Size() || runs.Count > 1 && runs.Length == runs.Stride {
			t.Fatalf("%+v of %+v: got %+v, %+v and %v, want the bytes %v", s, tensor, part, runs, err, wanted)
		}
	}
}

func TestSlicesOutsideATensorAreRefused(t *testing.T) {
	tensor := safetensors.Tensor{Name: "w", DType: "U8", Shape: []int64{4, 6}}
	for _, s := range []safetensors.Slice{{Dim: -1}, {Dim: 2}, {Start: -1, Stop: 2}, {Start: 3, Stop: 2}, {Dim: 0, Stop: 5}} {
		if _, _, err := tensor.Slice(&s); err == nil || !strings.Contains(err.Error(), `"w" of shape [4 6]`) {
			t.Errorf("%+v: got error %v", s, err)
		}
	}
}
