package testhost

import (
	"testing"

	"github.com/headrace/headrace/internal/cuda"
)

// NeedGPU is Need for a GPU, or the double that scripts/cuda-double builds.
func NeedGPU(t testing.TB) {
	t.Helper()
	_, err := cuda.List()
	Need(t, err == nil, "a GPU, or LD_LIBRARY_PATH=$(scripts/cuda-double)")
}
