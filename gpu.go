package headrace

import (
	"context"
	"fmt"

	"github.com/headrace/headrace/internal/cuda"
	"github.com/headrace/headrace/internal/memory"
)

// ErrNoGPU means that this process has no CUDA driver, or sees no GPU.
var ErrNoGPU = cuda.ErrAbsent

// A GPUDevice has the Ordinal, Name and PCIAddress of a GPU.
type GPUDevice = cuda.Description

// GPUs lists those that this process sees.
func GPUs() ([]GPUDevice, error) { return cuda.List() }

// AllocGPU returns zeroed memory on the GPU with that ordinal. Close frees it, as
// soon as no peer on this host maps it any more.
func (e *Engine) AllocGPU(device int, size int64) (*Region, error) {
	if size < 0 {
		return nil, fmt.Errorf("allocate %d bytes on a GPU: the size is negative", size)
	}
	allocated, err := memory.AllocGPU(device, size)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes on GPU %d: %w", size, device, err)
	}
	return e.newRegion(allocated, nil)
}

// RegisterGPU makes a region of the caller's own GPU memory, which may be part of
// a larger allocation.
//
// Once the region is closed the memory can be used for anything. But CUDA forbids
// freeing it while a peer on this host maps it, and Close does not wait for peers.
// So release, unless it is nil, is called once that is allowed: within Close or
// later, on any goroutine. It may be called if RegisterGPU fails with ErrClosed.
func (e *Engine) RegisterGPU(pointer uintptr, size int64, release func()) (*Region, error) {
	if size <= 0 {
		return nil, fmt.Errorf("register GPU memory: the size is %d", size)
	}
	wrapped, err := memory.WrapGPU(pointer, size, release)
	if err != nil {
		return nil, fmt.Errorf("register GPU memory: %w", err)
	}
	return e.newRegion(wrapped, nil)
}

// GPUPointer returns a GPU region's device pointer, and otherwise 0.
func (r *Region) GPUPointer() uintptr {
	if !r.memory.IsGPU() {
		return 0
	}
	return r.memory.Address()
}

// WaitStream waits for the work that is now queued on a CUDA stream of the
// region's GPU, where 0 is the default stream. The engine waits for no stream by
// itself, so an owner calls this before it lets peers at memory that such work
// uses. For other regions it does nothing.
func (r *Region) WaitStream(ctx context.Context, stream uintptr) error {
	return r.markStream(stream)(ctx)
}

// AfterStream has a transfer begin with WaitStream on its local region, for the
// work that is queued when Read, Write, StartRead or StartWrite is called.
func AfterStream(stream uintptr) Option {
	return func(x *transfer) { x.awaitStream = x.local.markStream(stream) }
}

func (r *Region) markStream(stream uintptr) (wait func(context.Context) error) {
	if r == nil || !r.memory.IsGPU() {
		return func(context.Context) error { return nil }
	}
	marked := r.memory.Device().Mark(stream)
	return func(ctx context.Context) error {
		bounded, cancel := r.engine.bounded(ctx, r.engine.ctx)
		defer cancel()
		if err := marked(bounded); err != nil {
			return fmt.Errorf("wait for the CUDA stream: %w", callerError(ctx, err))
		}
		return nil
	}
}
