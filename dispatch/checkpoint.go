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

// OpenOptions configures Open. The zero value is ready for use.
type OpenOptions struct {
	// Filter selects files, and so chooses among the checkpoints of a tree.
	Filter Filter
	// Expect is the only version id of files to take, or its first 12 or more
	// digits. A local source has to be hashed for it.
	Expect string
	// Want says which version of live tensors to take.
	Want Want
	// Direct keeps reads of served files out of rings. Without it, checkpoints that read
	// the same bytes at the same time fetch from each other, if their engines listen.
	Direct bool
	// Rate, unless it is 0, is the most bytes a second to fetch from a server, and again to relay.
	Rate int64
	// Wait, Timeout, FollowLinks and Logger are as in PullOptions. Timeout is also
	// how long to wait for a publisher's update to end.
	Wait, Timeout time.Duration
	FollowLinks   bool
	Logger        *slog.Logger
}

// A Want selects versions of live tensors. The zero value takes the current one.
// For a version newer than v, set AtLeast to v+1.
type Want struct {
	// AtLeast and Exactly count only if they are not 0.
	AtLeast, Exactly int64
	// Wait is how long to wait for such a version before failing with ErrUnexpected.
	Wait time.Duration
}

// A Version identifies the bytes of a checkpoint.
type Version struct {
	// ID is the version id of a served tree, or a publisher's random name. For a
	// local source it is empty, unless Expect was given.
	ID string
	// Number is a publisher's version, from 1 up, and 0 for files.
	Number int64
}

// A TensorRead asks for one tensor, or a part of it. Its bytes go to Offset of
// Region, end to end in row-major order.
type TensorRead struct {
	Name string
	// At most one of these selects a part: along one dimension, or along all.
	Slice *safetensors.Slice
	Box   *safetensors.Box
	// Region belongs to the checkpoint's engine. It may be nil for no bytes.
	Region *headrace.Region
	Offset int64
}

// A ReadResult describes a Checkpoint.Read that succeeded.
type ReadResult struct {
	Version      Version
	Bytes        int64  // written to the destinations
	FetchedBytes int64  // moved from the source
	Transport    string // shm, rdma, tcp, local, mixed, or none if nothing moved
	Encrypted    bool   // bytes moved, and all of them under TLS
}

// A Checkpoint is one version of a source's tensors. It is safe for concurrent
// use; calls of Read, Refresh and Release take turns.
type Checkpoint struct {
	engine *headrace.Engine
	pull   *pull

	closed context.Context //nolint:containedctx // it stands for the checkpoint's life
	close  func()
	// turn is held by the call under way, and guards pull and library.
	turn     chan struct{}
	library  library
	contents atomic.Pointer[contents]
}

// A library is a source of tensors: local files, served files or a publisher.
type library interface {
	// open moves on to the source's current version.
	open(ctx context.Context, want Want) (*contents, error)
	// read fails unless all the bytes are those of the version.
	read(ctx context.Context, version Version, l *load) error
	release()
	close()
}

// Open lists the tensors of a safetensors file, an index, a directory with one
// checkpoint, a server of any of those, or a publisher. Reads go into regions of
// engine, which even a local source needs.
//
// A publisher's updates wait, for as long as it chooses, until Release or Close.
func Open(ctx context.Context, engine *headrace.Engine, source Source, opts OpenOptions) (*Checkpoint, error) {
	if engine == nil {
		return nil, errors.New("a checkpoint needs an engine")
	}
	p, err := prepare("load", "", PullOptions{
		Filter: opts.Filter, Expect: opts.Expect, Wait: opts.Wait, Timeout: opts.Timeout, FollowLinks: opts.FollowLinks, Logger: opts.Logger,
		Direct: opts.Direct, Rate: opts.Rate,
	})
	if err != nil {
		return nil, err
	}
	c := &Checkpoint{engine: engine, pull: p, turn: make(chan struct{}, 1)}
	if c.library, err = newLibrary(ctx, p, engine, source); err != nil {
		return nil, err
	}
	closed, cancel := context.WithCancel(context.Background())
	c.closed, c.close = closed, sync.OnceFunc(func() {
		cancel()
		c.turn <- struct{}{}
		c.library.close()
	})
	if err := c.Refresh(ctx, opts.Want); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func newLibrary(ctx context.Context, p *pull, engine *headrace.Engine, source Source) (library, error) {
	source, index := source.splitIndex()
	if upstream, err := source.upstreamLibrary(ctx, p, engine, index); upstream != nil || err != nil {
		return upstream, err
	}
	if source.IsLocal() {
		return &localLibrary{localOrigin: localOrigin{p, source}, engine: engine, index: index}, nil
	}
	from, err := connect(ctx, p, engine, source, p.Wait)
	if err != nil {
		return nil, err
	}
	return &remoteLibrary{remoteOrigin: from, files: servedFiles{remoteOrigin: from, index: index}, live: subscription{remoteOrigin: from}}, nil
}

// Version returns the version that reads give.
func (c *Checkpoint) Version() Version { return c.contents.Load().version }

// Tensors returns all tensors, in the order in which they are quickest to read.
// The caller must not change the result.
func (c *Checkpoint) Tensors() []safetensors.Tensor { return c.contents.Load().tensors }

// Tensor finds a tensor by its name.
func (c *Checkpoint) Tensor(name string) (_ safetensors.Tensor, ok bool) {
	all := c.contents.Load()
	if at, ok := all.byName[name]; ok {
		return all.tensors[at], true
	}
	return safetensors.Tensor{}, false
}

// Metadata returns that of the publisher, or of the files, where the first with
// a key wins. The caller must not change the result.
func (c *Checkpoint) Metadata() map[string]string { return c.contents.Load().metadata }

// Read fills all the destinations, which must not overlap, from the checkpoint's
// version. It fails with ErrChanged if the source no longer has that. Names,
// slices and ranges are checked first. An error that is not ErrPartlyWritten
// means that nothing was written; once Read has returned, nothing more is.
func (c *Checkpoint) Read(ctx context.Context, reads []TensorRead) (result ReadResult, _ error) {
	l := &load{engine: c.engine}
	err := c.inTurn(ctx, func(ctx context.Context) error {
		all := c.contents.Load()
		if err := l.plan(all, reads); err != nil {
			return err
		}
		c.pull.Progress.reset()
		c.pull.paths = pathsUsed{}
		if err := c.library.read(ctx, all.version, l); err != nil {
			return err
		}
		result = ReadResult{Version: all.version, Bytes: l.bytes, FetchedBytes: c.pull.Progress.counters.Fetched.Load()}
		result.Transport, result.Encrypted = c.pull.paths.summary()
		return nil
	})
	switch {
	case err == nil:
		return result, nil
	case l.written.Load():
		return ReadResult{}, fmt.Errorf("%w; %w", err, ErrPartlyWritten)
	}
	return ReadResult{}, fmt.Errorf("%w; nothing was written", err)
}

// Release lets a publisher update without waiting, and keeps the connection and
// its attachments for the next Refresh. Reads work until the version changes.
// For files it does nothing.
func (c *Checkpoint) Release() {
	_ = c.inTurn(context.Background(), func(context.Context) error { // a closed checkpoint holds nothing
		c.library.release()
		return nil
	})
}

// Refresh moves on to the source's current version, or to the first that
// satisfies want, and holds it as Open does. The tensors may differ. If it fails,
// the checkpoint keeps its version, released.
func (c *Checkpoint) Refresh(ctx context.Context, want Want) error {
	if min(want.AtLeast, want.Exactly, int64(want.Wait)) < 0 || want.Exactly != 0 && want.Exactly < want.AtLeast {
		return fmt.Errorf("no version can satisfy %+v", want)
	}
	return c.inTurn(ctx, func(ctx context.Context) error {
		next, err := c.library.open(ctx, want)
		if err == nil {
			c.contents.Store(next)
		}
		return err
	})
}

// Connected reports whether the source is a peer that has not been lost. Refresh
// waits for a lost one to come back, where Open would fail at once.
func (c *Checkpoint) Connected() bool {
	remote, ok := c.library.(*remoteLibrary)
	return ok && c.inTurn(context.Background(), func(context.Context) error { return remote.peer.Err() }) == nil
}

// Close fails the call under way, waits for it, and lets go of the source.
func (c *Checkpoint) Close() error {
	c.close()
	return nil
}

var errCheckpointClosed = fmt.Errorf("the checkpoint is %w", headrace.ErrClosed)

func (c *Checkpoint) inTurn(caller context.Context, call func(context.Context) error) (err error) {
	ctx, cancel := context.WithCancel(caller)
	defer cancel()
	defer context.AfterFunc(c.closed, cancel)()
	select {
	case c.turn <- struct{}{}:
		if err = cmp.Or(ctx.Err(), c.closed.Err()); err == nil {
			err = call(ctx)
		}
		<-c.turn
	case <-ctx.Done():
		err = ctx.Err()
	}
	switch {
	case err == nil:
		return nil
	case c.closed.Err() != nil:
		return errCheckpointClosed
	}
	return cmp.Or(caller.Err(), err)
}
