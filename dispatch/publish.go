package dispatch

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/safetensors"
)

// A LiveTensor lies at Offset of Region, in row-major order. Several may share a
// region, or the same bytes.
type LiveTensor struct {
	safetensors.Tensor
	// Region belongs to the publisher's engine. It may be nil for no bytes.
	Region *headrace.Region
	Offset int64
}

// PublishOptions configures Publish. The zero value is ready for use.
type PublishOptions struct {
	Metadata map[string]string
	// Version is the number of the first version; 0 means 1.
	Version int64
	// Check, unless it is nil, is called for each reader that is about to get a
	// version, and around each of its reads. Its error goes to that reader instead. It is for a caller whose
	// tensors can be moved behind its back, and must return once ctx has ended.
	Check func(ctx context.Context) error
	// Logger is silent if nil.
	Logger *slog.Logger
}

// An Update describes the next version. The zero value keeps the tensors where
// they are, and counts up by one.
type Update struct {
	// Tensors and Metadata, unless they are nil, replace all that were published.
	Tensors  []LiveTensor
	Metadata map[string]string
	// Version, unless it is 0, must be greater than the last.
	Version int64
}

// A Publisher serves live tensors. It is safe for concurrent use.
type Publisher struct {
	engine    *headrace.Engine
	id        string
	logger    *slog.Logger
	check     func(context.Context) error
	listeners listeners
	running   sync.WaitGroup
	close     func() error

	mu      sync.Mutex
	state   publisherState
	version int64
	layout  *layout
	// waiting readers have asked for a version, and holding ones have the current one.
	waiting, holding map[*reader]bool
	changed          chan struct{} // closed and replaced at each change of the above
}

type publisherState int

const (
	serving  publisherState = iota
	draining                // an update waits for readers
	updating
	withdrawn
)

var errPublisherClosed = fmt.Errorf("the publisher is %w", headrace.ErrClosed)

// Publish serves tensors where they lie, without copying them. Their bytes must
// not change, nor their regions be closed, but between BeginUpdate and Commit.
// engine must listen, and can have one publisher or server at a time.
func Publish(engine *headrace.Engine, tensors []LiveTensor, opts PublishOptions) (*Publisher, error) {
	switch {
	case engine == nil || engine.Addr() == "":
		return nil, errors.New("publish: the engine does not listen; set Config.Listen")
	case opts.Version < 0:
		return nil, fmt.Errorf("publish: the version %d is negative", opts.Version)
	}
	first, err := newLayout(tensors, opts.Metadata, &layout{engine: engine})
	if err != nil {
		return nil, fmt.Errorf("publish: %w", err)
	}
	p := &Publisher{
		engine: engine, id: rand.Text(), logger: orSilent(opts.Logger), version: cmp.Or(opts.Version, 1), layout: first,
		check: opts.Check, waiting: map[*reader]bool{}, holding: map[*reader]bool{}, changed: make(chan struct{}),
	}
	if p.listeners, err = listen(engine, holdStream); err != nil {
		first.closeExcept(new(layout))
		return nil, fmt.Errorf("publish: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	p.listeners.accept(ctx, &p.running, refusePull, p.answer)
	p.close = sync.OnceValue(func() error {
		p.mu.Lock()
		clear(p.holding)
		p.enter(withdrawn)
		p.mu.Unlock()
		stop()
		p.running.Wait()
		p.layout.closeExcept(new(layout))
		return p.listeners.close()
	})
	return p, nil
}

// Address returns the SOURCE to give to readers.
func (p *Publisher) Address() string { return p.engine.Addr() }

// Version returns the number of the last version that was announced.
func (p *Publisher) Version() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.version
}

// BeginUpdate makes new readers wait, gives those that hold the current version
// up to wait to release it, and returns how many it then cut off. From then on no
// read of that version succeeds, and the tensors may be changed, moved or freed
// until Commit. If ctx ends first, the version is served as before.
func (p *Publisher) BeginUpdate(ctx context.Context, wait time.Duration) (cutOff int, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.state == withdrawn:
		return 0, errPublisherClosed
	case p.state != serving:
		return 0, errors.New("an update has begun already; commit that one first")
	}
	p.enter(draining)
	for began := time.Now(); len(p.holding) > 0 && time.Since(began) < wait && ctx.Err() == nil; {
		p.awaitChange(ctx, wait-time.Since(began))
	}
	if p.state == withdrawn {
		return 0, errPublisherClosed
	} else if err := ctx.Err(); err != nil {
		p.enter(serving)
		return 0, err
	}
	if cutOff = len(p.holding); cutOff > 0 {
		p.logger.Warn("an update has cut off readers", "readers", cutOff, "version", p.version, "waited", wait)
	}
	clear(p.holding)
	p.enter(updating)
	return cutOff, nil
}

// Commit ends an update, and returns the number of the version that it announces.
// All writes to the tensors must be complete, on a GPU too. Regions that hold no
// tensor now are no longer exported. If Commit fails, the update goes on.
func (p *Publisher) Commit(update Update) (int64, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	version := cmp.Or(update.Version, p.version+1)
	switch {
	case p.state == withdrawn:
		return 0, errPublisherClosed
	case p.state != updating:
		return 0, errors.New("commit: no update has begun")
	case version <= p.version:
		return 0, fmt.Errorf("commit: version %d does not come after %d", version, p.version)
	}
	next, err := p.layout.updated(update)
	if err != nil {
		return 0, fmt.Errorf("commit: %w", err)
	}
	p.layout.closeExcept(next)
	p.version, p.layout = version, next
	p.enter(serving)
	return version, nil
}

// Close cuts off all readers, and leaves the regions open. No reader can hold it up.
func (p *Publisher) Close() error { return p.close() }

// enter admits the waiting readers at once, so that updates in quick succession
// cannot starve them. Its caller has the lock.
func (p *Publisher) enter(state publisherState) {
	p.state = state
	for r := range p.waiting {
		p.admit(r)
	}
	p.announce()
}

func (p *Publisher) announce() {
	close(p.changed)
	p.changed = make(chan struct{})
}

// awaitChange lets go of the lock while it waits.
func (p *Publisher) awaitChange(ctx context.Context, limit time.Duration) {
	changed := p.changed
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case <-changed:
	case <-ctx.Done():
	case <-time.After(limit):
	}
}
