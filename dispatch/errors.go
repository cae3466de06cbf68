package dispatch

import (
	"github.com/headrace/headrace/dispatch/internal/dirsink"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// Errors to test for with errors.Is, besides the engine's and the system's.
var (
	// ErrChanged means that the source changed during each of several attempts.
	ErrChanged = manifest.ErrChanged
	// ErrUnexpected means that the source does not have the version in Expect.
	ErrUnexpected = manifest.ErrUnexpected
	// ErrStale means that PullOptions.Stale has to be chosen.
	ErrStale = dirsink.ErrStale
	// ErrConflict means that something which the pull may not remove is in its way.
	ErrConflict = dirsink.ErrConflict
)
