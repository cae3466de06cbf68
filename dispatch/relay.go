package dispatch

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

// The pause between a relay's attempts to rejoin doubles from minRejoin to maxRejoin.
const (
	minRejoin = 250 * time.Millisecond
	maxRejoin = 15 * time.Second
)

// Relay offers what Pull has put in dest to the other pullers of the same server, until
// ctx ends, and then returns nil. Give it the pull's arguments, with Expect set to its
// version. It outlasts the server, and takes no lock on dest. A chunk that is no longer
// right is not passed on.
func Relay(ctx context.Context, engine *headrace.Engine, sources []Source, dest string, opts PullOptions) error {
	opts.Progress = nil // the pull's stays as it ended
	p, err := newPull(sources, dest, opts)
	if err != nil {
		return err
	} else if p.expected() == "" {
		return errors.New("a relay must be told which version it has")
	}
	p.sink.Finished = true
	servers := slices.DeleteFunc(slices.Clone(sources), func(s Source) bool { return !s.IsPeer() || p.Direct })
	for pause := minRejoin; ctx.Err() == nil; {
		next := min(2*pause, maxRejoin)
		for _, server := range servers {
			if err := p.relay(ctx, engine, server); err == nil {
				pause, next = minRejoin, minRejoin
				break
			} else if pause == minRejoin && ctx.Err() == nil {
				p.Logger.Info("not relaying for now", "source", server.address, "reason", err)
			}
		}
		_ = sleep(ctx, pause)
		pause = next
	}
	return nil
}

// relay returns nil if it was in the server's ring until that was lost.
func (p *pull) relay(ctx context.Context, engine *headrace.Engine, server Source) error {
	from, err := connect(ctx, p, engine, server, 0)
	if err != nil {
		return err
	}
	defer from.close()
	offered, err := from.request(ctx, p.expected(), nil)
	if err != nil {
		return err
	}
	defer offered.Close()
	sink, err := p.openSink(ctx, offered.listing)
	if err != nil {
		return err
	}
	defer sink.Close()
	run := p.startRun(ctx, engine, offered, pipeline.Plan{Sink: fullSink{}}, sinkStore{sink})
	defer run.leave()
	if err := run.Wait(); err != nil {
		return err
	}
	if offered.acknowledge(); run.member == nil { // the tree is too small for a ring
		<-ctx.Done()
	} else {
		run.member.Stay()
	}
	return nil
}

// A fullSink has every chunk.
type fullSink struct{}

func (fullSink) NewWriter() pipeline.Writer                          { return fullSink{} }
func (fullSink) Reuse(context.Context, pipeline.Chunk) (bool, error) { return true, nil }
func (fullSink) Write(context.Context, pipeline.Chunk, []byte) error { return errors.ErrUnsupported }
func (fullSink) Close()                                              {}
