// Package store keeps S3's buckets as directories and its objects as ordinary files.
//
// A bucket's state lies inside it, so that a bucket may be a mount point:
//
//	.headrace/s3/format      the version of all that follows
//	.headrace/s3/drafts/     objects on their way in
//	.headrace/s3/records/    the records that no extended attribute can hold
//	.headrace/s3/uploads/    a directory for each multipart upload
package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
)

const (
	format = "1\n"

	statePath   = stateDir + "/s3/"
	draftsPath  = statePath + "drafts/"
	recordsPath = statePath + "records/"
	uploadsPath = statePath + "uploads/"
)

// A Store is a directory of buckets.
type Store struct {
	root     dir
	path     string // without links
	listings listingCache
	// attribute is where a file's record goes.
	attribute string

	mu      sync.Mutex
	buckets map[string]*shared
}

// shared is what the requests to one bucket have in common.
type shared struct {
	// tree is held to remove directories, and shared to put files in them. It comes after keys.
	tree sync.RWMutex
	// keys make a condition and its write one step, and hide a file until its record is sealed.
	keys [256]sync.RWMutex
	// unsynced counts the requests that have made directories which are not yet on disk.
	unsynced atomic.Int64
	syncer   syncer

	preparing sync.Mutex
	prepared  atomic.Bool

	mu      sync.Mutex
	uploads map[string]*upload
}

// Open takes over a directory, and removes the drafts that an earlier run left.
func Open(path string) (*Store, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if err == nil {
		resolved, err = filepath.Abs(resolved)
	}
	if err != nil {
		return nil, err
	}
	root, err := dir(unix.AT_FDCWD).sub(resolved)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	s := &Store{root: root, path: resolved, attribute: "user.headrace", buckets: map[string]*shared{}}
	// Other errors mean a file system that has no locks.
	if err = unix.Flock(int(root), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = fmt.Errorf("another gateway is serving %s", path)
	} else {
		err = s.sweep()
	}
	if err != nil {
		root.close()
		return nil, err
	}
	return s, nil
}

func (s *Store) sweep() error {
	buckets, err := s.Buckets()
	for _, info := range buckets {
		b, err := s.Bucket(info.Name)
		if err != nil {
			continue // its requests will say why
		}
		if err = b.checkFormat(); err == nil {
			b.sweep()
		}
		if b.Close(); errors.Is(err, errFormat) {
			return err
		}
	}
	return err
}

// sweep leaves what it cannot remove, as in a read-only bucket.
func (b *Bucket) sweep() {
	if drafts, err := b.dir.walk(draftsPath); err == nil {
		_ = drafts.each(drafts.removeEntry)
		drafts.close()
	}
	b.sweepUploads()
}

// Close must follow the last request.
func (s *Store) Close() { s.root.close() }

// A BucketInfo describes a bucket.
type BucketInfo struct {
	Name    string
	Created time.Time
}

// Buckets returns all buckets, in order.
func (s *Store) Buckets() (buckets []BucketInfo, err error) {
	err = s.root.each(func(entry fs.DirEntry) error {
		if entry.IsDir() && canBeBucket(entry.Name()) {
			if born, err := s.root.born(entry.Name()); err == nil {
				buckets = append(buckets, BucketInfo{entry.Name(), born})
			}
		}
		return nil
	})
	slices.SortFunc(buckets, func(a, b BucketInfo) int { return strings.Compare(a.Name, b.Name) })
	return buckets, err
}

// CreateBucket returns once the bucket is on disk.
func (s *Store) CreateBucket(name string) error {
	if err := checkNewBucket(name); err != nil {
		return err
	}
	if err := s.root.mkdir(name, 0o777); errors.Is(err, unix.EEXIST) {
		if st, err := s.root.stat(name); err == nil && !isDir(&st) {
			return fault.BucketAlreadyExists.Errorf("A file or a link has the name %q.", name)
		}
		return fault.BucketAlreadyOwnedByYou.Errorf("The bucket %q is there already.", name)
	} else if err != nil {
		return err
	}
	return fsync(int(s.root))
}

// A Bucket is one request's handle on a bucket.
type Bucket struct {
	*shared
	store *Store
	name  string
	dir   dir

	records      dir // opened on first use
	recordsTried bool
	// deletedFrom holds the directories that SyncDeletes has to sync.
	deletedFrom map[string]bool
}

// Bucket opens a bucket.
func (s *Store) Bucket(name string) (*Bucket, error) {
	if !canBeBucket(name) {
		return nil, noSuchBucket(name)
	}
	d, err := s.root.sub(name)
	if absent(err) {
		return nil, noSuchBucket(name)
	} else if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.buckets[name] == nil {
		s.buckets[name] = &shared{uploads: map[string]*upload{}}
	}
	return &Bucket{shared: s.buckets[name], store: s, name: name, dir: d, records: noDir}, nil
}

func noSuchBucket(name string) error {
	return fault.NoSuchBucket.Errorf("There is no bucket %q.", name)
}

// Close ends the use of the handle.
func (b *Bucket) Close() {
	b.records.close()
	b.dir.close()
}

var errFormat = errors.New("was written by another version of Headrace")

func (b *Bucket) checkFormat() error {
	state, err := b.dir.walk(statePath)
	if err != nil {
		return err
	}
	defer state.close()
	found, err := state.read("format", 64)
	if err == nil && string(found) != format {
		return fmt.Errorf("%s %w: its format is %q, not %q", filepath.Join(b.store.path, b.name, statePath), errFormat,
			strings.TrimSpace(string(found)), strings.TrimSpace(format))
	}
	return err
}

// state opens a directory of the bucket's state, all of which the first write makes.
func (b *Bucket) state(path string) (dir, error) {
	if b.prepared.Load() {
		if d, err := b.dir.walk(path); !errors.Is(err, unix.ENOENT) {
			return d, err
		}
	}
	if err := b.prepare(); errors.Is(err, unix.ENOENT) {
		return noDir, noSuchBucket(b.name)
	} else if err != nil {
		return noDir, err
	}
	return b.dir.walk(path)
}

func (b *Bucket) prepare() error {
	b.tree.RLock()
	defer b.tree.RUnlock()
	b.preparing.Lock()
	defer b.preparing.Unlock()
	state, err := b.dir.descend(statePath, dir.ensure)
	if err != nil {
		return err
	}
	defer state.close()
	if err = b.checkFormat(); !errors.Is(err, unix.ENOENT) && err != nil {
		return err
	}
	changed := err != nil
	if changed {
		if err := state.write("format.new", []byte(format), fsync); err != nil {
			return err
		}
		if err := state.rename("format.new", state, "format"); err != nil {
			return err
		}
	}
	for _, path := range []string{recordsPath, uploadsPath, draftsPath} {
		_, name := above(path)
		// What they hold may be on its way to a private file or folder.
		if err := state.mkdir(name, 0o700); err == nil {
			changed = true
		} else if !errors.Is(err, unix.EEXIST) {
			return err
		}
	}
	if changed {
		if err := b.syncPath(statePath); err != nil {
			return err
		}
	}
	b.syncer.consider(int(state))
	b.prepared.Store(true)
	return nil
}

// syncPath syncs the bucket and each directory on the way to path, as far as they still exist.
func (b *Bucket) syncPath(path string) error {
	return b.syncer.syncOr(int(b.dir), func() error {
		last, err := b.dir.descend(path, func(at dir, name string) (dir, error) {
			if err := fsync(int(at)); err != nil {
				return noDir, err
			}
			return at.sub(name)
		})
		if absent(err) {
			return nil
		} else if err != nil {
			return err
		}
		defer last.close()
		return fsync(int(last))
	})
}

func (b *Bucket) syncDir(path string) error {
	d, err := b.dir.walk(path)
	if err != nil {
		return err
	}
	defer d.close()
	return b.syncer.sync(int(d))
}

// Remove deletes a bucket that has no files, with its unfinished uploads.
func (b *Bucket) Remove() error {
	b.tree.Lock()
	defer b.tree.Unlock()
	var hollow []string
	err := b.dir.each(func(entry fs.DirEntry) error {
		if entry.Name() != stateDir || !entry.IsDir() {
			hollow = append(hollow, entry.Name())
			return b.dir.checkHollow(entry)
		}
		return b.dir.eachIn(stateDir, func(_ dir, entry fs.DirEntry) error {
			if entry.Name() != "s3" { // a pull's state, which may hold the files that it replaced
				return unix.ENOTEMPTY
			}
			return nil
		})
	})
	if err == nil {
		err = b.dismantle(hollow)
	}
	switch {
	case notEmpty(err):
		return fault.BucketNotEmpty.Errorf("The bucket holds objects, or files that are not listed, such as links.")
	case errors.Is(err, unix.EBUSY):
		return fault.InvalidRequest.Errorf("The bucket is or holds a mount point.")
	case errors.Is(err, os.ErrNotExist):
		return noSuchBucket(b.name)
	case err != nil:
		return err
	}
	b.mu.Lock()
	clear(b.uploads)
	b.mu.Unlock()
	return fsync(int(b.store.root))
}

func notEmpty(err error) bool { return errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) }

// dismantle tries the last step first, so that a bucket which may not be removed, such as a mount point, loses nothing.
func (b *Bucket) dismantle(hollow []string) error {
	if err := b.store.root.rmdir(b.name); !notEmpty(err) {
		return err
	}
	for _, name := range hollow {
		if err := b.dir.removeHollow(name); err != nil {
			return err
		}
	}
	if err := b.dir.removeTree(stateDir); err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	return b.store.root.rmdir(b.name)
}
