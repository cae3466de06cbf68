package dispatch

import (
	"context"
	"errors"
	"fmt"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/gather"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
	"github.com/headrace/headrace/dispatch/internal/ring"
)

const (
	// A chunk moves whole if no more than one part in wasteShare of it is not wanted.
	wasteShare = 16
	// gatherers is how many windows of its server a checkpoint may take.
	gatherers = 8
)

// servedFiles are a checkpoint in a server's tree.
type servedFiles struct {
	*remoteOrigin
	index string
	// current is nil after a failure, which may have left its streams in any state.
	current *sealedOffer
}

// A sealedOffer is an offer with all its hashes.
type sealedOffer struct {
	*remoteOffer
	hashes [][]manifest.Hash // for each entry
	// One for each gatherer, made on first use.
	windows [gatherers]*dialogue
}

func (s *servedFiles) open(ctx context.Context, want Want, disputed []int64) (*contents, error) {
	next, err := s.seal(ctx, s.expected(), disputed)
	if err != nil {
		return nil, err
	}
	var found *contents
	if err = refuseWant(want, s.source); err == nil {
		read := func(l *load) error { return next.run(ctx, l, next.plan(l)) }
		found, err = surveyor{engine: s.engine, listing: next.listing, read: read}.survey(s.source, s.index)
	}
	if err != nil {
		next.Close()
		return nil, err
	}
	s.finish()
	s.current, found.version = next, Version{ID: next.Version()}
	return found, nil
}

// read goes on where it was after a lost connection or a bad chunk, if the
// server still has the version.
func (s *servedFiles) read(ctx context.Context, version Version, l *load) error {
	var jobs *chunkJobs
	err := s.persistAnew(ctx, func(disputed []int64) (err error) {
		if s.current != nil && s.current.via != s.peer {
			s.drop()
		}
		if s.current == nil {
			if s.current, err = s.seal(ctx, version.ID, disputed); err != nil {
				return err
			}
		}
		if jobs == nil {
			jobs = s.current.plan(l)
		}
		if err = s.current.run(ctx, l, jobs); err != nil {
			s.drop()
		}
		return err
	})
	if errors.Is(err, ErrUnexpected) || errors.Is(err, ErrLive) {
		return fmt.Errorf("%w: %s no longer has version %s", ErrChanged, s.source.address, version.ID)
	}
	return err
}

// finish lets go of the offer, which the server counts as a pull that succeeded.
func (s *servedFiles) finish() {
	if s.current != nil {
		s.current.sendReceipt()
		s.drop()
	}
}

func (s *servedFiles) drop() {
	s.current.Close()
	s.current = nil
}

func (s *servedFiles) seal(ctx context.Context, expect string, disputed []int64) (*sealedOffer, error) {
	offered, err := s.request(ctx, expect, disputed)
	if err != nil {
		return nil, err
	}
	all, err := allHashes(ctx, offered)
	if err == nil {
		err = offered.listing.CheckVersion(offered.Version(), expect)
	}
	if err != nil {
		offered.Close()
		return nil, err
	}
	o := &sealedOffer{remoteOffer: offered}
	for _, entry := range offered.listing.Entries {
		count := manifest.Chunks(entry.Size)
		o.hashes, all = append(o.hashes, all[:count]), all[count:]
	}
	return o, nil
}

func (o *sealedOffer) Close() {
	for _, w := range o.windows {
		if w != nil {
			w.close()
		}
	}
	o.remoteOffer.Close()
}

// chunkJobs are each one chunk to fetch whole, or parts of a few for the server to gather.
// The destinations get every byte of a covered chunk, so it can be relayed from there.
type chunkJobs struct{ covered, whole, gathered []*job }

func (o *sealedOffer) plan(l *load) *chunkJobs {
	var order []*job
	byChunk := map[place]*job{}
	for _, whole := range l.pieces {
		for p := range whole.cut(manifest.ChunkSize) {
			number := p.runs.Offset / manifest.ChunkSize
			at := place{p.part, number * manifest.ChunkSize}
			j := byChunk[at]
			if j == nil {
				length := min(manifest.ChunkSize, o.listing.Entries[p.part].Size-at.offset)
				j = &job{chunks: []pipeline.Chunk{{Hash: o.hashes[p.part][number], Offset: at.offset, Entry: p.part, Length: int32(length)}}}
				byChunk[at], order = j, append(order, j)
			}
			j.add(p)
		}
	}
	jobs, filling := new(chunkJobs), new(job)
	for _, j := range order {
		if j.covers() {
			jobs.covered = append(jobs.covered, j)
			continue
		} else if length := int64(j.chunks[0].Length); j.bytes >= length-length/wasteShare || len(j.pieces) > gather.MaxRuns/gather.MaxChunks {
			jobs.whole = append(jobs.whole, j)
			continue
		}
		if len(filling.chunks)%gather.MaxChunks == 0 || filling.bytes+j.bytes > gather.WindowSize {
			filling = new(job)
			jobs.gathered = append(jobs.gathered, filling)
		}
		filling.chunks, filling.pieces, filling.bytes = append(filling.chunks, j.chunks[0]), append(filling.pieces, j.pieces...), filling.bytes+j.bytes
	}
	return jobs
}

// run verifies bytes in a worker's buffer, so that no wrong one reaches a destination.
// The covered chunks come first, and are relayed while the others move.
func (o *sealedOffer) run(ctx context.Context, l *load, jobs *chunkJobs) error {
	covered, err := o.moveWhole(ctx, l, jobs.covered, true)
	defer covered.leave()
	if err == nil {
		_, err = o.moveWhole(ctx, l, jobs.whole, false)
	}
	if err == nil {
		err = runJobs(ctx, jobs.gathered, gatherers, func(ctx context.Context, worker int, j *job) error { return o.moveGathered(ctx, l, worker, j) })
	}
	if err == nil {
		covered.linger()
	}
	return err
}

// moveWhole returns a run that must be left if it relays.
func (o *sealedOffer) moveWhole(ctx context.Context, l *load, jobs []*job, relay bool) (run, error) {
	if len(jobs) == 0 {
		return run{}, nil
	}
	sink := newMemorySink(l, jobs, &o.buffers)
	var store ring.Store
	if relay {
		store = sink
	}
	moving := o.startRun(ctx, o.engine, o.remoteOffer, pipeline.Plan{Only: sink.chunks, Sink: sink}, store)
	return moving, moving.Wait()
}

func (o *sealedOffer) moveGathered(ctx context.Context, l *load, worker int, j *job) error {
	if err := pipeline.Pace(ctx, o.limit, pipeline.Chunk{Length: int32(j.bytes)}); err != nil {
		return err
	}
	b, err := o.buffers.take()
	if err != nil {
		return err
	}
	defer b.Close()
	if o.windows[worker] == nil {
		if o.windows[worker], err = o.openWindow(ctx); err != nil {
			return err
		}
	}
	w := o.windows[worker]
	verified, hash, err := fill(ctx, w, o.parts(j))
	if err != nil {
		return err
	} else if verified < len(j.chunks) {
		return pipeline.Mismatch(o.listing, j.chunks[verified])
	}
	data, err := b.Read(ctx, w.window, []headrace.Span{{Length: j.bytes}})
	if err != nil {
		return err
	}
	if manifest.Sum(data) != hash {
		return pipeline.Mismatch(o.listing, j.chunks[0])
	}
	o.Progress.counters.Fetched.Add(j.bytes)
	return l.deliver(ctx, b.region, b.start, packed(j.pieces))
}

// parts sorts a job's pieces, which are in the order of its chunks, by chunk.
func (o *sealedOffer) parts(j *job) []gather.Part {
	parts, pieces := make([]gather.Part, len(j.chunks)), j.pieces
	for i, chunk := range j.chunks {
		parts[i] = gather.Part{Offset: o.listing.Entries[chunk.Entry].Offset + chunk.Offset, Hash: chunk.Hash}
		for ; len(pieces) > 0; pieces = pieces[1:] {
			runs := pieces[0].runs
			if runs.Offset -= chunk.Offset; pieces[0].part != chunk.Entry || runs.Offset < 0 || runs.Offset >= manifest.ChunkSize {
				break
			}
			parts[i].Runs = append(parts[i].Runs, runs)
		}
	}
	return parts
}

func (o *sealedOffer) openWindow(ctx context.Context) (*dialogue, error) {
	d, err := o.startDialogue(ctx, gatherStream)
	if errors.Is(err, headrace.ErrNoListener) {
		return nil, fmt.Errorf("%s from %s: %w", o.verb, o.source.address, errServerStopped)
	} else if err != nil {
		return nil, err
	}
	var token string
	err = d.ask(ctx, func() { gather.EncodeHello(d.out, o.token) }, func() { token = manifest.DecodeToken(d.in) })
	if err == nil {
		d.window, err = o.peer.Attach(ctx, token)
	}
	if err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

// fill returns how many chunks had their hashes, and the hash of the window if all did.
func fill(ctx context.Context, d *dialogue, parts []gather.Part) (verified int, hash manifest.Hash, _ error) {
	err := d.ask(ctx, func() { gather.Encode(d.out, parts) }, func() {
		verified = int(d.in.Uint("the number of chunks", int64(len(parts))))
		d.in.Raw(hash[:])
	})
	return verified, hash, err
}
