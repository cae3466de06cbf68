package fsys

import (
	"errors"
	"path"
	"slices"

	"golang.org/x/sys/unix"
)

// A Dir is a directory, named by the way to it from a base. The base itself is
// a Dir with no parent. Dirs never change, and are compared by pointer.
type Dir struct {
	Parent *Dir
	Name   string
	depth  int
}

// Child returns a new Dir for a name in d.
func (d *Dir) Child(name string) *Dir { return &Dir{Parent: d, Name: name, depth: d.depth + 1} }

// Within reports whether d is top or lies below it.
func (d *Dir) Within(top *Dir) bool {
	for d.depth > top.depth {
		d = d.Parent
	}
	return d == top
}

// Path returns the path of a name in d, starting with the name of the base.
func (d *Dir) Path(name string) string {
	names := []string{name}
	for ; d != nil; d = d.Parent {
		names = append(names, d.Name)
	}
	slices.Reverse(names)
	return path.Join(names...)
}

// A Step opens a directory's subdirectory, and never follows a link.
type Step func(dir int, name string) (int, error)

// Search is the Step that needs no right to read. Its descriptors serve only to
// reach names.
func Search(dir int, name string) (int, error) {
	return Open(dir, name, searchOnly|unix.O_DIRECTORY, 0)
}

// Create is the Step that makes missing directories.
func Create(dir int, name string) (int, error) {
	fd, err := OpenDir(dir, name)
	if !errors.Is(err, unix.ENOENT) {
		return fd, err
	}
	if err := Mkdir(dir, name, 0o700); err != nil {
		return None, err
	}
	return OpenDir(dir, name)
}

// Force is the Step that gives the owner all rights to each directory on the
// way, if the owner is this user.
func Force(dir int, name string) (int, error) {
	fd, err := OpenDir(dir, name)
	if errors.Is(err, unix.EACCES) && unix.Fchmodat(dir, name, 0o700, 0) == nil {
		fd, err = OpenDir(dir, name)
	}
	if err == nil {
		Unlock(fd)
	}
	return fd, err
}

// Unlock gives the owner all rights to an open directory. If that fails, the
// call that needs the rights will say so.
func Unlock(dir int) {
	if info, err := Stat(dir); err == nil && info.Mode&0o700 != 0o700 {
		_ = Chmod(dir, info.Permissions()|0o700)
	}
}

// RemoveAll removes a name and all below it, read-only directories too.
func RemoveAll(dir int, name string) error {
	sub, err := Force(dir, name)
	isDir := !IsAbsent(err)
	if isDir {
		if err != nil {
			return err
		}
		err := Clear(sub)
		if Close(sub); err != nil {
			return err
		}
	}
	if err := Remove(dir, name, isDir); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

// Clear removes all that is in an open directory.
func Clear(dir int) error {
	return ForEach(dir, func(name string) error { return RemoveAll(dir, name) })
}

// List returns the names in an open directory.
func List(dir int) ([]string, error) {
	fresh, err := OpenDir(dir, ".") // with a position of its own
	if err != nil {
		return nil, err
	}
	defer Close(fresh)
	return Names(fresh, 1<<31-2)
}

// ForEach calls visit for each name that an open directory had at the start.
func ForEach(dir int, visit func(name string) error) error {
	names, err := List(dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := visit(name); err != nil {
			return err
		}
	}
	return nil
}

// keptDepth is how many levels a cursor keeps open besides the last.
const keptDepth = 16

// A Cursor opens the directories below a base. It keeps the way to the latest
// one open, so a walk in order opens each once. One goroutine uses it at a time.
type Cursor struct {
	base   int
	step   Step
	levels []level
}

type level struct {
	dir *Dir
	fd  int
}

// NewCursor returns a cursor at base, which it does not own.
func NewCursor(base int, step Step) *Cursor { return &Cursor{base: base, step: step} }

// IsAt reports whether dir is the directory that was opened last.
func (c *Cursor) IsAt(dir *Dir) bool {
	return len(c.levels) > 0 && c.levels[len(c.levels)-1].dir == dir
}

// Open returns a descriptor that is valid until the next Open or Close.
func (c *Cursor) Open(dir *Dir) (int, error) {
	if dir.Parent == nil {
		return c.base, nil
	}
	for len(c.levels) > 0 && !dir.Within(c.levels[len(c.levels)-1].dir) {
		c.pop()
	}
	if c.IsAt(dir) {
		return c.levels[len(c.levels)-1].fd, nil
	}
	parent, err := c.Open(dir.Parent)
	if err != nil {
		return None, err
	}
	fd, err := c.step(parent, dir.Name)
	if err != nil {
		return None, err
	}
	if len(c.levels) > keptDepth {
		c.pop()
	}
	c.levels = append(c.levels, level{dir, fd})
	return fd, nil
}

func (c *Cursor) pop() {
	Close(c.levels[len(c.levels)-1].fd)
	c.levels = c.levels[:len(c.levels)-1]
}

// Close closes all that the cursor opened. It can be used again.
func (c *Cursor) Close() {
	for len(c.levels) > 0 {
		c.pop()
	}
}

// Lstat describes a name in dir.
func (c *Cursor) Lstat(dir *Dir, name string) (Info, error) {
	fd, err := c.Open(dir)
	if err != nil {
		return Info{}, err
	}
	return Lstat(fd, name)
}

// OpenFile opens a name in dir, as Open does.
func (c *Cursor) OpenFile(dir *Dir, name string, flags int, mode uint32) (int, error) {
	fd, err := c.Open(dir)
	if err != nil {
		return None, err
	}
	return Open(fd, name, flags, mode)
}
