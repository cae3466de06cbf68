// Package tcp moves payloads on a lane's own connection, in the clear or
// through TLS.
package tcp

import (
	"github.com/headrace/headrace/internal/transport"
)

// Transport makes TCP lanes. The ticket that authenticated the connection was
// their probe, so opening one takes no further exchange.
type Transport struct{}

// Open implements transport.Transport.
func (Transport) Open(pipe *transport.Pipe, role transport.Role) (transport.Lane, error) {
	if _, ok := pipe.Conn().(*TLSConn); ok {
		return &tlsLane{pipe: pipe}, nil
	}
	return newPlainLane(pipe, role)
}

// Close implements transport.Transport.
func (Transport) Close() error { return nil }
