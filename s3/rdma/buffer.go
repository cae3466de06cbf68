package rdma

import (
	"errors"
	"fmt"
	"sync"

	"github.com/headrace/headrace/internal/memory"
)

// A Buffer is memory that the server's adapters read and write in place. No
// client can reach it. It counts against the memlock limit once for each device.
type Buffer struct {
	server *Server
	region *memory.Region

	use    sync.RWMutex // transfers hold it for reading
	closed bool
}

var errEmptyBuffer = errors.New("a buffer needs at least one byte")

// Alloc returns a zeroed buffer, in huge pages where possible. Close frees it.
func (s *Server) Alloc(size int64) (*Buffer, error) {
	if size <= 0 {
		return nil, errEmptyBuffer
	}
	region, err := memory.AllocHuge(size)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	return s.newBuffer(region)
}

// Register makes a buffer of the caller's own memory, on the Go heap or off it,
// which must stay valid until the buffer is closed.
func (s *Server) Register(buf []byte) (*Buffer, error) {
	if len(buf) == 0 {
		return nil, errEmptyBuffer
	}
	return s.newBuffer(memory.Wrap(buf))
}

func (s *Server) newBuffer(region *memory.Region) (*Buffer, error) {
	if !s.life.enter() {
		return nil, errors.Join(errServerClosed, region.Close())
	}
	defer s.life.leave()
	found, _ := s.ports() // a port that comes up later registers the buffer when it needs it
	for _, t := range found {
		if _, err := t.Register(region, 0); err != nil {
			return nil, errors.Join(fmt.Errorf("register %d bytes with %s: %w", region.Size(), t.Device, err), region.Close())
		}
	}
	b := &Buffer{server: s, region: region}
	s.buffers.Store(b, nil)
	return b, nil
}

// Bytes returns the memory. That from Alloc must not be touched once the buffer
// or its server is closed.
func (b *Buffer) Bytes() []byte { return b.region.Bytes() }

// Close waits for the transfers that use the buffer, and ends its registrations.
func (b *Buffer) Close() error {
	b.use.Lock()
	defer b.use.Unlock()
	b.closed = true
	defer b.server.buffers.Delete(b)
	return b.region.Close()
}
