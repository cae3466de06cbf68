// Package fsys reaches files by directory descriptor and single name. So no
// link is followed unawares, no path is too long, and a file costs few system
// calls.
package fsys

import (
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// None is the descriptor of a file that is not open.
const None = -1

// An Inode tells one file from all others that exist.
type Inode struct{ Device, Number uint64 }

// Info is what stat says of a file.
type Info struct {
	Inode
	Size                int64
	ModTime, ChangeTime manifest.Time
	Allocated           int64 // bytes on disk
	Links               uint64
	Mode, Owner         uint32
}

// IsDir reports whether the file is a directory.
func (i *Info) IsDir() bool { return i.Mode&unix.S_IFMT == unix.S_IFDIR }

// IsRegular reports whether the file is a regular one.
func (i *Info) IsRegular() bool { return i.Mode&unix.S_IFMT == unix.S_IFREG }

// IsLink reports whether the file is a symbolic link.
func (i *Info) IsLink() bool { return i.Mode&unix.S_IFMT == unix.S_IFLNK }

// Permissions returns the mode without the file's type.
func (i *Info) Permissions() uint32 { return i.Mode &^ unix.S_IFMT }

//nolint:unconvert // the fields' types differ between systems
func infoOf(st *unix.Stat_t) Info {
	return Info{
		Inode:      Inode{uint64(st.Dev), st.Ino},
		Size:       st.Size,
		ModTime:    manifest.Time{Sec: st.Mtim.Sec, Nsec: st.Mtim.Nsec},
		ChangeTime: manifest.Time{Sec: st.Ctim.Sec, Nsec: st.Ctim.Nsec},
		Allocated:  st.Blocks * 512,
		Links:      uint64(st.Nlink),
		Mode:       uint32(st.Mode),
		Owner:      st.Uid,
	}
}

// Retry repeats a system call that a signal interrupts, as happens on FUSE and
// network file systems.
func Retry(call func() error) error {
	for {
		if err := call(); err == nil || !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// Stat describes an open file.
func Stat(fd int) (Info, error) {
	var st unix.Stat_t
	err := Retry(func() error { return unix.Fstat(fd, &st) })
	return infoOf(&st), err
}

// Lstat describes a name in a directory, without following it.
func Lstat(dir int, name string) (Info, error) {
	var st unix.Stat_t
	err := Retry(func() error { return unix.Fstatat(dir, name, &st, unix.AT_SYMLINK_NOFOLLOW) })
	return infoOf(&st), err
}

// StatPath describes what a path of the user's leads to.
func StatPath(path string) (Info, error) {
	var st unix.Stat_t
	err := Retry(func() error { return unix.Stat(path, &st) })
	return infoOf(&st), err
}

// Open opens a name in a directory. It follows no link and waits for no FIFO.
func Open(dir int, name string, flags int, mode uint32) (int, error) {
	return open(dir, name, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY, mode)
}

// OpenDir opens a directory's subdirectory for reading.
func OpenDir(dir int, name string) (int, error) {
	return Open(dir, name, unix.O_RDONLY|unix.O_DIRECTORY, 0)
}

// OpenDirPath opens the directory that a path of the user's leads to.
func OpenDirPath(path string) (int, error) {
	return open(unix.AT_FDCWD, path, unix.O_RDONLY|unix.O_DIRECTORY, 0)
}

func open(dir int, name string, flags int, mode uint32) (fd int, err error) {
	err = Retry(func() error {
		fd, err = unix.Openat(dir, name, flags|unix.O_CLOEXEC, mode)
		return err
	})
	if err != nil {
		return None, err
	}
	return fd, nil
}

// Close closes a descriptor through which nothing was written. It ignores None.
func Close(fd int) {
	if fd != None {
		_ = unix.Close(fd)
	}
}

// Mkdir makes a directory, unless the name is taken.
func Mkdir(dir int, name string, mode uint32) error {
	if err := Retry(func() error { return unix.Mkdirat(dir, name, mode) }); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}

// Rename moves a name, and replaces what is in its way.
func Rename(fromDir int, from string, toDir int, to string) error {
	return Retry(func() error { return unix.Renameat(fromDir, from, toDir, to) })
}

// Remove removes a file, or with isDir an empty directory.
func Remove(dir int, name string, isDir bool) error {
	flags := 0
	if isDir {
		flags = unix.AT_REMOVEDIR
	}
	return Retry(func() error { return unix.Unlinkat(dir, name, flags) })
}

// Chmod sets the mode of an open file.
func Chmod(fd int, mode uint32) error { return Retry(func() error { return unix.Fchmod(fd, mode) }) }

// Sync makes an open file or directory durable.
func Sync(fd int) error {
	// Some file systems cannot sync a directory.
	if err := Retry(func() error { return unix.Fsync(fd) }); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return nil
}

// ReadAt fills p, or as much of it as the file has.
func ReadAt(fd int, p []byte, offset int64) (int, error) { return transfer(unix.Pread, fd, p, offset) }

// WriteAt writes all of p.
func WriteAt(fd int, p []byte, offset int64) error {
	n, err := transfer(unix.Pwrite, fd, p, offset)
	if err == nil && n < len(p) {
		return unix.EIO
	}
	return err
}

func transfer(call func(int, []byte, int64) (int, error), fd int, p []byte, offset int64) (done int, _ error) {
	for done < len(p) {
		n, err := call(fd, p[done:], offset+int64(done))
		if err != nil && errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil || n == 0 {
			return done, err
		}
		done += n
	}
	return done, nil
}

// Names lists a directory that was just opened for reading. It stops early once
// it has more than limit names.
func Names(dir, limit int) ([]string, error) {
	var names []string
	buf := make([]byte, 16<<10)
	for len(names) <= limit {
		var n int
		err := Retry(func() (err error) {
			n, err = unix.ReadDirent(dir, buf)
			return err
		})
		if err != nil || n == 0 {
			return names, err
		}
		_, _, names = unix.ParseDirent(buf[:n], -1, names)
	}
	return names, nil
}

// Readlink returns the target of a link.
func Readlink(dir int, name string) (target string, err error) {
	buf := make([]byte, unix.PathMax)
	err = Retry(func() error {
		n, err := unix.Readlinkat(dir, name, buf)
		target = string(buf[:max(n, 0)])
		return err
	})
	return target, err
}

// FreeSpace returns how many bytes this user may still write. known is false on
// a file system that does not say.
func FreeSpace(fd int) (free int64, known bool) {
	var st unix.Statfs_t
	if err := unix.Fstatfs(fd, &st); err != nil || st.Blocks == 0 {
		return 0, false
	}
	return int64(min(float64(st.Bavail)*float64(st.Bsize), 1<<62)), true
}

// IsAbsent reports whether err means that no file or directory is at a name or
// on the way to it: there is nothing, a link, or a file of another kind.
func IsAbsent(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}

// IsGone reports whether err means that a name or an open directory has been
// removed, perhaps by another machine.
func IsGone(err error) bool { return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESTALE) }

// IsOccupied reports whether err means that a directory is not empty.
func IsOccupied(err error) bool { return errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) }

// PathError names the operation and the path of err, which may be nil. Unlike
// fs.PathError, it quotes the path.
func PathError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	if bare, ok := err.(*fs.PathError); ok { //nolint:errorlint // a wrapped one has context to keep
		err = bare.Err
	}
	return fmt.Errorf("%s %q: %w", op, path, err)
}
