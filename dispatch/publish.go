package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/safetensors"
)

// A LiveTensor lies at Offset of Region, in row-major order. Several may share a
// region, or the same bytes.
type LiveTensor struct {
	safetensors.Tensor
	// Box, unless it is nil, is the only part of the tensor that lies here. Other
	// entries of the name, at this rank or others, have the rest.
	Box *safetensors.Box
	// Region belongs to the publisher's engine. It may be nil for no bytes.
	Region *headrace.Region
	Offset int64
}

// PublishOptions configures Publish. The zero value is ready for use.
type PublishOptions struct {
	Metadata map[string]string
	// Version is the number of the first version; 0 means 1.
	Version int64
	// Check, unless it is nil, is for a caller whose tensors can be moved or written
	// behind its back. It is called before a reader gets a version and after each
	// read, and its error goes to that reader. Calls do not overlap, one may serve
	// several readers, and it must return once ctx has ended.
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

// A Publisher serves live tensors, alone or as one of several ranks. It is safe
// for concurrent use.
type Publisher struct {
	leader   leader
	address  string
	patience time.Duration // with the other ranks
	version  atomic.Int64
	closed   atomic.Bool
	close    func() error

	turn struct {
		sync.Mutex // held by the call under way
		begun      bool
		layout     *layout
	}
}

// A leader decides when readers may read, for all ranks. It is rank 0's
// coordinator, or the way there.
type leader interface {
	// begin returns once no reader holds a version.
	begin(ctx context.Context, wait time.Duration) (cutOff int, _ error)
	// commit returns nil if the version is announced. After any other error than
	// ErrRankLost, it will not be until this rank commits again.
	commit(ctx context.Context, version int64, own *layout, wait time.Duration) error
	close() error
}

var errPublisherClosed = fmt.Errorf("the publisher is %w", headrace.ErrClosed)

// Publish serves tensors where they lie, without copying them. Their bytes must
// not change, nor their regions be closed, but between BeginUpdate and Commit.
// engine must listen, and can have one publisher or server at a time.
func Publish(engine *headrace.Engine, tensors []LiveTensor, opts PublishOptions) (*Publisher, error) {
	return PublishShards(context.Background(), engine, Ranks{Size: 1}, tensors, opts)
}

// PublishShards is Publish for each of several ranks, which together are one
// source. It returns once all have called it, and fails with ErrShards unless
// their boxes make up each tensor exactly. Ranks that have the same box must have
// the same bytes there; readers spread out over them.
//
// Every rank takes part in each update. Once one has closed or died, all calls and
// reads fail with ErrRankLost.
func PublishShards(ctx context.Context, engine *headrace.Engine, ranks Ranks, tensors []LiveTensor, opts PublishOptions) (*Publisher, error) {
	p, err := newPublisher(ctx, engine, ranks, tensors, opts)
	if err != nil {
		return nil, fmt.Errorf("publish: %w", err)
	}
	return p, nil
}

func newPublisher(ctx context.Context, engine *headrace.Engine, ranks Ranks, tensors []LiveTensor, opts PublishOptions) (*Publisher, error) {
	ranks.Timeout = cmp.Or(ranks.Timeout, DefaultRankTimeout)
	switch err := ranks.Validate(); {
	case err != nil:
		return nil, err
	case engine == nil || engine.Addr() == "":
		return nil, errors.New("the engine does not listen; set Config.Listen")
	case opts.Version < 0:
		return nil, fmt.Errorf("the version %d is negative", opts.Version)
	}
	first, err := newLayout(tensors, opts.Metadata, &layout{engine: engine})
	if err != nil {
		return nil, err
	}
	p := &Publisher{address: engine.Addr(), patience: ranks.Timeout}
	if ranks.Rank == 0 {
		p.leader, err = coordinate(engine, ranks.Size, opts)
	} else {
		p.address = ranks.Leader
		p.leader, err = follow(ctx, engine, ranks, opts.Check)
	}
	if err != nil {
		first.closeExcept(new(layout))
		return nil, err
	}
	p.turn.layout = first
	p.version.Store(cmp.Or(opts.Version, 1))
	p.close = sync.OnceValue(func() error {
		p.closed.Store(true)
		err := p.leader.close()
		p.turn.Lock()
		defer p.turn.Unlock()
		p.turn.layout.closeExcept(new(layout))
		return err
	})
	if err := p.leader.commit(ctx, p.Version(), first, p.patience); err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

// Address returns the SOURCE to give to readers, which is that of rank 0.
func (p *Publisher) Address() string { return p.address }

// Version returns the number of the last version that was announced.
func (p *Publisher) Version() int64 { return p.version.Load() }

// BeginUpdate makes new readers wait, gives those that hold the current version
// up to wait to release it, and returns how many were then cut off. From then on no
// read of that version succeeds, and the tensors may be changed, moved or freed
// until Commit. If ctx ends first, the version is served as before. It does not
// wait for other ranks.
func (p *Publisher) BeginUpdate(ctx context.Context, wait time.Duration) (cutOff int, _ error) {
	err := p.inTurn(func() (err error) {
		if p.turn.begun {
			return errors.New("an update has begun already; commit that one first")
		}
		cutOff, err = p.leader.begin(ctx, wait)
		p.turn.begun = err == nil
		return err
	})
	return cutOff, err
}

// Commit ends an update, and returns the number of the version once that is
// announced, which is when every rank has committed it. All writes to the tensors
// must be complete, on a GPU too. Regions that hold no tensor now are no longer
// exported. If Commit fails, the update goes on.
func (p *Publisher) Commit(ctx context.Context, update Update) (version int64, _ error) {
	err := p.inTurn(func() error {
		switch version = cmp.Or(update.Version, p.Version()+1); {
		case !p.turn.begun:
			return errors.New("no update has begun")
		case version <= p.Version():
			return fmt.Errorf("version %d does not come after %d", version, p.Version())
		}
		return p.commit(ctx, version, update)
	})
	if err != nil {
		return 0, fmt.Errorf("commit: %w", err)
	}
	return version, nil
}

func (p *Publisher) commit(ctx context.Context, version int64, update Update) error {
	last := p.turn.layout
	next, err := last.updated(update)
	if err != nil {
		return err
	}
	if err := p.leader.commit(ctx, version, next, p.patience); err != nil {
		if next.closeExcept(last); errors.Is(err, ErrRankLost) { // rank 0 may yet announce what the caller is free to change
			last.closeExcept(new(layout))
		}
		return err
	}
	last.closeExcept(next)
	p.turn.layout, p.turn.begun = next, false
	p.version.Store(version)
	return nil
}

func (p *Publisher) inTurn(call func() error) error {
	err := errors.New("another call is beginning or committing an update")
	if !p.closed.Load() && p.turn.TryLock() {
		err = call()
		p.turn.Unlock()
	}
	if err != nil && p.closed.Load() {
		return errPublisherClosed
	}
	return err
}

// Close cuts off all readers, and leaves the regions open. No reader can hold it up.
func (p *Publisher) Close() error { return p.close() }
