package cudaipc

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/cuda"
	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
)

// A Borrower keeps other processes' GPU memory mapped until they recall it.
type Borrower struct {
	// Refused is told why an allocation cannot be mapped.
	Refused func(error)

	mu       sync.Mutex
	byInode  map[uint64]*loan // an open socket's number cannot be reused
	watchers sync.WaitGroup
}

type loan struct {
	socket  *os.File
	refused func(error)
	// inUse is held for reading by each copy.
	inUse    sync.RWMutex
	returned bool

	mapping  sync.Mutex
	mappings map[*cuda.Device]mapping
}

type mapping struct {
	address uintptr
	err     error
}

// A Source is a peer's region. Keeping one does not keep the memory from its owner.
type Source struct {
	Reference
	loan *loan
	// own means that the peer is in this process, which cannot open its own handle.
	own bool
}

// Borrow takes over fd.
func (b *Borrower) Borrow(reference Reference, fd int, own bool) (*Source, error) {
	socket := os.NewFile(uintptr(fd), "loan")
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || reference.Offset < 0 || reference.Offset > reference.Size {
		return nil, errors.Join(errors.New("malformed reference to GPU memory"), err, socket.Close())
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	l := b.byInode[stat.Ino]
	if l != nil {
		return &Source{reference, l, own}, socket.Close()
	}
	if err := say(fd, take); errors.Is(err, unix.EPIPE) {
		return &Source{reference, &loan{returned: true}, own}, socket.Close()
	} else if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	if b.byInode == nil {
		b.byInode = map[uint64]*loan{}
	}
	l = &loan{socket: socket, refused: b.Refused, mappings: map[*cuda.Device]mapping{}}
	_, notRecalled := unix.Read(fd, make([]byte, 1))
	l.returned, b.byInode[stat.Ino] = notRecalled == nil, l
	b.watchers.Go(func() {
		_, _ = io.Copy(io.Discard, socket)
		l.unmap()
		_ = say(fd, leave)
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.byInode, stat.Ino)
		_ = socket.Close()
	})
	return &Source{reference, l, own}, nil
}

func (l *loan) unmap() {
	l.inUse.Lock()
	defer l.inUse.Unlock()
	l.returned = true
	for device, m := range l.mappings {
		if m.err == nil {
			_ = device.Unmap(m.address) // it fails only once the context is lost
		}
	}
}

// Close gives everything back.
func (b *Borrower) Close() {
	b.mu.Lock()
	for _, l := range b.byInode {
		_ = l.socket.SetReadDeadline(time.Now())
	}
	b.mu.Unlock()
	b.watchers.Wait()
}

// Reach maps the source for a GPU. It returns transport.ErrNotDirect if that GPU
// cannot reach it, and transport.ErrRevoked if it has been recalled.
func (s *Source) Reach(device *cuda.Device) error {
	s.loan.inUse.RLock()
	defer s.loan.inUse.RUnlock()
	_, err := s.address(device)
	return err
}

func (s *Source) address(device *cuda.Device) (uintptr, error) {
	l := s.loan
	if l.returned {
		return 0, transport.ErrRevoked
	}
	if s.own {
		return uintptr(s.Address), nil
	}
	l.mapping.Lock()
	defer l.mapping.Unlock()
	m, tried := l.mappings[device]
	if !tried {
		if m.address, m.err = device.Map(s.Handle); m.err != nil {
			l.refused(m.err)
			m.err = fmt.Errorf("%w: %w", transport.ErrNotDirect, m.err)
		}
		l.mappings[device] = m
	}
	return m.address, m.err
}

// CopyTo gives ranges of the source to a GPU cursor, and waits until it has them.
// Its errors are those of Reach, before anything has moved.
func (s *Source) CopyTo(dst *memory.Cursor, ranges []memory.Range) error {
	for _, r := range ranges {
		if !r.Within(s.Size - s.Offset) {
			return fmt.Errorf("%d bytes at %d lie outside the peer's GPU memory", r.Length, r.Offset)
		}
	}
	s.loan.inUse.RLock()
	defer s.loan.inUse.RUnlock()
	address, err := s.address(dst.Region().Device())
	if err == nil {
		dst.CopyRanges(address+uintptr(s.Offset), slices.Values(ranges))
		dst.Settle()
	}
	return err
}
