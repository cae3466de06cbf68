package headrace

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/transport/shm"
	"github.com/headrace/headrace/internal/wire"
)

// A lane starts as a call on the control channel, from whichever end wants it.
// An RDMA lane keeps that stream as its pipe. The others need a connection of
// their own, which the end that dialled the control channel dials too, since the
// other may not be reachable. The call's ticket binds the two.

// A ticket is a lane that an acceptor expects. It admits one connection.
type ticket struct {
	credentials
	network   string
	delivered chan net.Conn   // unbuffered, so that a connection always has one owner
	expired   <-chan struct{} // nobody waits any more
}

// ruleOut says why t cannot work with this peer, where that is known without
// asking it.
func (p *Peer) ruleOut(t Transport) error {
	absent := func(reason string) error { return &transport.Unavailable{Reason: errors.New(reason), Absent: true} }
	switch {
	case t != TCP && p.policy == EncryptAlways:
		return absent("it cannot be encrypted, and one end has encryption set to always")
	case t == SharedMemory && !p.sameHost:
		return absent("the peer is on another host")
	}
	if hardware, ok := p.engine.transports[t].(interface{ Check() error }); ok {
		return hardware.Check()
	}
	return nil
}

// openLane sets up one end of a lane. announce makes or answers the call, and
// returns its stream, which is closed unless it becomes the lane's pipe. The
// pipe is aborted when the peer ends.
func (p *Peer) openLane(t Transport, call wire.LaneCall, role transport.Role, announce func(context.Context) (*Stream, error)) (*laneEnd, error) {
	ctx, cancel := p.engine.bounded(p.ctx, p.ctx)
	defer cancel()
	var conn net.Conn
	var err error
	if t == RDMA {
		conn, err = announce(ctx)
	} else {
		conn, err = p.connectLane(ctx, t, call, announce)
	}
	if err != nil {
		return nil, explain(ctx, err)
	}

	end := &laneEnd{id: call.ID, pipe: transport.NewPipe(conn)}
	end.decoder.From = end.pipe
	stop := context.AfterFunc(ctx, func() { end.pipe.Abort(context.Cause(ctx)) })
	end.transport, err = p.engine.transports[t].Open(end.pipe, role)
	if stop(); err != nil {
		_ = end.pipe.Flush() // it may hold the reason
		end.pipe.Abort(err)
		return nil, explain(ctx, err)
	}
	end.release = context.AfterFunc(p.ctx, func() { end.pipe.Abort(p.Err()) })
	return end, nil
}

func (p *Peer) connectLane(ctx context.Context, t Transport, call wire.LaneCall, announce func(context.Context) (*Stream, error)) (conn net.Conn, err error) {
	expected := &ticket{
		credentials: credentials{lane: call.ID, secret: call.Secret, encrypt: p.encrypts(t)},
		network:     map[Transport]string{TCP: "tcp", SharedMemory: "unix"}[t],
		delivered:   make(chan net.Conn), expired: ctx.Done(),
	}
	if p.we == acceptor {
		if !p.engine.tickets.add(call.ID, expected) {
			return nil, errors.New("the lane's ticket is in use")
		}
		defer p.engine.tickets.take(call.ID)
	}
	stream, err := announce(ctx)
	if err != nil {
		return nil, err
	}
	defer stream.Close()

	if p.we == dialler {
		conn, err = p.dialLane(ctx, expected)
		_ = reply(stream, err)
		return conn, err
	}
	var dialled wire.Answer
	if err := duringHandshake(ctx, stream, func() error { return wire.ReadMessage(stream, &dialled) }); err != nil {
		return nil, err
	}
	if err := decodeError(dialled.Code, dialled.Text); err != nil {
		return nil, err
	}
	select {
	case conn = <-expected.delivered:
		return conn, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (p *Peer) dialLane(ctx context.Context, t *ticket) (conn net.Conn, err error) {
	if t.network == "unix" {
		conn, err = shm.Dial(ctx, p.hello.Socket)
	} else {
		conn, err = dialTCP(ctx, p.dialled)
	}
	if err != nil {
		return nil, err
	}
	if conn, err = p.engine.authenticateLane(ctx, conn, dialler, t); err != nil {
		return nil, fmt.Errorf("the peer did not take a second connection: %w", err)
	}
	return conn, nil
}

// redeem gives conn to the lane that expects it, or closes it.
func (e *Engine) redeem(ctx context.Context, lane wire.ID, conn net.Conn) error {
	t, ok := e.tickets.take(lane)
	if !ok || t.network != conn.LocalAddr().Network() {
		_ = conn.Close()
		return errors.New("no lane has that ticket")
	}
	conn, err := e.authenticateLane(ctx, conn, acceptor, t)
	if err != nil {
		return err
	}
	select {
	case t.delivered <- conn:
		return nil
	case <-t.expired:
		return conn.Close()
	}
}

func (e *Engine) authenticateLane(ctx context.Context, conn net.Conn, we side, t *ticket) (proved net.Conn, err error) {
	err = duringHandshake(ctx, conn, func() (err error) {
		proved, err = e.authenticate(conn, we, t.credentials)
		return err
	})
	if errors.Is(err, ErrKeyMismatch) {
		err = errors.New("the lane's ticket is wrong")
	}
	return proved, err
}
