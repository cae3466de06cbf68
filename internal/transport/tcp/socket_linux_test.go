package tcp

import (
	"net"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/transport"
)

// acceptedFrom returns the accepting end of a connection whose other end belongs to uid.
func acceptedFrom(t *testing.T, address string, uid int) net.Conn {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		t.Skip(err)
	}
	defer listener.Close()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Setfsuid(uid) // a socket belongs to the file-system uid of the thread that makes it
	dialled, err := net.Dial("tcp", listener.Addr().String())
	_ = unix.Setfsuid(os.Geteuid())
	if err != nil {
		t.Fatal(err)
	}
	accepted, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		accepted.Close()
		dialled.Close()
	})
	return accepted
}

func TestWhoIsLentMemory(t *testing.T) {
	const stranger = 4242
	for _, c := range []struct {
		name, address string
		uid           int
		role          transport.Role
		trusted, want bool
	}{
		{"this user", "127.0.0.1:0", os.Geteuid(), transport.Owner, false, true},
		{"this user over IPv6", "[::1]:0", os.Geteuid(), transport.Owner, false, true},
		{"the owner of a write", "127.0.0.1:0", os.Geteuid(), transport.Requester, true, false},
		{"another user", "127.0.0.1:0", stranger, transport.Owner, false, false},
		{"another user on a trusted network", "127.0.0.1:0", stranger, transport.Owner, true, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.uid == stranger && os.Geteuid() != 0 {
				t.Skip("only root can act as another user")
			}
			lane, err := newPlainLane(transport.NewPipe(acceptedFrom(t, c.address, c.uid)), c.role, c.trusted)
			if err != nil || lane.lendsMemory != c.want {
				t.Errorf("got %+v, %v", lane, err)
			}
		})
	}
}
