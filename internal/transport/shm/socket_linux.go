package shm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/transport"
)

// Sockets are abstract, so they need no directory and leave nothing behind.
const socketPrefix = "@headrace-"

// Listen opens a Unix socket for lanes, under a random name.
func Listen() (net.Listener, error) {
	inner, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: socketPrefix + rand.Text()})
	if err != nil {
		return nil, err
	}
	return listener{inner}, nil
}

type listener struct{ *net.UnixListener }

// Accept returns the next connection from this user, and drops the others.
func (l listener) Accept() (net.Conn, error) {
	for {
		inner, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if conn, err := newConn(inner); err == nil {
			return conn, nil
		}
	}
}

// Dial connects to the socket of an engine that runs as this user.
func Dial(ctx context.Context, name string) (net.Conn, error) {
	if !strings.HasPrefix(name, socketPrefix) {
		return nil, &transport.Unavailable{Reason: errors.New("the peer has no socket for shared memory")}
	}
	inner, err := new(net.Dialer).DialContext(ctx, "unix", name)
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, &transport.Unavailable{Absent: true, Reason: errors.New(
			"the peer is in another network namespace; put both ends in one pod, or on the host's network")}
	} else if err != nil {
		return nil, err
	}
	return newConn(inner.(*net.UnixConn))
}

// A conn is a Unix socket that carries descriptors beside its bytes. One
// arrives no later than the bytes that were sent with it.
type conn struct {
	*net.UnixConn
	pid      int   // the peer's, or 0 if it is in a PID namespace that we cannot see
	outgoing []int // sent with the next Write
	control  []byte

	incoming struct {
		sync.Mutex
		fds    []int
		closed bool
	}
}

// maxDescriptors is the most that one message carries.
const maxDescriptors = 2

func newConn(inner *net.UnixConn) (*conn, error) {
	peer, err := credentials(inner)
	if err == nil && int(peer.Uid) != os.Geteuid() {
		err = &transport.Unavailable{Absent: true, Reason: fmt.Errorf(
			"memory is shared only within one user, and the two ends run as uid %d and %d", os.Geteuid(), peer.Uid)}
	}
	if err != nil {
		_ = inner.Close()
		return nil, err
	}
	return &conn{UnixConn: inner, pid: int(peer.Pid), control: make([]byte, unix.CmsgSpace(4*maxDescriptors))}, nil
}

func credentials(c *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return nil, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	return peer, errors.Join(controlErr, err)
}

func (c *conn) Write(b []byte) (int, error) {
	if len(c.outgoing) == 0 {
		return c.UnixConn.Write(b)
	}
	n, _, err := c.WriteMsgUnix(b, unix.UnixRights(c.outgoing...), nil)
	c.outgoing = c.outgoing[:0]
	if err != nil || n == len(b) {
		return max(n, 0), err
	}
	rest, err := c.UnixConn.Write(b[n:])
	return n + rest, err
}

func (c *conn) Read(b []byte) (int, error) {
	n, controlSize, flags, _, err := c.ReadMsgUnix(b, c.control)
	if err != nil {
		return 0, err
	}
	c.noteRead()
	if controlSize > 0 {
		if err := c.keep(c.control[:controlSize]); err != nil {
			return 0, err
		}
	}
	if flags&unix.MSG_CTRUNC != 0 {
		return 0, errors.New("a descriptor from the peer was dropped; raise the limit on open files (ulimit -n)")
	}
	return n, nil
}

func (c *conn) keep(control []byte) error {
	header, data, _, err := unix.ParseOneSocketControlMessage(control)
	if err != nil {
		return err
	}
	fds, err := unix.ParseUnixRights(&unix.SocketControlMessage{Header: header, Data: data})
	c.incoming.Lock()
	defer c.incoming.Unlock()
	if c.incoming.closed {
		closeAll(fds)
		return net.ErrClosed
	}
	c.incoming.fds = append(c.incoming.fds, fds...)
	return err
}

// takeDescriptor hands the oldest descriptor to the caller, who closes it.
func (c *conn) takeDescriptor() (int, error) {
	c.incoming.Lock()
	defer c.incoming.Unlock()
	if len(c.incoming.fds) == 0 {
		return -1, errors.New("a descriptor from the peer is missing")
	}
	fd := c.incoming.fds[0]
	c.incoming.fds = c.incoming.fds[1:]
	return fd, nil
}

func (c *conn) Close() error {
	c.incoming.Lock()
	closeAll(c.incoming.fds)
	c.incoming.fds, c.incoming.closed = nil, true
	c.incoming.Unlock()
	return c.UnixConn.Close()
}

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
