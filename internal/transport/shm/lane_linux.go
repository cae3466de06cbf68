package shm

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/transport/cudaipc"
	"github.com/headrace/headrace/internal/wire"
)

// Transport makes shared-memory lanes.
type Transport struct {
	mappings mappings
	grants   grantTable
	lender   cudaipc.Lender
	borrower cudaipc.Borrower
}

// New returns a transport that tells logger, once for each cause, if CUDA IPC does not work.
func New(logger *slog.Logger) *Transport {
	warn := func(remedy string) func(error) {
		var once sync.Once
		return func(reason error) {
			once.Do(func() { logger.Warn("GPU memory is staged through the host; "+remedy, "reason", reason.Error()) })
		}
	}
	t := new(Transport)
	t.lender.Refused = warn("CUDA IPC cannot share memory from a pool or from torch's expandable_segments")
	t.borrower.Refused = warn("for CUDA IPC, give both processes one IPC namespace, and GPUs with peer access")
	return t
}

// Close implements transport.Transport.
func (t *Transport) Close() error {
	t.borrower.Close()
	t.lender.Close()
	return t.grants.close()
}

// Each end of a lane has a window that the other maps: a page that starts with a
// nonce, and then its ring. The nonce is the probe, and it is wiped when the lane
// is closed, which tells the other end that nothing it copies can be trusted.
const (
	ringOffset = 4096
	windowSize = ringOffset + transport.RingSlots*memory.StagingSize
)

var errLaneClosed = errors.New("the peer has closed the lane")

type lane struct {
	transport *Transport
	pipe      *transport.Pipe
	conn      *conn
	decoder   wire.Decoder
	ring      transport.Ring
	window    *memory.Region

	peer struct {
		greeting
		window *mapping
		// readsUs is whether process_vm_readv works from its side to ours.
		readsUs bool
	}
	// recent keeps the memory that the peer last sent from mapped.
	recent [4]*mapping

	// Scratch space, reused by each payload.
	message       []byte
	ranges        []memory.Range
	source, dst   memory.Cursor
	localVectors  []unix.Iovec
	remoteVectors []unix.RemoteIovec
}

type greeting struct {
	Nonce   uint64 `json:"nonce"`
	Address int64  `json:"address"` // of the window, in its own process
	Error   string `json:"error,omitempty"`
}

type verdict struct {
	ReadsProcess bool   `json:"reads_process"`
	Error        string `json:"error,omitempty"`
}

// Open implements transport.Transport.
func (t *Transport) Open(pipe *transport.Pipe, _ transport.Role) (transport.Lane, error) {
	c, ok := pipe.Conn().(*conn)
	if !ok {
		return nil, errors.New("a shared-memory lane needs a Unix socket")
	}
	l := &lane{transport: t, pipe: pipe, conn: c, decoder: wire.Decoder{From: pipe}}
	if err := l.handshake(); err != nil {
		_ = l.Close()
		return nil, err
	}
	l.ring = transport.Ring{
		Pipe: pipe, Window: l.window.Bytes()[ringOffset:], PeerWindowSize: windowSize - ringOffset, Fetch: l.fetchSlot,
	}
	return l, nil
}

func (l *lane) handshake() error {
	ours := l.openWindow()
	if err := l.exchange(ours, &l.peer.greeting); err != nil {
		return err
	}
	if err := unavailable(ours.Error, l.peer.Error); err != nil {
		return err
	}
	var mine, theirs verdict
	if err := l.mapPeerWindow(); err != nil {
		mine.Error = err.Error()
	} else {
		mine.ReadsProcess = l.probeProcess()
	}
	if err := l.exchange(mine, &theirs); err != nil {
		return err
	}
	l.peer.readsUs = theirs.ReadsProcess
	return unavailable(mine.Error, theirs.Error)
}

func (l *lane) openWindow() greeting {
	var err error
	if l.window, err = memory.Alloc(windowSize); err != nil {
		return greeting{Error: err.Error()}
	}
	nonce := rand.Uint64() | 1
	word(l.window.Bytes(), 0).Store(nonce)
	fd, _, _ := l.window.Backing()
	l.conn.outgoing = append(l.conn.outgoing, fd)
	return greeting{Nonce: nonce, Address: addressOf(l.window.Bytes())}
}

func (l *lane) mapPeerWindow() (err error) {
	if l.peer.window, err = l.transport.mappings.open(l.conn); err != nil {
		return err
	}
	if len(l.peer.window.bytes) != windowSize {
		return fmt.Errorf("the peer's window has %d bytes, not %d", len(l.peer.window.bytes), windowSize)
	}
	return l.checkOpen()
}

func (l *lane) exchange(ours, theirs any) error {
	if err := wire.WriteMessage(l.pipe, ours); err != nil {
		return err
	}
	if err := l.pipe.Flush(); err != nil {
		return err
	}
	return wire.ReadMessage(l.pipe, theirs)
}

func unavailable(ours, theirs string) error {
	switch {
	case ours != "":
		return &transport.Unavailable{Reason: errors.New(ours)}
	case theirs != "":
		return &transport.Unavailable{Reason: fmt.Errorf("the peer says %q", theirs)}
	}
	return nil
}

// checkOpen fails once either end has given up the lane.
func (l *lane) checkOpen() error {
	if word(l.peer.window.bytes, 0).Load() != l.peer.Nonce {
		return errLaneClosed
	}
	return l.pipe.Context().Err()
}

// copied follows each copy from the peer. The atomic addition in Moved keeps the
// loads of that copy ahead of any check that follows it.
func (l *lane) copied(n int64) error {
	l.pipe.Moved(n)
	return l.checkOpen()
}

func (l *lane) Close() error {
	l.peer.window.release()
	for _, m := range l.recent {
		m.release()
	}
	if l.window == nil {
		return nil
	}
	word(l.window.Bytes(), 0).Store(0)
	return l.window.Close()
}
