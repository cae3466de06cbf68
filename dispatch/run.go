package dispatch

import (
	"context"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/dirsink"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
	"github.com/headrace/headrace/dispatch/internal/ring"
)

// Below minRingBytes, meeting other pullers costs more than it saves. Above
// maxRingBytes a tree could have more units than a ring takes.
const (
	minRingBytes = 8 << 20
	maxRingBytes = (ring.MaxUnits - 2*manifest.MaxEntries) * manifest.ChunkSize
)

// A run is one pass of the pipeline, in a ring or alone.
type run struct {
	pipeline interface{ Wait() error }
	member   *ring.Member // nil if it is alone
}

// Wait does the work, and must be called.
func (r run) Wait() error { return r.pipeline.Wait() }

func (r run) linger() {
	if r.member != nil {
		r.member.Linger()
	}
}

func (r run) leave() {
	if r.member != nil {
		r.member.Leave()
	}
}

// startRun completes a plan that has its sink. With no store the run relays nothing.
func (p *pull) startRun(ctx context.Context, engine *headrace.Engine, offered offer, plan pipeline.Plan, store ring.Store) run {
	plan.Catalog, plan.Supplies, plan.Lookahead, plan.Counters, plan.Limit = offered, offered.supplies(), offered.lookahead(), &p.Progress.counters, p.limit
	size := offered.Listing().Bytes
	if plan.Only != nil {
		size = int64(len(plan.Only)) * manifest.ChunkSize
	}
	server := offered.tracker()
	if p.Direct || store == nil || server == nil || size < minRingBytes || size > maxRingBytes {
		return run{pipeline: pipeline.New(ctx, plan)}
	}
	member := ring.NewMember(ctx, ring.Config{
		Engine: engine, Source: server.via, Store: store, Fetched: p.shares.of, Limit: pipeline.NewLimit(p.Rate), Logger: p.Logger,
		NewReader: func() (ring.Reader, error) { return server.buffers.take() },
	}, plan)
	return run{member, member}
}

func (p *pull) supplyFrom(from pipeline.Source, source Source) []pipeline.Supply {
	return []pipeline.Supply{{Source: from, Workers: workers, Fetched: p.shares.of(source.name()), OnLoss: func(err error) {
		p.Logger.Warn("going on without a source", "source", source.name(), "reason", err)
	}}}
}

// A sinkStore relays from the files of a pull. It verifies them again, so whatever
// else comes to lie at their paths is never passed on.
type sinkStore struct{ *dirsink.Sink }

func (s sinkStore) Read(_ context.Context, chunks []pipeline.Chunk, into *headrace.Region, offset int64) error {
	window := into.Bytes()[offset:]
	for _, chunk := range chunks {
		if chunk.Length == 0 {
			continue
		}
		if err := s.ReadBack(chunk, window[:chunk.Length]); err != nil {
			clear(window[:chunk.Length])
			return err
		}
		window = window[chunk.Length:]
	}
	return nil
}
