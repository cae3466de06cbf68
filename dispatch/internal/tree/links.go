package tree

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// maxHops is how many links Linux follows in one path.
const maxHops = 40

// A resolver follows paths a name at a time, and so knows where each ends.
type resolver struct {
	cursor *fsys.Cursor
	slash  *fsys.Dir
	dirs   map[child]*fsys.Dir // so that a directory has one Dir however it is reached
}

type child struct {
	parent *fsys.Dir
	name   string
}

// A target is a directory itself, with the name ".", or a name in one.
type target struct {
	dir  *fsys.Dir
	name string
	info fsys.Info
}

// newCursor returns a cursor for the Dirs of any resolver. They all hang from a
// first name "/", which needs no base.
func newCursor() *fsys.Cursor { return fsys.NewCursor(unix.AT_FDCWD, fsys.Search) }

func newResolver() *resolver {
	return &resolver{cursor: newCursor(), slash: new(fsys.Dir).Child("/"), dirs: map[child]*fsys.Dir{}}
}

func (r *resolver) resolve(dir *fsys.Dir, path string) (target, error) {
	for hops := 0; path != ""; {
		if path[0] == '/' {
			dir = r.slash
		}
		name, rest, more := strings.Cut(strings.TrimLeft(path, "/"), "/")
		path = strings.TrimLeft(rest, "/")
		if known := r.known(dir, name); known != nil {
			dir = known
			continue
		}
		parent, err := r.cursor.Open(dir)
		if err != nil {
			return target{}, err
		}
		info, err := fsys.Lstat(parent, name)
		switch {
		case err != nil:
			return target{}, err
		case info.IsDir():
			sub := dir.Child(name)
			r.dirs[child{dir, name}], dir = sub, sub
		case info.IsLink():
			if hops++; hops > maxHops {
				return target{}, unix.ELOOP
			}
			if path, err = fsys.Readlink(parent, name); err != nil {
				return target{}, err
			}
			if more {
				path += "/" + rest
			}
		case more:
			return target{}, unix.ENOTDIR
		default:
			return target{dir, name, info}, nil
		}
	}
	info, err := r.cursor.Lstat(dir, ".")
	return target{dir, ".", info}, err
}

// known returns the directory that a name leads to, if no look at the disk is needed.
func (r *resolver) known(dir *fsys.Dir, name string) *fsys.Dir {
	switch {
	case name == "" || name == "." || name == ".." && dir == r.slash:
		return dir
	case name == "..":
		return dir.Parent
	}
	return r.dirs[child{dir, name}]
}

// resolveRoot follows a path of the user's.
func (r *resolver) resolveRoot(path string) (target, error) {
	want, err := fsys.StatPath(path)
	if err != nil {
		return target{}, err
	}
	if !want.IsDir() && !want.IsRegular() {
		return target{}, errors.New("it is neither a directory nor a regular file")
	}
	if path, err = absolute(path); err != nil {
		return target{}, err
	}
	root, err := r.resolve(r.slash, path)
	if err == nil && root.info.Inode != want.Inode {
		return target{}, fmt.Errorf("%w, or it leads through a link of /proc", manifest.ErrChanged)
	}
	return root, err
}

// Check returns the absolute form of a path that a scan could start at.
func Check(path string) (string, error) {
	r := newResolver()
	defer r.cursor.Close()
	if _, err := r.resolveRoot(path); err != nil {
		return "", fsys.PathError("read", path, err)
	}
	return absolute(path)
}

// absolute is filepath.Abs without the cleaning, which is wrong for a ".." that
// follows a link.
func absolute(path string) (string, error) {
	if filepath.IsAbs(path) {
		return path, nil
	}
	cwd, err := os.Getwd()
	return cwd + "/" + path, err
}

// Contains reports whether path, which need not exist, is dir or lies below it.
func Contains(dir, path string) bool {
	top, err := fsys.StatPath(dir)
	if err != nil || !top.IsDir() {
		return false
	}
	if path, err = absolute(path); err != nil {
		return false
	}
	here, err := fsys.StatPath(path)
	for err != nil || !here.IsDir() {
		path, _ = filepath.Split(strings.TrimRight(path, "/"))
		if path == "" {
			return false
		}
		here, err = fsys.StatPath(path)
	}
	for here.Inode != top.Inode {
		path += "/.."
		above, err := fsys.StatPath(path)
		if err != nil || above.Inode == here.Inode {
			return false
		}
		here = above
	}
	return true
}

// isHubBlob reports whether a link in dir, ending at to, is that of a Hub cache
// snapshot to one of its repository's blobs or to the cache's shared ones.
func isHubBlob(dir *fsys.Dir, to target) bool {
	if !to.info.IsRegular() {
		return false
	}
	for ; dir.Parent != nil; dir = dir.Parent {
		if dir.Parent.Name != "snapshots" {
			continue
		}
		repo, store := dir.Parent.Parent, to.dir
		if len(store.Name) == 2 && strings.Contains(repo.Name, "--") {
			repo, store = repo.Parent, store.Parent
		}
		if store.Name == "blobs" && store.Parent.Path("") == repo.Path("") {
			return true
		}
	}
	return false
}

// isPullState reports whether dir is, or lies in, the state of a pull.
func isPullState(dir *fsys.Dir) bool {
	for ; dir != nil; dir = dir.Parent {
		if manifest.IsReserved(dir.Name) {
			return true
		}
	}
	return false
}
