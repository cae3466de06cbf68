package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/headrace/headrace"
)

// maxPuts is how many can be under way before StartPut waits.
const maxPuts = 1024

// A Put is under way in the background.
type Put struct {
	signal *uint32
	done   chan struct{}
	err    error
}

// Wait returns the outcome, once the local region can be used again.
func (p *Put) Wait() error {
	<-p.done
	return p.err
}

// A PutOption changes one put.
type PutOption func(*Put)

// Signal has a put deliver a signal to WaitSignal. It arrives once the bytes of this
// put, and of all that this rank had started to the same rank, are visible.
func Signal(value uint32) PutOption { return func(p *Put) { p.signal = &value } }

// A putQueue is the puts to one rank. They move together, and finish in order. After
// one has failed no later signal could keep its promise, so that ends them all.
type putQueue struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	last   *Put
}

// Put copies spans of local into a rank's region, and returns when they and any signal are there.
// If it fails once it has started, the spans there are undefined and the epoch is over.
func (s *Symmetric) Put(ctx context.Context, rank int, local *headrace.Region, spans []headrace.Span, options ...PutOption) error {
	p, err := s.StartPut(ctx, rank, local, spans, options...)
	if err != nil {
		return err
	}
	return p.Wait()
}

// StartPut is Put in the background, until ctx ends. spans can be reused at once, and
// local after Wait, or a Flush or collective that succeeds. While 1,024 are under way, it waits.
func (s *Symmetric) StartPut(ctx context.Context, rank int, local *headrace.Region, spans []headrace.Span, options ...PutOption) (*Put, error) {
	explain := func(err error) error { return fmt.Errorf("put to rank %d: %w", rank, callerError(ctx, err)) }
	current, err := s.enter()
	if err != nil {
		return nil, explain(err)
	}
	e := current.epoch
	if err = cmp.Or(ctx.Err(), current.check(rank, local, spans)); err == nil {
		select {
		case e.putSlots <- struct{}{}:
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if err != nil {
		current.leave()
		return nil, explain(err)
	}
	p := &Put{done: make(chan struct{})}
	for _, option := range options {
		option(p)
	}
	queue, previous := e.enqueue(rank, p)
	spans = slices.Clone(spans)
	go func() {
		defer current.leave()
		defer func() { <-e.putSlots }()
		defer close(p.done)
		if err := current.put(ctx, queue, previous, rank, local, spans, p.signal); err != nil {
			p.err = explain(err)
		}
	}()
	return p, nil
}

func (e *epoch) enqueue(rank int, p *Put) (queue *putQueue, previous *Put) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if queue = e.queues[rank]; queue == nil {
		queue = new(putQueue)
		queue.ctx, queue.cancel = context.WithCancelCause(e.ctx)
		e.queues[rank] = queue
	}
	previous, queue.last = queue.last, p
	return queue, previous
}

func (s *share) put(ctx context.Context, queue *putQueue, previous *Put, rank int, local *headrace.Region, spans []headrace.Span, value *uint32) error {
	e := s.epoch
	ctx, releaseShare := either(ctx, s.ctx)
	defer releaseShare()
	ctx, releaseQueue := either(ctx, queue.ctx)
	defer releaseQueue()
	err := s.transfer(ctx, headrace.Write, rank, local, spans)
	if err == nil && previous != nil {
		select {
		case <-previous.done:
			err = context.Cause(queue.ctx)
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	if err == nil && value != nil {
		err = e.signal(ctx, rank, signal{s.key, *value})
	}
	if err == nil {
		return nil
	}
	// The other rank may be waiting for this put.
	f, named := errors.AsType[*RankError](err)
	if !named {
		f = e.ownFault(fmt.Errorf("put to rank %d: %w", rank, err))
	}
	e.fail(f)
	if queue.cancel(f); previous != nil {
		<-previous.done
	}
	return err
}

// Flush waits until all the puts that this rank has started are visible, and returns
// the error of any that has failed in this epoch. If ctx ends first, they go on.
func (g *Group) Flush(ctx context.Context) error {
	e, err := g.enter()
	if err == nil {
		defer e.tasks.leave()
		err = e.flush(ctx)
	}
	if err != nil {
		return fmt.Errorf("flush: %w", callerError(ctx, err))
	}
	return nil
}

func (e *epoch) flush(ctx context.Context) (err error) {
	e.mu.Lock()
	queues := make([]putQueue, 0, len(e.queues))
	for _, queue := range e.queues {
		queues = append(queues, *queue)
	}
	e.mu.Unlock()
	for _, queue := range queues {
		select {
		case <-queue.last.done:
			err = cmp.Or(err, context.Cause(queue.ctx))
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return err
}
