package dispatch

import (
	"errors"

	"github.com/headrace/headrace/dispatch/internal/dirsink"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/upstream"
)

// Errors to test for with errors.Is, besides the engine's and the system's.
var (
	// ErrChanged means that the source changed during each of several attempts of
	// a pull, or no longer has the version of an open checkpoint.
	ErrChanged = manifest.ErrChanged
	// ErrUnexpected means that the source does not have the version that was asked for.
	ErrUnexpected = manifest.ErrUnexpected
	// ErrCorrupt means that a file from the Hub or S3 does not have its checksum.
	ErrCorrupt = upstream.ErrCorrupt
	// ErrLive means that the source of a pull is a publisher.
	ErrLive = manifest.ErrLive
	// ErrPartlyWritten is part of the error of a Checkpoint.Read that may have
	// written to its destinations.
	ErrPartlyWritten = errors.New("the destinations may be partly written")
	// ErrStale means that PullOptions.Stale has to be chosen.
	ErrStale = dirsink.ErrStale
	// ErrConflict means that something which the pull may not remove is in its way.
	ErrConflict = dirsink.ErrConflict
)
