package dispatch

import (
	"testing"

	"github.com/headrace/headrace/dispatch/internal/upstream"
)

// AddScheme adds an adapter for the length of a test, which must not be parallel.
func AddScheme(t *testing.T, name string, open func(rest string, opts upstream.Options) (upstream.Source, error)) {
	schemes[name] = &scheme{func(string) error { return nil }, open}
	t.Cleanup(func() { delete(schemes, name) })
}
