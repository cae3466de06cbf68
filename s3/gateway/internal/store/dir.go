package store

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// A dir is an open directory. Its methods take one name at a time and follow no
// link, which is what keeps every key inside its bucket.
type dir int

const noDir dir = -1

func retry(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// absent reports whether an error means that a name is not there, or not of the kind asked for.
func absent(err error) bool {
	var errno unix.Errno
	if !errors.As(err, &errno) {
		return false
	}
	switch errno {
	case unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.ENAMETOOLONG, unix.ENXIO:
		return true
	}
	return false
}

func (d dir) close() {
	if d != noDir {
		_ = unix.Close(int(d))
	}
}

func (d dir) open(name string, flags int) (fd int, err error) {
	err = retry(func() error {
		fd, err = unix.Openat(int(d), name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC|unix.O_NOCTTY, 0o666)
		return err
	})
	return fd, err
}

func (d dir) file(name string, flags int) (*os.File, error) {
	fd, err := d.open(name, flags)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

func (d dir) create(name string) (*os.File, error) {
	return d.file(name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL)
}

func (d dir) read(name string, limit int64) ([]byte, error) {
	file, err := d.file(name, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, limit))
}

// write makes a file whose content, but not yet its name, is on disk.
func (d dir) write(name string, content []byte, sync func(fd int) error) error {
	file, err := d.file(name, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Write(content); err != nil {
		return err
	}
	return sync(int(file.Fd()))
}

func (d dir) sub(name string) (dir, error) {
	fd, err := d.open(name, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return noDir, err
	}
	return dir(fd), nil
}

// walk opens a path whose segments are known to be plain names. The empty path is d.
func (d dir) walk(path string) (dir, error) { return d.descend(path, dir.sub) }

func (d dir) descend(path string, step func(dir, string) (dir, error)) (dir, error) {
	if path == "" {
		return d.sub(".")
	}
	at := d
	for name := range strings.SplitSeq(strings.TrimSuffix(path, "/"), "/") {
		next, err := step(at, name)
		if at != d {
			at.close()
		}
		if at = next; err != nil {
			return noDir, err
		}
	}
	return at, nil
}

func (d dir) mkdir(name string, mode uint32) error {
	return retry(func() error { return unix.Mkdirat(int(d), name, mode) })
}

// ensure opens a directory, which it makes if need be.
func (d dir) ensure(name string) (dir, error) {
	if err := d.mkdir(name, 0o777); err != nil && !errors.Is(err, unix.EEXIST) {
		return noDir, err
	}
	return d.sub(name)
}

func (d dir) stat(name string) (st unix.Stat_t, err error) {
	err = retry(func() error { return unix.Fstatat(int(d), name, &st, unix.AT_SYMLINK_NOFOLLOW) })
	return st, err
}

func fstat(fd int) (st unix.Stat_t, err error) {
	err = retry(func() error { return unix.Fstat(fd, &st) })
	return st, err
}

func isRegular(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFREG }
func isDir(st *unix.Stat_t) bool     { return st.Mode&unix.S_IFMT == unix.S_IFDIR }

func (d dir) readlink(name string) (string, error) {
	target := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(int(d), name, target)
	return string(target[:max(n, 0)]), err
}

func (d dir) unlink(name string) error {
	return retry(func() error { return unix.Unlinkat(int(d), name, 0) })
}

func (d dir) rmdir(name string) error {
	return retry(func() error { return unix.Unlinkat(int(d), name, unix.AT_REMOVEDIR) })
}

func (d dir) rename(name string, to dir, newName string) error {
	return retry(func() error { return unix.Renameat(int(d), name, int(to), newName) })
}

// errStop ends an each, which passes it on.
var errStop = errors.New("stop")

// each visits the entries in no order. It reads no further than it must.
func (d dir) each(visit func(fs.DirEntry) error) error {
	file, err := d.file(".", unix.O_RDONLY|unix.O_DIRECTORY)
	for err == nil {
		var entries []fs.DirEntry
		entries, err = file.ReadDir(16)
		for _, entry := range entries {
			if err := visit(entry); err != nil {
				file.Close()
				return err
			}
		}
	}
	file.Close()
	if errors.Is(err, io.EOF) || absent(err) { // a directory that was removed is empty
		return nil
	}
	return err
}

func (d dir) eachIn(name string, visit func(sub dir, entry fs.DirEntry) error) error {
	sub, err := d.sub(name)
	if err != nil {
		return err
	}
	defer sub.close()
	return sub.each(func(entry fs.DirEntry) error { return visit(sub, entry) })
}

func (d dir) removeEntry(entry fs.DirEntry) error {
	if entry.IsDir() {
		return d.removeTree(entry.Name())
	}
	return d.unlink(entry.Name())
}

func (d dir) removeTree(name string) error {
	if err := d.eachIn(name, dir.removeEntry); err != nil {
		return err
	}
	return d.rmdir(name)
}

// checkHollow fails unless an entry is a directory that holds nothing but such directories.
func (d dir) checkHollow(entry fs.DirEntry) error {
	if !entry.IsDir() {
		return unix.ENOTEMPTY
	}
	return d.eachIn(entry.Name(), dir.checkHollow)
}

// removeHollow cannot remove a file, even one that has come since checkHollow.
func (d dir) removeHollow(name string) error {
	if err := d.eachIn(name, func(sub dir, entry fs.DirEntry) error { return sub.removeHollow(entry.Name()) }); err != nil {
		return err
	}
	return d.rmdir(name)
}
