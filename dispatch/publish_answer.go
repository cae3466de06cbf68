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
	// These are set when it is admitted.
	version int64
	layout  *layout
	// These are made on first use.
	window *headrace.Region
	token  string
}

// refusePull is also how a reader learns that the source is a publisher.
func refusePull(_ context.Context, stream *headrace.Stream) {
	_ = stream.SetDeadline(time.Now().Add(headrace.DefaultTimeout))
	_, _ = manifest.ReadRequest(stream)
	_ = manifest.NewWriter(stream).Fail(ErrLive)
}

// answer holds a version for a reader until the stream ends, and meanwhile
// answers its questions.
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
	questions := make(chan []live.Range, 1)
	listening.Go(func() {
		defer close(questions)
		defer cancel()
		for {
			ranges, err := live.DecodeQuestion(in)
			if err != nil || len(questions) > 0 {
				return
			}
			questions <- ranges
		}
	})
	if err = p.await(ctx, r); err == nil && p.check != nil {
		err = p.check(ctx)
	}
	grant := func() {
		live.Grant{Publisher: p.id, Version: r.version, Listing: r.layout.listing}.Encode(out, r.Known)
	}
	if ctx.Err() != nil || manifest.Reply(out, err, grant) != nil || err != nil {
		return
	}
	for ranges := range questions {
		held, err := p.pack(ctx, r, ranges)
		if ctx.Err() != nil || manifest.Reply(out, err, func() { out.Bool(held); out.Text(r.token) }) != nil {
			return
		}
	}
}

// pack fills r's window, and reports whether r has held its version until now.
func (p *Publisher) pack(ctx context.Context, r *reader, ranges []live.Range) (held bool, err error) {
	if len(ranges) > 0 && r.window == nil {
		r.window, r.token, err = exportWindow(p.engine)
	}
	if err == nil {
		err = r.layout.pack(ctx, r.window, ranges)
	}
	if len(ranges) == 0 && p.check != nil { // which is how each read ends
		err = p.check(ctx)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.holding[r] {
		return false, nil
	}
	return true, err
}

// await returns once r holds a version that it wants, or cannot in time.
func (p *Publisher) await(ctx context.Context, r *reader) error {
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
			return fmt.Errorf("%w: the publisher %s version %d%s", ErrUnexpected, has, p.version, r.wish())
		}
		p.awaitChange(ctx, limit-time.Since(began))
	}
	return ctx.Err()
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
		p.holding[r], r.version, r.layout = true, p.version, p.layout
	}
}

func (p *Publisher) dismiss(r *reader) {
	if r.window != nil {
		defer r.window.Close()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.waiting, r)
	if delete(p.holding, r); p.state == draining && len(p.holding) == 0 {
		p.announce()
	}
}
