package pipeline

import (
	"context"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

const batchChunks = 256

// A batch is one chunk of a large file, or a run of small files.
type batch struct {
	chunks []Chunk
	bytes  int64
	files  *tally
}

// A tally counts files as done when the last of their batches is.
type tally struct {
	files   int64
	batches atomic.Int64
}

func newTally(files, batches int64) *tally {
	t := &tally{files: files}
	t.batches.Store(batches)
	return t
}

func (t *tally) finish() (files int64) {
	if t.batches.Add(-1) > 0 {
		return 0
	}
	return t.files
}

// A strand is the batches of one large file, or of one directory's small
// files. File systems serialise writes to a file and creations in a directory,
// so workers share a strand only when there are no others.
type strand struct {
	key     int32 // the entry of the file or directory
	batches []batch
	workers int
}

// A queue holds the batches whose hashes have come.
type queue struct {
	mu        sync.Mutex
	hasWork   sync.Cond
	hasRoom   sync.Cond
	strands   []*strand // none is empty
	last      *strand   // the one that grew last, even if it is empty now
	chunks    int
	lookahead int
	filled    bool
	aborted   bool
}

func newQueue(lookahead int) *queue {
	q := &queue{lookahead: lookahead}
	q.hasWork.L, q.hasRoom.L = &q.mu, &q.mu
	return q
}

// fill cuts the catalog into batches as its hashes come.
func (q *queue) fill(ctx context.Context, catalog Catalog) error {
	hashes := hashSupply{catalog: catalog}
	var small batch
	entries := catalog.Listing().Entries
	flush := func() {
		if len(small.chunks) > 0 {
			q.put(entries[small.chunks[0].Entry].Parent, batch{slices.Clone(small.chunks), small.bytes, newTally(int64(len(small.chunks)), 1)})
			small = batch{chunks: small.chunks[:0]}
		}
	}
	for i := range entries {
		index, size := int32(i), entries[i].Size
		if entries[i].IsDir {
			continue
		}
		if small.bytes+size > BatchBytes || len(small.chunks) == batchChunks {
			flush()
		}
		if size <= manifest.ChunkSize {
			chunk, err := hashes.chunk(ctx, index, 0, size)
			if err != nil {
				return err
			}
			small.chunks, small.bytes = append(small.chunks, chunk), small.bytes+size
			continue
		}
		file := newTally(1, manifest.Chunks(size))
		for offset := int64(0); offset < size; offset += manifest.ChunkSize {
			chunk, err := hashes.chunk(ctx, index, offset, size)
			if err != nil {
				return err
			}
			q.put(index, batch{[]Chunk{chunk}, int64(chunk.Length), file})
		}
	}
	flush()
	if err := hashes.refill(ctx); err == nil {
		return errHashCount
	} else if err != io.EOF { //nolint:errorlint // a wrapped EOF is a broken stream, not a seal
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.filled = true
	q.hasWork.Broadcast()
	return nil
}

type hashSupply struct {
	catalog Catalog
	hashes  []manifest.Hash
}

func (s *hashSupply) refill(ctx context.Context) (err error) {
	for len(s.hashes) == 0 && err == nil {
		if err = ctx.Err(); err == nil {
			s.hashes, err = s.catalog.Hashes(ctx)
		}
	}
	return err
}

func (s *hashSupply) chunk(ctx context.Context, entry int32, offset, size int64) (Chunk, error) {
	if size == 0 {
		return Chunk{Entry: entry, Hash: manifest.Sum(nil)}, nil
	}
	if err := s.refill(ctx); err == io.EOF { //nolint:errorlint // a wrapped EOF is a broken stream, not a seal
		return Chunk{}, errHashCount
	} else if err != nil {
		return Chunk{}, err
	}
	hash := s.hashes[0]
	s.hashes = s.hashes[1:]
	return Chunk{Hash: hash, Entry: entry, Offset: offset, Length: int32(min(size-offset, manifest.ChunkSize))}, nil
}

func (q *queue) put(key int32, b batch) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.chunks >= q.lookahead && !q.aborted {
		q.hasRoom.Wait()
	}
	if q.last == nil || q.last.key != key {
		q.last = &strand{key: key}
	}
	if len(q.last.batches) == 0 {
		q.strands = append(q.strands, q.last)
	}
	q.last.batches = append(q.last.batches, b)
	q.chunks += len(b.chunks)
	q.hasWork.Signal()
}

// take moves a worker from the strand it was on to the first that has the
// fewest workers, and returns that strand and its next batch. The strand is nil
// when no more will come.
func (q *queue) take(from *strand) (batch, *strand) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if from != nil {
		from.workers--
	}
	for len(q.strands) == 0 && !q.filled && !q.aborted {
		q.hasWork.Wait()
	}
	if len(q.strands) == 0 || q.aborted {
		return batch{}, nil
	}
	best := 0
	for i := 1; i < len(q.strands) && q.strands[best].workers > 0; i++ {
		if q.strands[i].workers < q.strands[best].workers {
			best = i
		}
	}
	s := q.strands[best]
	next := s.batches[0]
	s.batches[0], s.batches = batch{}, s.batches[1:]
	if len(s.batches) == 0 { // close the gap from the front, which is near
		copy(q.strands[1:], q.strands[:best])
		q.strands = q.strands[1:]
	}
	s.workers++
	q.chunks -= len(next.chunks)
	q.hasRoom.Signal()
	return next, s
}

func (q *queue) abort() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.aborted = true
	q.hasWork.Broadcast()
	q.hasRoom.Broadcast()
}
