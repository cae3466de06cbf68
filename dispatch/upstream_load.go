package dispatch

import (
	"context"

	"github.com/headrace/headrace"
)

// upstreamLibrary returns nil for a source that is a path or a peer.
func (s Source) upstreamLibrary(_ context.Context, _ *pull, _ *headrace.Engine, _ string) (library, error) {
	return nil, nil
}
