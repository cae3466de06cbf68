package dirsink

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/lease"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// A layout is one of the ways in which a pull reaches its destination.
type layout int

const (
	// newTree has its state beside DEST, and its stage is renamed to DEST.
	newTree layout = iota
	// existingTree is staged in DEST's state directory, and committed by journal.
	existingTree
	// oneFile has its state beside DEST, and is renamed out of its stage.
	oneFile
	// inStore is staged in DEST's state directory, and renamed into a Store.
	inStore
)

// A home is a destination, locked, with a place to stage files.
type home struct {
	layout layout
	path   string // of DEST, for messages
	name   string // of DEST in outer, unless holdsState
	outer  int    // DEST if holdsState, else the directory that holds it
	state  int
	stage  int
	lease  *lease.Lease
	// salvage names the stages, in state, of pulls that may still be alive.
	salvage []string
	// justVerified means that another pull succeeded while this one waited for it.
	justVerified bool
}

// holdsState reports whether the state is in DEST, and not beside it.
func (h *home) holdsState() bool { return h.layout == existingTree || h.layout == inStore }

func newHome(dest string) *home {
	return &home{path: dest, outer: fsys.None, state: fsys.None, stage: fsys.None}
}

// openHome waits for the lock on the destination. fileName is empty unless one file is pulled.
func openHome(ctx context.Context, dest, fileName string, opts Options) (h *home, _ error) {
	if opts.Finished {
		return openFinished(dest, fileName, opts.store != nil)
	}
	before := lastVerified(dest)
	waited, err := opts.await(ctx, func(waiter *lease.Waiter) error {
		h = newHome(dest)
		err := h.open(fileName, opts.store != nil, waiter)
		if err != nil {
			h.close()
		}
		return err
	})
	if err != nil {
		return nil, fsys.PathError("pull into", dest, err)
	}
	h.justVerified = waited && lastVerified(dest) != before
	return h, nil
}

func (h *home) open(fileName string, hasStore bool, waiter *lease.Waiter) (err error) {
	if hasStore {
		h.layout = inStore
		if h.outer, err = openOrMake(h.path); err != nil {
			return err
		}
		return h.lock(waiter)
	}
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
		return h.openBeside(parent, name, waiter)
	case !exists:
		h.layout = newTree
		return h.openBeside(parent, name, waiter)
	case !info.IsDir():
		return fmt.Errorf("the source is a directory and this is %w", unix.ENOTDIR)
	}
	h.layout = existingTree
	if h.outer, err = fsys.OpenDirPath(h.path); err != nil {
		return err
	}
	return h.lock(waiter)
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

func (h *home) openBeside(parent, name string, waiter *lease.Waiter) (err error) {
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
	if err := h.lock(waiter); err != nil {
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
		return ErrAgain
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
