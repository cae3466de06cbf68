package gather

import (
	"bytes"
	"testing"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/safetensors"
)

func FuzzRequestFitsTheWindow(f *testing.F) {
	for _, runs := range []safetensors.Runs{{Offset: 3, Length: 2, Stride: 9, Count: 5}, safetensors.Run(0, WindowSize), {Length: 5}} {
		var request bytes.Buffer
		e := codec.NewEncoder(&request)
		Encode(e, []Part{{Runs: []safetensors.Runs{runs}}, {Offset: 7, Runs: []safetensors.Runs{runs}}})
		_ = e.Flush()
		f.Add(request.Bytes())
	}
	f.Fuzz(func(t *testing.T, request []byte) {
		parts, err := Decode(codec.NewDecoder(bytes.NewReader(request)))
		if err != nil {
			return
		}
		total := int64(0)
		for _, part := range parts {
			for _, runs := range part.Runs {
				if total += runs.Size(); total > WindowSize || runs.Size() == 0 {
					t.Fatalf("%+v was taken", parts)
				}
			}
		}
	})
}
