package rdma

import (
	"context"
	"errors"
	"io"
	"sync"
)

// A lifetime lets Close stop the calls and goroutines that use the devices, and
// wait for them.
type lifetime struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	mu     sync.Mutex // orders enter and end
	inside sync.WaitGroup
}

func newLifetime() *lifetime {
	l := new(lifetime)
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	return l
}

// enter reports false once the lifetime has ended. Otherwise it needs a leave.
func (l *lifetime) enter() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		return false
	}
	l.inside.Add(1)
	return true
}

func (l *lifetime) leave() { l.inside.Done() }

// spawn is for one who is inside, or before anyone can call end.
func (l *lifetime) spawn(task func()) { l.inside.Go(task) }

func (l *lifetime) end(cause error) {
	l.mu.Lock()
	l.cancel(cause)
	l.mu.Unlock()
	l.inside.Wait()
}

// either returns a context that also ends with other.
func either(ctx, other context.Context) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// A pool keeps idle things of several kinds. The zero value is empty.
type pool[K comparable, V io.Closer] struct {
	mu   sync.Mutex
	idle map[K][]V
}

func (p *pool[K, V]) take(kind K) (value V, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	idle := p.idle[kind]
	if len(idle) == 0 {
		return value, false
	}
	p.idle[kind] = idle[:len(idle)-1]
	return idle[len(idle)-1], true
}

func (p *pool[K, V]) put(kind K, value V) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.idle == nil {
		p.idle = map[K][]V{}
	}
	p.idle[kind] = append(p.idle[kind], value)
}

// close closes all that is idle, and leaves the pool usable.
func (p *pool[K, V]) close() (err error) {
	p.mu.Lock()
	idle := p.idle
	p.idle = nil
	p.mu.Unlock()
	for _, values := range idle {
		for _, value := range values {
			err = errors.Join(err, value.Close())
		}
	}
	return err
}
