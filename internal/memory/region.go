// Package memory holds the bytes that transports move: regions, the
// registrations that belong to them, and cursors that walk their ranges.
package memory

import (
	"errors"
	"io"
	"sync"
	"sync/atomic"
)

// HugePage is the size of a huge page where a small one has 4 KiB.
const HugePage = 2 << 20

// A Range is a run of bytes in a region.
type Range struct{ Offset, Length int64 }

// Within reports whether r lies inside size bytes. It cannot overflow.
func (r Range) Within(size int64) bool {
	return r.Offset >= 0 && r.Length >= 0 && r.Offset <= size && r.Length <= size-r.Offset
}

// A FileSet is files laid end to end. It must be safe for concurrent use.
type FileSet interface {
	// Size is the length of the whole set. It must not change.
	Size() int64
	// Acquire opens the file that holds the byte at offset.
	Acquire(offset int64) (Extent, error)
	// Release is called once for each extent that Acquire returned.
	Release(Extent)
}

// An Extent is one open file of a FileSet: bytes 0 to Size of FD are bytes
// Start to Start+Size of the set.
type Extent struct {
	FD          int
	Start, Size int64
}

// A Region is host memory, GPU memory or a set of files. Its owner keeps Close from
// overlapping any other use.
type Region struct {
	bytes []byte
	files FileSet
	gpu   *gpuMemory
	fd    int   // the descriptor behind bytes, or -1
	base  int64 // where the region starts in fd, files or gpu
	size  int64
	free  func() error

	registrations struct {
		sync.Mutex
		byKey map[any]io.Closer
	}
	closed bool         // under the lock of registrations
	holds  atomic.Int64 // less one once the region is closed
}

// Wrap makes a region of the caller's memory.
func Wrap(buf []byte) *Region {
	return &Region{bytes: buf, fd: -1, size: int64(len(buf))}
}

// OfFiles makes a region of a file set.
func OfFiles(files FileSet) *Region {
	return &Region{files: files, fd: -1, size: files.Size()}
}

// View returns part of r as a region with registrations of its own. Closing
// the view drops those and leaves the bytes. It must be closed before r is.
func (r *Region) View(part Range) *Region {
	view := &Region{files: r.files, gpu: r.gpu, fd: r.fd, base: r.base + part.Offset, size: part.Length}
	if r.IsHost() {
		end := part.Offset + part.Length
		view.bytes = r.bytes[part.Offset:end:end]
	}
	return view
}

// Size returns the region's length in bytes.
func (r *Region) Size() int64 { return r.size }

// IsHost reports whether the region is host memory.
func (r *Region) IsHost() bool { return r.files == nil && r.gpu == nil }

// IsFiles reports whether the region is a set of files.
func (r *Region) IsFiles() bool { return r.files != nil }

// Bytes returns the memory of a host region, and otherwise nil.
func (r *Region) Bytes() []byte { return r.bytes }

// Backing returns the descriptor through which another process can map the
// region, and the region's offset in it.
func (r *Region) Backing() (fd int, offset int64, ok bool) {
	return r.fd, r.base, r.fd >= 0
}

// Registration returns what is stored under key, after calling register if
// nothing is. Registrations end with the region and are never found by address,
// so memory that is freed and allocated again cannot meet a stale one.
func (r *Region) Registration(key any, register func() (io.Closer, error)) (io.Closer, error) {
	r.registrations.Lock()
	defer r.registrations.Unlock()
	if found, ok := r.registrations.byKey[key]; ok {
		return found, nil
	}
	made, err := register()
	if err != nil {
		return nil, err
	}
	if r.registrations.byKey == nil {
		r.registrations.byKey = make(map[any]io.Closer)
	}
	r.registrations.byKey[key] = made
	return made, nil
}

// Close ends the region's registrations, then frees what Alloc allocated.
func (r *Region) Close() error {
	r.registrations.Lock()
	defer r.registrations.Unlock()
	var err error
	for _, registration := range r.registrations.byKey {
		err = errors.Join(err, registration.Close())
	}
	r.registrations.byKey = nil
	if !r.closed {
		r.closed = true
		err = errors.Join(err, r.letGo())
	}
	return err
}

// Hold keeps Close from freeing the memory until release has been called too.
func (r *Region) Hold() (release func()) {
	if r.IsGPU() {
		r = r.Whole()
	}
	r.holds.Add(1)
	return sync.OnceFunc(func() { _ = r.letGo() })
}

func (r *Region) letGo() error {
	if r.holds.Add(-1) != -1 || r.free == nil {
		return nil
	}
	return r.free()
}
