package tree

import (
	"context"
	"sync"
)

// A Lister scans one path for many callers. Those who ask together share a
// scan, and while nothing changes all get the same Tree.
type Lister struct {
	ctx     context.Context // a scan outlives the caller who started it
	path    string
	options Options
	running sync.WaitGroup
	last    *Tree // belongs to the goroutine that scans

	mu       sync.Mutex
	scanning bool
	next     *scanResult // has callers, and has not begun
}

type scanResult struct {
	done chan struct{}
	tree *Tree
	err  error
}

// NewLister returns a lister whose scans end with ctx.
func NewLister(ctx context.Context, path string, options Options) *Lister {
	return &Lister{ctx: ctx, path: path, options: options}
}

// Current returns the result of a scan that began after the call did.
func (l *Lister) Current(ctx context.Context) (*Tree, error) {
	l.mu.Lock()
	if l.next == nil {
		l.next = &scanResult{done: make(chan struct{})}
	}
	result := l.next
	if !l.scanning {
		l.scanning = true
		l.running.Go(l.scan)
	}
	l.mu.Unlock()
	select {
	case <-result.done:
		return result.tree, result.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *Lister) scan() {
	for {
		l.mu.Lock()
		result := l.next
		l.next, l.scanning = nil, result != nil
		l.mu.Unlock()
		if result == nil {
			return
		}
		if result.tree, result.err = Scan(l.ctx, l.path, l.options); result.err == nil {
			if l.last == nil || !l.last.Equal(result.tree) {
				l.last = result.tree
			}
			result.tree = l.last
		}
		close(result.done)
	}
}

// Close waits for the scan under way. No call of Current may overlap it.
func (l *Lister) Close() { l.running.Wait() }
