package dirsink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

var (
	// ErrStale means that the destination has files of an earlier pull that the source lacks.
	ErrStale = errors.New("an earlier pull wrote files that this source lacks")
	// ErrConflict means that something which the pull may not remove is in its way.
	ErrConflict = errors.New("it is in the way; move it and pull again")
)

const staleShown = 3

// A written file is one that the record names.
type written struct {
	size    int64
	modTime manifest.Time
	ok      bool
}

// isIntact reports whether a file looks as a pull left it. File systems round
// times down, by up to two seconds.
func (w written) isIntact(info *fsys.Info) bool {
	early := w.modTime.Sec - info.ModTime.Sec
	rounded := early == 0 && info.ModTime.Nsec <= w.modTime.Nsec && info.ModTime.Nsec%100 == 0 || early == 1 && info.ModTime.Nsec == 0
	return w.ok && info.IsRegular() && info.Size == w.size && (info.ModTime == w.modTime || rounded)
}

// A surveyor compares what is in DEST with the listing and the record.
type surveyor struct {
	*Sink
	names    *nameIndex
	cursor   *fsys.Cursor
	device   uint64
	user     int
	recorded []written // for each listed entry
	stale    []int32
}

func (s *Sink) survey(ctx context.Context, names *nameIndex) error {
	root, err := fsys.Stat(s.home.outer)
	if err != nil {
		return s.fail("examine", 0, err)
	}
	v := surveyor{
		Sink: s, names: names, cursor: fsys.NewCursor(s.home.outer, fsys.Search),
		device: root.Device, user: os.Geteuid(), recorded: make([]written, len(s.table.listed)),
	}
	defer v.cursor.Close()
	s.table.root.Mode = s.Chmod.Apply(uint16(root.Mode&manifest.DirModeBits), true)
	v.noteDir(0, &root)
	if s.home.layout == existingTree {
		if err := v.readRecord(); err != nil {
			return err
		}
	}
	if len(v.stale) > 0 && !s.DeleteStale && !s.KeepStale {
		return v.staleError()
	}
	for i := int32(1); int(i) < len(s.table.listed); i++ {
		if err := cmp.Or(ctx.Err(), v.examine(i)); err != nil {
			return err
		}
	}
	return s.checkBlocked()
}

func (v *surveyor) staleError() error {
	var shown []string
	for _, index := range v.stale[:min(len(v.stale), staleShown)] {
		shown = append(shown, fmt.Sprintf("%q", v.table.path(index)))
	}
	list := strings.Join(shown, ", ")
	if more := len(v.stale) - len(shown); more > 0 {
		list += fmt.Sprintf(" and %d more", more)
	}
	return fmt.Errorf("pull into %q: %w (%s); nothing was changed: choose --stale delete or --stale keep", v.home.path, ErrStale, list)
}

// readRecord notes which listed files are a pull's, and adds the others that
// are still there to the table.
func (v *surveyor) readRecord() error {
	const gone = -1
	var renumbered []int32
	var err error
	v.recordedVersion, _, err = readTable(v.home.state, manifest.RecordFile, func(entry manifest.Entry, done action) (err error) {
		index, ok := int32(0), true
		if len(renumbered) > 0 {
			entry.Parent, ok = renumbered[entry.Parent], false
			if entry.Parent != gone && done&remove == 0 {
				index, ok, err = v.noteRecorded(entry)
			}
		}
		if !ok {
			index = gone
		}
		renumbered = append(renumbered, index)
		return err
	})
	switch {
	case err == nil:
		return nil
	case errors.Is(err, codec.ErrMalformed):
		v.Logger.Warn("the record of earlier pulls is damaged, so their files count as the user's own and none is stale", "dest", v.home.path, "error", err)
	case len(renumbered) == 0 && errors.Is(err, unix.ENOENT):
	default:
		return fsys.PathError("read the record of earlier pulls into", v.home.path, err)
	}
	v.outdated = true
	return nil
}

func (v *surveyor) noteRecorded(entry manifest.Entry) (index int32, present bool, _ error) {
	record := written{entry.Size, entry.ModTime, true}
	if index, ok := v.names.find(entry.Parent, entry.Name, entry.IsDir); ok {
		if int(index) < len(v.recorded) {
			v.recorded[index] = record
		}
		return index, true, nil
	}
	parent := v.table.dirs[entry.Parent]
	info, err := v.cursor.Lstat(parent, entry.Name)
	if err != nil && !fsys.IsAbsent(err) {
		return 0, false, fsys.PathError("examine", parent.Path(entry.Name), err)
	}
	if err != nil || entry.IsDir != info.IsDir() || !entry.IsDir && !info.IsRegular() {
		v.outdated = true
		return 0, false, nil
	}
	path := parent.Path(entry.Name)
	if entry.IsDir { // it keeps the mode and time that it has
		entry.Mode, entry.ModTime = uint16(info.Mode&manifest.DirModeBits), info.ModTime
		path += "/"
	}
	index = v.table.add(entry, 0)
	if entry.IsDir {
		v.noteBlocked(index, &info)
	}
	if !v.Filter.Selects(path) || v.KeepStale || path == "lost+found/" {
		// The record forgets all that is below a directory that it removes.
		for up := entry.Parent; v.table.actions[up]&remove != 0; up = v.table.entry(up).Parent {
			v.table.actions[up] &^= remove
		}
		return index, true, nil
	}
	v.table.actions[index] = remove
	if !entry.IsDir {
		v.stale = append(v.stale, index)
		if !record.isIntact(&info) {
			v.table.actions[index] |= setAside
		}
	}
	return index, true, nil
}

// examine decides what can be said of a listed entry without reading a file.
func (v *surveyor) examine(index int32) error {
	entry, record := v.table.entry(index), v.recorded[index]
	if !record.ok || !entry.IsDir && record != (written{entry.Size, entry.ModTime, true}) {
		v.outdated = true
	}
	if v.found[entry.Parent]&inDest == 0 { // it comes with its directory
		if entry.IsDir {
			v.table.actions[index] = touch
		}
		return nil
	}
	info, err := v.cursor.Lstat(v.table.place(index))
	switch {
	case errors.Is(err, unix.ENOENT):
	case err != nil:
		return v.fail("examine", index, err)
	case entry.IsDir && info.IsDir():
		v.noteDir(index, &info)
		return nil
	case entry.IsDir || info.IsDir():
		if err := v.checkLeaves(index, &info); err != nil {
			return err
		}
	case info.IsRegular():
		v.noteFile(index, &info)
		return nil
	}
	// Whatever has the name by the time of the commit is not a pull's.
	if v.table.actions[index] = install | setAside; entry.IsDir {
		v.table.actions[index] |= touch
	}
	return nil
}

func (v *surveyor) owns(info *fsys.Info) bool { return v.user == 0 || int(info.Owner) == v.user }

func (v *surveyor) noteDir(index int32, info *fsys.Info) {
	v.found[index] = inDest
	if entry := v.table.entry(index); v.owns(info) && (info.Mode&manifest.DirModeBits != uint32(entry.Mode) || info.ModTime != entry.ModTime) {
		v.table.actions[index] = touch
	}
	v.noteBlocked(index, info)
}

func (v *surveyor) noteBlocked(index int32, info *fsys.Info) {
	if info.Device != v.device || errors.Is(v.blocked[v.table.entry(index).Parent], errMountPoint) || index != 0 && v.isMountPoint(v.cursor, index) {
		v.blocked[index] = errMountPoint
	} else if !v.owns(info) {
		fd, err := v.cursor.Open(v.table.dirs[index])
		if err == nil {
			err = unix.Faccessat(fd, ".", unix.W_OK|unix.X_OK, 0)
		}
		if err != nil {
			v.blocked[index] = err
		}
	}
}

var errMountPoint = errors.New("it is on another mount than the top of the destination, so one commit cannot cover both")

func (s *Sink) isMountPoint(dest *fsys.Cursor, index int32) bool {
	dir, name := s.table.place(index)
	fd, err := dest.Open(dir)
	return err == nil && fsys.IsMountPoint(fd, name)
}

// checkBlocked refuses a commit that could begin and never end.
func (s *Sink) checkBlocked() error {
	dest := fsys.NewCursor(s.home.outer, fsys.Search)
	defer dest.Close()
	for i := int32(1); i < s.table.len(); i++ {
		switch entry := s.table.entry(i); {
		case s.table.actions[i]&(install|remove) == 0:
		case s.blocked[entry.Parent] != nil:
			return s.fail("write to", entry.Parent, s.blocked[entry.Parent])
		case !entry.IsDir && s.isMountPoint(dest, i):
			return s.fail("replace", i, errMountPoint)
		}
	}
	return nil
}

func (v *surveyor) noteFile(index int32, info *fsys.Info) {
	entry, todo := v.table.entry(index), &v.table.actions[index]
	v.found[index] = inDest
	if !v.recorded[index].isIntact(info) {
		*todo |= setAside
	}
	differs := info.Permissions() != uint32(entry.Mode) || info.ModTime != entry.ModTime
	// A new mode or time would show under a file's other names too.
	if info.Size != entry.Size || differs && (info.Links > 1 || !v.owns(info)) {
		*todo |= install
		return
	}
	if v.found[index] |= keepable; differs {
		*todo |= touch
	}
}

// checkLeaves fails unless the commit removes what has the name of a listed
// entry and is of the other kind.
func (v *surveyor) checkLeaves(index int32, info *fsys.Info) error {
	entry := v.table.entry(index)
	leaves, err := v.isRemoved(entry.Parent, entry.Name, info)
	if err != nil || leaves {
		return v.fail("examine", index, err)
	}
	kinds := "the source has a file where there is a directory"
	if info.IsLink() {
		kinds = "the source has a directory where there is a link, and a pull never writes through one"
	} else if entry.IsDir {
		kinds = "the source has a directory where there is a file"
	}
	return v.fail("write", index, fmt.Errorf("%s: %w", kinds, ErrConflict))
}

func (v *surveyor) isRemoved(parent int32, name string, info *fsys.Info) (bool, error) {
	index, ok := v.names.find(parent, name, info.IsDir())
	if ok = ok && v.table.actions[index]&remove != 0; !ok || !info.IsDir() {
		return ok, nil
	}
	dir, err := v.cursor.OpenFile(v.table.dirs[index], ".", unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return false, err
	}
	defer fsys.Close(dir)
	err = fsys.ForEach(dir, func(name string) error {
		info, err := fsys.Lstat(dir, name)
		if err == nil && ok {
			ok, err = v.isRemoved(index, name, &info)
		}
		return err
	})
	return ok, err
}
