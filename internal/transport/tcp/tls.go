package tcp

import (
	"crypto/tls"
	"net"
	"sync"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
)

// A TLSConn is a TLS connection that sends many records in one system call,
// where crypto/tls alone makes one for each 16 KiB.
type TLSConn struct {
	*tls.Conn
	under *batchConn
}

// NewTLSConn wraps conn. side is tls.Client or tls.Server.
func NewTLSConn(conn net.Conn, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) *TLSConn {
	under := &batchConn{Conn: conn}
	return &TLSConn{Conn: side(under, config), under: under}
}

// Write implements io.Writer, for one writer at a time.
func (c *TLSConn) Write(b []byte) (int, error) {
	if len(b) <= recordSize {
		return c.Conn.Write(b)
	}
	c.under.begin()
	n, err := c.Conn.Write(b)
	if flushErr := c.under.end(); err == nil && flushErr != nil {
		return 0, flushErr
	}
	return n, err
}

// Close skips TLS's farewell, which a frozen peer could hold up. Every message
// above states its length, so a cut is never taken for an end.
func (c *TLSConn) Close() error { return transport.HangUp(c.under.Conn) }

const recordSize = 16 << 10

type batchConn struct {
	net.Conn
	// A reader writes too, when TLS sends an alert or updates its keys.
	mu      sync.Mutex
	staging *memory.Staging
	used    int
}

func (c *batchConn) begin() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.staging = memory.BorrowStaging()
}

func (c *batchConn) end() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.flush()
	c.staging.Return()
	c.staging = nil
	return err
}

func (c *batchConn) Write(record []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.staging == nil {
		return c.Conn.Write(record)
	}
	if len(record) > len(c.staging)-c.used {
		if err := c.flush(); err != nil {
			return 0, err
		}
	}
	c.used += copy(c.staging[c.used:], record)
	return len(record), nil
}

func (c *batchConn) flush() error {
	_, err := c.Conn.Write(c.staging[:c.used])
	c.used = 0
	return err
}

// tlsStep is as many records as fit in a staging buffer once they are sealed.
const tlsStep = memory.StagingSize - recordSize

// A tlsLane has a TLS connection of its own, or a stream within one.
type tlsLane struct{ pipe *transport.Pipe }

func (l *tlsLane) Send(src *memory.Cursor) (lent bool, err error) {
	for src.Len() > 0 && err == nil {
		if piece := src.Peek(); len(piece.Bytes) >= tlsStep {
			err = l.pipe.WriteNow(piece.Bytes[:tlsStep])
			src.Advance(tlsStep)
		} else {
			err = l.pipe.QueuePayload(src, piece.Length)
		}
	}
	return false, err
}

func (l *tlsLane) Receive(dst *memory.Cursor) error {
	return dst.Fill(dst.Len(), l.pipe.ReadFull)
}

func (l *tlsLane) Close() error { return nil }
