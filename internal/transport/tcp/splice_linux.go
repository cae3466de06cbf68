package tcp

import (
	"cmp"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
)

// sendPages lends the socket a run of the caller's own memory, through a pipe, and
// so saves the sender's copy. Where the system refuses, it stops and clears lendsPages.
func (l *plainLane) sendPages(src *memory.Cursor, run []byte) error {
	// A pipe that stayed open would count against the user's quota of pipe buffers.
	var pipe [2]int
	if unix.Pipe2(pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		l.lendsPages = false
		return nil
	}
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	if _, err := unix.FcntlInt(uintptr(pipe[1]), unix.F_SETPIPE_SZ, callLimit); err != nil {
		l.lendsPages = false
		return nil
	}
	err := l.pipe.Flush()
	for len(run) > 0 && err == nil {
		n, refusal := unix.Vmsplice(pipe[1], []unix.Iovec{memory.Vector(run[:min(len(run), callLimit)])}, unix.SPLICE_F_NONBLOCK)
		if refusal != nil {
			l.lendsPages = false
			return nil
		}
		err = l.drain(pipe[0], n)
		src.Advance(int64(n))
		run = run[n:]
	}
	return err
}

func (l *plainLane) drain(pipe, length int) error {
	var failure error
	err := l.raw.Write(func(fd uintptr) (done bool) {
		for length > 0 && failure == nil {
			switch n, err := unix.Splice(pipe, nil, int(fd), nil, length, unix.SPLICE_F_NONBLOCK); {
			case n > 0:
				length -= int(n)
				l.pipe.Moved(n)
			case errors.Is(err, unix.EAGAIN):
				return false
			case !errors.Is(err, unix.EINTR):
				failure = os.NewSyscallError("splice", cmp.Or(err, error(unix.EPIPE)))
			}
		}
		return true
	})
	return cmp.Or(err, failure)
}
