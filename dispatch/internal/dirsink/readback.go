package dirsink

import (
	"errors"
	"path"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

// These calls may overlap the writers and Commit, but not Close. A commit only
// renames files out of the stage, so one that is not there is in its final place.

// MayKeep reports whether the destination has a file of an entry's size. Until
// all the entry's chunks are done, some may lie there and others in the stage.
func (s *Sink) MayKeep(index int32) bool { return s.found[index]&keepable != 0 }

// isKept is settled once all the entry's chunks are done.
func (s *Sink) isKept(index int32) bool {
	return s.MayKeep(index) && s.table.actions[index]&install == 0
}

// OpenExisting opens the file that the destination had for an entry, if MayKeep.
func (s *Sink) OpenExisting(index int32) (int, error) {
	if !s.MayKeep(index) {
		return fsys.None, unix.ENOENT
	}
	return s.openFinal(index)
}

// OpenFile opens the file that holds an entry's finished chunks. If MayKeep, all
// of them must be done.
func (s *Sink) OpenFile(index int32) (int, error) {
	if !s.isKept(index) {
		if fd, err := s.openInStage(index); !fsys.IsGone(err) {
			return fd, s.fail("read", index, err)
		}
	}
	fd, err := s.openFinal(index)
	return fd, s.fail("read", index, err)
}

var errSpoiled = errors.New("something else changed it during the pull; pull again")

// ReadBack fills p, which has a finished chunk's length, and verifies it.
func (s *Sink) ReadBack(chunk pipeline.Chunk, p []byte) error {
	failure := errSpoiled
	for _, open := range []func(int32) (int, error){s.openInStage, s.openFinal} {
		fd, err := open(chunk.Entry)
		n := 0
		if err == nil {
			n, err = fsys.ReadAt(fd, p, chunk.Offset)
			fsys.Close(fd)
		}
		if err == nil && n == len(p) && manifest.Sum(p) == chunk.Hash {
			return nil
		} else if err != nil && !fsys.IsAbsent(err) {
			failure = err
		}
	}
	return s.fail("read back", chunk.Entry, failure)
}

func (s *Sink) openInStage(index int32) (int, error) {
	if s.Finished {
		return fsys.None, unix.ENOENT
	}
	return fsys.OpenBelow(s.home.stage, s.table.path(index), unix.O_RDONLY)
}

func (s *Sink) openFinal(index int32) (int, error) {
	place := s.table.path(index)
	switch s.home.layout {
	case newTree:
		place = path.Join(s.home.name, place)
	case inStore:
		place = path.Join(s.store.Dir, s.store.Names[index])
	}
	return fsys.OpenBelow(s.home.outer, place, unix.O_RDONLY)
}
