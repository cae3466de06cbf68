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
	// maxUnsynced bounds the page cache that finished files leave dirty.
	maxUnsynced = 256 << 20
	pageSize    = 4 << 10
)

// A syncer makes finished files and directories durable.
type syncer struct {
	anchor   int // open since before the first write, so that syncfs reports its errors
	singles  atomic.Int64
	unsynced atomic.Int64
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
	if s.unsynced.Load() < least {
		return nil
	}
	s.unsynced.Store(0)
	return fsys.SyncAll(s.anchor)
}
