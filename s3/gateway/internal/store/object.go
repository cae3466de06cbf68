package store

import (
	"errors"
	"os"
	"path"
	"strings"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
)

const maxLinks = 8

func (b *Bucket) lock(key string) *sync.RWMutex {
	return &b.keys[xxh3.HashString(key)%uint64(len(b.keys))]
}

// An Object is an open file. A later write of its key does not change it.
type Object struct {
	Info
	File *os.File
}

// Open returns the object of a key.
func (b *Bucket) Open(key string) (*Object, error) {
	lock := b.lock(key)
	lock.RLock()
	defer lock.RUnlock()
	fd, info, err := b.find(key)
	if err != nil {
		return nil, err
	}
	return &Object{info, os.NewFile(uintptr(fd), key)}, nil
}

// Unchanged fails if another program has written to the file since Open.
func (o *Object) Unchanged() error {
	now, err := o.File.Stat()
	if err == nil && (now.Size() != o.Size || !now.ModTime().Equal(o.Modified)) {
		err = fault.InternalError.Errorf("The file of %q was changed while it was read.", o.Key)
	}
	return err
}

// find needs the key's lock.
func (b *Bucket) find(key string) (fd int, info Info, err error) {
	if err := checkKey(key); len(key) > MaxKey {
		return -1, Info{}, err
	} else if err != nil {
		return -1, Info{}, noSuchKey(key)
	}
	parent, _ := split(key)
	d, err := b.dir.walk(parent)
	if err == nil {
		defer d.close()
		fd, info, err = b.findIn(d, key, maxLinks)
	}
	if absent(err) {
		err = noSuchKey(key)
	}
	return fd, info, err
}

func noSuchKey(key string) error { return fault.NoSuchKey.Errorf("There is no object %q.", key) }

// findIn opens the file of a key in its directory. It follows a link only to another key's file.
func (b *Bucket) findIn(d dir, key string, links int) (fd int, info Info, err error) {
	parent, name := split(key)
	fd, err = d.open(name, unix.O_RDONLY|unix.O_NONBLOCK) // a pipe must not block
	if errors.Is(err, unix.ELOOP) && links > 0 {
		target, ok := b.linkTarget(d, parent, name)
		if !ok {
			return -1, Info{}, unix.ENOENT
		}
		parent, _ = split(target)
		if d, err = b.dir.walk(parent); err != nil {
			return -1, Info{}, err
		}
		defer d.close()
		fd, info, err = b.findIn(d, target, links-1)
		info.Key = key
		return fd, info, err
	} else if err != nil {
		return -1, Info{}, err
	}
	st, err := fstat(fd)
	if err == nil && !isRegular(&st) {
		err = unix.ENOENT
	}
	if err == nil {
		err = unix.SetNonblock(fd, false)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, Info{}, err
	}
	return fd, describe(key, &st, b.loadRecord(fd, &st)), nil
}

func (b *Bucket) linkTarget(d dir, parent, name string) (key string, ok bool) {
	target, err := d.readlink(name)
	bucket := path.Join(b.store.path, b.name) + "/"
	if !path.IsAbs(target) {
		target = bucket + parent + target
	}
	key, ok = strings.CutPrefix(path.Clean(target), bucket)
	return key, err == nil && ok && checkKey(key) == nil
}

// A Condition decides whether a write may go ahead, given the object that has
// its key, or nil. A nil Condition allows all.
type Condition func(current *Info) error

// check needs the key's lock.
func (b *Bucket) check(key string, condition Condition) error {
	if condition == nil {
		return nil
	}
	fd, info, err := b.find(key)
	if errors.Is(err, fault.NoSuchKey) {
		return condition(nil)
	} else if err != nil {
		return err
	}
	_ = unix.Close(fd)
	return condition(&info)
}

// Delete removes an object if there is one, and the directories that this leaves
// empty. SyncDeletes must follow.
func (b *Bucket) Delete(key string, condition Condition) error {
	lock := b.lock(key)
	lock.Lock()
	defer lock.Unlock()
	fd, info, err := b.find(key)
	current := &info
	switch {
	case err == nil:
		_ = unix.Close(fd)
	case errors.Is(err, fault.NoSuchKey):
		current = nil
	case !errors.Is(err, unix.EACCES) || condition != nil: // removing a file takes no right to read it
		return err
	}
	if condition != nil {
		if err := condition(current); err != nil {
			return err
		}
	}
	if current == nil && !b.dangles(key) {
		return nil
	}
	parent, name := split(key)
	if err := b.unlink(parent, name); err != nil && !absent(err) {
		return err
	}
	if b.deletedFrom == nil {
		b.deletedFrom = map[string]bool{}
	}
	b.deletedFrom[b.prune(parent)] = true
	return nil
}

// dangles reports whether a key is a link that would be an object again if its target came back.
func (b *Bucket) dangles(key string) bool {
	if checkKey(key) != nil {
		return false
	}
	parent, name := split(key)
	d, err := b.dir.walk(parent)
	if err != nil {
		return false
	}
	defer d.close()
	_, inBucket := b.linkTarget(d, parent, name)
	return inBucket && absent(unix.Fstatat(int(d), name, new(unix.Stat_t), 0))
}

func (b *Bucket) unlink(parent, name string) error {
	d, err := b.dir.walk(parent)
	if err != nil {
		return err
	}
	defer d.close()
	st, err := d.stat(name)
	if err == nil {
		if err = d.unlink(name); err == nil {
			b.dropRecord(&st)
		}
	}
	return err
}

// prune returns the deepest directory of path that is left.
func (b *Bucket) prune(path string) string {
	for path != "" {
		parent, name := above(path)
		d, err := b.dir.walk(parent)
		if err == nil {
			b.tree.Lock()
			err = d.rmdir(name)
			b.tree.Unlock()
			d.close()
		}
		if err != nil {
			break
		}
		path = parent
	}
	return path
}

// SyncDeletes returns once the deletes through this handle are on disk.
func (b *Bucket) SyncDeletes() error {
	for path := range b.deletedFrom {
		err := b.syncDir(path)
		for absent(err) && path != "" {
			path, _ = above(path)
			err = b.syncDir(path)
		}
		if err != nil {
			return err
		}
	}
	clear(b.deletedFrom)
	return nil
}
