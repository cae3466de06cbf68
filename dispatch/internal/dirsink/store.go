package dirsink

import (
	"cmp"
	"context"
	"errors"
	"path"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// A Store is a directory of files that are named by their contents, such as the
// blobs of the Hub's cache. No file there means anything until something refers
// to it, so a commit needs no journal.
type Store struct {
	// Dir is the store's name in DEST.
	Dir string
	// Names has the name in Dir of each entry that is a file.
	Names []string
	// Publish ends a commit, once all files are in the store and durable. It calls
	// setAside with the path in DEST of a file of the user's that it is about to replace.
	Publish func(setAside func(path string) error) error
}

// OpenStore is Open for a destination that holds a store, which others may write too.
func OpenStore(ctx context.Context, dest string, listing *manifest.Listing, store Store, opts Options) (*Sink, error) {
	opts.store = &store
	return Open(ctx, dest, listing, opts)
}

// surveyStore lets a file of the right size stay if its bytes are right, whatever
// its mode and time, and even behind a link.
func (s *Sink) surveyStore(ctx context.Context) error {
	s.surveyed = make([]stamp, s.table.len())
	for i := int32(1); i < s.table.len() && ctx.Err() == nil; i++ {
		if entry := s.table.entry(i); !entry.IsDir {
			fd, _ := s.openFinal(i)
			if info, err := fsys.Stat(fd); err == nil && info.IsRegular() {
				if s.found[i] = inDest; info.Size == entry.Size {
					s.found[i] |= keepable
				}
				if found := newStamp(&info); found.isSettled() {
					s.surveyed[i] = found
				}
			}
			fsys.Close(fd)
		}
	}
	return ctx.Err()
}

func (s *Sink) commitStore() error {
	h := s.home
	if err := cmp.Or(s.syncer.flush(), fsys.Mkdir(h.outer, s.store.Dir, 0o777)); err != nil {
		return s.fail("write to", 0, err)
	}
	store, err := fsys.OpenBelow(h.outer, s.store.Dir, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return s.fail("write to", 0, err)
	}
	defer fsys.Close(store)
	for i := int32(1); i < s.table.len(); i++ {
		name := s.store.Names[i]
		if s.table.entry(i).IsDir || s.isKept(i) {
			continue
		}
		// Its bytes may be an edit that was made through a link. Those behind a link stay anyway.
		if info, err := fsys.Lstat(store, name); err == nil && info.IsRegular() && s.found[i]&inDest != 0 {
			if err := s.setAside(path.Join(s.store.Dir, name)); err != nil {
				return err
			}
		}
		if err := fsys.Rename(h.stage, s.table.path(i), store, name); err != nil {
			return s.fail("store", i, err)
		}
	}
	if err := errors.Join(fsys.Sync(store), fsys.Sync(h.outer), fsys.Clear(h.stage)); err != nil {
		return s.fail("write to", 0, err)
	}
	s.noteStamps()
	return s.store.Publish(s.setAside)
}

// setAside keeps a file of a store's DEST in the state directory, as a journalled commit does.
func (s *Sink) setAside(place string) error {
	h := s.home
	aside := path.Join(h.path, manifest.StateDir, asideDir, s.table.aside, place)
	dir, err := openOrMake(path.Dir(aside))
	if err == nil {
		defer fsys.Close(dir)
		err = cmp.Or(linkOrRename(h.outer, place, dir, path.Base(aside)), fsys.Sync(dir))
	}
	if err == nil {
		s.Logger.Warn("a file that differed from the source's has been set aside; delete it if it is not needed", "as", aside)
	}
	return fsys.PathError("set aside", path.Join(h.path, place), err)
}
