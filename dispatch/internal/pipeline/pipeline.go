// Package pipeline moves the chunks of a manifest from sources to a sink. It
// verifies each on the receiver's copy, in a fixed budget of buffers.
package pipeline

import (
	"context"
	"fmt"
	"sync/atomic"

	"golang.org/x/time/rate"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// BatchBytes is the most that one Fetch is asked for. A buffer of this size
// stays in the processor's cache from receiving through hashing to writing.
const BatchBytes = manifest.ChunkSize

// A Chunk is a piece of a file. An empty file has one of length 0, which is
// never fetched.
type Chunk struct {
	Hash   manifest.Hash
	Offset int64 // in the file
	Entry  int32 // in the listing
	Length int32
}

// A Catalog says what is to be moved.
type Catalog interface {
	Listing() *manifest.Listing
	// Hashes returns the next hashes in the order of the listing, which are
	// valid until the next call, or io.EOF once the manifest is sealed.
	Hashes(ctx context.Context) ([]manifest.Hash, error)
	// Version returns the id of the sealed manifest.
	Version() string
}

// A Source has the bytes of a catalog.
type Source interface {
	// NewFetcher is called once by each worker that has something to fetch.
	NewFetcher() (Fetcher, error)
}

// A Fetcher belongs to one worker.
type Fetcher interface {
	// Fetch returns the chunks end to end, in memory that only this process
	// writes and that is valid until the next call.
	Fetch(ctx context.Context, chunks []Chunk) ([]byte, error)
	Close()
}

// A Sink takes verified chunks, in any order and each once.
type Sink interface {
	// NewWriter is called once by each worker.
	NewWriter() Writer
}

// A Writer belongs to one worker.
type Writer interface {
	// Reuse reports whether the sink has found and verified the chunk in what
	// it already held. If so, the chunk is done.
	Reuse(ctx context.Context, chunk Chunk) (bool, error)
	// Write stores a chunk, and does not keep data.
	Write(ctx context.Context, chunk Chunk, data []byte) error
	Close()
}

// A Supply is a source and the number of workers that draw on it. Each source
// serves a share that follows its speed.
type Supply struct {
	Source  Source
	Workers int
	// Fetched, unless it is nil, counts the bytes that this source contributed.
	Fetched *atomic.Int64
	// OnLoss, unless it is nil, is told why a run goes on without this source.
	OnLoss func(error)
}

// A Plan is one run of the pipeline.
type Plan struct {
	Catalog Catalog
	// Only, unless it is nil, stands in for the catalog's hashes. It holds chunks
	// that are not empty, in the order of the listing.
	Only []Chunk
	// The run fails with the last of Supplies.
	Supplies []Supply
	Sink     Sink
	// Lookahead is how many chunks may wait for a worker, and so how far the catalog
	// runs ahead of the sink. A ring lifts that bound, since it takes chunks in any order.
	Lookahead int
	Counters  *Counters
	// Limit, unless it is nil, paces the fetched bytes. Its burst is at least BatchBytes.
	Limit *rate.Limiter
	// JoinRing, unless it is nil, is called when the first byte has to be fetched,
	// and must not block. Fetching waits for the board's Joined or Left.
	JoinRing func()
}

// Counters are updated as a run goes on.
type Counters struct{ Files, Bytes, Fetched atomic.Int64 }

// A MismatchError means that a source gave bytes that lack their hash.
type MismatchError struct {
	Path   string
	Offset int64 // with the listing's files laid end to end
}

// Mismatch returns the error for a chunk of a listing.
func Mismatch(l *manifest.Listing, chunk Chunk) error {
	return &MismatchError{l.Path(chunk.Entry), l.Entries[chunk.Entry].Offset + chunk.Offset}
}

func (e *MismatchError) Error() string {
	return fmt.Sprintf("%v: the bytes of %q do not match their hash", manifest.ErrChanged, e.Path)
}

func (e *MismatchError) Unwrap() error { return manifest.ErrChanged }
