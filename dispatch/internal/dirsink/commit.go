package dirsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/lease"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// journalTable is the table in a stage, under a name that no listing has. The
// stage becomes the journal by one rename.
const journalTable = manifest.StateDir

// Commit makes the destination the given version, durably. Every chunk must be
// done.
func (s *Sink) Commit(version string) error {
	h := s.home
	if err := h.lease.Renew(); err != nil {
		return s.fail("pull into", 0, err)
	}
	h.dropSalvage()
	version += s.commit
	s.table.version, s.outdated = version, s.outdated || version != s.recordedVersion
	switch {
	case h.layout == newTree:
		return s.commitNew()
	case h.layout == oneFile:
		defer h.carryLedger()
		return s.fail("write", 1, s.commitFile())
	case h.layout == inStore:
		return s.commitStore()
	case s.vouched && s.outdated:
		return s.fail("pull into", 0, fmt.Errorf("%w: another pull wrote version %s", ErrAgain, s.recordedVersion))
	}
	needed, err := s.writeJournal()
	if err == nil && needed {
		err = h.apply(s.table, h.stage, s.Logger)
	}
	if err == nil && !s.vouched {
		markVerified(h.state)
	}
	return err
}

func (s *Sink) commitNew() error {
	h, t := s.home, s.table
	stage := fsys.NewCursor(h.stage, fsys.Create)
	defer stage.Close()
	if err := s.stageState(); err != nil {
		return s.fail("record the pull into", 0, err)
	}
	root := t.root
	t.root.Mode |= 0o700                // only a directory that can be written can be given another parent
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
	err := fsys.Rename(h.state, h.stageName(), h.outer, h.name)
	if fsys.IsOccupied(err) || errors.Is(err, unix.ENOTDIR) {
		err = fmt.Errorf("%w: something else made it", ErrAgain)
	}
	if err == nil {
		h.carryLedger()
	}
	if err == nil && root != t.root {
		err = conformTo(&root, h.stage, newSyncer(h.stage, 1))
	}
	if err == nil {
		err = fsys.Sync(h.outer)
	}
	return s.fail("create", 0, err)
}

// stageState makes the state directory that a new DEST is born with.
func (s *Sink) stageState() error {
	if err := fsys.Mkdir(s.home.stage, manifest.StateDir, 0o777); err != nil {
		return err
	}
	state, err := fsys.OpenDir(s.home.stage, manifest.StateDir)
	if err != nil {
		return err
	}
	defer fsys.Close(state)
	markVerified(state)
	// With a token and a stage at hand, a pull that has nothing to do needs no space.
	return cmp.Or(lease.Furnish(state), fsys.Mkdir(state, idleStage, 0o700), s.storeTable(state, manifest.RecordFile))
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

func (s *Sink) storeTable(dir int, name string) error {
	file, err := s.table.store(dir, name)
	if err != nil {
		return err
	}
	return cmp.Or(s.syncer.add(int(file.Fd()), 0), file.Close(), s.syncer.add(dir, 0))
}

// writeJournal makes the stage durable and then renames it to the journal, unless there is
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
		return false, s.fail("tidy the state of", 0, fsys.Clear(h.stage))
	}
	err := s.storeTable(h.stage, journalTable)
	if err == nil {
		err = cmp.Or(s.syncer.add(h.outer, 0), s.syncer.flush())
	}
	if err == nil && s.damagedJournal {
		if err = h.lease.Renew(); err == nil {
			err = fsys.RemoveAll(h.state, manifest.JournalDir)
		}
	}
	if err == nil {
		err = fsys.Rename(h.state, h.stageName(), h.state, manifest.JournalDir)
	}
	if err == nil {
		err = fsys.Sync(h.state)
	}
	return true, s.fail("write the journal of", 0, err)
}

// Recover finishes a commit into dest that was cut short. It needs no source.
func Recover(ctx context.Context, dest string, opts Options) error {
	if _, err := os.Lstat(dest + "/" + manifest.StateDir + "/" + manifest.JournalDir); err != nil {
		return nil //nolint:nilerr // Open reports what is wrong with dest
	}
	h, err := openHome(ctx, dest, "", opts)
	if err != nil {
		return err
	}
	defer h.close()
	if _, err := h.finishCommit(opts.Logger); err != nil && !errors.Is(h.lease.Renew(), lease.ErrLost) {
		return err
	}
	return nil
}

// finishCommit applies the journal, if there is one. A damaged one stays, and so
// marks DEST as unfinished, until a new commit replaces it.
func (h *home) finishCommit(logger *slog.Logger) (damaged bool, _ error) {
	journal, err := fsys.OpenDir(h.state, manifest.JournalDir)
	if errors.Is(err, unix.ENOENT) {
		return false, nil
	}
	defer fsys.Close(journal)
	if err == nil {
		err = h.lease.Renew() // so the journal is not that of a later holder
	}
	var t *table
	if err == nil {
		t, err = loadTable(journal, journalTable)
	}
	switch {
	case errors.Is(err, unix.ENOENT): // the table has become the record
		return false, fsys.PathError("finish the commit into", h.path, h.removeJournal(journal))
	case errors.Is(err, codec.ErrMalformed) || fsys.IsAbsent(err):
		logger.Warn("the journal of an unfinished commit is damaged; this pull will replace it", "dest", h.path, "error", err)
		return true, nil
	case err != nil:
		return false, fsys.PathError("read the journal of", h.path, err)
	}
	logger.Info("finishing the commit of an earlier pull", "dest", h.path, "version", t.version)
	return false, h.apply(t, journal, logger)
}

// removeJournal empties it by descriptor, and so never harms a later one.
func (h *home) removeJournal(journal int) error {
	if err := fsys.Clear(journal); err != nil {
		return err
	}
	return fsys.Remove(h.state, manifest.JournalDir, true)
}

// Changed reports whether the commit has added, replaced or removed any file.
func (s *Sink) Changed() bool {
	for i := int32(1); i < s.table.len(); i++ {
		if !s.table.entry(i).IsDir && (s.table.actions[i]&remove != 0 || int(i) < len(s.found) && !s.isKept(i)) {
			return true
		}
	}
	return false
}
