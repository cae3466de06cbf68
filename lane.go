package headrace

import (
	"context"
	"errors"
	"runtime/debug"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/wire"
)

// A laneEnd is what both ends of a lane have. One goroutine uses it at a time.
type laneEnd struct {
	id        wire.ID
	pipe      *transport.Pipe
	transport transport.Lane
	route     transport.Route
	encrypted bool
	meter     *meter
	release   func() bool // stops following the peer's end
	closed    bool

	// Reused by each request, so that a batch allocates nothing for its spans.
	decoder       wire.Decoder
	message       []byte
	cursor        memory.Cursor
	local, remote []memory.Range
}

var errLaneClosed = errors.New("the lane was closed")

// close returns once nothing that was started on the lane touches memory.
func (l *laneEnd) close() {
	if l.closed {
		return
	}
	l.closed = true
	l.release()
	_ = l.transport.Close()
	l.pipe.Abort(errLaneClosed)
}

// survivingFaults turns a fault in a caller's memory, such as a mapped file
// that has shrunk, into an error. A peer must not be able to crash the process.
func survivingFaults(move func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch fault := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = errors.New("the registered memory is unmapped or protected")
		default:
			panic(fault)
		}
	}()
	return move()
}

// A lane is the requester's end.
type lane struct {
	*laneEnd
	// inStep is false from the start of a request until its answer has been read
	// whole. A lane that is left out of step is closed.
	inStep   bool
	watchdog watchdog
	rail     *rail
	loan     loan
	history  wire.History // of the next request
}

// openLane needs no lock.
func (r *rail) openLane() (*lane, error) {
	p, t := r.path.peer, r.path.transport
	if err := p.ruleOut(t); err != nil {
		return nil, err
	}
	secret := newID()
	call := wire.LaneCall{Transport: t.String(), ID: newID(), Secret: secret[:]}
	end, err := p.openLane(t, r.plan, call, transport.Requester, func(ctx context.Context) (*Stream, error) {
		stream, _, err := p.open(ctx, wire.Call{Lane: &call})
		return stream, err
	})
	if err != nil {
		return nil, err
	}
	l := &lane{laneEnd: end, inStep: true, rail: r}
	l.watchdog.lane, l.watchdog.interval = l, min(p.engine.config.Timeout/samplesPerTimeout, maxSampleInterval)
	return l, nil
}

// use runs an exchange about a, and aborts the lane if ctx ends or progress stops.
func (l *lane) use(ctx context.Context, a *attachment, exchange func(*lane) error) error {
	stop := context.AfterFunc(ctx, func() { l.pipe.Abort(context.Cause(ctx)) })
	l.watchdog.begin(a)
	err := survivingFaults(func() error { return exchange(l) })
	l.watchdog.end()
	if aborted := !stop() || l.pipe.Context().Err() != nil; aborted {
		l.inStep = false
	}
	if l.inStep {
		return err
	}
	return explain(ctx, explain(l.pipe.Context(), err))
}

func (l *lane) close() {
	l.watchdog.stop()
	l.laneEnd.close()
	_ = l.cursor.Finish()
}

func (l *lane) request(op wire.Op, a *attachment, count int) {
	l.inStep = false
	l.message = wire.Request{Op: op, History: l.history, Count: count, Generation: a.Generation, Export: a.id}.Append(l.message[:0])
	if op == wire.OpRead || op == wire.OpWrite {
		l.message = wire.AppendRanges(l.message, l.remote)
	}
	l.pipe.Queue(l.message)
}

// status reads the owner's answer. An OK that is not the last one leaves the
// request open.
func (l *lane) status(last bool) (lent bool, err error) {
	status, err := l.decoder.Status()
	if err != nil {
		return false, err
	}
	l.inStep = last || status.Code != wire.OK
	return status.Lent, decodeError(status.Code, status.Text)
}

// read has the owner send l.remote, and stores it in l.local.
func (l *lane) read(a *attachment, into *memory.Region) (lent bool, err error) {
	l.request(wire.OpRead, a, len(l.remote))
	if _, err := l.status(false); err != nil {
		return false, err
	}
	l.cursor.Start(into, l.local)
	if err := l.transport.Receive(&l.cursor); err != nil {
		return false, err
	}
	return l.finish()
}

// write sends l.local, and has the owner store it in l.remote.
func (l *lane) write(a *attachment, from *memory.Region) error {
	l.request(wire.OpWrite, a, len(l.remote))
	l.cursor.Start(from, l.local)
	if _, err := l.transport.Send(&l.cursor); err != nil {
		return err
	}
	_, err := l.finish()
	return err
}

func (l *lane) finish() (lent bool, err error) {
	fileErr := l.cursor.Finish()
	if lent, err = l.status(true); err == nil {
		err = storageError(fileErr)
	}
	return lent, err
}

// check asks whether the grant still stands.
func (l *lane) check(a *attachment) error {
	l.request(wire.OpCheck, a, 0)
	_, err := l.status(true)
	return err
}

func (l *lane) notify(a *attachment, message []byte) error {
	l.request(wire.OpNotify, a, len(message))
	l.pipe.Queue(message)
	_, err := l.status(true)
	return err
}

// importHandle returns nil if the owner cannot offer direct access.
func (l *lane) importHandle(a *attachment) (transport.Handle, error) {
	l.request(wire.OpOffer, a, 0)
	if _, err := l.status(false); err != nil {
		return nil, err
	}
	handle, err := l.transport.(transport.DirectLane).Import()
	if errors.Is(err, transport.ErrNotDirect) {
		handle = nil
	} else if err != nil {
		return nil, err
	}
	if _, err := l.status(true); err != nil {
		if handle != nil {
			_ = handle.Close()
		}
		return nil, err
	}
	return handle, nil
}

// copyDirect moves l.local to or from l.remote without the owner's help.
func (l *lane) copyDirect(access Rights, region *memory.Region, handle transport.Handle) error {
	l.inStep = false
	err := l.transport.(transport.DirectLane).Copy(transport.Access(access), region, l.local, handle, l.remote)
	l.inStep = err == nil || errors.Is(err, transport.ErrNotDirect)
	return err
}
