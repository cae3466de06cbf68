package headrace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/headrace/headrace/internal/lobby"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/transport/shm"
	"github.com/headrace/headrace/internal/wire"
)

const (
	// acceptPause spaces out attempts while the process is out of descriptors.
	acceptPause = 100 * time.Millisecond
	// maxPeers is how many an engine may have before it turns diallers away.
	maxPeers = 16384
)

func (e *Engine) listen() error {
	address, err := ParseAddress(e.config.Listen)
	if err != nil {
		return fmt.Errorf("listen: %w", err)
	}
	if e.serverTLS, err = throwawayServerConfig(); err != nil {
		return err
	}
	port, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	if e.address, err = advertised(port.Addr().(*net.TCPAddr), e.config.Advertise); err != nil {
		return errors.Join(fmt.Errorf("advertise: %w", err), port.Close())
	}
	e.guessedAddress = e.config.Advertise == "" && port.Addr().(*net.TCPAddr).IP.IsUnspecified()
	e.lobby = lobby.New()
	// Without the socket peers are told that shared memory is unavailable.
	if socket, err := shm.Listen(); err == nil {
		e.socket = socket.Addr().String()
		e.acceptFrom(socket)
	}
	e.acceptFrom(port)
	return nil
}

func (e *Engine) acceptFrom(listener net.Listener) {
	e.tasks.spawn(func() {
		<-e.ctx.Done()
		_ = transport.HangUp(listener)
	})
	e.tasks.spawn(func() {
		for e.ctx.Err() == nil {
			conn, err := listener.Accept()
			if err == nil {
				proved := e.lobby.Enter(conn)
				if !e.tasks.spawn(func() { e.admit(conn, proved) }) {
					_ = transport.HangUp(conn)
				}
			} else if e.ctx.Err() == nil {
				e.config.Logger.Warn("cannot accept a connection", "error", err)
				time.Sleep(acceptPause)
			}
		}
	})
}

// admit makes a new connection a peer or a lane, or closes it. proved takes it
// out of the lobby.
func (e *Engine) admit(conn net.Conn, proved func()) {
	defer proved()
	ctx, cancel := e.bounded(e.ctx, e.ctx)
	defer cancel()
	var lane wire.ID
	err := duringHandshake(ctx, conn, func() (err error) {
		var preamble [wire.PreambleSize]byte
		if _, err = io.ReadFull(conn, preamble[:]); err == nil {
			lane, err = wire.ParsePreamble(preamble)
		}
		return err
	})
	_, overTCP := conn.(*net.TCPConn)
	switch {
	case err != nil:
	case lane == (wire.ID{}) && overTCP:
		_, err = e.newPeer(ctx, conn, acceptor, conn.RemoteAddr().String(), e.config.Encrypt, proved)
	default:
		err = e.redeem(ctx, lane, conn, proved)
	}
	if err == nil {
		return
	}
	e.stats.refused.Add(1)
	// Health checks and port scans are not worth a warning, and nobody without the
	// key may fill the log.
	if now := time.Now().Unix(); errors.Is(err, ErrKeyMismatch) && e.mismatchLogged.Swap(now) != now {
		e.config.Logger.Warn("refused a peer that has another cluster key", "from", conn.RemoteAddr())
	} else {
		e.config.Logger.Debug("dropped a connection", "from", conn.RemoteAddr(), "error", err)
	}
}

// duringHandshake runs steps, and closes conn if they fail or ctx ends first.
func duringHandshake(ctx context.Context, conn io.Closer, steps func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = transport.HangUp(conn) })
	err := steps()
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = transport.HangUp(conn)
	}
	return err
}

// arrivals holds the peers that have dialled in and that Accept has not returned.
type arrivals struct {
	mu      sync.Mutex
	peers   []*Peer
	arrived chan struct{}
}

func (a *arrivals) add(peer *Peer) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.peers = append(a.peers, peer)
	if a.arrived != nil {
		close(a.arrived)
		a.arrived = nil
	}
}

func (a *arrivals) remove(peer *Peer) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.peers = slices.DeleteFunc(a.peers, func(other *Peer) bool { return other == peer })
}

// next returns the oldest peer, or else a channel that the next arrival closes.
func (a *arrivals) next() (*Peer, <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.peers) > 0 {
		peer := a.peers[0]
		a.peers = slices.Delete(a.peers, 0, 1)
		return peer, nil
	}
	if a.arrived == nil {
		a.arrived = make(chan struct{})
	}
	return nil, a.arrived
}
