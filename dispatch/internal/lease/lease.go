// Package lease lets one process at a time work in a directory, on any file
// system whose rename is atomic.
//
// The lease is one file, the token, whose name says who has it. Taking, renewing
// and releasing it are renames from the name that was last seen, so of those who
// race exactly one wins, even with stale caches. No clocks are compared. flock
// only shortens a wait, by proving that a holder is dead.
package lease

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
)

const (
	// Dir holds the token, in the directory that it guards.
	Dir = "lock"
	// ClaimPrefix starts the name of a Dir in the making. A holder may remove one.
	ClaimPrefix = "claim."

	// A token that is held is named token.ID.SCOPE.BEAT.
	tokenPrefix = "token."
	freeToken   = tokenPrefix + "free"

	beatInterval = 250 * time.Millisecond
	// Nobody takes a lease that was renewed less than minPatience ago, so its
	// holder may rely on it for safeTime.
	minPatience = 4 * beatInterval
	safeTime    = 2 * beatInterval
)

var (
	// ErrHeld means that another process has the lease.
	ErrHeld = errors.New("another pull is writing there")
	// ErrLost means that another process took the lease from a silent holder.
	ErrLost = errors.New("another pull took over while this one stood still")
)

// Furnish gives a directory a free token, unless it has a token.
func Furnish(dir int) error {
	claim := ClaimPrefix + rand.Text()
	defer func() { _ = fsys.RemoveAll(dir, claim) }()
	if err := fsys.Mkdir(dir, claim, 0o777); err != nil {
		return err
	}
	token, err := fsys.Open(dir, claim+"/"+freeToken, unix.O_WRONLY|unix.O_CREAT, 0o666)
	if err != nil {
		return err
	}
	fsys.Close(token)
	_ = fsys.Remove(dir, Dir, true) // not every system renames over an empty directory
	if err := fsys.Rename(dir, claim, dir, Dir); !fsys.IsOccupied(err) {
		return err
	}
	return nil
}

// A Waiter remembers, between tries, how long a holder has been silent.
type Waiter struct {
	// Patience is how long a holder that may be alive keeps a lease without renewing it.
	Patience time.Duration

	seen  string
	since time.Time
}

// Try takes the lease on dir, or returns ErrHeld. ENOENT and ESTALE mean that
// the token or dir moved during the try.
func (w *Waiter) Try(dir int) (*Lease, error) {
	l := &Lease{ID: rand.Text(), dir: fsys.None, token: fsys.None}
	err := l.find(dir)
	if errors.Is(err, unix.ENOENT) {
		if err = Furnish(dir); err == nil {
			err = l.find(dir)
		}
	}
	if err == nil {
		err = w.take(l)
	}
	if err != nil {
		l.closeFiles()
		return nil, err
	}
	l.stop = make(chan struct{})
	l.beating.Go(l.keepAlive)
	return l, nil
}

func (w *Waiter) take(l *Lease) error {
	if l.name != w.seen {
		w.seen, w.since = l.name, time.Now()
	}
	if err := l.flock(); err != nil {
		return err
	}
	switch holder := strings.Split(l.name, "."); {
	case l.name == freeToken && !l.flockedByOther:
	case len(holder) == 4 && l.scope != "" && holder[2] == l.scope:
		l.Dead = holder[1]
	case time.Since(w.since) < max(w.Patience, minPatience):
		return ErrHeld
	}
	if err := l.Renew(); !errors.Is(err, ErrLost) {
		return err
	}
	return ErrHeld
}

// A Lease is renewed in the background until it is released.
type Lease struct {
	// ID is unique, and fit for a file's name.
	ID string
	// Dead is the ID of the holder before, if that is known to have died.
	Dead string

	dir, token int
	// scope is empty unless this process has a working flock on the token. Those
	// with the same scope see one another's flocks.
	scope          string
	flockedByOther bool
	stop           chan struct{}
	beating        sync.WaitGroup

	mu      sync.Mutex
	name    string
	beats   int64
	renewed time.Time
}

func (l *Lease) find(guarded int) (err error) {
	l.closeFiles()
	if l.dir, err = fsys.OpenDir(guarded, Dir); err != nil {
		return err
	}
	err = fsys.ForEach(l.dir, func(name string) error {
		if strings.HasPrefix(name, tokenPrefix) {
			l.name = name
		}
		return nil
	})
	if err == nil && l.name == "" {
		return unix.ENOENT
	}
	return err
}

// flock trusts the call only once it has seen it refuse a second descriptor.
func (l *Lease) flock() error {
	try := func() (int, error) {
		fd, err := fsys.Open(l.dir, l.name, unix.O_RDWR, 0)
		if err == nil {
			err = unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB)
		}
		return fd, err
	}
	var err error
	if l.token, err = try(); err == nil {
		second, err := try()
		if fsys.Close(second); errors.Is(err, unix.EWOULDBLOCK) {
			l.scope = fsys.LockScope(l.token)
		}
	}
	if l.flockedByOther = errors.Is(err, unix.EWOULDBLOCK); errors.Is(err, unix.ENOENT) {
		return ErrHeld // it has just been renewed
	}
	return nil
}

func (l *Lease) keepAlive() {
	for beats := time.Tick(beatInterval); ; {
		select {
		case <-beats:
			_ = l.Renew() // the next Check reports a failure that lasts
		case <-l.stop:
			return
		}
	}
}

// Renew returns nil only if the lease has been held without a break until now.
func (l *Lease) Renew() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.beats++
	began, next := time.Now(), fmt.Sprintf("%s%s.%s.%d", tokenPrefix, l.ID, l.scope, l.beats)
	err := fsys.Rename(l.dir, l.name, l.dir, next)
	if fsys.IsGone(err) {
		return ErrLost
	} else if err == nil {
		l.name, l.renewed = next, began
	}
	return err
}

// Check is Renew, but free of cost while the last renewal is recent.
func (l *Lease) Check() error {
	l.mu.Lock()
	recent := time.Since(l.renewed) < safeTime
	l.mu.Unlock()
	if recent {
		return nil
	}
	return l.Renew()
}

// Release ends the lease. With keep the token stays, so that taking it again
// needs no disk space.
func (l *Lease) Release(keep bool) {
	close(l.stop)
	l.beating.Wait()
	defer l.closeFiles()
	if keep && !l.flockedByOther { // a frozen process's flock would hold up each later holder
		_ = fsys.Rename(l.dir, l.name, l.dir, freeToken)
		return
	}
	fsys.Close(l.token) // NFS keeps a name for a file that is open
	l.token = fsys.None
	_ = fsys.Remove(l.dir, l.name, false)
}

func (l *Lease) closeFiles() {
	fsys.Close(l.token)
	fsys.Close(l.dir)
	l.token, l.dir = fsys.None, fsys.None
}
