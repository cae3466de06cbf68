// Package cudaipc lets processes of one host map each other's GPU memory. The
// shared-memory transport carries its references.
//
// CUDA forbids freeing memory that another process maps, and mapping is too slow to
// do for each transfer. So each allocation is lent with one end of a socket pair.
// The lender shuts that end down to ask for the memory back, and has it back when
// every copy of the other end is closed, which a borrower's death does too.
package cudaipc

import (
	"cmp"
	"errors"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/cuda"
	"github.com/headrace/headrace/internal/memory"
)

// linger is how long Close waits for borrowers.
const linger = 250 * time.Millisecond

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
	recalls   map[chan struct{}]struct{} // each closed when its memory is back
}

type allocation struct {
	cuda.Allocation
	handle  cuda.IPCHandle
	ours    *os.File
	theirs  int
	regions int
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
		a = &allocation{Allocation: block}
		if a.handle, err = region.Device().Share(block); err != nil {
			l.Refused(err)
			return nil, nil
		}
		if a.ours, a.theirs, err = socketPair(); err != nil {
			return nil, err
		}
		if l.byAddress == nil {
			l.byAddress, l.recalls = map[uintptr]*allocation{}, map[chan struct{}]struct{}{}
		}
		l.byAddress[block.Address] = a
	}
	a.regions++
	return a, nil
}

func socketPair() (ours *os.File, theirs int, _ error) {
	pair, err := syscall.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, -1, err
	}
	return os.NewFile(uintptr(pair[0]), "loan"), pair[1], nil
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
	_ = unix.Close(s.theirs)
	letGo, back := s.region.Hold(), make(chan struct{})
	l.recalls[back] = struct{}{}
	go func() {
		defer close(back)
		_, _ = io.Copy(io.Discard, s.ours)
		_ = s.ours.Close()
		letGo()
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.recalls, back)
	}()
	return nil
}

// Close follows that of all regions. What a frozen borrower holds is still
// released when that wakes or dies.
func (l *Lender) Close() {
	l.mu.Lock()
	recalls := slices.Collect(maps.Keys(l.recalls))
	l.mu.Unlock()
	timeUp := time.After(linger)
	for _, back := range recalls {
		select {
		case <-back:
		case <-timeUp:
			return
		}
	}
}
