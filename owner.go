package headrace

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/wire"
)

// maxServedLanes bounds what one peer can make an engine hold. It is well above
// what a peer uses, since lanes that it has dropped may still be closing here.
const maxServedLanes = 1024

// A servedLane is the owner's end of a lane.
type servedLane struct {
	*laneEnd
	peer  *Peer
	abort func()        // bound once, so that requests do not allocate it
	dead  chan struct{} // closed once the lane can touch no memory
}

var errGrantEnded = errors.New("the export was closed or updated")

// answerLane opens a lane for the peer and serves it until it ends.
func (p *Peer) answerLane(stream *Stream, call wire.LaneCall) {
	defer p.servedLanes.Add(-1)
	t, err := p.transportNamed(call.Transport)
	if p.servedLanes.Add(1) > maxServedLanes {
		err = fmt.Errorf("a peer may have at most %d lanes", maxServedLanes)
	}
	if err != nil {
		_ = reply(stream, err)
		return
	}

	// The lane is known before it can carry a byte, so no fence can miss it.
	ctx, kill := context.WithCancelCause(p.ctx)
	defer kill(nil)
	s := &servedLane{peer: p, abort: func() { kill(errGrantEnded) }, dead: make(chan struct{})}
	if !p.engine.served.add(call.ID, s) {
		_ = reply(stream, errors.New("the lane's name is in use"))
		return
	}
	defer p.engine.served.take(call.ID)
	defer close(s.dead)

	s.laneEnd, err = p.openLane(t, nil, call, transport.Owner, func(context.Context) (*Stream, error) { return stream, reply(stream, nil) })
	if err == nil {
		defer s.close()
		defer context.AfterFunc(ctx, func() { s.pipe.Abort(context.Cause(ctx)) })()
		for err == nil {
			err = s.serveRequest()
		}
	}
	p.log(slog.LevelDebug, "a lane ended", "transport", t, "reason", explain(ctx, err))
}

// serveRequest answers one request. An error means that the lane is unusable.
func (s *servedLane) serveRequest() error {
	request, err := s.decoder.Request()
	if err != nil {
		return err
	}
	if request.Op == wire.OpNotify {
		return s.serveNotification(request)
	}
	var payload int64
	if s.remote, payload, err = wire.DecodeRanges(&s.decoder, request.Count, s.remote[:0]); err != nil {
		return err
	}
	began := time.Now()
	refusal, err := s.serve(request, payload)
	if payload > 0 {
		s.meter.count(rightFor(request.Op), request.History, payload, began, cmp.Or(err, refusal))
	}
	return err
}

func rightFor(op wire.Op) Rights {
	switch op {
	case wire.OpRead:
		return Read
	case wire.OpWrite, wire.OpNotify:
		return Write
	}
	return 0
}

// serve returns what the requester was told, and what makes the lane unusable.
func (s *servedLane) serve(request wire.Request, payload int64) (refusal, err error) {
	x, g, admitted, refusal := s.admit(request, s.remote, s.abort)
	if refusal != nil {
		if request.Op == wire.OpWrite {
			s.cursor.StartDropping(payload, refusal)
			err = s.transport.Receive(&s.cursor)
		}
		s.queueStatus(refusal, false)
		return refusal, err
	}

	var lent bool
	s.cursor.Start(g.view, s.remote)
	err = survivingFaults(func() (err error) {
		switch request.Op {
		case wire.OpRead:
			s.queueStatus(nil, false)
			lent, err = s.transport.Send(&s.cursor)
		case wire.OpWrite:
			err = s.transport.Receive(&s.cursor)
		case wire.OpOffer:
			err = s.offer(x, g)
		}
		return err
	})
	if err != nil {
		s.close() // before leaving, since a NIC may still be at work
	}
	refusal = storageError(s.cursor.Finish())
	if aborted := admitted.leave(); aborted {
		return nil, errGrantEnded // the abort must not hit the next request instead
	}
	s.queueStatus(refusal, lent)
	return refusal, err
}

// admit checks a request against its export. Unless it is refused, a Close or an
// Update of the export calls abort and waits until the caller has left.
func (s *servedLane) admit(request wire.Request, ranges []memory.Range, abort func()) (*Export, *grant, *pass, error) {
	needs := rightFor(request.Op)
	x, g, err := s.peer.engine.lookUp(request.Export)
	switch {
	case err != nil:
		return nil, nil, nil, err
	case g.generation != request.Generation:
		return nil, nil, nil, transport.ErrRevoked
	case x.rights&needs != needs:
		return nil, nil, nil, ErrRights
	}
	for _, r := range ranges {
		if !r.Within(g.view.Size()) {
			return nil, nil, nil, ErrRange
		}
	}
	admitted := g.users.enter(abort)
	if admitted == nil {
		return nil, nil, nil, transport.ErrRevoked
	}
	return x, g, admitted, nil
}

func (s *servedLane) serveNotification(request wire.Request) error {
	message, err := s.decoder.Bytes(request.Count)
	if err != nil {
		return err
	}
	queued := notification{Notification{s.peer, bytes.Clone(message)}, make(chan struct{})}
	defer close(queued.confirmed)
	x, _, admitted, refusal := s.admit(request, nil, nil)
	if refusal == nil {
		select {
		case x.notifications() <- queued:
			s.peer.owesDelivery.Store(true)
		default: // waiting here would keep the lane from other exports
			refusal = errFull
		}
		admitted.leave()
	}
	s.queueStatus(refusal, false)
	return s.pipe.Flush()
}

func (s *servedLane) offer(x *Export, g *grant) error {
	direct, ok := s.transport.(transport.DirectLane)
	if !ok {
		return errors.New("the peer asked for direct access over a transport that has none")
	}
	s.queueStatus(nil, false)
	return direct.Offer(g.view, transport.Access(x.rights))
}

// queueStatus leaves the status for the pipe to send before it next waits.
func (s *servedLane) queueStatus(err error, lent bool) {
	code, text := encodeError(err)
	s.message = wire.Status{Code: code, Lent: lent, Text: text}.Append(s.message[:0])
	s.pipe.Queue(s.message)
}
