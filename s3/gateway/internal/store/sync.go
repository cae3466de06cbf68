package store

import (
	"sync"
	"time"
)

const (
	// crowd is how many callers must wait at once before they share a sync.
	crowd = 4
	// slowRound is more than a round takes unless it writes what others have left dirty.
	slowRound = 250 * time.Millisecond
)

// A syncer puts small files and directories on disk. When many wait at once it
// syncs their whole file system, which costs a few writes and one flush of the
// disk's cache instead of as many for each.
type syncer struct {
	turn sync.Mutex // of the round that is running

	mu        sync.Mutex
	shareable bool
	device    uint64
	waiting   int
	next      *round // not yet begun, so that it covers whoever joins it
	wasSlow   bool
	// shunUntil ends a time in which each caller syncs its own file.
	shunUntil time.Time
}

type round struct {
	done chan struct{}
	err  error
}

// consider looks at the file system of fd.
func (s *syncer) consider(fd int) {
	device, known := deviceOf(fd)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.shareable, s.device = known && syncsWhole(fd), device
}

func deviceOf(fd int) (_ uint64, known bool) {
	st, err := fstat(fd)
	return uint64(st.Dev), err == nil //nolint:unconvert // Dev is narrower on macOS
}

func (s *syncer) sync(fd int) error { return s.syncOr(fd, func() error { return fsync(fd) }) }

// syncOr syncs the file system of fd if there are others to share that, and otherwise calls alone.
func (s *syncer) syncOr(fd int, alone func() error) error {
	device, known := deviceOf(fd)
	if !known {
		return alone()
	}
	r, leads := s.join(device)
	defer s.leave()
	if r == nil {
		return alone()
	}
	if leads {
		s.run(r, fd)
	}
	if <-r.done; r.err != nil {
		return r.err
	}
	return writebackError(fd)
}

// join keeps out a caller in another mount, which could lead a round that syncs nobody else's file.
func (s *syncer) join(device uint64) (_ *round, leads bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting++; !s.shareable || device != s.device || s.waiting < crowd || time.Now().Before(s.shunUntil) {
		return nil, false
	}
	if leads = s.next == nil; leads {
		s.next = &round{done: make(chan struct{})}
	}
	return s.next, leads
}

func (s *syncer) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting--
}

func (s *syncer) run(r *round, fd int) {
	defer close(r.done)
	s.turn.Lock()
	defer s.turn.Unlock()
	s.mu.Lock()
	s.next = nil
	s.mu.Unlock()

	began := time.Now()
	r.err = syncFileSystem(fd)
	took := time.Since(began)

	// One slow round clears a backlog. Two mean that someone keeps making one.
	s.mu.Lock()
	defer s.mu.Unlock()
	if took > slowRound && s.wasSlow {
		s.shunUntil = time.Now().Add(min(20*took, time.Minute))
	}
	s.wasSlow = took > slowRound
}

func fsync(fd int) error { return retry(func() error { return flush(fd) }) }
