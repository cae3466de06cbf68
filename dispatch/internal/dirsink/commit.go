package dirsink

import (
	"errors"
	"log/slog"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

const newJournalFile = manifest.JournalFile + ".new"

// Commit makes the destination the given version, durably. Every chunk must be
// done.
func (s *Sink) Commit(version string) error {
	s.table.version = version
	switch s.home.layout {
	case newTree:
		return s.commitNew()
	case oneFile:
		return s.fail("write", 1, s.commitFile())
	}
	if needed, err := s.writeJournal(); err != nil || !needed {
		return err
	}
	return s.home.apply(s.table, s.Logger)
}

func (s *Sink) commitNew() error {
	h, t := s.home, s.table
	stage := fsys.NewCursor(h.stage, fsys.Create)
	defer stage.Close()
	err := fsys.Mkdir(h.state, stageDir, 0o700) // so that a pull with nothing to do needs no space
	if err == nil {
		err = s.storeTable(manifest.RecordFile)
	}
	if err == nil {
		err = s.syncer.add(h.state, 0)
	}
	if err != nil {
		return s.fail("record the pull into", 0, err)
	}
	for i := t.len() - 1; i >= 0; i-- { // a directory's mode may close the way to those below it
		if t.dirs[i] != nil {
			fd, err := stage.Open(t.dirs[i])
			if err == nil {
				err = conformTo(t.entry(i), fd, s.syncer)
			}
			if err != nil {
				return s.fail("write", i, err)
			}
		}
	}
	if err := s.syncer.flush(); err != nil {
		return s.fail("sync", 0, err)
	}
	err = fsys.Rename(h.outer, partialName(h.name), h.outer, h.name)
	if errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EEXIST) {
		err = errors.New("something else made it during the pull; pull again to move the files in")
	} else if err == nil {
		err = fsys.Sync(h.outer)
	}
	return s.fail("create", 0, err)
}

func (s *Sink) commitFile() error {
	h := s.home
	if s.table.actions[1]&install == 0 {
		if err := fsys.RemoveAll(h.stage, h.name); err != nil || s.table.actions[1]&touch == 0 {
			return err
		}
		if err := touchFile(s.table.entry(1), h.outer, s.syncer); err != nil {
			return err
		}
		return s.syncer.flush()
	}
	if err := s.syncer.flush(); err != nil {
		return err
	}
	if err := fsys.Rename(h.stage, h.name, h.outer, h.name); err != nil {
		return err
	}
	return fsys.Sync(h.outer)
}

func (s *Sink) storeTable(name string) error {
	file, err := s.table.store(s.home.state, name)
	if err != nil {
		return err
	}
	return errors.Join(s.syncer.add(int(file.Fd()), 0), file.Close())
}

// writeJournal makes the stage durable and then the journal, unless there is
// nothing to do. From then on the commit is certain.
func (s *Sink) writeJournal() (needed bool, _ error) {
	h, t := s.home, s.table
	if err := s.checkBlocked(); err != nil {
		return false, err
	}
	stage := fsys.NewCursor(h.stage, fsys.Create)
	defer stage.Close()
	holdsStaged := make([]bool, t.len())
	for i := t.len() - 1; i >= 0; i-- {
		todo, parent := t.actions[i], t.entry(i).Parent
		if todo&(install|remove|touch) == 0 {
			continue
		}
		t.actions[parent] |= touch
		isNewDir := t.dirs[i] != nil && int(i) < len(s.found) && s.found[i]&inDest == 0
		if isNewDir || holdsStaged[i] {
			fd, err := stage.Open(t.dirs[i])
			if err == nil {
				err = s.syncer.add(fd, 0)
			}
			if err != nil {
				return false, s.fail("write", i, err)
			}
		}
		holdsStaged[parent] = holdsStaged[parent] || holdsStaged[i] || todo&install != 0
	}
	if t.actions[0] == 0 && !s.outdated {
		return false, s.fail("tidy the state of", 0, h.clearStage())
	}
	err := s.storeTable(newJournalFile)
	if err == nil {
		err = errors.Join(s.syncer.add(h.outer, 0), s.syncer.flush())
	}
	if err == nil {
		err = fsys.Rename(h.state, newJournalFile, h.state, manifest.JournalFile)
	}
	if err == nil {
		err = fsys.Sync(h.state)
	}
	return true, s.fail("write the journal of", 0, err)
}

func (h *home) clearStage() error {
	return fsys.ForEach(h.stage, func(name string) error { return fsys.RemoveAll(h.stage, name) })
}

// Recover finishes a commit into dest that was cut short. It needs no source.
func Recover(dest string, logger *slog.Logger) error {
	if _, err := os.Lstat(dest + "/" + manifest.StateDir + "/" + manifest.JournalFile); err != nil {
		return nil //nolint:nilerr // Open reports what is wrong with dest
	}
	h, err := openHome(dest, "")
	if err != nil {
		return err
	}
	defer h.close()
	_, err = h.finishCommit(logger)
	return err
}

// finishCommit applies the journal, if there is one. A damaged one stays, and so
// marks DEST as unfinished, until a new commit replaces it.
func (h *home) finishCommit(logger *slog.Logger) (damaged bool, _ error) {
	var entries []manifest.Entry
	var actions []action
	version, aside, err := readTable(h.state, manifest.JournalFile, func(entry manifest.Entry, todo action) error {
		entries, actions = append(entries, entry), append(actions, todo)
		return nil
	})
	switch {
	case errors.Is(err, unix.ENOENT):
		return false, nil
	case errors.Is(err, codec.ErrMalformed):
		logger.Warn("the journal of an unfinished commit is damaged; this pull will replace it", "dest", h.path, "error", err)
		return true, nil
	case err != nil:
		return false, fsys.PathError("read the journal of", h.path, err)
	}
	logger.Info("finishing the commit of an earlier pull", "dest", h.path, "version", version)
	t := newTable(entries)
	t.aside, t.actions = aside, actions
	return false, h.apply(t, logger)
}
