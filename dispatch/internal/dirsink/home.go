package dirsink

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// Names in the state directory, besides the journal and the record.
const (
	lockFile = "lock"
	stageDir = "stage"
	asideDir = "replaced"
)

// ErrLocked means that another pull is writing to the destination.
var ErrLocked = errors.New("another pull is writing there")

// errMoved means that another pull finished, or gave up, while this one was
// taking the lock, so that the destination needs a new look.
var errMoved = fmt.Errorf("%w, and moved its state", ErrLocked)

// A layout is one of the three ways in which a pull reaches its destination.
type layout int

const (
	// newTree is staged in a directory beside DEST, which is renamed to DEST.
	newTree layout = iota
	// existingTree is staged in DEST's state directory, and committed by journal.
	existingTree
	// oneFile is staged in a directory beside DEST, and renamed out of it.
	oneFile
)

// A home is a destination, locked, with a place to stage files.
type home struct {
	layout layout
	path   string // of DEST, for messages
	name   string // of DEST in outer; not for existingTree
	outer  int    // DEST for existingTree, else the directory that holds it
	stage  int
	state  int
	lock   int
}

// openHome locks the destination. fileName is empty unless one file is pulled.
func openHome(dest, fileName string) (h *home, err error) {
	for range 5 {
		h = &home{path: dest, outer: fsys.None, stage: fsys.None, state: fsys.None, lock: fsys.None}
		if err = h.open(fileName); err == nil {
			return h, nil
		}
		if h.close(); !errors.Is(err, errMoved) {
			break
		}
	}
	return nil, fsys.PathError("pull into", dest, err)
}

func (h *home) open(fileName string) error {
	info, err := fsys.StatPath(h.path)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return err
	}
	exists := err == nil
	parent, name := splitPath(h.path)
	switch {
	case fileName != "":
		if info.IsDir() || strings.HasSuffix(h.path, "/") || strings.HasSuffix(h.path, "/.") {
			parent, name = h.path, fileName
			h.path = strings.TrimRight(h.path, "/") + "/" + name
		}
		h.layout = oneFile
		return h.openBeside(parent, name)
	case !exists:
		h.layout = newTree
		return h.openBeside(parent, name)
	case !info.IsDir():
		return fmt.Errorf("the source is a directory and this is %w", unix.ENOTDIR)
	}
	if err := h.openExisting(); err != nil {
		return err
	}
	return h.adopt(parent, name)
}

// splitPath leaves ".." alone, since it may follow a link.
func splitPath(path string) (parent, name string) {
	for len(path) > 1 && (strings.HasSuffix(path, "/") || strings.HasSuffix(path, "/.")) {
		path = path[:len(path)-1]
	}
	if parent, name = filepath.Split(path); parent == "" {
		parent = "."
	}
	return parent, name
}

func partialName(name string) string {
	if len(manifest.PartialPrefix+name) > manifest.MaxName {
		name = fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
	}
	return manifest.PartialPrefix + name
}

func (h *home) openExisting() (err error) {
	h.layout = existingTree
	if h.outer, err = fsys.OpenDirPath(h.path); err != nil {
		return err
	}
	if err := h.takeLock(h.outer); err != nil {
		return err
	}
	h.stage, err = fsys.Create(h.state, stageDir)
	return err
}

func (h *home) openBeside(parent, name string) (err error) {
	if manifest.IsReserved(name) {
		return errors.New("that name is kept for a pull's own state")
	}
	h.name = name
	if h.outer, err = openOrMake(parent); err != nil {
		return err
	}
	if err := h.checkName(); err != nil {
		return err
	}
	if err := fsys.Mkdir(h.outer, partialName(name), 0o700); err != nil {
		return err
	}
	if err := h.lockPartial(); err != nil {
		return err
	}
	return h.checkName()
}

// checkName checks what is at DEST, for a pull that is staged beside it.
func (h *home) checkName() error {
	info, err := fsys.Lstat(h.outer, h.name)
	switch {
	case errors.Is(err, unix.ENOENT):
		return nil
	case err != nil:
		return err
	case h.layout == newTree && info.IsLink():
		return errors.New("it is a link to nothing")
	case h.layout == newTree:
		return errMoved
	case info.IsLink(): // such as /dev/stdout
		if info, err = fsys.StatPath(h.path); err != nil {
			return nil //nolint:nilerr // a link to nothing is replaced like a file
		}
	}
	if !info.IsRegular() {
		return errors.New("the source is a regular file and this is not")
	}
	return nil
}

func (h *home) lockPartial() (err error) {
	name := partialName(h.name)
	if h.stage, err = fsys.Force(h.outer, name); errors.Is(err, unix.ENOENT) {
		return errMoved
	} else if err != nil {
		return fsys.PathError("open", name, err)
	}
	outer, errOuter := fsys.Stat(h.outer)
	stage, errStage := fsys.Stat(h.stage)
	if err := errors.Join(errOuter, errStage); err != nil {
		return err
	}
	if outer.Mode&unix.S_ISVTX != 0 && int(stage.Owner) != os.Geteuid() {
		return fmt.Errorf("%q beside it belongs to another user", name)
	}
	if err := h.takeLock(h.stage); err != nil {
		return err
	}
	if !isAt(h.stage, h.outer, name) {
		h.unlock()
		return errMoved
	}
	return nil
}

// takeLock opens the state directory in dir, and locks it.
func (h *home) takeLock(dir int) error {
	err := fsys.Mkdir(dir, manifest.StateDir, 0o777)
	if err == nil {
		h.state, err = fsys.OpenDir(dir, manifest.StateDir)
	}
	if err == nil {
		h.lock, err = fsys.Open(h.state, lockFile, unix.O_RDWR|unix.O_CREAT, 0o660)
	}
	if err == nil {
		err = unix.Flock(h.lock, unix.LOCK_EX|unix.LOCK_NB)
	}
	if err == nil && isAt(h.lock, h.state, lockFile) {
		return nil
	}
	h.unlock()
	switch {
	case err == nil || errors.Is(err, unix.ENOENT):
		return errMoved
	case errors.Is(err, unix.EWOULDBLOCK):
		return ErrLocked
	}
	return fsys.PathError("lock", manifest.StateDir, err)
}

func (h *home) unlock() {
	fsys.Close(h.lock)
	h.lock = fsys.None
}

// isAt reports whether an open file still has the given name.
func isAt(fd, dir int, name string) bool {
	open, errOpen := fsys.Stat(fd)
	named, errNamed := fsys.Lstat(dir, name)
	return errOpen == nil && errNamed == nil && open.Inode == named.Inode
}

// adopt takes over what a pull staged beside DEST before DEST existed.
func (h *home) adopt(parent, name string) (err error) {
	if _, err := os.Lstat(parent + "/" + partialName(name)); err != nil {
		return nil //nolint:nilerr // there is nothing to take over
	}
	earlier := &home{name: name, stage: fsys.None, state: fsys.None, lock: fsys.None}
	defer earlier.release()
	if earlier.outer, err = fsys.OpenDirPath(parent); err == nil {
		err = earlier.lockPartial()
	}
	if errors.Is(err, ErrLocked) {
		return err
	} else if err != nil {
		return nil //nolint:nilerr // it is not this user's
	}
	if fsys.Rename(earlier.outer, partialName(name), h.state, stageDir) != nil {
		_ = fsys.RemoveAll(earlier.outer, partialName(name)) // no pull will want it again
		return nil
	}
	fsys.Close(h.stage)
	h.stage, earlier.stage = earlier.stage, fsys.None
	return nil
}

// openOrMake opens a directory, after making it and those above it durably.
func openOrMake(path string) (int, error) {
	fd, err := fsys.OpenDirPath(path)
	parent, name := splitPath(path)
	if !errors.Is(err, unix.ENOENT) || name == "." {
		return fd, err
	}
	above, err := openOrMake(parent)
	if err != nil {
		return fsys.None, err
	}
	defer fsys.Close(above)
	if err := fsys.Mkdir(above, name, 0o777); err != nil {
		return fsys.None, err
	}
	if err := fsys.Sync(above); err != nil {
		return fsys.None, err
	}
	return fsys.OpenDirPath(path)
}

// close unlocks the destination, after removing state that holds nothing. Each
// step removes one name, and so cannot take what the next pull has made.
func (h *home) close() {
	defer h.release()
	if h.lock == fsys.None {
		return
	}
	holder := h.stage
	if h.layout == existingTree {
		holder = h.outer
		if !holdsOnly(h.state, lockFile, stageDir) || fsys.Remove(h.state, stageDir, true) != nil {
			return
		}
	} else if !isAt(h.stage, h.outer, partialName(h.name)) || !holdsOnly(h.stage, manifest.StateDir) {
		return
	}
	_ = fsys.Remove(h.state, lockFile, false)
	h.unlock()
	_ = fsys.Remove(holder, manifest.StateDir, true)
	if h.layout != existingTree {
		_ = fsys.Remove(h.outer, partialName(h.name), true)
	}
}

func (h *home) release() {
	for _, fd := range []int{h.lock, h.state, h.stage, h.outer} {
		fsys.Close(fd)
	}
}

func holdsOnly(dir int, names ...string) bool {
	return fsys.ForEach(dir, func(name string) error {
		if !slices.Contains(names, name) {
			return unix.ENOTEMPTY
		}
		return nil
	}) == nil
}
