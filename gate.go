package headrace

import (
	"maps"
	"slices"
	"sync"
)

// A gate is how everything here is closed: it turns newcomers away, tells those
// inside to stop, and waits until they have left. The zero value is open.
type gate struct {
	mu     sync.Mutex
	closed bool
	inside map[*pass]struct{}
	left   sync.WaitGroup
}

// A pass is one visitor's stay.
type pass struct {
	gate  *gate
	abort func()
}

// enter returns nil if the gate is closed. abort, which may be nil, makes the
// visitor leave soon; it can still be called just after leave has returned true.
func (g *gate) enter(abort func()) *pass {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return nil
	}
	if g.inside == nil {
		g.inside = make(map[*pass]struct{})
	}
	p := &pass{g, abort}
	g.inside[p] = struct{}{}
	g.left.Add(1)
	return p
}

// leave reports whether the gate was closed during the stay.
func (p *pass) leave() (aborted bool) {
	p.gate.mu.Lock()
	defer p.gate.mu.Unlock()
	delete(p.gate.inside, p)
	p.gate.left.Done()
	return p.gate.closed
}

// spawn runs task in a goroutine that close waits for, unless the gate is closed.
func (g *gate) spawn(task func()) bool {
	p := g.enter(nil)
	if p == nil {
		return false
	}
	go func() {
		defer p.leave()
		task()
	}()
	return true
}

// own makes the gate the owner of something that shut closes. The function that
// it returns runs shut once, and the gate's close calls it too. If the gate is
// closed already, own runs shut and reports false.
func (g *gate) own(shut func()) (closeOwned func(), ok bool) {
	entered := make(chan *pass, 1) // the gate may close before enter has returned
	closeOwned = sync.OnceFunc(func() {
		shut()
		if p := <-entered; p != nil {
			p.leave()
		}
	})
	p := g.enter(closeOwned)
	if entered <- p; p == nil {
		closeOwned()
	}
	return closeOwned, p != nil
}

// close may be called many times at once; each call waits.
func (g *gate) close() {
	g.mu.Lock()
	g.closed = true
	inside := g.inside
	g.inside = nil
	g.mu.Unlock()
	for p := range inside {
		if p.abort != nil {
			p.abort()
		}
	}
	g.left.Wait()
}

// A registry is a map that many goroutines share.
type registry[K comparable, V any] struct {
	mu      sync.RWMutex
	entries map[K]V
}

// add reports false, and changes nothing, if key is taken.
func (r *registry[K, V]) add(key K, value V) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, taken := r.entries[key]; taken {
		return false
	}
	if r.entries == nil {
		r.entries = make(map[K]V)
	}
	r.entries[key] = value
	return true
}

func (r *registry[K, V]) get(key K) (V, bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	value, ok := r.entries[key]
	return value, ok
}

// take removes an entry, and gives it to one caller only.
func (r *registry[K, V]) take(key K) (V, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	value, ok := r.entries[key]
	delete(r.entries, key)
	return value, ok
}

func (r *registry[K, V]) values() []V {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return slices.Collect(maps.Values(r.entries))
}
