package dispatch

import (
	"cmp"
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
	listing *live.Listing
	layout  *layout // of rank 0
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
func (c *coordinator) answer(ctx context.Context, stream *headrace.Stream) {
	in, out := codec.NewDecoder(stream), codec.NewEncoder(stream)
	_ = stream.SetReadDeadline(time.Now().Add(headrace.DefaultTimeout))
	request, err := live.DecodeRequest(in)
	if err != nil {
		_ = manifest.Reply(out, err, nil)
		return
	}
	_ = stream.SetReadDeadline(time.Time{})
	r := &reader{Request: request}
	defer c.dismiss(r)

	// The stream is read all along, to notice a reader that leaves while it waits.
	var listening sync.WaitGroup
	defer listening.Wait()
	defer stream.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	questions := make(chan live.Question, 1)
	listening.Go(func() {
		defer close(questions)
		defer cancel()
		for {
			q, err := live.DecodeQuestion(in)
			if err != nil || len(questions) > 0 {
				return
			}
			questions <- q
		}
	})
	reply := func(verdict error, body func()) bool {
		return ctx.Err() == nil && manifest.Reply(out, nil, func() {
			if live.EncodeVerdict(out, verdict); verdict == nil {
				body()
			}
		}) == nil && verdict == nil
	}
	grant := func() { live.Grant{Publisher: c.id, Version: r.version, Listing: r.listing}.Encode(out, r.Known) }
	if !reply(c.grant(ctx, r), grant) {
		return
	}
	for q := range questions {
		if held, err := c.consider(ctx, r, q); !reply(err, func() { out.Bool(held); out.Text(r.token) }) {
			return
		}
	}
}

// grant returns once r has been given a version that it wants, or cannot be in time.
func (c *coordinator) grant(ctx context.Context, r *reader) error {
	for began := time.Now(); ; {
		if err := c.await(ctx, r, began); err != nil {
			return err
		}
		// A check that an update has overtaken says nothing, and the next version will do.
		if held, err := c.consider(ctx, r, live.Question{Check: true}); held {
			return err
		}
	}
}

// consider fills r's window, and reports whether r has held its version until now.
func (c *coordinator) consider(ctx context.Context, r *reader, q live.Question) (held bool, err error) {
	if len(q.Ranges) > 0 && r.window == nil {
		r.window, r.token, err = exportWindow(c.engine)
	}
	if err == nil {
		err = r.layout.pack(ctx, r.window, q.Ranges)
	}
	if err == nil && q.Check {
		err = c.check(ctx, r.Timeout)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.holding[r] {
		return false, nil
	}
	return true, cmp.Or(c.broken, err)
}

func (c *coordinator) await(ctx context.Context, r *reader, began time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.waiting[r] = true
	c.admit(r)
	for c.waiting[r] && ctx.Err() == nil && c.broken == nil {
		limit := r.Wait
		if c.state != serving {
			limit = max(r.Wait, r.Timeout)
		}
		if passed := c.version > r.AtMost || c.version == r.AtMost && c.state == updating; passed || time.Since(began) >= limit {
			delete(c.waiting, r)
			return fmt.Errorf("%w: the publisher %s%s", ErrUnexpected, c.standing(), r.wish())
		}
		c.awaitChange(ctx, limit-time.Since(began))
	}
	return cmp.Or(c.broken, ctx.Err())
}

// standing says why a reader has to wait. Its caller has the lock.
func (c *coordinator) standing() string {
	switch {
	case c.state == serving:
		return fmt.Sprint("has version ", c.version)
	case c.version == 0:
		return "waits for " + c.absentees() + " to publish"
	case len(c.seats) > 1 && c.state == updating:
		return fmt.Sprintf("waits for %s to commit the update after version %d", c.absentees(), c.version)
	}
	return fmt.Sprint("is in an update after version ", c.version)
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
func (c *coordinator) admit(r *reader) {
	if c.state == serving && r.AtLeast <= c.version && c.version <= r.AtMost {
		delete(c.waiting, r)
		c.holding[r], r.version, r.listing, r.layout = true, c.version, c.listing, c.layout
	}
}

func (c *coordinator) dismiss(r *reader) {
	if r.window != nil {
		defer r.window.Close()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.waiting, r)
	if delete(c.holding, r); c.state == draining && len(c.holding) == 0 {
		c.announce()
	}
}
