package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/live"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/safetensors"
)

// A load is one call of Checkpoint.Read, over all its attempts.
type load struct {
	engine  *headrace.Engine
	pieces  []piece // none is empty
	bytes   int64
	written atomic.Bool
}

// A piece is runs of one part of a source, which go to offset of region.
type piece struct {
	part   int32
	runs   safetensors.Runs
	region *headrace.Region
	offset int64
	// gap is left in region between runs. Only a rank's shard of a tensor has one.
	gap int64
}

// A job is what one worker moves at a time.
type job struct {
	pieces []piece
	chunks []pipeline.Chunk // that hold the pieces, for served files
	bytes  int64
	runs   int64
	done   bool
}

func (j *job) add(p piece) {
	j.pieces, j.bytes, j.runs = append(j.pieces, p), j.bytes+p.runs.Size(), j.runs+p.runs.Count
}

// plan checks the reads and makes them pieces, in the order of the source.
func (l *load) plan(all *contents, reads []TensorRead) error {
	type destination struct {
		name        string
		offset, end int64
	}
	byRegion, asked := make(map[*headrace.Region][]destination, len(reads)), newDemand(all)
	for _, r := range reads {
		at, ok := all.byName[r.Name]
		if !ok {
			return fmt.Errorf("the checkpoint has no tensor %q: %w", r.Name, fs.ErrNotExist)
		}
		size, err := l.add(r, all.tensors[at], all.shards(at), asked)
		if err != nil {
			return err
		} else if size > 0 {
			byRegion[r.Region] = append(byRegion[r.Region], destination{r.Name, r.Offset, r.Offset + size})
		}
	}
	for region, in := range byRegion {
		if err := checkUsable(l.engine, region); err != nil {
			return fmt.Errorf("tensor %q: %w", in[0].name, err)
		}
		slices.SortFunc(in, func(a, b destination) int { return cmp.Compare(a.offset, b.offset) })
		start := in[0].offset
		for i, d := range in {
			if last := i+1 == len(in); !last && d.end > in[i+1].offset {
				return fmt.Errorf("the destinations of tensors %q and %q overlap", d.name, in[i+1].name)
			} else if !last && in[i+1].offset-d.end < alignmentGap {
				continue
			}
			if region.Location() == headrace.Host {
				preferHugePages(region.Bytes()[start:d.end])
			}
			start = in[min(i+1, len(in)-1)].offset
		}
	}
	slices.SortFunc(l.pieces, func(a, b piece) int {
		return cmp.Or(cmp.Compare(a.part, b.part), cmp.Compare(a.runs.Offset, b.runs.Offset))
	})
	return nil
}

// add makes the pieces of one read, and returns its size.
func (l *load) add(r TensorRead, t safetensors.Tensor, shards []live.Shard, asked demand) (int64, error) {
	box, err := t.Box(r.Slice)
	if err != nil {
		return 0, err
	} else if box != nil && r.Box != nil {
		return 0, fmt.Errorf("the read of tensor %q has both a slice and a box", r.Name)
	}
	box = cmp.Or(box, r.Box)
	size, err := t.BoxSize(box)
	if err = cmp.Or(err, checkFit(r.Name, r.Region, memory.Range{Offset: r.Offset, Length: size})); err != nil {
		return 0, err
	}
	before := l.bytes
	for _, shard := range shards {
		for from, to := range t.Overlap(shard.Box, box) {
			holder := asked.choose(shard.Copies, from.Size())
			from.Offset += holder.Offset
			l.pieces = append(l.pieces, piece{holder.Export, from, r.Region, r.Offset + to.Offset, to.Stride - to.Length})
			l.bytes += from.Size()
		}
	}
	if l.bytes-before != size {
		return 0, fmt.Errorf("%w: the shards of tensor %q have %d bytes where %d are due", ErrShards, r.Name, l.bytes-before, size)
	}
	return size, nil
}

// checkFit fails unless a tensor has no bytes, or they are within region.
func checkFit(name string, region *headrace.Region, bytes memory.Range) error {
	switch {
	case bytes.Length == 0:
	case region == nil:
		return fmt.Errorf("tensor %q has no region", name)
	case !bytes.Within(region.Size()):
		return fmt.Errorf("%w: tensor %q takes %d bytes at %d of a region of %d", headrace.ErrRange, name, bytes.Length, bytes.Offset, region.Size())
	}
	return nil
}

// checkUsable fails if region is closed or another engine's, as a copy of nothing does.
func checkUsable(engine *headrace.Engine, region *headrace.Region) error {
	if err := engine.Copy(context.Background(), region, region, nil); errors.Is(err, headrace.ErrClosed) {
		return fmt.Errorf("its region is %w", headrace.ErrClosed)
	} else if err != nil {
		return errors.New("its region belongs to another engine")
	}
	return nil
}

// alignmentGap is the most padding between destinations that count as one stretch of memory.
const alignmentGap = 4096

// take cuts off the first count runs.
func (p *piece) take(count int64) piece {
	front := *p
	front.runs.Count = min(count, p.runs.Count)
	p.runs.Offset, p.runs.Count = p.runs.Offset+front.runs.Count*p.runs.Stride, p.runs.Count-front.runs.Count
	p.offset += front.runs.Count * (p.runs.Length + p.gap)
	return front
}

// cut yields p in pieces that cross no multiple of size in the source.
func (p piece) cut(size int64) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		for p.runs.Count > 0 {
			if spare := size - p.runs.Offset%size - p.runs.Length; spare >= 0 {
				if !yield(p.take(1 + spare/p.runs.Stride)) {
					return
				}
				continue
			}
			one := p.take(1)
			for at, end := one.runs.Offset, one.runs.Offset+one.runs.Length; at < end; at += one.runs.Length {
				if one.runs = safetensors.Run(at, min(end-at, size-at%size)); !yield(one) {
					return
				}
				one.offset += one.runs.Length
			}
		}
	}
}

// appendSpans appends a span for each run, with shift added to the source's offsets.
func (p piece) appendSpans(spans []headrace.Span, shift int64) []headrace.Span {
	for i := range p.runs.Count {
		spans = append(spans, headrace.Span{Local: p.offset + i*(p.runs.Length+p.gap), Remote: shift + p.runs.Offset + i*p.runs.Stride, Length: p.runs.Length})
	}
	return spans
}

// spans returns those of a job that directJobs made.
func (j *job) spans(shift int64) []headrace.Span {
	spans := make([]headrace.Span, 0, j.runs)
	for _, p := range j.pieces {
		spans = p.appendSpans(spans, shift)
	}
	return spans
}

// jobRuns bounds the spans that a worker has in memory, and lets a job be packed.
const jobRuns = live.MaxRanges

// directJobs makes jobs that are each one batch, from one part to one region.
func directJobs(pieces []piece) (jobs []*job) {
	type route struct {
		part   int32
		region *headrace.Region
	}
	filling := map[route]*job{}
	for _, p := range pieces {
		for key := (route{p.part, p.region}); p.runs.Count > 0; {
			j := filling[key]
			if j == nil || j.runs == jobRuns {
				j = new(job)
				filling[key], jobs = j, append(jobs, j)
			}
			j.add(p.take(jobRuns - j.runs))
		}
	}
	return jobs
}

// runJobs does the jobs that are not done yet. Each worker has a number below
// limit, by which it can keep things from call to call.
func runJobs(ctx context.Context, jobs []*job, limit int, do func(ctx context.Context, worker int, j *job) error) error {
	group, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for worker := range min(limit, len(jobs)) {
		group.Go(func() error {
			for at := int(taken.Add(1)) - 1; at < len(jobs); at = int(taken.Add(1)) - 1 {
				if jobs[at].done {
					continue
				}
				if err := do(ctx, worker, jobs[at]); err != nil {
					return err
				}
				jobs[at].done = true
			}
			return nil
		})
	}
	return group.Wait()
}

// deliver copies pieces whose runs lie in from, once shift is added to their offsets.
func (l *load) deliver(ctx context.Context, from *headrace.Region, shift int64, pieces []piece) error {
	for _, j := range directJobs(pieces) {
		l.written.Store(true)
		if err := l.engine.Copy(ctx, j.pieces[0].region, from, j.spans(shift)); err != nil {
			return err
		}
	}
	return nil
}

// packed returns pieces as they lie once their runs have been gathered end to end.
func packed(pieces []piece) []piece {
	result, used := make([]piece, len(pieces)), int64(0)
	for i, p := range pieces {
		result[i] = piece{0, safetensors.Run(used, p.runs.Size()), p.region, p.offset, p.gap}
		if p.gap > 0 {
			result[i].runs = safetensors.Runs{Offset: used, Length: p.runs.Length, Stride: p.runs.Length, Count: p.runs.Count}
		}
		used += p.runs.Size()
	}
	return result
}
