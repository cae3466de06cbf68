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
func StartWriteback(int) error { return nil }

// IsMountPoint is false, since here each mount has a device of its own to tell it by.
func IsMountPoint(int, string) bool { return false }

// LockScope returns a word that is the same for processes that are sure to see
// one another's flocks on an open file, or "" if it cannot tell.
func LockScope(fd int) string {
	var st unix.Statfs_t
	if unix.Fstatfs(fd, &st) == nil && st.Flags&unix.MNT_LOCAL != 0 {
		return "local"
	}
	return ""
}

// Preallocate leaves allocation to the writes.
func Preallocate(int, int64) error { return nil }

// IsTmpfs is false on this system.
func IsTmpfs(int) bool { return false }
