package store

import (
	"crypto/rand"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
)

// smallFile is the most that takes part in a shared sync.
const smallFile = 1 << 20

// A Draft is an object that is being written. Nobody sees it before Commit.
type Draft struct {
	spool
	bucket    *Bucket
	key       string
	condition Condition
	dir       dir
	name      string
	published bool
}

// NewDraft begins an object of exactly size bytes. It fails at once where Commit
// would as things stand, to spare the client the body.
func (b *Bucket) NewDraft(key string, size int64, condition Condition) (*Draft, error) {
	if err := b.admit(key, condition); err != nil {
		return nil, err
	}
	drafts, err := b.state(draftsPath)
	if err != nil {
		return nil, err
	}
	name := rand.Text()
	file, err := drafts.create(name)
	if err != nil {
		drafts.close()
		return nil, err
	}
	d := &Draft{spool: spool{file: file}, bucket: b, key: key, condition: condition, dir: drafts, name: name}
	if err := d.expect(0, size); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

// admit checks that a file can be put where a key says.
func (b *Bucket) admit(key string, condition Condition) error {
	if err := checkKey(key); err != nil {
		return err
	}
	lock := b.lock(key)
	lock.RLock()
	defer lock.RUnlock()
	if err := b.check(key, condition); err != nil {
		return err
	}
	parent, name := split(key)
	d, err := b.dir.walk(parent)
	if err == nil {
		defer d.close()
		if st, err := d.stat(name); err != nil || !isDir(&st) {
			return nil
		}
		b.tree.Lock()
		defer b.tree.Unlock()
		if err = d.eachIn(name, dir.checkHollow); err == nil {
			err = d.removeHollow(name)
		}
	}
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return explainPlace(key, err)
}

// explainPlace words the errors that come of a key's place in the tree.
func explainPlace(key string, err error) error {
	errno, _ := errors.AsType[unix.Errno](err)
	switch errno {
	case unix.ENOTDIR, unix.ELOOP:
		return fault.InvalidRequest.Errorf("Objects are files here, and a file or a link is where %q needs a folder.", key)
	case unix.EISDIR, unix.ENOTEMPTY, unix.EEXIST:
		return fault.InvalidRequest.Errorf("Objects are files here, and %q is a folder.", key)
	case unix.EXDEV, unix.EBUSY:
		return fault.InvalidRequest.Errorf("%q is in another mount than its bucket, and cannot be written atomically.", key)
	case unix.EINVAL, unix.EILSEQ, unix.ENAMETOOLONG:
		return fault.InvalidArgument.Errorf("The bucket's file system does not take the name %q.", key)
	}
	return err
}

// Close discards the draft, unless it was committed.
func (d *Draft) Close() {
	if !d.published {
		_ = d.dir.unlink(d.name)
	}
	d.file.Close()
	d.dir.close()
}

// Commit replaces the key's object in one step, and returns once that is on disk.
func (d *Draft) Commit(attributes Attributes) (Info, error) {
	if d.offset != d.end {
		return Info{}, errSize
	}
	b, fd := d.bucket, int(d.file.Fd())
	// The kernel's clock for files is coarse, so a write just after the last could leave the time as it was.
	now := unix.NsecToTimespec(time.Now().UnixNano())
	_ = unix.UtimesNanoAt(int(d.dir), d.name, []unix.Timespec{now, now}, unix.AT_SYMLINK_NOFOLLOW)
	st, err := fstat(fd)
	if err != nil {
		return Info{}, err
	}
	defer func() {
		if !d.published {
			b.dropRecord(&st)
		}
	}()
	r := record{modified: st.Mtim.Nano(), size: st.Size, Attributes: attributes}
	setSeal, err := b.saveRecord(fd, &st, &r)
	if err == nil && st.Size <= smallFile {
		err = b.syncer.sync(fd)
	} else if err == nil {
		err = fsync(fd)
	}
	if err != nil {
		return Info{}, err
	}

	// Whoever finds a directory that is not yet on disk has to sync it as its maker does.
	made := false
	defer func() {
		if made {
			b.unsynced.Add(-1)
		}
	}()
	home, replaced, err := d.publish(setSeal, func(at dir, name string) (dir, error) {
		if sub, err := at.sub(name); !errors.Is(err, unix.ENOENT) {
			return sub, err
		} else if !made {
			made = true
			b.unsynced.Add(1)
		}
		return at.ensure(name)
	})
	parent, _ := split(d.key)
	if err != nil && made {
		b.prune(parent)
	}
	if errors.Is(err, unix.ENOENT) {
		return Info{}, noSuchBucket(b.name)
	} else if err != nil {
		return Info{}, explainPlace(d.key, err)
	}
	defer home.close()
	if b.unsynced.Load() > 0 {
		err = b.syncPath(parent)
	} else {
		err = b.syncer.sync(int(home))
	}
	b.dropRecord(&replaced)
	return describe(d.key, &st, &r), err
}

// publish gives the draft its name, and returns its directory and what had that name.
func (d *Draft) publish(setSeal func(int64) error, step func(dir, string) (dir, error)) (home dir, replaced unix.Stat_t, err error) {
	b, fd := d.bucket, int(d.file.Fd())
	lock := b.lock(d.key)
	lock.Lock()
	defer lock.Unlock()
	if err := b.check(d.key, d.condition); err != nil {
		return noDir, replaced, err
	}
	b.tree.RLock()
	defer b.tree.RUnlock()
	parent, name := split(d.key)
	if home, err = b.dir.descend(parent, step); err != nil {
		return noDir, replaced, err
	}
	if old, err := home.stat(name); err == nil && isRegular(&old) {
		replaced = old
		d.inherit(&old)
	}
	if err := d.dir.rename(d.name, home, name); err != nil {
		home.close()
		return noDir, replaced, err
	}
	d.published = true
	seal(fd, setSeal)
	return home, replaced, nil
}

// inherit keeps a private file private, and its owner's, as far as the gateway may.
func (d *Draft) inherit(old *unix.Stat_t) {
	_ = d.file.Chmod(os.FileMode(old.Mode).Perm())
	if d.file.Chown(int(old.Uid), int(old.Gid)) != nil {
		_ = d.file.Chown(-1, int(old.Gid))
	}
}
