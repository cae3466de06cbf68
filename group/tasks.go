package group

import (
	"context"
	"sync"
	"time"
)

// tasks owns goroutines and calls. Once it is closing, it admits no more.
type tasks struct {
	mu      sync.Mutex
	closing bool
	running sync.WaitGroup
}

func (t *tasks) enter() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.closing {
		t.running.Add(1)
	}
	return !t.closing
}

func (t *tasks) leave() { t.running.Done() }

func (t *tasks) spawn(task func()) bool {
	if !t.enter() {
		return false
	}
	go func() {
		defer t.leave()
		task()
	}()
	return true
}

func (t *tasks) close() {
	t.mu.Lock()
	t.closing = true
	t.mu.Unlock()
	t.running.Wait()
}

// either returns a context that ends with ctx or other, and has the cause of the first.
func either(ctx, other context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	if other.Err() != nil {
		cancel(context.Cause(other))
	}
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// pause reports false if ctx ends first.
func pause(ctx context.Context, length time.Duration) bool {
	select {
	case <-time.After(length):
		return true
	case <-ctx.Done():
		return false
	}
}
