package dirsink

import (
	"errors"
	"log/slog"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// A committer carries out a journal. Each step can be repeated, whichever of
// the later ones have been done.
type committer struct {
	home         *home
	table        *table
	journal      int
	syncer       *syncer
	staged, dest *fsys.Cursor

	aside struct {
		root   int
		cursor *fsys.Cursor
		count  int
		first  int32
	}
}

// apply carries out the journal that t was stored as, and makes it the record.
func (h *home) apply(t *table, journal int, logger *slog.Logger) error {
	touched := int64(0)
	for _, todo := range t.actions {
		if todo&touch != 0 {
			touched++
		}
	}
	c := committer{
		home: h, table: t, journal: journal, syncer: newSyncer(h.state, touched),
		staged: fsys.NewCursor(journal, fsys.OpenDir), dest: fsys.NewCursor(h.outer, fsys.Force),
	}
	defer c.close()
	err := c.run()
	if c.aside.count > 0 {
		aside := filepath.Join(h.path, manifest.StateDir, asideDir, t.aside)
		logger.Warn("files that were not as a pull left them have been set aside; delete them if they are not needed",
			"files", c.aside.count, "first", t.path(c.aside.first), "in", aside)
	}
	return err
}

func (c *committer) close() {
	c.staged.Close()
	c.dest.Close()
	if c.aside.cursor != nil {
		c.aside.cursor.Close()
		fsys.Close(c.aside.root)
	}
}

func (c *committer) run() error {
	h, t := c.home, c.table
	if t.actions[0]&touch != 0 {
		fsys.Unlock(h.outer)
	}
	// What is in a directory comes after it in the table, and so goes before it
	// when it is removed or given its mode.
	for i := t.len() - 1; i > 0; i-- {
		if t.actions[i]&remove != 0 {
			if err := c.step(c.remove, i); err != nil && !fsys.IsAbsent(err) {
				return h.fail(t, "remove", i, err)
			}
		}
	}
	for i := int32(1); i < t.len(); i++ {
		if t.actions[i]&install != 0 {
			if err := c.step(c.install, i); err != nil {
				return h.fail(t, "replace", i, err)
			}
		}
	}
	for i := t.len() - 1; i >= 0; i-- {
		if t.actions[i]&touch != 0 {
			if err := c.step(c.touch, i); err != nil && !fsys.IsAbsent(err) {
				return h.fail(t, "set the mode and time of", i, err)
			}
		}
	}
	err := c.syncer.flush()
	if err == nil {
		err = fsys.Rename(c.journal, journalTable, h.state, manifest.RecordFile)
	}
	if err == nil {
		err = fsys.Sync(h.state)
	}
	if err == nil {
		err = h.removeJournal(c.journal)
	}
	return h.fail(t, "finish the commit into", 0, err)
}

// step stops a process that wakes to find its commit taken over. The one step
// that it may have been in does no harm to the same version.
func (c *committer) step(do func(int32) error, index int32) error {
	if err := c.home.lease.Check(); err != nil {
		return err
	}
	return do(index)
}

func (c *committer) remove(index int32) error {
	dir, name := c.table.place(index)
	parent, err := c.dest.Open(dir)
	if err != nil {
		return err
	}
	isDir := c.table.entry(index).IsDir
	if info, err := fsys.Lstat(parent, name); err != nil || info.IsDir() != isDir {
		return err // what has the name now was installed after the removal
	}
	if c.table.actions[index]&setAside != 0 {
		return c.setAside(index, parent, fsys.Rename)
	}
	err = fsys.Remove(parent, name, isDir)
	if fsys.IsOccupied(err) || isDir && errors.Is(err, unix.EBUSY) {
		return nil // it holds files that are not a pull's
	}
	return err
}

func (c *committer) install(index int32) error {
	dir, name := c.table.place(index)
	from, err := c.staged.Open(dir)
	if err == nil {
		_, err = fsys.Lstat(from, name)
	}
	if errors.Is(err, unix.ENOENT) { // it has been installed
		return nil
	} else if err != nil {
		return err
	}
	to, err := c.dest.Open(dir)
	if errors.Is(err, unix.ENOENT) { // the user removed it before the commit was finished
		maker := fsys.NewCursor(c.home.outer, fsys.Create)
		defer maker.Close()
		to, err = maker.Open(dir)
	}
	if err != nil {
		return err
	}
	if c.table.actions[index]&setAside != 0 {
		if _, err := fsys.Lstat(to, name); err == nil {
			move := linkOrRename
			if c.table.entry(index).IsDir {
				move = fsys.Rename
			}
			if err := c.setAside(index, to, move); err != nil {
				return err
			}
		}
	}
	return fsys.Rename(from, name, to, name)
}

// linkOrRename leaves the name in place if it can, so that it never goes missing
// and a repeat cannot take away the file that has replaced it.
func linkOrRename(fromDir int, from string, toDir int, to string) error {
	if err := unix.Linkat(fromDir, from, toDir, to, 0); err == nil || errors.Is(err, unix.EEXIST) {
		return nil
	}
	return fsys.Rename(fromDir, from, toDir, to)
}

// setAside moves what has an entry's name to the same path in the state directory.
func (c *committer) setAside(index int32, parent int, move func(int, string, int, string) error) error {
	if c.aside.cursor == nil {
		all, err := fsys.Create(c.home.state, asideDir)
		if err != nil {
			return err
		}
		defer fsys.Close(all)
		if c.aside.root, err = fsys.Create(all, c.table.aside); err != nil {
			return err
		}
		c.aside.cursor, c.aside.first = fsys.NewCursor(c.aside.root, fsys.Create), index
	}
	dir, name := c.table.place(index)
	to, err := c.aside.cursor.Open(dir)
	if err != nil {
		return err
	}
	if err := move(parent, name, to, name); err != nil {
		return err
	}
	c.aside.count++
	return c.syncer.add(to, 0)
}

func (c *committer) touch(index int32) error {
	entry := c.table.entry(index)
	if !entry.IsDir {
		parent, err := c.dest.Open(c.table.dirs[entry.Parent])
		if err != nil {
			return err
		}
		return touchFile(entry, parent, c.syncer)
	}
	fd, err := c.dest.Open(c.table.dirs[index])
	if err != nil {
		return err
	}
	if err := conformTo(entry, fd, c.syncer); !errors.Is(err, unix.EPERM) {
		return err
	}
	return c.syncer.add(fd, 0) // another user's directory keeps its mode
}

func touchFile(entry *manifest.Entry, parent int, syncer *syncer) error {
	fd, err := fsys.Open(parent, entry.Name, unix.O_RDONLY, 0)
	if errors.Is(err, unix.EACCES) && unix.Fchmodat(parent, entry.Name, 0o600, 0) == nil { // this step ran before
		fd, err = fsys.Open(parent, entry.Name, unix.O_RDONLY, 0)
	}
	if err != nil {
		return err
	}
	defer fsys.Close(fd)
	return conformTo(entry, fd, syncer)
}

// conformTo gives an open file or directory an entry's mode and time, durably.
func conformTo(entry *manifest.Entry, fd int, syncer *syncer) error {
	info, err := fsys.Stat(fd)
	if err != nil {
		return err
	}
	mode := uint32(entry.Mode)
	if entry.IsDir { // it has that bit from its parent, whose group shares it
		mode |= info.Mode & unix.S_ISGID
	}
	if info.Permissions() != mode {
		if err := fsys.Chmod(fd, mode); err != nil {
			return err
		}
	}
	if info.ModTime != entry.ModTime {
		if err := fsys.SetModTime(fd, entry.ModTime); err != nil {
			return err
		}
	}
	return syncer.add(fd, 0)
}
