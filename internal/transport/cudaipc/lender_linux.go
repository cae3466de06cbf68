// Package cudaipc lets processes of one host map each other's GPU memory. The
// shared-memory transport carries its references.
//
// CUDA forbids freeing memory that another process maps, and mapping is too slow to
// do for each transfer. So each allocation is lent with one end of a socket pair.
// Borrowers say on it when they take the memory and when they leave it, and the
// lender shuts it down to ask for the memory back. One that dies says nothing, and
// then the lender waits until every copy of that end is closed. That alone would
// not do, since the children of a fork have copies too.
package cudaipc

import (
	"cmp"
	"errors"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/cuda"
	"github.com/headrace/headrace/internal/memory"
)

// linger is how long Close waits for borrowers.
const linger = 250 * time.Millisecond

// What is said on a loan's socket. A borrower looks for the shutdown after it has
// said take, and the lender says recall after the shutdown, so one sees the other.
const (
	take   = '+'
	leave  = '-'
	recall = '.'
)

func say(fd int, word byte) error { return unix.Sendto(fd, []byte{word}, unix.MSG_NOSIGNAL, nil) }

// A Reference says where a region lies. It travels with the loan's descriptor.
type Reference struct {
	Handle cuda.IPCHandle `json:"handle"`
	// Address and Size are the allocation's, in the lender's process.
	Address uint64 `json:"address"`
	Size    int64  `json:"size"`
	Offset  int64  `json:"offset"`
}

// A Lender shares a process's GPU memory.
type Lender struct {
	// Refused is told why an allocation cannot be shared.
	Refused func(error)

	mu        sync.Mutex
	byAddress map[uintptr]*allocation
	out       map[chan struct{}]struct{} // each closed when its memory is back
}

type allocation struct {
	cuda.Allocation
	handle  cuda.IPCHandle
	theirs  int
	regions int
	letGo   chan func() // of the last region
}

// A share is a region's part in the loan of its allocation, which is nil if that
// cannot be lent.
type share struct {
	*allocation
	lender *Lender
	region *memory.Region
}

// Lend returns a descriptor that is valid while the region is open, or false if
// the memory cannot be shared.
func (l *Lender) Lend(view *memory.Region) (_ Reference, fd int, ok bool) {
	whole := view.Whole()
	found, err := whole.Registration(l, func() (io.Closer, error) {
		a, err := l.join(whole)
		return share{a, l, whole}, err
	})
	if err != nil || found.(share).allocation == nil {
		return Reference{}, -1, false
	}
	a := found.(share).allocation
	return Reference{a.handle, uint64(a.Address), a.Size, int64(view.Address() - a.Address)}, a.theirs, true
}

// join returns an error only if it is worth trying again.
func (l *Lender) join(region *memory.Region) (*allocation, error) {
	block, err := region.Device().AllocationOf(region.Address())
	if err != nil || int64(region.Address()-block.Address)+region.Size() > block.Size {
		l.Refused(cmp.Or(err, errors.New("the region is more than one allocation")))
		return nil, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.byAddress[block.Address] // it cannot be stale: an open region keeps its allocation
	if a == nil {
		a = &allocation{Allocation: block, letGo: make(chan func(), 1)}
		if a.handle, err = region.Device().Share(block); err != nil {
			l.Refused(err)
			return nil, nil
		}
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return nil, err
		}
		if l.byAddress == nil {
			l.byAddress, l.out = map[uintptr]*allocation{}, map[chan struct{}]struct{}{}
		}
		back := make(chan struct{})
		a.theirs, l.byAddress[block.Address], l.out[back] = pair[1], a, struct{}{}
		go func() {
			defer close(back)
			awaitReturn(os.NewFile(uintptr(pair[0]), "loan"))
			(<-a.letGo)()
			l.mu.Lock()
			defer l.mu.Unlock()
			delete(l.out, back)
		}()
	}
	a.regions++
	return a, nil
}

func awaitReturn(socket *os.File) {
	defer socket.Close()
	word := make([]byte, 1)
	for borrowers, recalled := 0, false; borrowers > 0 || !recalled; {
		if _, err := socket.Read(word); err != nil {
			return
		}
		switch word[0] {
		case take:
			borrowers++
		case leave:
			borrowers--
		case recall:
			recalled = true
		}
	}
}

// Close of an allocation's last region recalls it, and holds that region until then.
func (s share) Close() error {
	l := s.lender
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.allocation == nil {
		return nil
	}
	if s.regions--; s.regions > 0 {
		return nil
	}
	delete(l.byAddress, s.Address)
	// Shutting down the borrowers' end for reading reaches every copy of it.
	_ = unix.Shutdown(s.theirs, unix.SHUT_RD)
	_ = say(s.theirs, recall)
	s.letGo <- s.region.Hold()
	return unix.Close(s.theirs)
}

// Close follows that of all regions. What a frozen borrower holds is still
// released when that wakes or dies.
func (l *Lender) Close() {
	l.mu.Lock()
	out := slices.Collect(maps.Keys(l.out))
	l.mu.Unlock()
	timeUp := time.After(linger)
	for _, back := range out {
		select {
		case <-back:
		case <-timeUp:
			return
		}
	}
}
