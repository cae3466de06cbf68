// Package dirsink is the sink that writes a tree to a directory. Files are
// staged out of sight, and reach the destination only when all are verified and
// durable. Whatever it finds on the disk, it verifies before it uses.
package dirsink

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/glob"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// Options configures a sink.
type Options struct {
	// DeleteStale or KeepStale must be set if there are stale files.
	DeleteStale, KeepStale bool
	// Filter is the pull's. A file that it does not select is never stale.
	Filter glob.Filter
	Logger *slog.Logger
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
	// blocked holds the directories of DEST that cannot be changed, with the reason.
	blocked map[int32]error
	// outdated means that the record needs writing even if no file does.
	outdated bool
	syncer   *syncer
	// modeSticks is set for a mode once a file created with it has kept it.
	modeSticks [manifest.FileModeBits + 1]atomic.Bool

	large struct {
		sync.Mutex
		files map[int32]*largeFile
	}
}

// Open locks dest, finishes any commit that was cut short, and checks that the
// listing can be pulled there. It changes nothing else that a user can see.
func Open(dest string, listing *manifest.Listing, opts Options) (*Sink, error) {
	var fileName string
	if listing.Single {
		fileName = listing.Entries[1].Name
	}
	h, err := openHome(dest, fileName)
	if err != nil {
		return nil, err
	}
	entries := listing.Entries
	if listing.Single {
		entries = []manifest.Entry{entries[0], entries[1]}
		entries[1].Name = h.name
	}
	s := &Sink{Options: opts, home: h, table: newTable(entries), found: make([]finding, len(entries)), blocked: map[int32]error{}}
	s.table.aside = time.Now().UTC().Format("2006-01-02T150405.000000000Z")
	s.large.files = map[int32]*largeFile{}
	if err := s.prepare(); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Sink) prepare() error {
	names := nameIndex{table: s.table}
	if s.home.layout == existingTree {
		damaged, err := s.home.finishCommit(s.Logger)
		if err != nil {
			return err
		}
		s.outdated = damaged
	}
	if s.home.layout != newTree {
		if err := s.survey(&names); err != nil {
			return err
		}
	}
	staged, err := s.reviewStage(&names, s.home.stage, 0)
	if err != nil {
		return fsys.PathError("review what an earlier run staged for", s.home.path, err)
	}
	var needed, files int64
	for i := range s.table.listed {
		if entry := &s.table.listed[i]; s.found[i]&keepable == 0 && (!entry.IsDir || s.found[i]&inDest == 0) {
			needed += entry.Size
			files++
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
		if parent == 0 && name == manifest.StateDir && s.home.layout != existingTree {
			return nil
		}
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
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		err = fmt.Errorf("%w; nothing is lost: make room and pull again", err)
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
