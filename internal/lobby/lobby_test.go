package lobby

import (
	"net"
	"testing"
	"time"
)

// A visitor is a connection from some address.
type visitor struct {
	net.Conn
	from net.IP
}

func (v visitor) RemoteAddr() net.Addr { return &net.TCPAddr{IP: v.from} }

func TestTheBusiestAddressLosesItsOldest(t *testing.T) {
	l := New()
	l.capacity = 3
	var conns []net.Conn
	for _, host := range []byte{1, 2, 2, 2, 2} {
		conn, other := net.Pipe()
		defer other.Close()
		defer l.Enter(visitor{conn, net.IPv4(127, 0, 0, host)})()
		conns = append(conns, conn)
	}
	for i, want := range []bool{true, false, false, true, true} {
		if open := conns[i].SetDeadline(time.Time{}) == nil; open != want {
			t.Errorf("connection %d is open: %v, want %v", i, open, want)
		}
	}
}
