package dispatch_test

import (
	"fmt"
	"testing"

	"github.com/headrace/headrace"
)

func TestCheckpointListsAndReadsAllTensors(t *testing.T) {
	m := newModel(1)
	forEachSource(t, m, func(t *testing.T, source string) {
		c := open(t, newEngine(t, headrace.Config{}), source)
		want(t, "tensors", len(c.Tensors()), len(m))
		want(t, "metadata", fmt.Sprint(c.Metadata()), "map[format:pt]")
		size := 0
		for _, tensor := range m {
			listed, _ := c.Tensor(tensor.Name)
			want(t, "description", fmt.Sprint(listed), fmt.Sprint(tensor.Tensor))
			c.wantRead(t, model{tensor})
			size += len(tensor.data)
		}
		result := c.wantRead(t, m)
		want(t, "bytes", result.Bytes, int64(size))
		want(t, "version", result.Version, c.Version())
	})
}
