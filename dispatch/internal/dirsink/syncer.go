package dirsink

import (
	"sync"
	"sync/atomic"

	"github.com/headrace/headrace/dispatch/internal/fsys"
)

const (
	// singleSyncs is how many small files are worth a sync each. For more, one
	// syncfs is cheaper, though it also waits for what others have written.
	singleSyncs = 48
	// ownSyncSize is the size from which a file's own sync is lost in its cost.
	ownSyncSize = 8 << 20
	// maxUnsynced bounds the page cache that finished files leave dirty, and
	// again that of the files being written. So a slow disk slows the pull instead
	// of filling memory, and the final sync is short.
	maxUnsynced = 128 << 20
	// writebackStep is how much of a file is written before the disk is set to work on it.
	writebackStep = 8 << 20
	pageSize      = 4 << 10
)

// A syncer makes finished files and directories durable.
type syncer struct {
	anchor   int // open since before the first write, so that syncfs reports its errors
	singles  atomic.Int64
	unsynced atomic.Int64 // of finished files
	writing  atomic.Int64 // the sum of all backlogs
	flushing sync.Mutex
}

func newSyncer(anchor int, expected int64) *syncer {
	s := &syncer{anchor: anchor}
	if expected <= singleSyncs {
		s.singles.Store(singleSyncs)
	}
	return s
}

// add makes an open file durable now, or by the end of the next flush.
func (s *syncer) add(fd int, size int64) error {
	if size >= ownSyncSize || s.singles.Load() > 0 && s.singles.Add(-1) >= 0 {
		return fsys.Sync(fd)
	}
	if s.unsynced.Add(size+pageSize) < maxUnsynced {
		return nil
	}
	return s.flushFrom(maxUnsynced)
}

func (s *syncer) flush() error { return s.flushFrom(1) }

func (s *syncer) flushFrom(least int64) error {
	s.flushing.Lock()
	defer s.flushing.Unlock()
	covered := s.unsynced.Load()
	if covered < least {
		return nil
	}
	defer s.unsynced.Add(-covered) // only afterwards, so that other writers wait too
	return fsys.SyncAll(s.anchor)
}

// A backlog is what has been written to one unfinished file and not synced.
type backlog struct {
	bytes   atomic.Int64
	syncing sync.Mutex
}

// write waits for the disk while unfinished files are over their budget. That
// takes a real sync: overlayfs ignores sync_file_range, and NFS keeps the pages.
func (s *syncer) write(b *backlog, fd int, data []byte, offset int64) error {
	if err := fsys.WriteAt(fd, data, offset); err != nil {
		return err
	}
	length := int64(len(data))
	own, all := b.bytes.Add(length), s.writing.Add(length)
	if all < maxUnsynced {
		if own%writebackStep < length {
			return fsys.StartWriteback(fd)
		}
		return nil
	}
	b.syncing.Lock()
	defer b.syncing.Unlock()
	covered := b.bytes.Load()
	if covered == 0 || s.writing.Load() < maxUnsynced {
		return nil
	}
	defer s.writing.Add(-covered)
	defer b.bytes.Add(-covered)
	return fsys.Sync(fd)
}

// forget ends the backlog of a file that has been given to add.
func (s *syncer) forget(b *backlog) { s.writing.Add(-b.bytes.Load()) }
