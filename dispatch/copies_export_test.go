package dispatch

import (
	"testing"
	"time"
)

// An overloaded machine must not make a source late.
func init() { copyGrace = time.Minute }

// SetCopyGrace lasts until the end of a test, which must not be parallel.
func SetCopyGrace(t *testing.T, grace time.Duration) {
	usual := copyGrace
	copyGrace = grace
	t.Cleanup(func() { copyGrace = usual })
}
