package tcp

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
)

// connect returns both ends of a connection. The one that dialled belongs to uid.
func connect(t *testing.T, address string, uid int) (accepted, dialled net.Conn) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		t.Skip(err)
	}
	defer listener.Close()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Setfsuid(uid) // a socket belongs to the file-system uid of the thread that makes it
	dialled, err = net.Dial("tcp", listener.Addr().String())
	_ = unix.Setfsuid(os.Geteuid())
	if err != nil {
		t.Fatal(err)
	}
	accepted, err = listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		accepted.Close()
		dialled.Close()
	})
	return accepted, dialled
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
		{"this user, who may forward to a trusted network", "127.0.0.1:0", os.Geteuid(), transport.Owner, true, true},
		{"the owner of a write", "127.0.0.1:0", os.Geteuid(), transport.Requester, true, false},
		{"another user", "127.0.0.1:0", stranger, transport.Owner, false, false},
		{"another user on a trusted network", "127.0.0.1:0", stranger, transport.Owner, true, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.uid == stranger && os.Geteuid() != 0 {
				t.Skip("only root can act as another user")
			}
			accepted, _ := connect(t, c.address, c.uid)
			lane, err := newPlainLane(transport.NewPipe(accepted), c.role, c.trusted)
			if err != nil || lane.lendsMemory != c.want || lane.lendsPages != (c.want && !c.trusted) {
				t.Errorf("got %+v, %v", lane, err)
			}
		})
	}
}

func TestCallersPagesAreLent(t *testing.T) {
	const size = 3*callLimit + 4096
	pages, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Munmap(pages) //nolint:errcheck // it fails only on bad arguments
	_, _ = rand.Read(pages)
	accepted, dialled := connect(t, "127.0.0.1:0", os.Geteuid())
	received := make(chan []byte)
	go func() {
		all, _ := io.ReadAll(dialled)
		received <- all
	}()
	lane, err := newPlainLane(transport.NewPipe(accepted), transport.Owner, false)
	if err != nil {
		t.Fatal(err)
	}
	send := func() (bool, error) {
		var src memory.Cursor
		src.Start(memory.Wrap(pages), []memory.Range{{Offset: 1, Length: size - 1}})
		return lane.Send(&src)
	}
	want := append([]byte("status"), pages[1:]...)
	lane.pipe.Queue([]byte("status"))
	if lent, err := send(); !lent || err != nil {
		t.Errorf("lent is %v, with %v", lent, err)
	}
	if err := unix.Mprotect(pages, unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	if _, err := send(); !errors.Is(err, unix.EFAULT) {
		t.Errorf("memory that cannot be read gave %v", err)
	}
	if accepted.Close(); !bytes.Equal(<-received, want) {
		t.Error("the wrong bytes have arrived")
	}
}
