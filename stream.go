package headrace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/libp2p/go-yamux/v5"

	"github.com/headrace/headrace/internal/wire"
)

const maxStreamName = 255

// A Stream is a flow-controlled byte stream between peers, on their encrypted
// control channel. It is a net.Conn. It suits messages; bulk data belongs in
// Read and Write.
type Stream struct {
	inner            *yamux.Stream
	peer             *Peer
	reading, writing sync.Mutex
	closed           atomic.Bool
}

var _ net.Conn = (*Stream)(nil)

func (p *Peer) newStream(inner *yamux.Stream) *Stream { return &Stream{inner: inner, peer: p} }

// OpenStream opens a stream to the peer's listener of that name. ctx governs
// only the call.
func (p *Peer) OpenStream(ctx context.Context, name string) (*Stream, error) {
	if err := checkStreamName(name); err != nil {
		return nil, err
	}
	p.owesDelivery.Store(true)
	stream, _, err := p.open(ctx, wire.Call{Stream: name})
	if err != nil {
		return nil, fmt.Errorf("open stream %q to %s: %w", name, p.address, callerError(ctx, err))
	}
	return stream, nil
}

func checkStreamName(name string) error {
	if name == "" || len(name) > maxStreamName || !utf8.ValidString(name) {
		return fmt.Errorf("a stream's name must be 1 to %d bytes of UTF-8", maxStreamName)
	}
	return nil
}

// Peer returns the other end.
func (s *Stream) Peer() *Peer { return s.peer }

// Read implements net.Conn. It returns io.EOF only if the other end closed the
// stream, never because the peer was lost.
func (s *Stream) Read(b []byte) (int, error) {
	s.reading.Lock()
	defer s.reading.Unlock()
	if s.closed.Load() {
		return 0, closedError("stream")
	}
	n, err := s.inner.Read(b)
	if n > 0 {
		return n, nil // an error here is only about asking for more
	}
	return 0, s.translate(err)
}

// Write implements net.Conn. It blocks while the reader is behind.
func (s *Stream) Write(b []byte) (int, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	n, err := s.inner.Write(b)
	if errors.Is(err, io.EOF) { // the connection's, which is no clean end
		err = io.ErrClosedPipe
	}
	return n, s.translate(err)
}

func (s *Stream) translate(err error) error {
	switch {
	case err == nil, err == io.EOF: //nolint:errorlint // a wrapped EOF is the connection's, not the stream's
		return err
	case s.closed.Load():
		return closedError("stream")
	case errors.Is(err, yamux.ErrTimeout):
		return os.ErrDeadlineExceeded
	}
	return s.peer.explain(err)
}

// CloseWrite gives the other end io.EOF after what has been written.
func (s *Stream) CloseWrite() error { return s.translate(s.inner.CloseWrite()) }

// Close ends both directions. The other end can still read what was written,
// and its writes fail.
func (s *Stream) Close() error {
	if s.closed.Swap(true) {
		return nil
	}
	_ = s.inner.SetDeadline(time.Unix(1, 0))
	// Saying so can block behind a frozen peer's full socket.
	said := make(chan struct{})
	if s.peer.tasks.spawn(func() {
		defer close(said)
		_ = s.inner.CloseWrite()
		_ = s.inner.Reset()
	}) {
		select {
		case <-said:
		case <-time.After(linger):
		}
	}
	return nil
}

// LocalAddr implements net.Conn.
func (s *Stream) LocalAddr() net.Addr { return s.inner.LocalAddr() }

// RemoteAddr implements net.Conn.
func (s *Stream) RemoteAddr() net.Addr { return s.inner.RemoteAddr() }

// SetDeadline implements net.Conn.
func (s *Stream) SetDeadline(t time.Time) error { return s.inner.SetDeadline(t) }

// SetReadDeadline implements net.Conn.
func (s *Stream) SetReadDeadline(t time.Time) error { return s.inner.SetReadDeadline(t) }

// SetWriteDeadline implements net.Conn.
func (s *Stream) SetWriteDeadline(t time.Time) error { return s.inner.SetWriteDeadline(t) }

// A StreamListener takes the streams of one name, from all of an engine's peers.
type StreamListener struct {
	engine  *Engine
	streams chan *Stream
	backlog chan struct{} // one entry for each stream that waits for Accept
	closed  chan struct{}
	close   func()
}

// streamBacklog is how many streams can be open and not yet accepted.
const streamBacklog = 4096

// ListenStream starts taking streams of a name that no other listener has.
func (e *Engine) ListenStream(name string) (*StreamListener, error) {
	if err := errors.Join(checkStreamName(name), context.Cause(e.ctx)); err != nil {
		return nil, err
	}
	l := &StreamListener{engine: e, streams: make(chan *Stream), backlog: make(chan struct{}, streamBacklog), closed: make(chan struct{})}
	l.close = sync.OnceFunc(func() {
		e.listeners.take(name)
		close(l.closed)
	})
	if !e.listeners.add(name, l) {
		return nil, fmt.Errorf("the engine already listens for stream %q", name)
	}
	return l, nil
}

// Accept waits for the next stream.
func (l *StreamListener) Accept(ctx context.Context) (*Stream, error) {
	select {
	case stream := <-l.streams:
		return stream, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-l.closed:
		return nil, closedError("listener")
	case <-l.engine.ctx.Done():
		return nil, context.Cause(l.engine.ctx)
	}
}

// Close frees the name. Streams that were accepted stay open.
func (l *StreamListener) Close() error {
	l.close()
	return nil
}

// answerStream answers before anyone accepts, as TCP does, so that one goroutine
// can open a stream and then accept it. A stream outlives its peer here, since
// it may hold all that the peer had to say.
func (p *Peer) answerStream(stream *Stream, name string) {
	l, ok := p.engine.listeners.get(name)
	if !ok {
		_ = reply(stream, ErrNoListener)
		_ = stream.Close()
		return
	}
	select {
	case l.backlog <- struct{}{}:
	default:
		_ = reply(stream, fmt.Errorf("%d streams of that name are waiting to be accepted", streamBacklog))
		_ = stream.Close()
		return
	}
	p.owesDelivery.Store(true)
	_ = reply(stream, nil)
	p.engine.tasks.spawn(func() {
		defer func() { <-l.backlog }()
		select {
		case l.streams <- stream:
		case <-l.closed:
			_ = stream.Close()
		case <-p.engine.ctx.Done():
		}
	})
}
