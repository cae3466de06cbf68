package rdma

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/verbs"
)

// A Window is the client's memory that a token names. It holds nothing, and needs
// no Close: each transfer takes a channel for as long as it lasts.
//
// A transfer may be of any size that fits; it is cut into operations that the
// adapter can take. It returns the bytes moved, which are all of them unless it
// fails. Once it has returned it touches no memory of the server, and starts no
// more operations. A transfer that fails ends its session, unless it was refused
// before it began. Errors of the caller's reader or writer are returned as they are.
type Window struct {
	server   *Server
	token    Token
	patience time.Duration
	// borrow returns a channel to the client, a context that also ends with the
	// channel, and a function that takes the channel back.
	borrow func(context.Context) (*channel, context.Context, func(broken bool), error)
}

// Window returns the window that a GET or PUT names, or nil and no error if it
// has no token. accessKey is whoever signed the request, and the signature must
// have covered HeaderToken. The error is ErrDeclined or ErrInvalidToken.
func (s *Server) Window(r *http.Request, accessKey string) (*Window, error) {
	switch texts := r.Header[HeaderToken]; {
	case !HasToken(r):
		return nil, nil
	case len(texts) == 0:
		return nil, fmt.Errorf("%w: the token must be in %s", ErrDeclined, HeaderToken)
	case len(texts) > 1:
		return nil, fmt.Errorf("%w: the request has %d of them", ErrInvalidToken, len(texts))
	}
	token, err := ParseToken(r.Header.Get(HeaderToken))
	if err != nil {
		return nil, err
	}
	if r.Method == http.MethodPut && r.ContentLength != 0 {
		return nil, fmt.Errorf("%w: the request has both a token and a body", ErrDeclined)
	}
	return s.Open(token, accessKey)
}

// Open is Window for a server that is not built on net/http.
func (s *Server) Open(token Token, accessKey string) (w *Window, err error) {
	if !s.life.enter() {
		return nil, errServerClosed
	}
	defer s.life.leave()
	w = &Window{server: s, token: token, patience: s.config.Timeout}
	switch token.Kind {
	case RC:
		err = s.openSession(w, accessKey)
	case DC:
		err = s.openDC(w)
	default:
		err = fmt.Errorf("%w: the server does not speak this form of token", ErrDeclined)
	}
	if err != nil {
		return nil, err
	}
	return w, nil
}

// Size is the window's length. For a PUT it is that of the object or part.
func (w *Window) Size() int64 { return w.token.Size }

// Send serves a GET: it writes size bytes of src, from offset on, to the start of
// the window. It reads src while earlier bytes are on their way.
func (w *Window) Send(ctx context.Context, src io.ReaderAt, offset, size int64) (int64, error) {
	return w.staged(ctx, verbs.OpWrite, size, move{fill: func(slot []byte, at int64) error {
		_, err := io.ReadFull(io.NewSectionReader(src, offset+at, int64(len(slot))), slot)
		if err == io.EOF {
			return io.ErrUnexpectedEOF
		}
		return err
	}})
}

// Receive serves a PUT: it reads the whole window into dst, in order. It writes
// dst while later bytes are on their way.
func (w *Window) Receive(ctx context.Context, dst io.Writer) (int64, error) {
	return w.staged(ctx, verbs.OpRead, w.Size(), move{drain: func(slot []byte) error {
		_, err := bytes.NewReader(slot).WriteTo(dst)
		return err
	}})
}

// SendBuffer serves a GET, or part of one, with no copy: it writes the first size
// bytes of buf to the window at remoteOffset.
func (w *Window) SendBuffer(ctx context.Context, buf *Buffer, remoteOffset, size int64) (int64, error) {
	return w.direct(ctx, verbs.OpWrite, buf, remoteOffset, size)
}

// ReceiveBuffer serves a PUT, or part of one, with no copy: it reads size bytes
// of the window, from remoteOffset on, to the start of buf.
func (w *Window) ReceiveBuffer(ctx context.Context, buf *Buffer, remoteOffset, size int64) (int64, error) {
	return w.direct(ctx, verbs.OpRead, buf, remoteOffset, size)
}

func (w *Window) staged(ctx context.Context, op verbs.Opcode, size int64, m move) (int64, error) {
	m.Op, m.Length = op, size
	return w.transfer(ctx, m, func(c *channel, m *move) (_ func(), err error) {
		staging, ok := w.server.staging.take(c.near.Adapter())
		if !ok {
			if staging, err = c.near.NewStaging(); err != nil {
				return nil, err
			}
		}
		m.Local, m.slots = staging.MR(), staging.Bytes()
		return func() { w.server.staging.put(c.near.Adapter(), staging) }, nil
	})
}

func (w *Window) direct(ctx context.Context, op verbs.Opcode, buf *Buffer, remoteOffset, size int64) (int64, error) {
	buf.use.RLock()
	defer buf.use.RUnlock()
	switch {
	case buf.closed:
		return 0, fmt.Errorf("the buffer is %w", headrace.ErrClosed)
	case buf.server != w.server:
		return 0, fmt.Errorf("the buffer belongs to another server: %w", headrace.ErrRights)
	case size > buf.region.Size():
		return 0, fmt.Errorf("%d bytes are %w of a buffer of %d", size, headrace.ErrRange, buf.region.Size())
	}
	m := move{Request: verbs.Request{Op: op, RemoteOffset: remoteOffset, Length: size}}
	return w.transfer(ctx, m, func(c *channel, m *move) (_ func(), err error) {
		m.Local, err = c.near.Register(buf.region, 0)
		return func() {}, err
	})
}

// transfer runs m once supply has given it local memory for the channel's adapter.
func (w *Window) transfer(ctx context.Context, m move, supply func(*channel, *move) (release func(), err error)) (int64, error) {
	s := w.server
	if !(memory.Range{Offset: m.RemoteOffset, Length: m.Length}).Within(w.Size()) {
		return 0, fmt.Errorf("%w: %d bytes at offset %d do not fit its window of %d", ErrInvalidToken, m.Length, m.RemoteOffset, w.Size())
	}
	if !s.life.enter() {
		return 0, errServerClosed
	}
	defer s.life.leave()
	ctx, stop := either(ctx, s.life.ctx)
	defer stop()
	if err := await(ctx, s.channels, s.config.Timeout); err != nil {
		return 0, err
	}
	defer func() { <-s.channels }()

	c, ctx, giveBack, err := w.borrow(ctx)
	if err != nil {
		return 0, err
	}
	release, err := supply(c, &m)
	if err != nil {
		giveBack(false)
		return 0, fmt.Errorf("%w: %w", ErrDeclined, err)
	}
	defer release() // after giveBack, which stops what a failure has left under way
	m.Remote = verbs.Key{Base: w.token.Address, RKey: w.token.RKey}
	broken := true // also if the caller's reader or writer panics, which net/http survives
	defer func() { giveBack(broken) }()
	n, err := c.run(ctx, m, w.patience)
	if broken = err != nil; err == errServerClosed { //nolint:errorlint // only the cause itself, since bytes may have moved
		err = fmt.Errorf("%w: the server is %w", ErrTransferFailed, headrace.ErrClosed)
	}
	return n, err
}
