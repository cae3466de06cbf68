package dispatch

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/glob"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
	"github.com/headrace/headrace/dispatch/internal/tree"
)

// localLookahead keeps the copy close behind the hashing, so that it finds the
// bytes in the page cache and a disk is read once.
const localLookahead = 512

// A localOrigin is a directory or file on this machine.
type localOrigin struct {
	*pull
	source Source
}

func scanOptions(filter glob.Filter, followLinks bool, activity *atomic.Int64) tree.Options {
	keyFile, _ := headrace.KeyPath() // with no such file there is none to leave out
	return tree.Options{Filter: filter, FollowLinks: followLinks, KeyFile: keyFile, Activity: activity}
}

func logOmitted(logger *slog.Logger, t *tree.Tree) {
	for _, omitted := range t.Omitted {
		logger.Warn("left out of the tree", "reason", omitted)
	}
}

func (o *localOrigin) list(ctx context.Context, _ []int64) (offer, error) {
	if tree.Contains(o.source.text, o.dest) {
		return nil, fmt.Errorf("pull into %q: it is the source %q, or inside it", o.dest, o.source.text)
	}
	t, err := tree.Scan(ctx, o.source.text, scanOptions(o.sink.Filter, o.FollowLinks, nil))
	if err != nil {
		return nil, err
	}
	logOmitted(o.Logger, t)
	hasher := tree.NewHasher(o.Expect != "")
	if _, err := hasher.CheckVersion(ctx, t, o.expected()); err != nil {
		return nil, err
	}
	return &localOffer{hasher.Catalog(t), t, o}, nil
}

func (o *localOrigin) regain(_ context.Context, err error) error { return err }
func (o *localOrigin) close()                                    {}

type localOffer struct {
	*tree.Catalog
	tree   *tree.Tree
	origin *localOrigin
}

func (o *localOffer) lookahead() int              { return localLookahead }
func (o *localOffer) acknowledge()                {}
func (o *localOffer) tracker() *remoteOffer       { return nil }
func (o *localOffer) supplies() []pipeline.Supply { return o.origin.supplyFrom(o, o.origin.source) }

func (o *localOffer) NewFetcher() (pipeline.Fetcher, error) {
	o.origin.paths.add("local", false)
	return &localFetcher{o.tree.Open(), make([]byte, pipeline.BatchBytes)}, nil
}

type localFetcher struct {
	tree.Files
	buffer []byte
}

func (f *localFetcher) Fetch(_ context.Context, chunks []pipeline.Chunk) ([]byte, error) {
	used := int32(0)
	for _, chunk := range chunks {
		if err := f.ReadAt(chunk.Entry, f.buffer[used:][:chunk.Length], chunk.Offset); err != nil {
			return nil, err
		}
		used += chunk.Length
	}
	return f.buffer[:used], nil
}
