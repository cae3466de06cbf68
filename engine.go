package headrace

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/internal/lobby"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/transport/rdma"
	"github.com/headrace/headrace/internal/transport/shm"
	"github.com/headrace/headrace/internal/transport/tcp"
	"github.com/headrace/headrace/internal/wire"
)

// ProtocolVersion is the version of the protocol that engines of this build speak.
const ProtocolVersion = wire.Version

// An Engine is a process's endpoint. It owns its regions, exports and peers.
type Engine struct {
	config     Config
	id, boot   string
	transports [transportCount]transport.Transport

	// Set only if the engine listens.
	address        string
	guessedAddress bool   // it is one of several
	socket         string // the Unix socket for shared-memory lanes
	serverTLS      *tls.Config

	ctx     context.Context // ends at Close
	cancel  context.CancelCauseFunc
	tasks   gate // listeners, handshakes and peers
	regions gate
	close   func() error

	lobby         *lobby.Lobby
	arrivals      arrivals
	exports       registry[wire.ID, *Export]
	listeners     registry[string, *StreamListener]
	tickets       registry[wire.ID, *ticket]
	served        registry[wire.ID, *servedLane]
	unsettled     unsettledWrites
	stats         counters
	copiers       crew
	absenceLogged [transportCount]atomic.Bool
	// mismatchLogged is the second of the last warning about a wrong key.
	mismatchLogged atomic.Int64
}

// New starts an engine. If it listens, peers can connect as soon as New returns.
func New(config Config) (*Engine, error) {
	if err := config.complete(); err != nil {
		return nil, err
	}
	fabric, err := rdma.New(rdma.Config{Devices: config.RDMADevices, Tuning: rdma.Tuning(*config.RDMA), Timeout: config.Timeout, Logger: config.Logger})
	if err != nil {
		return nil, err
	}
	// If RDMA is required, each transfer says so instead.
	if len(config.RDMADevices) > 0 && config.Transport != RDMA {
		if err := fabric.Check(); err != nil {
			config.Logger.Warn("the RDMA devices that were asked for cannot be used", "reason", err.Error())
		}
	}
	e := &Engine{config: config, id: rand.Text(), boot: bootID()}
	e.transports = [transportCount]transport.Transport{
		SharedMemory: shm.New(config.Logger),
		RDMA:         fabric,
		TCP:          tcp.Transport{Trusted: config.Encrypt == EncryptNever},
	}
	e.ctx, e.cancel = context.WithCancelCause(context.Background())
	e.close = sync.OnceValue(e.shutDown)
	if config.Listen != "" {
		if err := e.listen(); err != nil {
			return nil, errors.Join(err, e.Close())
		}
	}
	return e, nil
}

// ID is a random name that no other engine has, nor this process after a restart.
func (e *Engine) ID() string { return e.id }

// Config returns the engine's settings with their defaults filled in, but not its key.
func (e *Engine) Config() Config {
	config := e.config
	config.Key, config.RDMADevices, config.RDMA = "", slices.Clone(config.RDMADevices), new(*config.RDMA)
	return config
}

// Addr returns the HOST:PORT to give to others, or "" if the engine does not listen.
func (e *Engine) Addr() string { return e.address }

// AddrOn is Addr for those on the same network as the other end of a stream. An engine
// that listens on every interface, and advertises nothing, gives the stream's own.
func (e *Engine) AddrOn(stream *Stream) string {
	if !e.guessedAddress {
		return e.address
	}
	_, port, _ := net.SplitHostPort(e.address)
	return net.JoinHostPort(endpoint(stream.LocalAddr()).Addr().String(), port)
}

// Connect dials the engine at HOST[:PORT], once, and proves the key to it. ctx
// governs only the call, not the peer's life.
func (e *Engine) Connect(ctx context.Context, address string) (*Peer, error) {
	return e.ConnectAtLeast(ctx, address, e.config.Encrypt)
}

// ConnectAtLeast is Connect under the stricter of policy and the engine's own. It
// is for passing on what came from a peer under that peer's Encryption.
func (e *Engine) ConnectAtLeast(ctx context.Context, address string, policy Encryption) (*Peer, error) {
	address, err := ParseAddress(address)
	if err != nil {
		return nil, err
	}
	peer, err := e.dialPeer(ctx, address, stricter(policy, e.config.Encrypt))
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", address, callerError(ctx, err))
	}
	return peer, nil
}

// Await is Connect for an engine that may not be up yet. It tries again until
// wait has passed, unless the other end proves to have another key or version.
func (e *Engine) Await(ctx context.Context, address string, wait time.Duration) (*Peer, error) {
	if _, err := ParseAddress(address); err != nil {
		return nil, err
	}
	for end, pause := time.Now().Add(wait), minRedial; ; pause = min(2*pause, maxRedial) {
		peer, err := e.Connect(ctx, address)
		if err == nil || errors.Is(err, ErrKeyMismatch) || errors.Is(err, errOtherVersion) || e.ctx.Err() != nil || !time.Now().Before(end) {
			return peer, err
		}
		// The jitter spreads out a fleet that lost its source at one moment.
		select {
		case <-time.After(min(pause/2+mathrand.N(pause/2), time.Until(end))):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w (%w)", err, ctx.Err())
		}
	}
}

// The pause between the attempts of Await doubles from minRedial to maxRedial.
const (
	minRedial = 50 * time.Millisecond
	maxRedial = time.Second
)

func (e *Engine) dialPeer(ctx context.Context, address string, policy Encryption) (*Peer, error) {
	if err := context.Cause(e.ctx); err != nil {
		return nil, err
	}
	ctx, cancel := e.bounded(ctx, e.ctx)
	defer cancel()
	conn, err := dialTCP(ctx, address)
	if err != nil {
		return nil, explain(ctx, err)
	}
	return e.newPeer(ctx, conn, dialler, address, policy, func() {})
}

func dialTCP(ctx context.Context, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if detail, ok := errors.AsType[*net.OpError](err); ok {
		err = detail.Err // the rest repeats the address
	}
	return conn, err
}

// Accept returns a peer that has dialled this engine and is still connected.
// Such peers are served whether or not anyone accepts them.
func (e *Engine) Accept(ctx context.Context) (*Peer, error) {
	if e.address == "" {
		return nil, errors.New("accept: the engine does not listen; set Config.Listen")
	}
	for {
		peer, arrived := e.arrivals.next()
		if peer != nil {
			return peer, nil
		}
		select {
		case <-arrived:
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-e.ctx.Done():
			return nil, context.Cause(e.ctx)
		}
	}
}

// Close ends every peer, export and region, and waits for the engine's
// goroutines. No peer can hold it up. Memory from Alloc is gone afterwards.
func (e *Engine) Close() error { return e.close() }

func (e *Engine) shutDown() (err error) {
	e.cancel(closedError("engine"))
	e.tasks.close()
	e.regions.close()
	for _, t := range preference {
		err = errors.Join(err, e.transports[t].Close())
	}
	return err
}

// bounded returns a context for one exchange with a peer. It also ends with
// owner, and when the engine's timeout is up.
func (e *Engine) bounded(ctx, owner context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	timer := time.AfterFunc(e.config.Timeout, func() { cancel(e.timeoutError()) })
	stop := context.AfterFunc(owner, func() { cancel(context.Cause(owner)) })
	return ctx, func() {
		timer.Stop()
		stop()
		cancel(nil)
	}
}

func (e *Engine) timeoutError() error {
	return fmt.Errorf("%w: no progress in %v", ErrTimeout, e.config.Timeout)
}
