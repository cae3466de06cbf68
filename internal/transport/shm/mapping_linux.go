package shm

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
)

// mappings shares one read-only mapping of each peer's memfd between all who use
// it, so that its pages are faulted in once. A mapping keeps its inode alive, so
// the number cannot be reused while it is a key.
type mappings struct {
	sync.Mutex
	byInode map[inode]*mapping
}

type inode struct{ device, number uint64 }

type mapping struct {
	bytes []byte
	unmap func() error
	inode inode
	users int
	owner *mappings
}

// open maps the next descriptor that came over c.
func (m *mappings) open(c *conn) (*mapping, error) {
	fd, err := c.takeDescriptor()
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return nil, err
	}
	key := inode{stat.Dev, stat.Ino}

	m.Lock()
	defer m.Unlock()
	found := m.byInode[key]
	if found == nil {
		if seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
			return nil, errors.New("the peer's memory is not sealed against shrinking")
		}
		bytes, unmap, err := memory.MapAligned(fd, memory.Range{Length: stat.Size}, unix.PROT_READ)
		if err != nil {
			return nil, fmt.Errorf("map the peer's memory: %w", err)
		}
		found = &mapping{bytes: bytes, unmap: unmap, inode: key, owner: m}
		if m.byInode == nil {
			m.byInode = make(map[inode]*mapping)
		}
		m.byInode[key] = found
	}
	found.users++
	return found, nil
}

// release may be called on nil.
func (m *mapping) release() {
	if m == nil {
		return
	}
	m.owner.Lock()
	m.users--
	unused := m.users == 0
	if unused {
		delete(m.owner.byInode, m.inode)
	}
	m.owner.Unlock()
	if unused {
		_ = m.unmap()
	}
}

const wordSize = 8

// word returns the index'th word of page-aligned shared memory.
func word(shared []byte, index int64) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&shared[index*wordSize : (index+1)*wordSize][0]))
}

func addressOf(b []byte) int64 { return int64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }
