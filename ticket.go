package headrace

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/transport/shm"
	"github.com/headrace/headrace/internal/wire"
)

// A lane starts as a call on the control channel, from whichever end wants it.
// An RDMA lane keeps that stream as its pipe. The others need a connection of
// their own, which the end that dialled the control channel dials too, since the
// other may not be reachable. The call's ticket binds the two. If no connection
// gets through, a TCP lane keeps the stream too.

// laneDials is how often a lane is dialled. A load balancer may send each
// connection to another replica, which does not know the ticket.
const laneDials = 8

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
	return nil
}

// transportNamed is for a peer's call. It fails if the transport is ruled out.
func (p *Peer) transportNamed(name string) (t Transport, _ error) {
	if t.UnmarshalText([]byte(name)) != nil || t == Auto {
		return t, &transport.Unavailable{Reason: errors.New("this build does not have that transport"), Absent: true}
	}
	return t, p.ruleOut(t)
}

// planRails asks the peer for its ports.
func (p *Peer) planRails(t Transport, fabric transport.Fabric) ([]transport.Rail, error) {
	if err := p.ruleOut(t); err != nil {
		return nil, err
	}
	if err := fabric.Check(); err != nil {
		return nil, err
	}
	answer, err := p.ask(p.ctx, wire.Call{Ports: t.String()})
	if err != nil {
		return nil, err
	}
	return fabric.Plan(answer.Ports)
}

func (p *Peer) answerPorts(stream *Stream, name string) {
	t, err := p.transportNamed(name)
	if err != nil {
		_ = reply(stream, err)
	} else if fabric, ok := p.engine.transports[t].(transport.Fabric); ok {
		_ = wire.WriteMessage(stream, wire.Answer{Ports: fabric.Describe()})
	} else {
		_ = reply(stream, fmt.Errorf("%v has no ports", t))
	}
}

// openLane sets up one end of a lane. announce makes or answers the call, and
// returns its stream, which is closed unless it becomes the lane's pipe. The
// pipe is aborted when the peer ends. rail is nil except for a fabric's requester.
func (p *Peer) openLane(t Transport, rail transport.Rail, call wire.LaneCall, role transport.Role, announce func(context.Context) (*Stream, error)) (*laneEnd, error) {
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
	if rail != nil {
		end.transport, err = rail.Open(end.pipe)
	} else {
		end.transport, err = p.engine.transports[t].Open(end.pipe, role)
	}
	if stop(); err != nil {
		_ = end.pipe.Flush() // it may hold the reason
		end.pipe.Abort(err)
		return nil, explain(ctx, err)
	}
	end.release = context.AfterFunc(p.ctx, func() { end.pipe.Abort(p.Err()) })
	if routed, ok := end.transport.(interface{ Route() transport.Route }); ok {
		end.route = routed.Route()
	}
	_, tunnelled := conn.(*Stream)
	end.encrypted = p.encrypts(t) || t == TCP && tunnelled
	end.meter = p.engine.stats.meter(meterKey{t, end.route.Local, role == transport.Owner})
	details := []any{"transport", t, "served", role == transport.Owner}
	if settings, ok := end.transport.(slog.LogValuer); ok && p.engine.config.Logger.Enabled(ctx, slog.LevelDebug) {
		details = append(details, "local", end.route.Local, "remote", end.route.Remote, "settings", settings.LogValue())
	}
	p.log(slog.LevelDebug, "opened a lane", details...)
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
	if p.we == dialler {
		conn, err = p.dialOrTunnel(ctx, expected, stream)
	} else {
		conn, err = awaitLane(ctx, expected, stream)
	}
	if conn != net.Conn(stream) {
		_ = stream.Close()
	}
	return conn, err
}

func (p *Peer) dialOrTunnel(ctx context.Context, t *ticket, stream *Stream) (conn net.Conn, err error) {
	if t.network == "unix" {
		conn, err = p.dialLane(ctx, t)
		_ = reply(stream, err)
		return conn, err
	}
	dials := laneDials
	if p.tunnels.Load() {
		dials = 1
	}
	// A replica that never answers must leave time for the others, and for the tunnel.
	patience := p.engine.config.Timeout / 4
	for began := time.Now(); dials > 0 && time.Since(began) < 2*patience; dials-- {
		dialling, cancel := context.WithTimeout(ctx, patience)
		conn, err = p.dialLane(dialling, t)
		if cancel(); err == nil || ctx.Err() != nil {
			_ = reply(stream, err)
			return conn, err
		}
	}
	// A peer that has died takes no connections either.
	if _, lost := p.ask(ctx, wire.Call{}); lost != nil {
		return nil, lost
	}
	if !p.tunnels.Swap(true) {
		p.log(slog.LevelWarn, "further connections do not reach the peer, so transfers share the first and are slower; "+
			"if a load balancer is in between, give it client affinity", "error", err)
	}
	if err := wire.WriteMessage(stream, wire.Answer{Tunnel: true}); err != nil {
		return nil, err
	}
	return stream, nil
}

func awaitLane(ctx context.Context, t *ticket, stream *Stream) (net.Conn, error) {
	var dialled wire.Answer
	if err := duringHandshake(ctx, stream, func() error { return wire.ReadMessage(stream, &dialled) }); err != nil {
		return nil, err
	}
	if err := decodeError(dialled.Code, dialled.Text); err != nil {
		return nil, err
	}
	if dialled.Tunnel {
		return stream, nil
	}
	select {
	case conn := <-t.delivered:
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
func (e *Engine) redeem(ctx context.Context, lane wire.ID, conn net.Conn, proved func()) error {
	t, ok := e.tickets.take(lane)
	if !ok || t.network != conn.LocalAddr().Network() {
		_ = conn.Close()
		return errors.New("no lane has that ticket")
	}
	conn, err := e.authenticateLane(ctx, conn, acceptor, t)
	if err != nil {
		return err
	}
	proved()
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
