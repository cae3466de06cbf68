//go:build !linux

package fsys

import (
	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

const searchOnly = unix.O_RDONLY

// SetModTime sets the modification time of an open file, to the microsecond.
func SetModTime(fd int, t manifest.Time) error {
	value := unix.NsecToTimeval(t.Nsec - t.Nsec%1000)
	value.Sec = t.Sec
	return unix.Futimes(fd, []unix.Timeval{value, value})
}

// SyncAll makes the whole file system of an open file durable.
func SyncAll(int) error { return unix.Sync() }

// StartWriteback leaves the moment to the system.
func StartWriteback(int, int64, int64) error { return nil }

// AwaitWriteback returns when the first length bytes are no longer dirty.
func AwaitWriteback(fd int, _ int64) error { return Sync(fd) }

// Preallocate leaves allocation to the writes.
func Preallocate(int, int64) error { return nil }
