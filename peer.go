package headrace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-yamux/v5"

	"github.com/headrace/headrace/internal/wire"
)

const (
	// linger bounds each wait that a frozen peer could impose on a Close.
	linger = 250 * time.Millisecond
	// maxStreamWindow is the most that a Stream buffers for a slow reader.
	maxStreamWindow = 2 << 20
	// maxStreams is how many streams, calls and RDMA lanes a peer may have open.
	maxStreams = 8192
)

// A Peer is an authenticated connection to another engine. Either end can do
// anything, whoever dialled. A peer that is silent for Config.Timeout is lost.
type Peer struct {
	engine  *Engine
	address string
	we      side
	// dialled is where lanes connect: the very IP address that the control
	// channel reached, since a name may stand for many.
	dialled string
	terms
	session *yamux.Session
	paths   [transportCount]*path

	ctx    context.Context // ends when the peer is closed or lost, with the reason
	cancel context.CancelCauseFunc
	tasks  gate // calls being answered, lanes being opened, and remotes
	quit   context.CancelCauseFunc
	done   chan struct{}

	workers     crew
	servedLanes atomic.Int32
	// tunnels is set once a TCP lane has had to go inside the control channel.
	tunnels atomic.Bool
	// owesDelivery is set once the application has said something that a Close
	// could cut off.
	owesDelivery atomic.Bool
	// notifying holds the writes that wait for the answer to a notification. That
	// comes on a lane, which the end of the control channel could overtake.
	notifying gate
}

// newPeer takes over conn, and calls proved once the other end has proved the key.
func (e *Engine) newPeer(ctx context.Context, conn net.Conn, we side, address string, policy Encryption, proved func()) (*Peer, error) {
	p := &Peer{engine: e, address: address, we: we, dialled: conn.RemoteAddr().String(), done: make(chan struct{})}
	err := duringHandshake(ctx, conn, func() error {
		secure, err := e.authenticate(conn, we, credentials{secret: []byte(e.config.Key), encrypt: true})
		if err != nil {
			return err
		}
		proved()
		if p.terms, err = e.greet(secure, we, policy); err != nil {
			return err
		}
		p.session, err = newSession(secure, we, e.config.Timeout)
		return err
	})
	if err != nil {
		return nil, err
	}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	for _, t := range preference {
		p.paths[t] = newPath(p, t)
	}
	var closing context.Context
	closing, p.quit = context.WithCancelCause(e.ctx)
	e.stats.peers.Add(1)
	if !e.tasks.spawn(func() { p.run(closing) }) {
		e.stats.peers.Add(-1)
		_ = p.session.Close()
		return nil, closedError("engine")
	}
	return p, nil
}

func newSession(conn net.Conn, we side, timeout time.Duration) (*yamux.Session, error) {
	config := yamux.DefaultConfig()
	config.LogOutput = io.Discard
	config.KeepAliveInterval = timeout / 4
	config.ConnectionWriteTimeout = timeout // also how long a ping waits
	config.MaxStreamWindowSize = maxStreamWindow
	config.MaxIncomingStreams = maxStreams
	if we == dialler {
		return yamux.Client(conn, config, nil)
	}
	return yamux.Server(conn, config, nil)
}

// run is the peer's life. closing ends when this end wants it to.
func (p *Peer) run(closing context.Context) {
	defer close(p.done)
	defer p.engine.stats.peers.Add(-1)
	p.log(slog.LevelDebug, "connected", "id", p.ID(), "same_host", p.sameHost, "tcp_encrypted", p.encrypted)
	if p.we == acceptor {
		p.engine.arrivals.add(p)
	}
	p.tasks.spawn(p.answerCalls)
	select {
	case <-p.ctx.Done():
	case <-closing.Done():
		p.sayGoodbye()
		p.cancel(context.Cause(closing))
	}
	p.quit(nil)
	p.log(slog.LevelDebug, "disconnected", "reason", p.Err())
	p.engine.arrivals.remove(p)
	_ = p.session.Close()
	p.tasks.close()
	for _, t := range preference {
		p.paths[t].closeIdle()
	}
}

// sayGoodbye gives what was written to streams, and the answers to notifications,
// a moment to arrive.
func (p *Peer) sayGoodbye() {
	if p.owesDelivery.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), linger)
		defer cancel()
		_, _ = p.ask(ctx, wire.Call{Goodbye: true})
	}
}

// Addr returns the address that was dialled, or that the peer dialled from.
func (p *Peer) Addr() string { return p.address }

// Encryption returns the stricter of the two ends' policies.
func (p *Peer) Encryption() Encryption { return p.policy }

// ID returns the other engine's ID, which changes when it restarts.
func (p *Peer) ID() string { return p.hello.Engine }

// Version returns the protocol version that the peer speaks.
func (p *Peer) Version() int { return p.hello.Version }

// Done is closed when the peer is closed or lost.
func (p *Peer) Done() <-chan struct{} { return p.ctx.Done() }

// Err returns nil while the peer is connected, and then ErrClosed or ErrPeerLost.
func (p *Peer) Err() error { return context.Cause(p.ctx) }

// Close ends the connection with all its transfers and streams, in both
// directions, and waits until none of them touches this process's memory.
func (p *Peer) Close() error {
	p.quit(closedError("peer"))
	<-p.done
	return nil
}

// A Path is how one transport stands between two engines.
type Path struct {
	Transport Transport
	Encrypted bool
	// Err is nil if a probe has crossed, and a *PathError if the path is to
	// blame and not the peer or the context.
	Err error
	// Rails is empty except for RDMA, which works if any of them does.
	Rails []Rail
}

// A Rail is a pair of RDMA ports, each named as mlx5_0:1.
type Rail struct {
	// One of the two is empty if the other has never reached anything.
	Local, Remote string
	// Standby means that the rail is used only while no nearer one works.
	Standby bool
	Err     error
}

// Paths probes each transport and rail that is not known to work, unless it has
// failed only a moment ago. It returns the transports best first.
func (p *Peer) Paths(ctx context.Context) []Path {
	paths := make([]Path, len(preference))
	for i, t := range preference {
		paths[i] = p.paths[t].describe(ctx)
	}
	return paths
}

func (p *Peer) encrypts(t Transport) bool { return t == TCP && p.encrypted }

func (p *Peer) log(level slog.Level, message string, more ...any) {
	p.engine.config.Logger.Log(context.Background(), level, message, append([]any{"peer", p.address}, more...)...)
}

// explain prefers the peer's end to the error that this caused.
func (p *Peer) explain(err error) error {
	if err != nil && p.session.IsClosed() {
		<-p.ctx.Done() // answerCalls is about to say why
	}
	return explain(p.ctx, err)
}

// open makes a call on a new stream, and returns the stream for what follows.
func (p *Peer) open(ctx context.Context, call wire.Call) (*Stream, wire.Answer, error) {
	ctx, cancel := p.engine.bounded(ctx, p.ctx)
	defer cancel()
	var answer wire.Answer
	inner, err := p.session.OpenStream(ctx)
	if err != nil {
		return nil, answer, p.explain(explain(ctx, err))
	}
	stream := p.newStream(inner)
	err = duringHandshake(ctx, stream, func() error {
		if err := wire.WriteMessage(stream, call); err != nil {
			return err
		}
		if err := wire.ReadMessage(stream, &answer); err != nil {
			return err
		}
		return decodeError(answer.Code, answer.Text)
	})
	if err != nil {
		return nil, answer, err
	}
	return stream, answer, nil
}

// ask makes a call that ends with its answer.
func (p *Peer) ask(ctx context.Context, call wire.Call) (wire.Answer, error) {
	stream, answer, err := p.open(ctx, call)
	if err == nil {
		_ = stream.Close()
	}
	return answer, err
}

func (p *Peer) answerCalls() {
	for {
		inner, err := p.session.AcceptStream()
		if errors.Is(err, yamux.ErrKeepAliveTimeout) || errors.Is(err, yamux.ErrConnectionWriteTimeout) {
			p.cancel(fmt.Errorf("%w: %w", ErrPeerLost, p.engine.timeoutError()))
			return
		} else if err != nil {
			p.cancel(fmt.Errorf("%w: it closed the connection, or the network did", ErrPeerLost))
			return
		}
		p.tasks.spawn(func() { p.answer(p.newStream(inner)) })
	}
}

func (p *Peer) answer(stream *Stream) {
	var call wire.Call
	ctx, cancel := p.engine.bounded(p.ctx, p.ctx)
	err := duringHandshake(ctx, stream, func() error { return wire.ReadMessage(stream, &call) })
	cancel()
	if err != nil {
		return
	}
	if call.Stream != "" {
		p.answerStream(stream, call.Stream)
		return
	}
	defer stream.Close()
	switch {
	case call.Lane != nil:
		p.answerLane(stream, *call.Lane)
	case call.Attach != nil:
		if grant, err := p.engine.describe(*call.Attach); err != nil {
			_ = reply(stream, err)
		} else {
			_ = wire.WriteMessage(stream, wire.Answer{Grant: &grant})
		}
	case call.Ports != "":
		p.answerPorts(stream, call.Ports)
	case call.Goodbye:
		p.notifying.close()
		_ = reply(stream, nil)
	default:
		_ = reply(stream, p.engine.killLanes(p.ctx, call.Fence))
	}
}

func reply(w io.Writer, err error) error {
	code, text := encodeError(err)
	return wire.WriteMessage(w, wire.Answer{Code: code, Text: text})
}
