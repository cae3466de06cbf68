// Package tcp moves payloads on a lane's own connection, in the clear or
// through TLS.
package tcp

import (
	"net"

	"github.com/headrace/headrace/internal/transport"
)

// Transport makes TCP lanes. The ticket that authenticated the connection was
// their probe, so opening one takes no further exchange.
type Transport struct {
	// Trusted means that the user has declared the network safe for plain text.
	Trusted bool
}

// Open implements transport.Transport.
func (t Transport) Open(pipe *transport.Pipe, role transport.Role) (transport.Lane, error) {
	switch conn := pipe.Conn().(type) {
	case *net.TCPConn:
		tune(conn)
		return newPlainLane(pipe, role, t.Trusted)
	case *TLSConn:
		tune(conn.under.Conn)
	}
	return &tlsLane{pipe: pipe}, nil
}

func staysOnHost(conn *net.TCPConn) bool {
	local, remote := conn.LocalAddr().(*net.TCPAddr), conn.RemoteAddr().(*net.TCPAddr)
	return remote.IP.IsLoopback() || remote.IP.Equal(local.IP)
}

// Close implements transport.Transport.
func (Transport) Close() error { return nil }
