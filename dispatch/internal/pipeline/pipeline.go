// Package pipeline moves the chunks of a manifest from sources to a sink. It
// verifies each on the receiver's copy, in a fixed budget of memory.
package pipeline

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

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

// A Supply is a source and the number of workers that draw on it. All workers
// share one queue, so each source serves a share that follows its speed.
type Supply struct {
	Source  Source
	Workers int
}

// A Plan is one run of the pipeline.
type Plan struct {
	Catalog  Catalog
	Supplies []Supply
	Sink     Sink
	// Lookahead is how many chunks may wait for a worker. It bounds memory, and
	// how far apart the files are that are written at once.
	Lookahead int
	Counters  *Counters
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

// Run returns nil once the catalog is sealed and the sink has every chunk.
func Run(ctx context.Context, plan Plan) error {
	group, ctx := errgroup.WithContext(ctx)
	queue := newQueue(plan.Lookahead)
	defer context.AfterFunc(ctx, queue.abort)()
	group.Go(func() error { return queue.fill(ctx, plan.Catalog) })
	for _, supply := range plan.Supplies {
		for range supply.Workers {
			w := worker{source: supply.Source, writer: plan.Sink.NewWriter(), listing: plan.Catalog.Listing(), counters: plan.Counters}
			group.Go(func() error { return w.run(ctx, queue) })
		}
	}
	return group.Wait()
}

type worker struct {
	source   Source
	fetcher  Fetcher
	writer   Writer
	listing  *manifest.Listing
	counters *Counters
	missing  []Chunk
}

func (w *worker) run(ctx context.Context, queue *queue) error {
	defer w.writer.Close()
	defer func() {
		if w.fetcher != nil {
			w.fetcher.Close()
		}
	}()
	var place *strand
	for {
		var next batch
		if next, place = queue.take(place); place == nil {
			return ctx.Err()
		}
		if err := w.move(ctx, next.chunks); err != nil {
			return err
		}
		w.counters.Bytes.Add(next.bytes)
		w.counters.Files.Add(next.files.finish())
	}
}

func (w *worker) move(ctx context.Context, chunks []Chunk) error {
	w.missing = w.missing[:0]
	for _, chunk := range chunks {
		reused, err := w.writer.Reuse(ctx, chunk)
		switch {
		case err != nil || reused:
		case chunk.Length == 0:
			err = w.writer.Write(ctx, chunk, nil)
		default:
			w.missing = append(w.missing, chunk)
		}
		if err != nil {
			return err
		}
	}
	if len(w.missing) == 0 {
		return nil
	}
	if w.fetcher == nil {
		fetcher, err := w.source.NewFetcher()
		if err != nil {
			return err
		}
		w.fetcher = fetcher
	}
	data, err := w.fetcher.Fetch(ctx, w.missing)
	if err != nil {
		return err
	}
	w.counters.Fetched.Add(int64(len(data)))
	for _, chunk := range w.missing {
		part := data[:chunk.Length]
		if manifest.Sum(part) != chunk.Hash {
			return Mismatch(w.listing, chunk)
		}
		if err := w.writer.Write(ctx, chunk, part); err != nil {
			return err
		}
		data = data[chunk.Length:]
	}
	return nil
}

var errHashCount = errors.New("the catalog's hashes do not match its listing in number")
