package headrace

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/wire"
)

// MaxNotification is the longest message that Notify takes.
const MaxNotification = wire.MaxNotification

// maxRestarts is how often a transfer starts again on an export that was updated.
const maxRestarts = 8

// A Span is Length bytes, at Local in the local region and at Remote in the
// export. The spans of a batch move in no particular order.
type Span struct{ Local, Remote, Length int64 }

// A Result describes a transfer that succeeded.
type Result struct {
	Bytes int64
	// Transport carried the bytes. If the path changed on the way, it is the last
	// of SharedMemory, RDMA and TCP that carried any.
	Transport Transport
	// Encrypted is true only if TLS carried them all. RDMA is neither
	// encrypted nor authenticated on the wire.
	Encrypted bool
	// Direct means that every byte moved without the peer's CPU.
	Direct bool
}

// An Option changes one transfer.
type Option func(*transfer)

// Via requires a transport, in place of Config.Transport. If it does not work
// the transfer fails with a *PathError.
func Via(t Transport) Option { return func(x *transfer) { x.via = t } }

// Notify has a write deliver message to Export.Notification, after all its bytes
// are visible. It arrives once if the write succeeds, and otherwise at most once.
// While 1,024 are waiting to be taken, the write waits too.
func Notify(message []byte) Option {
	message = slices.Clone(message)
	return func(x *transfer) { x.notify, x.message = true, message }
}

// CallerChecks is for a read whose caller compares the bytes with a hash. Where
// they go by reference, it saves the round trip that confirms the export is still
// open, so a read that overlaps a Close or an Update may succeed with any bytes.
func CallerChecks() Option { return func(x *transfer) { x.callerChecks = true } }

// Read copies spans of the export into local. Once it has returned, for whatever
// reason, nothing more is written to local. If it fails, the spans' bytes there
// are undefined.
func (r *Remote) Read(ctx context.Context, local *Region, spans []Span, options ...Option) (Result, error) {
	return r.newTransfer(Read, local, spans, options).run(ctx)
}

// Write copies spans of local into the export. When it succeeds the bytes are
// visible to the owner, and once it has returned local can be used again.
//
// If it fails, the spans' bytes in the export are undefined. Before it returns it
// waits up to half a second for the owner to confirm that no more of them can
// land. Later writes from this engine wait for that confirmation, so they are
// never overwritten by it.
func (r *Remote) Write(ctx context.Context, local *Region, spans []Span, options ...Option) (Result, error) {
	return r.newTransfer(Write, local, spans, options).run(ctx)
}

// StartRead is Read in the background. spans can be reused at once.
func (r *Remote) StartRead(ctx context.Context, local *Region, spans []Span, options ...Option) *Op {
	return r.newTransfer(Read, local, slices.Clone(spans), options).start(ctx)
}

// StartWrite is Write in the background. spans can be reused at once. Writes that
// are under way together land in no particular order.
func (r *Remote) StartWrite(ctx context.Context, local *Region, spans []Span, options ...Option) *Op {
	return r.newTransfer(Write, local, slices.Clone(spans), options).start(ctx)
}

// An Op is a transfer in the background. Cancel it through its context.
type Op struct {
	done   chan struct{}
	result Result
	err    error
}

// Done is closed when the blocking call would have returned.
func (o *Op) Done() <-chan struct{} { return o.done }

// Wait returns the outcome, once there is one.
func (o *Op) Wait() (Result, error) {
	<-o.done
	return o.result, o.err
}

// A transfer is one call of Read or Write.
type transfer struct {
	remote  *Remote
	access  Rights
	local   *Region
	spans   []Span
	via     Transport
	notify  bool
	message []byte

	callerChecks bool
	// awaitStream is nil unless the caller's work on the GPU must end first.
	awaitStream func(context.Context) error
}

func (r *Remote) newTransfer(access Rights, local *Region, spans []Span, options []Option) *transfer {
	x := &transfer{remote: r, access: access, local: local, spans: spans, via: r.peer.engine.config.Transport}
	for _, option := range options {
		option(x)
	}
	return x
}

func (x *transfer) start(ctx context.Context) *Op {
	op := &Op{done: make(chan struct{})}
	go func() {
		defer close(op.done)
		op.result, op.err = x.run(ctx)
	}()
	return op
}

func (x *transfer) run(ctx context.Context) (Result, error) {
	result, err := x.runHeld(ctx)
	if err == nil {
		return result, nil
	}
	peer := x.remote.peer
	peer.engine.stats.failedTransfers.Add(1)
	if x.access == Read {
		return Result{}, fmt.Errorf("read from %s: %w", peer.address, callerError(ctx, err))
	}
	err = fmt.Errorf("write to %s: %w", peer.address, callerError(ctx, err))
	settling, cancel := context.WithTimeout(peer.ctx, settleWait)
	defer cancel()
	_ = peer.settleWrites(settling)
	return Result{}, err
}

// runHeld holds the region and the remote open, and ends when either is closed.
func (x *transfer) runHeld(ctx context.Context) (Result, error) {
	peer := x.remote.peer
	if x.awaitStream != nil {
		if err := x.awaitStream(ctx); err != nil {
			return Result{}, err
		}
	}
	if err := errors.Join(ctx.Err(), x.checkArguments(), peer.Err()); err != nil {
		return Result{}, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	inRegion := x.local.users.enter(func() { cancel(closedError("local region")) })
	if inRegion == nil {
		return Result{}, closedError("local region")
	}
	defer inRegion.leave()
	inRemote := x.remote.transfers.enter(func() { cancel(closedError("remote")) })
	if inRemote == nil {
		return Result{}, explain(peer.ctx, closedError("remote"))
	}
	defer inRemote.leave()

	for range maxRestarts {
		result, again, err := x.attempt(ctx)
		if !again {
			return result, explain(peer.ctx, err)
		}
	}
	return Result{}, ErrExportChanged
}

func (x *transfer) checkArguments() error {
	switch {
	case x.local == nil || x.local.engine != x.remote.peer.engine:
		return errors.New("the local region must belong to the engine that attached")
	case x.notify && x.access != Write:
		return errors.New("only a write can carry a notification")
	case len(x.message) > MaxNotification:
		return fmt.Errorf("a notification of %d bytes is over the limit of %d", len(x.message), MaxNotification)
	case x.remote.Rights()&x.access == 0:
		return ErrRights
	}
	return nil
}

// attempt runs the whole transfer on one generation of the export, and says
// whether to start again because there is a newer one.
func (x *transfer) attempt(ctx context.Context) (result Result, again bool, err error) {
	a := x.remote.attachment()
	defer a.release()
	total, err := measure(x.spans, x.local.Size(), a.Size)
	if err == nil {
		result, err = (&batch{transfer: x, attachment: a}).run(ctx, total)
	}
	if errors.Is(err, transport.ErrRevoked) || errors.Is(err, ErrRange) {
		if updated, refreshErr := x.remote.refresh(ctx, a); updated || refreshErr != nil {
			return Result{}, updated, refreshErr
		}
	}
	return result, false, err
}
