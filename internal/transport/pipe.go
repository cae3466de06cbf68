package transport

import (
	"bufio"
	"context"
	"io"
	"net"
	"sync/atomic"
	"syscall"

	"github.com/headrace/headrace/internal/memory"
)

// readAhead lets a small request or reply arrive in one system call.
const readAhead = 8 << 10

// A Pipe carries a lane's messages, and for some transports its payloads too.
// Output waits until Flush, or until a Read has to wait for the other end.
// Abort, Cancel, Context and the progress methods may be called from any goroutine.
type Pipe struct {
	conn    net.Conn
	in      *bufio.Reader
	skip    int
	out     []byte
	small   []byte          // out's usual storage
	staging *memory.Staging // out's storage while it holds much payload

	progress atomic.Int64
	ctx      context.Context
	cancel   context.CancelCauseFunc
}

// NewPipe takes over conn, whose Close must not wait for the other end.
func NewPipe(conn net.Conn) *Pipe {
	p := &Pipe{conn: conn, small: make([]byte, 0, readAhead)}
	p.out = p.small
	p.in = bufio.NewReaderSize((*pipeSource)(p), readAhead)
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	return p
}

// Conn returns the connection under the pipe.
func (p *Pipe) Conn() net.Conn { return p.conn }

// Abort closes the pipe and makes the calls on its lane return.
func (p *Pipe) Abort(cause error) {
	p.cancel(cause)
	_ = HangUp(p.conn)
}

// HangUp closes a connection or a listener, even if the child of a fork has a copy
// of its socket, as torch's data loaders do.
func HangUp(c io.Closer) error {
	if socket, ok := c.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = syscall.Shutdown(int(fd), syscall.SHUT_RDWR) })
		}
	}
	return c.Close()
}

// Cancel is the first half of Abort, which never waits.
func (p *Pipe) Cancel(cause error) { p.cancel(cause) }

// Context ends when the pipe is aborted, with the first cause given.
func (p *Pipe) Context() context.Context { return p.ctx }

// Moved reports progress, which holds off the engine's timeout.
func (p *Pipe) Moved(bytes int64) { p.progress.Add(bytes) }

// Progress returns a count that grows while the lane is moving bytes.
func (p *Pipe) Progress() int64 { return p.progress.Load() }

// Read implements io.Reader.
func (p *Pipe) Read(b []byte) (int, error) {
	if p.skip > 0 {
		if _, err := p.in.Discard(p.skip); err != nil {
			return 0, err
		}
		p.skip = 0
	}
	return p.in.Read(b)
}

// ReadFull fills b.
func (p *Pipe) ReadFull(b []byte) error {
	_, err := io.ReadFull(p, b)
	return err
}

// Buffered returns how many bytes have been read ahead from the connection.
func (p *Pipe) Buffered() int { return p.in.Buffered() }

// Write queues b. It never fails.
func (p *Pipe) Write(b []byte) (int, error) {
	p.Queue(b)
	return len(b), nil
}

// Queue adds b to the output.
func (p *Pipe) Queue(b []byte) { p.out = append(p.out, b...) }

// QueuePayload adds up to limit bytes of src to the output, and flushes once a
// staging buffer is full.
func (p *Pipe) QueuePayload(src *memory.Cursor, limit int64) error {
	if src.Region().IsGPU() && limit >= memory.StagingSize { // it is staged already
		return src.Drain(limit, p.WriteNow)
	}
	if int64(cap(p.out)-len(p.out)) < limit && p.staging == nil && len(p.out) < memory.StagingSize {
		p.small, p.staging = p.out[:0], memory.BorrowStaging()
		p.out = append(p.staging[:0], p.out...)
	}
	start := len(p.out)
	p.out = p.out[:start+int(min(limit, int64(cap(p.out)-start)))]
	src.Gather(p.out[start:])
	if len(p.out) == cap(p.out) {
		return p.Flush()
	}
	return nil
}

// Flush sends the output.
func (p *Pipe) Flush() error {
	if len(p.out) == 0 {
		return nil
	}
	n, err := p.conn.Write(p.out)
	p.Moved(int64(n))
	p.Sent()
	return err
}

// WriteNow sends the output and then b, from where it lies.
func (p *Pipe) WriteNow(b []byte) error {
	if err := p.Flush(); err != nil {
		return err
	}
	n, err := p.conn.Write(b)
	p.Moved(int64(n))
	return err
}

// Queued returns the output, for a transport that sends it with a payload and
// then calls Sent.
func (p *Pipe) Queued() []byte { return p.out }

// Sent empties the output.
func (p *Pipe) Sent() {
	if p.staging != nil {
		p.staging.Return()
		p.staging, p.out = nil, p.small
	}
	p.out = p.out[:0]
}

// pipeSource feeds the read-ahead buffer. Flushing first means that two ends can
// never both wait with something left to say.
type pipeSource Pipe

func (s *pipeSource) Read(b []byte) (int, error) {
	p := (*Pipe)(s)
	if err := p.Flush(); err != nil {
		return 0, err
	}
	n, err := p.conn.Read(b)
	p.Moved(int64(n))
	return n, err
}
