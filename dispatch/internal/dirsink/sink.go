// Package dirsink is the sink that writes a tree to a directory. Files are
// staged out of sight, and reach the destination only when all are verified and
// durable. Whatever it finds on the disk, it verifies before it uses.
package dirsink

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/chmod"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/glob"
	"github.com/headrace/headrace/dispatch/internal/lease"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// Options configures a sink.
type Options struct {
	// DeleteStale or KeepStale must be set if there are stale files.
	DeleteStale, KeepStale bool
	// Filter is the pull's. A file that it does not select is never stale.
	Filter glob.Filter
	// Chmod changes the modes of the listing, in place, and that of an existing DEST.
	Chmod chmod.Rules
	// Reuse is a tree whose chunks are taken where they are right. It may be missing.
	Reuse string
	// Selection says which part of its source the listing is. It is recorded with a Hub commit.
	Selection string
	// Finished opens what a pull has committed, with no lock, and only for ReadBack.
	Finished bool
	// Patience is how long another pull may hold the destination with no sign of life.
	Patience time.Duration
	// OnWait is called when another pull holds the destination.
	OnWait func()
	Logger *slog.Logger

	store *Store
}

// A finding is what was on the disk for an entry before the transfer.
type finding uint8

const (
	// inDest is a regular file, or a directory, at the entry's place in DEST.
	inDest finding = 1 << iota
	// keepable is a file in DEST that can stay if its bytes are right.
	keepable
	// inStage is a file that an earlier run staged.
	inStage
)

// A Sink is one pull's hold on its destination.
type Sink struct {
	Options
	home  *home
	table *table
	// found and the table's actions have an element for each file, which only
	// the worker that finishes the file writes.
	found []finding
	// surveyed has the stamp of each file that a store had, if that was settled.
	surveyed []stamp
	// blocked holds the directories of DEST that cannot be changed, with the reason.
	blocked map[int32]error
	// outdated means that the record needs writing even if no file does.
	outdated bool
	// recordedVersion is what the last pull left. If it is vouched for, a pull has
	// just verified it, and no file is read again.
	recordedVersion string
	// commit follows the version in the record.
	commit  string
	vouched bool
	// damagedJournal is in the way of the next commit.
	damagedJournal bool
	// salvaged holds the home's salvage and the tree to reuse, open.
	salvaged []int
	syncer   *syncer
	huge     hugeBudget
	// modeSticks is set for a mode once a file created with it has kept it.
	modeSticks [manifest.FileModeBits + 1]atomic.Bool

	large struct {
		sync.Mutex
		files map[int32]*largeFile
	}
}

// Open waits for the lock on dest, finishes any commit that was cut short, and checks that the
// listing can be pulled there. It changes nothing else that a user can see.
func Open(ctx context.Context, dest string, listing *manifest.Listing, opts Options) (*Sink, error) {
	var fileName string
	if listing.Single {
		fileName = listing.Entries[1].Name
	}
	h, err := openHome(ctx, dest, fileName, opts)
	if err != nil {
		return nil, err
	}
	entries := listing.Entries
	for i := range entries {
		entries[i].Mode = opts.Chmod.Apply(entries[i].Mode, entries[i].IsDir)
	}
	if h.layout == oneFile {
		entries = []manifest.Entry{entries[0], entries[1]}
		entries[1].Name = h.name
	}
	s := &Sink{Options: opts, home: h, table: newTable(entries), found: make([]finding, len(entries)), blocked: map[int32]error{}}
	s.table.aside = time.Now().UTC().Format("2006-01-02T150405.000000000Z")
	s.large.files, s.commit = map[int32]*largeFile{}, commitLabel(listing.Commit(), opts.Selection)
	if opts.Finished {
		return s, nil
	}
	if err := s.Explain(s.prepare(ctx)); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Explain returns ErrAgain in place of an error that came of losing the
// destination to another pull.
func (s *Sink) Explain(err error) error {
	if err != nil && errors.Is(s.home.lease.Renew(), lease.ErrLost) {
		return s.fail("pull into", 0, fmt.Errorf("%w: %w", ErrAgain, lease.ErrLost))
	}
	return err
}

func (s *Sink) prepare(ctx context.Context) (err error) {
	names := nameIndex{table: s.table}
	if s.home.layout == existingTree {
		if s.damagedJournal, err = s.home.finishCommit(s.Logger); err != nil {
			return err
		}
		if err := s.home.adopt(ctx, s.Options); err != nil {
			return err
		}
		s.outdated = s.damagedJournal
	}
	if err := s.home.openStage(); err != nil {
		return s.fail("pull into", 0, err)
	}
	if s.home.layout == inStore {
		if err := s.surveyStore(ctx); err != nil {
			return err
		}
	} else if s.home.layout != newTree {
		if err := s.survey(ctx, &names); err != nil {
			return err
		}
		s.vouched = s.home.justVerified && s.home.layout == existingTree && !s.outdated && slices.Max(s.table.actions) == 0
	}
	staged, err := s.reviewStage(&names, s.home.stage, 0)
	if err != nil {
		return fsys.PathError("review what an earlier run staged for", s.home.path, err)
	}
	var total, needed, files int64
	for i := range s.table.listed {
		entry := &s.table.listed[i]
		if total += entry.Size; s.found[i]&keepable == 0 && (!entry.IsDir || s.found[i]&inDest == 0) {
			needed += entry.Size
			files++
		}
	}
	if len(s.home.salvage) > 0 && s.checkSpace(total-staged) != nil {
		s.home.dropSalvage()
	}
	for _, name := range s.home.salvage {
		if fd, err := fsys.OpenDir(s.home.state, name); err == nil {
			s.salvaged = append(s.salvaged, fd)
		}
	}
	if s.Reuse != "" {
		if fd, err := fsys.OpenDirPath(s.Reuse); err == nil {
			s.salvaged = append(s.salvaged, fd)
		} else if !errors.Is(err, unix.ENOENT) {
			return fsys.PathError("reuse", s.Reuse, err)
		}
	}
	s.syncer = newSyncer(s.home.stage, files)
	return s.fail("pull into", 0, s.checkSpace(needed-staged))
}

func (s *Sink) checkSpace(needed int64) error {
	if free, known := fsys.FreeSpace(s.home.stage); known && needed > free {
		return fmt.Errorf("%w: %s more is needed and %s is free", unix.ENOSPC, humanize.IBytes(uint64(needed)), humanize.IBytes(uint64(free)))
	}
	return nil
}

// reviewStage removes what the listing has no use for from a staged directory,
// and returns how many bytes of the rest are on the disk.
func (s *Sink) reviewStage(names *nameIndex, dir int, parent int32) (bytes int64, _ error) {
	err := fsys.ForEach(dir, func(name string) error {
		info, err := fsys.Lstat(dir, name)
		if err != nil {
			return err
		}
		index, listed := names.find(parent, name, info.IsDir())
		switch {
		case !listed || int(index) >= len(s.table.listed):
		case info.IsDir():
			sub, err := fsys.Force(dir, name)
			if err != nil {
				return err
			}
			defer fsys.Close(sub)
			below, err := s.reviewStage(names, sub, index)
			bytes += below
			return err
		case info.IsRegular() && info.Links == 1: // a write to any other would show elsewhere
			if info.Mode&0o600 != 0o600 {
				if err := unix.Fchmodat(dir, name, 0o600, 0); err != nil {
					return err
				}
			}
			if s.found[index] |= inStage; s.found[index]&keepable == 0 {
				bytes += min(info.Allocated, s.table.entry(index).Size)
			}
			return nil
		}
		return fsys.RemoveAll(dir, name)
	})
	return bytes, err
}

// Close unlocks the destination. What was staged and not committed stays for
// the next run.
func (s *Sink) Close() {
	for _, file := range s.large.files {
		file.close()
	}
	for _, fd := range s.salvaged {
		fsys.Close(fd)
	}
	s.home.close()
}

// fail names the entry at which err, if any, occurred.
func (h *home) fail(t *table, op string, index int32, err error) error {
	if err == nil {
		return nil
	}
	path := h.path
	if index != 0 && h.layout != oneFile {
		path = strings.TrimRight(path, "/") + "/" + t.path(index)
	}
	return fsys.PathError(op, path, err)
}

func (s *Sink) fail(op string, index int32, err error) error {
	return s.home.fail(s.table, op, index, err)
}

// A nameIndex finds a table's entries by name. A pull into an empty place never
// needs it, so it is built on first use.
type nameIndex struct {
	table   *table
	byName  map[nameKey]int32
	indexed int32
}

// A nameKey has the kind, since a leftover may share its name with an entry of the other.
type nameKey struct {
	name   string
	parent int32
	isDir  bool
}

func (n *nameIndex) find(parent int32, name string, isDir bool) (int32, bool) {
	if n.byName == nil {
		n.byName, n.indexed = make(map[nameKey]int32, n.table.len()), 1
	}
	for ; n.indexed < n.table.len(); n.indexed++ {
		entry := n.table.entry(n.indexed)
		n.byName[nameKey{entry.Name, entry.Parent, entry.IsDir}] = n.indexed
	}
	index, ok := n.byName[nameKey{name, parent, isDir}]
	return index, ok
}
