package tree

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// What stays open between uses.
const (
	minCursors  = 4 // so that a few readers in different directories each keep their place
	idleCursors = 16
	idleFiles   = 16
)

// A fileCache is shared by all who have a tree open. It holds nothing once they
// have left, so that a deleted model's space is freed.
type fileCache struct {
	sync.Mutex
	users   int
	cursors []*fsys.Cursor
	large   []*openFile // the latest last
}

type openFile struct {
	extent headrace.Extent
	users  int
}

// Files is a tree's files end to end, opened on demand. It is a headrace.FileSet.
type Files struct{ tree *Tree }

// Open returns the tree's files, which the caller must close.
func (t *Tree) Open() Files {
	t.files.Lock()
	defer t.files.Unlock()
	t.files.users++
	return Files{t}
}

// Close must follow the release of all that was acquired.
func (f Files) Close() {
	cache := &f.tree.files
	cache.Lock()
	defer cache.Unlock()
	if cache.users--; cache.users > 0 {
		return
	}
	for _, cursor := range cache.cursors {
		cursor.Close()
	}
	for _, file := range cache.large {
		fsys.Close(file.extent.FD)
	}
	cache.cursors, cache.large = nil, nil
}

// Size returns the length of all files together.
func (f Files) Size() int64 { return f.tree.Listing.Bytes }

// Acquire opens the file that holds the byte at offset.
func (f Files) Acquire(offset int64) (headrace.Extent, error) {
	index, ok := f.tree.Listing.Find(offset)
	if !ok {
		return headrace.Extent{}, fmt.Errorf("offset %d is outside the tree", offset)
	}
	return f.acquire(index)
}

func (f Files) acquire(index int32) (headrace.Extent, error) {
	entry, cache := &f.tree.Listing.Entries[index], &f.tree.files
	extent := headrace.Extent{Start: entry.Offset, Size: entry.Size}
	if isLarge(extent) {
		cache.Lock()
		at := slices.IndexFunc(cache.large, func(file *openFile) bool { return file.extent.Start == extent.Start })
		if at >= 0 {
			file := cache.large[at]
			file.users++
			cache.large = append(slices.Delete(cache.large, at, at+1), file)
			cache.Unlock()
			return file.extent, nil
		}
		cache.Unlock()
	}
	fd, err := f.open(index)
	if err != nil {
		return headrace.Extent{}, err
	}
	if extent.FD = fd; isLarge(extent) {
		cache.Lock()
		defer cache.Unlock()
		cache.large = append(cache.large, &openFile{extent, 1})
	}
	return extent, nil
}

// isLarge reports whether a file is read in several requests, and so is worth keeping open.
func isLarge(extent headrace.Extent) bool { return extent.Size > manifest.ChunkSize }

// Release gives back what Acquire returned.
func (f Files) Release(extent headrace.Extent) {
	if !isLarge(extent) {
		fsys.Close(extent.FD)
		return
	}
	cache := &f.tree.files
	cache.Lock()
	defer cache.Unlock()
	excess := len(cache.large) - idleFiles
	cache.large = slices.DeleteFunc(cache.large, func(file *openFile) bool {
		if file.extent.FD == extent.FD {
			file.users--
		}
		if file.users > 0 || excess <= 0 {
			return false
		}
		excess--
		fsys.Close(file.extent.FD)
		return true
	})
}

// open returns the very file that was listed, or fails.
func (f Files) open(index int32) (int, error) {
	if v := f.tree.virtual; v != nil {
		return v.open(v.whole[index])
	}
	origin := &f.tree.origins[index]
	cursor := f.tree.files.takeCursor(origin.dir)
	fd, err := cursor.OpenFile(origin.dir, origin.name, unix.O_RDONLY, 0)
	f.tree.files.returnCursor(cursor)
	if err != nil {
		if fsys.IsAbsent(err) || errors.Is(err, unix.ENXIO) { // a socket gives the latter
			return fsys.None, f.tree.changed(index, "removed or replaced")
		}
		return fsys.None, f.tree.readError(index, err)
	}
	info, err := fsys.Stat(fd)
	switch {
	case err != nil:
		err = f.tree.readError(index, err)
	case !info.IsRegular() || info.Inode != origin.inode:
		err = f.tree.changed(index, "replaced")
	case info.Size < f.tree.Listing.Entries[index].Size:
		err = f.tree.changed(index, "cut short")
	default:
		return fd, nil
	}
	fsys.Close(fd)
	return fsys.None, err
}

// ReadAt fills p from the file at index.
func (f Files) ReadAt(index int32, p []byte, offset int64) error {
	extent, err := f.acquire(index)
	if err != nil {
		return err
	}
	defer f.Release(extent)
	return f.tree.readAt(index, extent.FD, p, offset)
}

func (t *Tree) readAt(index int32, fd int, p []byte, offset int64) error {
	n, err := fsys.ReadAt(fd, p, offset)
	if err == nil && n < len(p) {
		return t.changed(index, "cut short")
	}
	return t.readError(index, err)
}

func (t *Tree) readError(index int32, err error) error {
	if err == nil {
		return nil
	}
	return fsys.PathError("read the source's file", t.Listing.Path(index), err)
}

func (t *Tree) changed(index int32, how string) error {
	return fmt.Errorf("%w: %q was %s", manifest.ErrChanged, t.Listing.Path(index), how)
}

// takeCursor prefers one that is at dir already.
func (c *fileCache) takeCursor(dir *fsys.Dir) *fsys.Cursor {
	c.Lock()
	defer c.Unlock()
	at := slices.IndexFunc(c.cursors, func(cursor *fsys.Cursor) bool { return cursor.IsAt(dir) })
	if at < 0 && len(c.cursors) < minCursors {
		return newCursor()
	}
	at = max(at, 0)
	cursor := c.cursors[at]
	c.cursors = slices.Delete(c.cursors, at, at+1)
	return cursor
}

func (c *fileCache) returnCursor(cursor *fsys.Cursor) {
	c.Lock()
	defer c.Unlock()
	if c.cursors = append(c.cursors, cursor); len(c.cursors) > idleCursors {
		c.cursors[0].Close()
		c.cursors = slices.Delete(c.cursors, 0, 1)
	}
}
