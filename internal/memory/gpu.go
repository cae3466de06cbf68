package memory

import (
	"io"

	"github.com/headrace/headrace/internal/cuda"
)

// gpuMemory is what a GPU region and its views share.
type gpuMemory struct {
	whole   *Region
	device  *cuda.Device
	address uintptr
}

// AllocGPU returns zeroed GPU memory.
func AllocGPU(ordinal int, size int64) (*Region, error) {
	device, err := cuda.Open(ordinal)
	if err != nil {
		return nil, err
	}
	address, err := device.Alloc(max(size, 1))
	if err != nil {
		return nil, err
	}
	// Freeing fails only once the context is lost, and all its memory with it.
	return onGPU(device, address, size, func() { _ = device.Free(address) }), nil
}

// WrapGPU makes a region of the caller's GPU memory. It calls release once it has
// been closed and nothing holds it.
func WrapGPU(address uintptr, size int64, release func()) (*Region, error) {
	device, err := cuda.Locate(address, size)
	if err != nil {
		return nil, err
	}
	return onGPU(device, address, size, release), nil
}

func onGPU(device *cuda.Device, address uintptr, size int64, release func()) *Region {
	r := &Region{fd: -1, size: size}
	r.gpu = &gpuMemory{whole: r, device: device, address: address}
	r.free = func() error {
		if release != nil {
			release()
		}
		return nil
	}
	return r
}

// IsGPU reports whether the region is GPU memory.
func (r *Region) IsGPU() bool { return r.gpu != nil }

// Device returns the GPU of a GPU region.
func (r *Region) Device() *cuda.Device { return r.gpu.device }

// Address returns the device pointer of a GPU region.
func (r *Region) Address() uintptr { return r.gpu.address + uintptr(r.base) }

// Whole returns the GPU region of which r is a view, or r.
func (r *Region) Whole() *Region { return r.gpu.whole }

// maxPinned is the largest region that is pinned whole. Pinning takes ten times
// as long as a copy, so it pays only for buffers that are used again and again.
const maxPinned = 16 << 20

type pinning struct{ unpin func() error }

func (p pinning) Close() error {
	if p.unpin == nil {
		return nil
	}
	return p.unpin()
}

// pin reports whether a GPU can read the region without staging. The caller's own
// memory is never pinned, since the caller may have done so or want to.
func (r *Region) pin(device *cuda.Device) bool {
	if r.fd < 0 || r.free == nil || r.size > maxPinned {
		return false
	}
	found, _ := r.Registration((*pinning)(nil), func() (io.Closer, error) {
		if unpin, err := device.Pin(r.bytes); err == nil {
			return pinning{unpin}, nil
		}
		return pinning{}, nil
	})
	return found.(pinning).unpin != nil
}
