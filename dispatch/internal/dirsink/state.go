package dirsink

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/lease"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// Names in the state directory, besides the lease, the journal, the record and the ledger.
//
// A stage in use has the ID of its lease in its name, and a commit is a rename
// from that name. Whoever takes the lease over renames the stage first, so the
// holder before can no longer commit. Unless that holder is known to be dead it
// may still write, and its stage becomes salvage: read and verified, never used
// in place.
const (
	idleStage     = "stage"
	stagePrefix   = idleStage + "."
	salvagePrefix = "salvage."
	asideDir      = "replaced"
	// verifiedFile is touched by each pull that has verified all of DEST.
	verifiedFile = "verified"
)

const (
	pollInterval = 50 * time.Millisecond
	// maxMoves is far more than a crowd of pulls causes in a row.
	maxMoves = 40
)

// ErrAgain means that another pull got in the way, and a new attempt will do.
var ErrAgain = errors.New("the destination changed during the pull")

// await repeats try for as long as other pulls keep it from taking a lease.
func (o Options) await(ctx context.Context, try func(*lease.Waiter) error) (waited bool, _ error) {
	waiter := lease.Waiter{Patience: o.Patience}
	for moves := 0; ; moves++ {
		err := try(&waiter)
		switch {
		case errors.Is(err, lease.ErrHeld):
			if moves = 0; !waited {
				o.OnWait()
			}
			waited = true
		case !errors.Is(err, ErrAgain) || moves == maxMoves:
			return waited, err
		}
		select {
		case <-time.After(pollInterval):
		case <-ctx.Done():
			return waited, ctx.Err()
		}
	}
}

func (h *home) stateName() string {
	if h.holdsState() {
		return manifest.StateDir
	}
	return partialName(h.name)
}

func (h *home) stageName() string { return stagePrefix + h.lease.ID }

// lock takes the lease on the state directory, and the stage with it.
func (h *home) lock(waiter *lease.Waiter) error {
	err := h.openState()
	if err == nil {
		h.lease, err = waiter.Try(h.state)
	}
	if err == nil {
		err = h.takeStage()
	}
	if fsys.IsGone(err) || errors.Is(err, lease.ErrLost) {
		return fmt.Errorf("%w: %w", ErrAgain, err)
	}
	return fsys.PathError("lock", h.stateName(), err)
}

func (h *home) openState() (err error) {
	mode := uint32(0o700)
	if h.holdsState() { // a server with another uid looks there for a journal
		mode = 0o777
	}
	if err := fsys.Mkdir(h.outer, h.stateName(), mode); err != nil {
		return err
	}
	if h.state, err = fsys.OpenDir(h.outer, h.stateName()); err != nil {
		return err
	}
	outer, errOuter := fsys.Stat(h.outer)
	state, errState := fsys.Stat(h.state)
	if err := errors.Join(errOuter, errState); err != nil {
		return err
	}
	const shared = unix.S_ISVTX | unix.S_IWOTH // like /tmp, where anyone could have planted it
	if outer.Mode&shared == shared && int(state.Owner) != os.Geteuid() && state.Owner != outer.Owner {
		return errors.New("it belongs to another user")
	}
	return nil
}

func (h *home) takeStage() error {
	names, err := fsys.List(h.state)
	if err == nil {
		err = h.lease.Renew() // so no name is that of a later holder
	}
	if err != nil {
		return err
	}
	heir := idleStage
	if slices.Contains(names, stagePrefix+h.lease.Dead) {
		heir = stagePrefix + h.lease.Dead
	}
	for _, name := range names {
		var err error
		switch {
		case name == heir:
			err = fsys.Rename(h.state, name, h.state, h.stageName())
		case strings.HasPrefix(name, stagePrefix):
			salvage := salvagePrefix + strings.TrimPrefix(name, stagePrefix)
			err = fsys.Rename(h.state, name, h.state, salvage)
			h.salvage = append(h.salvage, salvage)
		case strings.HasPrefix(name, salvagePrefix):
			h.salvage = append(h.salvage, name)
		case strings.HasPrefix(name, lease.ClaimPrefix):
			_ = fsys.RemoveAll(h.state, name)
		}
		if err != nil && !fsys.IsGone(err) {
			return err
		}
	}
	return nil
}

// openStage is apart from lock so that a commit can be finished on a full disk.
func (h *home) openStage() (err error) {
	if err := fsys.Mkdir(h.state, h.stageName(), 0o700); err != nil {
		return err
	}
	h.stage, err = fsys.Force(h.state, h.stageName())
	return err
}

// dropSalvage leaves what it cannot remove, as while its writer wakes, to the next pull.
func (h *home) dropSalvage() {
	for _, name := range h.salvage {
		_ = fsys.RemoveAll(h.state, name)
	}
	h.salvage = nil
}

// adopt takes over what a pull staged beside DEST before DEST existed.
func (h *home) adopt(ctx context.Context, opts Options) error {
	parent, name := splitPath(h.path)
	_, _ = opts.await(ctx, func(waiter *lease.Waiter) (err error) { // what cannot be locked is not this user's
		if _, err := os.Lstat(parent + "/" + partialName(name)); err != nil {
			return err
		}
		earlier := newHome(h.path)
		defer earlier.close()
		earlier.name = name
		if earlier.outer, err = fsys.OpenDirPath(parent); err != nil {
			return err
		}
		if err := earlier.lock(waiter); err != nil {
			return err
		}
		_ = fsys.Rename(earlier.state, earlier.stageName(), h.state, h.stageName())
		_ = fsys.Rename(earlier.state, ledgerFile, h.state, ledgerFile)
		earlier.dropSalvage()
		return fsys.RemoveAll(earlier.state, earlier.stageName())
	})
	return ctx.Err()
}

// close unlocks the destination, and removes state that holds nothing. Each step
// removes one name that is empty, and so cannot take what the next pull has made.
func (h *home) close() {
	keep := false
	if h.lease != nil {
		names, _ := fsys.List(h.state)
		keep = slices.ContainsFunc(names, func(name string) bool {
			return name != lease.Dir && name != h.stageName() && !strings.HasPrefix(name, lease.ClaimPrefix)
		})
		if h.layout == inStore { // which users share, and a stage is one user's alone
			_ = fsys.Remove(h.state, h.stageName(), true)
		}
		keep = keep || fsys.IsOccupied(fsys.Remove(h.state, h.stageName(), true))
		if keep && fsys.IsGone(fsys.Rename(h.state, h.stageName(), h.state, idleStage)) && h.layout == existingTree {
			_ = fsys.Mkdir(h.state, idleStage, 0o700) // so that a pull with nothing to do needs no space
		}
		h.lease.Release(keep)
	}
	if h.state != fsys.None && !keep {
		_ = fsys.Remove(h.state, lease.Dir, true)
		_ = fsys.Remove(h.outer, h.stateName(), true)
	}
	for _, fd := range []int{h.stage, h.state, h.outer} {
		fsys.Close(fd)
	}
}

// lastVerified returns what differs after each pull that succeeds.
func lastVerified(dest string) manifest.Time {
	info, _ := fsys.StatPath(dest + "/" + manifest.StateDir + "/" + verifiedFile)
	return info.ChangeTime
}

// markVerified only saves others work, so it may fail.
func markVerified(state int) {
	fd, _ := fsys.Open(state, verifiedFile, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC, 0o666)
	fsys.Close(fd)
}
