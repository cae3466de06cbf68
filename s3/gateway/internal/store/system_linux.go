package store

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// flush takes EINVAL for a file system that has no way to sync a directory, such as CIFS.
func flush(fd int) error {
	if err := unix.Fsync(fd); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return nil
}

// syncsWhole reports whether syncfs is as good as fsync there, which on FUSE and network file systems it need not be.
func syncsWhole(fd int) bool {
	return isOn(fd, unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC)
}

func isOn(fd int, fileSystems ...int64) bool {
	var fs unix.Statfs_t
	return unix.Fstatfs(fd, &fs) == nil && slices.Contains(fileSystems, fs.Type)
}

// beginDirect reserves the blocks first, or writers of one file would take turns.
func beginDirect(fd int, offset, size int64) (began bool, err error) {
	if !isOn(fd, unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC) {
		return false, nil
	}
	if err := retry(func() error { return unix.Fallocate(fd, 0, offset, size) }); errors.Is(err, unix.EOPNOTSUPP) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_DIRECT)
	return err == nil, nil
}

func endDirect(fd int) error {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, 0)
	return err
}

func syncFileSystem(fd int) error {
	if err := retry(func() error { return unix.Syncfs(fd) }); err != nil {
		return err
	}
	// Without a journal, ext4 writes the last metadata after it has flushed the disk's cache.
	return fsync(fd)
}

// writebackError asks the file itself, since syncfs reports no errors before Linux 5.8.
func writebackError(fd int) error {
	return retry(func() error { return unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WAIT_BEFORE) })
}

// startWriteback leaves errors to the sync that follows.
func startWriteback(fd int, offset, length int64) {
	_ = unix.SyncFileRange(fd, offset, length, unix.SYNC_FILE_RANGE_WRITE)
}

// born returns when a directory was made or, where that is not kept, last changed.
func (d dir) born(name string) (time.Time, error) {
	var x unix.Statx_t
	if unix.Statx(int(d), name, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BTIME, &x) == nil && x.Mask&unix.STATX_BTIME != 0 {
		return time.Unix(x.Btime.Sec, 0), nil
	}
	st, err := d.stat(name)
	return time.Unix(st.Mtim.Unix()), err
}
