package headrace

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
)

// A FileSet is files laid end to end and opened on demand, so that one region,
// one export and one span can cover a whole tree. It must be safe for concurrent
// use. Its methods are:
//
//	Size() int64                          // of the whole set; it must not change
//	Acquire(offset int64) (Extent, error) // opens the file that holds that byte
//	Release(Extent)                       // once for each extent acquired
type FileSet = memory.FileSet

// An Extent is one open file of a FileSet: bytes 0 to Size of the descriptor FD
// are bytes Start to Start+Size of the set.
type Extent = memory.Extent

// A Region is memory or files that transfers can use.
type Region struct {
	engine *Engine
	memory *memory.Region
	users  gate // transfers and exports

	close    func()
	closeErr error
}

// Alloc returns zeroed host memory that belongs to the engine. It is the fastest
// kind: it is in huge pages where possible, and a peer on the same host maps it.
// It may count as used from the start. Close frees it.
func (e *Engine) Alloc(size int64) (*Region, error) {
	if size < 0 {
		return nil, fmt.Errorf("allocate %d bytes: the size is negative", size)
	}
	allocated, err := memory.AllocHuge(size)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	return e.newRegion(allocated, nil)
}

// Register makes a region of the caller's own memory, on the Go heap or off it.
// The memory must stay valid until the region is closed.
func (e *Engine) Register(buf []byte) (*Region, error) { return e.newRegion(memory.Wrap(buf), nil) }

// RegisterFile makes a region of a regular file, at the size that it has now.
// The region has a descriptor of its own, so the caller may close file.
func (e *Engine) RegisterFile(file *os.File) (*Region, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("register %q: it is not a regular file", file.Name())
	}
	// Linux appends whatever offset a write names.
	if flags, err := unix.FcntlInt(file.Fd(), unix.F_GETFL, 0); err == nil && flags&unix.O_APPEND != 0 {
		return nil, fmt.Errorf("register %q: it was opened with O_APPEND", file.Name())
	}
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("register %q: %w", file.Name(), err)
	}
	return e.newRegion(memory.OfFiles(oneFile{fd, info.Size()}), func() error { return unix.Close(fd) })
}

type oneFile struct {
	fd   int
	size int64
}

func (f oneFile) Size() int64                   { return f.size }
func (f oneFile) Acquire(int64) (Extent, error) { return Extent{FD: f.fd, Size: f.size}, nil }
func (f oneFile) Release(Extent)                {}

// RegisterFiles makes a region of a file set. Nothing is mapped or pinned, so
// the set can be of any size. Once the region is closed the set is not called.
func (e *Engine) RegisterFiles(files FileSet) (*Region, error) {
	return e.newRegion(memory.OfFiles(files), nil)
}

// newRegion takes over bytes. release, if not nil, runs after they are closed.
func (e *Engine) newRegion(bytes *memory.Region, release func() error) (*Region, error) {
	r := &Region{engine: e, memory: bytes}
	var ok bool
	r.close, ok = e.regions.own(func() {
		r.users.close()
		if r.closeErr = bytes.Close(); release != nil {
			r.closeErr = errors.Join(r.closeErr, release())
		}
	})
	if !ok {
		return nil, closedError("engine")
	}
	return r, nil
}

// Bytes returns a host region's memory, and otherwise nil. Memory from Alloc
// must not be touched after Close.
func (r *Region) Bytes() []byte { return r.memory.Bytes() }

// Hold keeps memory from Alloc or AllocGPU valid after Close, until release has been called.
// It is for languages in which a view of the memory can outlive the region.
func (r *Region) Hold() (release func(), err error) {
	inside := r.users.enter(nil)
	if inside == nil {
		return nil, closedError("region")
	}
	defer inside.leave()
	return r.memory.Hold(), nil
}

// Use runs work that touches the region's memory by other means than the engine's.
// Close ends work's context and waits for it to return, so work must not call
// Close. If work fails after that, the error is ErrClosed.
func (r *Region) Use(ctx context.Context, work func(context.Context) error) error {
	return whileOpen(ctx, func(ctx context.Context) error {
		err := work(ctx)
		if cause := context.Cause(ctx); err != nil && errors.Is(cause, ErrClosed) {
			return cause
		}
		return err
	}, r)
}

// Size returns the region's length in bytes.
func (r *Region) Size() int64 { return r.memory.Size() }

// Location returns where the region lies.
func (r *Region) Location() Location {
	switch {
	case r.memory.IsHost():
		return Host
	case r.memory.IsGPU():
		return GPU
	}
	return File
}

// Close closes the region's exports and fails the transfers that use it. Once it
// has returned, nothing writes the region. No peer can hold it up.
func (r *Region) Close() error {
	r.close()
	return r.closeErr
}
