package fsys

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

const searchOnly = unix.O_PATH

// SetModTime sets the modification time of an open file.
func SetModTime(fd int, t manifest.Time) error {
	times := [2]unix.Timespec{{Nsec: unix.UTIME_OMIT}, {Sec: t.Sec, Nsec: t.Nsec}}
	return Retry(func() error {
		// This is futimens, which x/sys lacks: a null path means the descriptor.
		if _, _, errno := unix.Syscall6(unix.SYS_UTIMENSAT, uintptr(fd), 0, uintptr(unsafe.Pointer(&times)), 0, 0, 0); errno != 0 {
			return errno
		}
		return nil
	})
}

// SyncAll makes the whole file system of an open file durable.
func SyncAll(fd int) error { return Retry(func() error { return unix.Syncfs(fd) }) }

// StartWriteback starts to write a range to the disk. Length 0 means to the end.
func StartWriteback(fd int, offset, length int64) error {
	return syncRange(fd, offset, length, unix.SYNC_FILE_RANGE_WRITE)
}

// AwaitWriteback returns when the first length bytes are no longer dirty.
func AwaitWriteback(fd int, length int64) error {
	return syncRange(fd, 0, length, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT)
}

func syncRange(fd int, offset, length int64, flags int) error {
	err := Retry(func() error { return unix.SyncFileRange(fd, offset, length, flags) })
	if errors.Is(err, errors.ErrUnsupported) { // as in some sandboxes
		return nil
	}
	return err
}

// Preallocate reserves disk blocks, which makes later writes cheaper. Only a
// lack of space is an error.
func Preallocate(fd int, size int64) error {
	var st unix.Statfs_t
	// Elsewhere it costs more than it saves: tmpfs would allocate every page now.
	if unix.Fstatfs(fd, &st) != nil || st.Type != unix.EXT4_SUPER_MAGIC && st.Type != unix.XFS_SUPER_MAGIC {
		return nil
	}
	if err := unix.Fallocate(fd, unix.FALLOC_FL_KEEP_SIZE, 0, size); errors.Is(err, unix.ENOSPC) {
		return err
	}
	return nil
}
