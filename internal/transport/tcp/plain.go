package tcp

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
)

const (
	// Up to copyLimit bytes, a copy into the pipe costs less than the system
	// call that it saves.
	copyLimit = 16 << 10
	// From these lengths on, sendfile beats reading a file into a buffer, and
	// writing from the engine's memory.
	lendFileLimit   = 64 << 10
	lendMemoryLimit = 256 << 10
	// callLimit bounds what one call describes, since the kernel reads every
	// vector, however few bytes the socket then takes.
	callLimit = 1 << 20
)

// A plainLane moves payloads between the socket and their place with no copy in
// user space.
type plainLane struct {
	pipe *transport.Pipe
	raw  syscall.RawConn
	// Only an owner lends pages to the socket. Its reader checks the grant
	// afterwards, whereas nothing could take them back from a cancelled write.
	lendsFiles bool
	// A reader that dawdles sees what lent memory holds after the export has
	// closed, though its read fails. So memory is lent only to those who could
	// map it anyway, or on a network that the owner trusts.
	lendsMemory bool
	// The caller's own memory may be freed and hold anything by then. So that is
	// lent only to this user's processes on this host. On a trusted network such a
	// process may be a forwarder, since plain text then proves nothing of the reader.
	lendsPages bool

	// The system call under way. step is bound once so that calls do not allocate.
	call struct {
		trap    uintptr // readv, writev, or 0 for sendfile
		vectors []unix.Iovec
		piece   memory.Piece
		n       int
		err     error
		step    func(fd uintptr) (done bool)
	}
}

func newPlainLane(pipe *transport.Pipe, role transport.Role, trusted bool) (*plainLane, error) {
	conn := pipe.Conn().(*net.TCPConn)
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	l := &plainLane{pipe: pipe, raw: raw, lendsFiles: role == transport.Owner}
	l.lendsPages = l.lendsFiles && !trusted && staysOnHost(conn) && peerIsThisUser(conn)
	l.lendsMemory = l.lendsPages || l.lendsFiles && trusted
	l.call.step = l.step
	return l, nil
}

func (l *plainLane) Send(src *memory.Cursor) (lent bool, err error) {
	for src.Len() > 0 && err == nil {
		piece := src.Peek()
		switch {
		case piece.FD >= 0 && piece.Bytes == nil && l.lendsFiles && piece.Length >= lendFileLimit,
			piece.FD >= 0 && l.lendsMemory && piece.Length >= lendMemoryLimit:
			lent = true
			err = l.sendFile(src, piece)
		case piece.Bytes != nil && l.lendsPages && piece.Length >= lendMemoryLimit:
			lent = true
			err = l.sendPages(src, piece.Bytes)
		case piece.Bytes != nil && src.Len() > copyLimit:
			err = l.sendVectors(src)
		default:
			err = l.pipe.QueuePayload(src, piece.Length)
		}
	}
	return lent, err
}

func (l *plainLane) sendVectors(src *memory.Cursor) error {
	for queued := l.pipe.Queued(); src.Len() > 0; {
		l.call.trap, l.call.vectors = syscall.SYS_WRITEV, l.call.vectors[:0]
		if len(queued) > 0 {
			l.call.vectors = append(l.call.vectors, memory.Vector(queued))
		}
		l.call.vectors = src.AppendVectors(l.call.vectors, callLimit)
		n, err := l.run(l.raw.Write)
		if err != nil {
			return err
		}
		head := min(n, len(queued))
		queued = queued[head:]
		src.Advance(int64(n - head))
	}
	l.pipe.Sent()
	return nil
}

func (l *plainLane) sendFile(src *memory.Cursor, piece memory.Piece) error {
	if err := l.pipe.Flush(); err != nil {
		return err
	}
	l.call.trap, l.call.piece = 0, piece
	n, err := l.run(l.raw.Write)
	if n > 0 {
		src.Advance(int64(n))
		return nil
	}
	if l.call.err == nil && err != nil {
		return err
	}
	// sendfile does not say whether the file or the socket failed, and some
	// file systems lack it. A plain read and write tell them apart.
	return l.pipe.QueuePayload(src, piece.Length)
}

func (l *plainLane) Receive(dst *memory.Cursor) error {
	if !dst.Region().IsHost() {
		return dst.Fill(dst.Len(), l.pipe.ReadFull)
	}
	if err := dst.Fill(min(dst.Len(), int64(l.pipe.Buffered())), l.pipe.ReadFull); err != nil {
		return err
	}
	for dst.Len() > 0 {
		l.call.trap, l.call.vectors = syscall.SYS_READV, dst.AppendVectors(l.call.vectors[:0], callLimit)
		n, err := l.run(l.raw.Read)
		if err != nil {
			return err
		}
		if n == 0 {
			return io.ErrUnexpectedEOF
		}
		dst.Advance(int64(n))
	}
	return nil
}

// run makes the call, waiting in Go's poller while the socket is not ready.
func (l *plainLane) run(when func(func(uintptr) bool) error) (int, error) {
	l.call.n, l.call.err = 0, nil
	err := when(l.call.step)
	clear(l.call.vectors) // an idle lane must not keep a caller's memory alive
	if err != nil {
		return 0, err
	}
	l.pipe.Moved(int64(l.call.n))
	return l.call.n, os.NewSyscallError("socket I/O", l.call.err)
}

func (l *plainLane) step(fd uintptr) (done bool) {
	c := &l.call
	for {
		var n int
		var err error
		if c.trap == 0 {
			offset := c.piece.FDOffset
			n, err = unix.Sendfile(int(fd), c.piece.FD, &offset, int(c.piece.Length))
		} else if r, _, errno := syscall.Syscall(c.trap, fd, uintptr(unsafe.Pointer(&c.vectors[0])), uintptr(len(c.vectors))); errno != 0 {
			err = errno
		} else {
			n = int(r)
		}
		switch {
		case n > 0: // macOS reports a partial sendfile with an error
			c.n = n
			return true
		case errors.Is(err, unix.EAGAIN):
			return false
		case !errors.Is(err, unix.EINTR):
			c.err = err
			return true
		}
	}
}

func (l *plainLane) Close() error { return nil }
