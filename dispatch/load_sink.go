package dispatch

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

// A memorySink takes whole chunks to the destinations of a load, and gives back those that they cover.
type memorySink struct {
	load    *load
	buffers *bufferPool
	chunks  []pipeline.Chunk
	jobs    map[place]*job
}

func newMemorySink(l *load, jobs []*job, buffers *bufferPool) *memorySink {
	s := &memorySink{load: l, buffers: buffers, jobs: make(map[place]*job, len(jobs))}
	for _, j := range jobs {
		s.chunks, s.jobs[placeOf(j.chunks[0])] = append(s.chunks, j.chunks[0]), j
	}
	slices.SortFunc(s.chunks, func(a, b pipeline.Chunk) int {
		return cmp.Or(cmp.Compare(a.Entry, b.Entry), cmp.Compare(a.Offset, b.Offset))
	})
	return s
}

func placeOf(chunk pipeline.Chunk) place { return place{chunk.Entry, chunk.Offset} }

// covers reports whether the pieces of a job of one chunk hold every byte of it.
func (j *job) covers() bool {
	end := j.chunks[0].Offset
	for _, p := range j.pieces {
		if p.runs.Count != 1 || p.runs.Offset > end {
			return false
		}
		end = max(end, p.runs.Offset+p.runs.Length)
	}
	return end == j.chunks[0].Offset+int64(j.chunks[0].Length)
}

func (s *memorySink) NewWriter() pipeline.Writer { return s }
func (s *memorySink) Close()                     {}

// Reuse finds what an earlier attempt of the load has written.
func (s *memorySink) Reuse(_ context.Context, chunk pipeline.Chunk) (bool, error) {
	return s.jobs[placeOf(chunk)].done, nil
}

func (s *memorySink) Write(ctx context.Context, chunk pipeline.Chunk, data []byte) error {
	j, from := s.jobs[placeOf(chunk)], s.buffers.holding(data)
	err := s.load.deliver(ctx, from.region, from.start-chunk.Offset, j.pieces)
	j.done = err == nil
	return err
}

// Read verifies its copy, since the destinations are the caller's.
func (s *memorySink) Read(ctx context.Context, chunks []pipeline.Chunk, into *headrace.Region, offset int64) error {
	for _, j := range directJobs(s.jobs[placeOf(chunks[0])].pieces) {
		spans := j.spans(offset - chunks[0].Offset)
		for i := range spans {
			spans[i].Local, spans[i].Remote = spans[i].Remote, spans[i].Local
		}
		if err := s.load.engine.Copy(ctx, into, j.pieces[0].region, spans); err != nil {
			return err
		}
	}
	if data := into.Bytes()[offset:][:chunks[0].Length]; manifest.Sum(data) != chunks[0].Hash {
		clear(data)
		return errors.New("something else wrote to a destination during its load")
	}
	return nil
}
