package dispatch

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/live"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// holdStream is the engine stream that a reader keeps open to hold a version.
const holdStream = "dispatch.hold"

// A reader is one such stream.
type reader struct {
	live.Request
	grant live.Grant // zero until it is admitted
}

// refusePull is also how a reader learns that the source is a publisher.
func refusePull(_ context.Context, stream *headrace.Stream) {
	_ = stream.SetDeadline(time.Now().Add(headrace.DefaultTimeout))
	_, _ = manifest.ReadRequest(stream)
	_ = manifest.NewWriter(stream).Fail(ErrLive)
}

// answer holds a version for a reader until the stream ends, and meanwhile says
// on request whether it still does.
func (p *Publisher) answer(ctx context.Context, stream *headrace.Stream) {
	in, out := codec.NewDecoder(stream), codec.NewEncoder(stream)
	_ = stream.SetReadDeadline(time.Now().Add(headrace.DefaultTimeout))
	request, err := live.DecodeRequest(in)
	if err != nil {
		_ = manifest.Reply(out, err, nil)
		return
	}
	_ = stream.SetReadDeadline(time.Time{})
	r := &reader{Request: request}
	defer p.dismiss(r)

	// The stream is read all along, to notice a reader that leaves while it waits.
	var listening sync.WaitGroup
	defer listening.Wait()
	defer stream.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	questions := make(chan struct{}, 1)
	listening.Go(func() {
		defer close(questions)
		defer cancel()
		for in.Bool() && len(questions) == 0 {
			questions <- struct{}{}
		}
	})
	grant, err := p.await(ctx, r)
	if ctx.Err() != nil || manifest.Reply(out, err, func() { grant.Encode(out, r.Known) }) != nil || err != nil {
		return
	}
	for range questions {
		p.mu.Lock()
		held := p.holding[r]
		p.mu.Unlock()
		if out.Bool(held); out.Flush() != nil {
			return
		}
	}
}

// await returns once r holds a version that it wants, or cannot in time.
func (p *Publisher) await(ctx context.Context, r *reader) (live.Grant, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiting[r] = true
	p.admit(r)
	for began := time.Now(); p.waiting[r] && ctx.Err() == nil; {
		limit, has := r.Wait, "has"
		if p.state != serving {
			limit, has = max(r.Wait, r.Timeout), "is in an update after"
		}
		if passed := p.version > r.AtMost || p.version == r.AtMost && p.state == updating; passed || time.Since(began) >= limit {
			delete(p.waiting, r)
			return live.Grant{}, fmt.Errorf("%w: the publisher %s version %d%s", ErrUnexpected, has, p.version, r.wish())
		}
		p.awaitChange(ctx, limit-time.Since(began))
	}
	return r.grant, ctx.Err()
}

func (r *reader) wish() string {
	switch {
	case r.AtLeast == r.AtMost:
		return fmt.Sprintf(", and %d is wanted", r.AtLeast)
	case r.AtLeast > 0:
		return fmt.Sprintf(", and %d or later is wanted", r.AtLeast)
	}
	return ""
}

// admit has a waiting reader hold the current version, if it can. Its caller has the lock.
func (p *Publisher) admit(r *reader) {
	if p.state == serving && r.AtLeast <= p.version && p.version <= r.AtMost {
		delete(p.waiting, r)
		p.holding[r], r.grant = true, live.Grant{Publisher: p.id, Version: p.version, Listing: p.layout.listing}
	}
}

func (p *Publisher) dismiss(r *reader) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.waiting, r)
	if delete(p.holding, r); p.state == draining && len(p.holding) == 0 {
		p.announce()
	}
}
