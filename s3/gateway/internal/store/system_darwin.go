package store

import (
	"time"

	"golang.org/x/sys/unix"
)

// flush prefers F_FULLFSYNC, since fsync leaves the disk's cache alone here.
func flush(fd int) error {
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_FULLFSYNC, 0); err == nil {
		return nil
	}
	return unix.Fsync(fd)
}

func syncsWhole(int) bool              { return false }
func syncFileSystem(int) error         { return unix.ENOTSUP }
func writebackError(int) error         { return unix.ENOTSUP }
func startWriteback(int, int64, int64) {}

func beginDirect(int, int64, int64) (bool, error) { return false, nil }
func endDirect(int) error                         { return nil }

func (d dir) born(name string) (time.Time, error) {
	st, err := d.stat(name)
	return time.Unix(st.Btim.Unix()), err
}
