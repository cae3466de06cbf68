package fsys

import (
	"errors"
	"fmt"
	"os"
	"strings"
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

// StartWriteback starts to write a file's dirty pages to the disk.
func StartWriteback(fd int) error {
	err := Retry(func() error { return unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE) })
	if errors.Is(err, errors.ErrUnsupported) { // as in some sandboxes
		return nil
	}
	return err
}

// IsMountPoint reports whether something is mounted on a name, even from the same
// file system. Before Linux 5.8 it is always false.
func IsMountPoint(dir int, name string) bool {
	var st unix.Statx_t
	return unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, 0, &st) == nil && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// LockScope returns a word that is the same for processes that are sure to see
// one another's flocks on an open file, or "" if it cannot tell.
func LockScope(fd int) string {
	const zfs = 0x2fc12fc1
	var st unix.Statfs_t
	if unix.Fstatfs(fd, &st) == nil {
		switch st.Type {
		case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, unix.TMPFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC, zfs:
			return "local"
		}
	}
	// A shared file system may keep its locks within one mount of one kernel.
	boot, errBoot := os.ReadFile("/proc/sys/kernel/random/boot_id")
	info, errInfo := Stat(fd)
	if errBoot != nil || errInfo != nil {
		return ""
	}
	return fmt.Sprintf("%s-%x", strings.TrimSpace(string(boot)), info.Device)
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

// IsTmpfs reports whether an open file lies in memory.
func IsTmpfs(fd int) bool {
	var st unix.Statfs_t
	return unix.Fstatfs(fd, &st) == nil && st.Type == unix.TMPFS_MAGIC
}
