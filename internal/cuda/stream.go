package cuda

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
	"unsafe"
)

var (
	cuStreamCreate      = declare("cuStreamCreate")
	cuStreamSynchronize = declare("cuStreamSynchronize")
	cuEventCreate       = declare("cuEventCreate")
	cuEventDestroy      = declare("cuEventDestroy_v2")
	cuEventRecord       = declare("cuEventRecord")
	cuEventQuery        = declare("cuEventQuery")
	cuEventSynchronize  = declare("cuEventSynchronize")
	cuMemcpyAsync       = declare("cuMemcpyAsync")
	cuMemcpyBatchAsync  = declare("cuMemcpyBatchAsync") // from CUDA 12.8
	cuMemsetD8Async     = declare("cuMemsetD8Async")
	cuMemHostAlloc      = declare("cuMemHostAlloc")
)

const (
	streamNonBlocking  = 1 // it neither waits for the application's default stream nor holds that up
	eventBlockingSync  = 1
	eventDisableTiming = 2
	accessOrderStream  = 1

	// minBatch is how many copies are worth one call of cuMemcpyBatchAsync.
	minBatch = 8
)

// batchRefused is set once the driver has turned a batch down.
var batchRefused atomic.Bool

// A Stream runs copies in the background. One goroutine uses it at a time.
type Stream struct {
	device          *Device
	handle          uintptr
	to, from, sizes []uintptr
}

// BorrowStream returns a stream that has no work.
func (d *Device) BorrowStream() (*Stream, error) {
	if s, ok := d.streams.take(); ok {
		return s, nil
	}
	s := &Stream{device: d}
	if err := d.call(cuStreamCreate, uintptr(unsafe.Pointer(&s.handle)), streamNonBlocking); err != nil {
		return nil, err
	}
	return s, nil
}

// Add notes a copy between GPU memory and GPU or pinned memory. Those of one start
// run in no particular order.
func (s *Stream) Add(to, from uintptr, size int64) {
	if last := len(s.to) - 1; last >= 0 && s.to[last]+s.sizes[last] == to && s.from[last]+s.sizes[last] == from {
		s.sizes[last] += uintptr(size)
		return
	}
	s.to, s.from, s.sizes = append(s.to, to), append(s.from, from), append(s.sizes, uintptr(size))
}

// Start starts the copies that were added, which use slot.
func (s *Stream) Start(slot *Slot) error {
	return s.device.within(func() error { return errors.Join(s.start(), cuEventRecord.call(slot.event, s.handle)) })
}

// Return starts the copies that were added, waits for all, and gives the stream back.
func (s *Stream) Return() error {
	defer s.device.streams.put(s)
	return s.device.within(func() error { return errors.Join(s.start(), cuStreamSynchronize.call(s.handle)) })
}

func (s *Stream) start() error {
	defer func() { s.to, s.from, s.sizes = s.to[:0], s.from[:0], s.sizes[:0] }()
	if len(s.to) >= minBatch && !batchRefused.Load() {
		attributes, first, failed := [6]uint32{accessOrderStream}, uintptr(0), uintptr(0)
		err := cuMemcpyBatchAsync.call(uintptr(unsafe.Pointer(&s.to[0])), uintptr(unsafe.Pointer(&s.from[0])), uintptr(unsafe.Pointer(&s.sizes[0])), uintptr(len(s.to)),
			uintptr(unsafe.Pointer(&attributes)), uintptr(unsafe.Pointer(&first)), 1, uintptr(unsafe.Pointer(&failed)), s.handle)
		if batchRefused.CompareAndSwap(false, err != nil); err == nil {
			return nil
		}
	}
	for i := range s.to {
		if err := cuMemcpyAsync.call(s.to[i], s.from[i], s.sizes[i], s.handle); err != nil {
			return err
		}
	}
	return nil
}

const (
	// largeSlot fills the bus best.
	largeSlot = 4 << 20
	smallSlot = 256 << 10
	// Past maxLargeSlots for a GPU, a copy gets small ones, so that it never waits for another.
	maxLargeSlots = 32
)

// A Slot is pinned memory for staging.
type Slot struct {
	Bytes []byte

	device *Device
	home   *pool[*Slot]
	event  uintptr
}

// BorrowSlot returns a slot, with arbitrary content, that suits a payload of size bytes.
func (d *Device) BorrowSlot(size int64) (*Slot, error) {
	if size > smallSlot {
		if s, ok := d.large.take(); ok {
			return s, nil
		}
		if d.largeSlots.Add(1) <= maxLargeSlots {
			if s, err := d.newSlot(&d.large, largeSlot); err == nil {
				return s, nil
			}
		}
		d.largeSlots.Add(-1)
	}
	if s, ok := d.small.take(); ok {
		return s, nil
	}
	return d.newSlot(&d.small, smallSlot)
}

func (d *Device) newSlot(home *pool[*Slot], size int) (*Slot, error) {
	s := &Slot{device: d, home: home}
	if err := d.call(cuEventCreate, uintptr(unsafe.Pointer(&s.event)), eventBlockingSync|eventDisableTiming); err != nil {
		return nil, err
	}
	var start *byte
	if err := d.call(cuMemHostAlloc, uintptr(unsafe.Pointer(&start)), uintptr(size), hostPortable); err != nil {
		return nil, errors.Join(err, d.call(cuEventDestroy, s.event))
	}
	s.Bytes = unsafe.Slice(start, size)
	return s, nil
}

// Wait returns when the copies that were started with the slot are over.
func (s *Slot) Wait() error { return s.device.call(cuEventSynchronize, s.event) }

// Return gives back a slot that no copy uses.
func (s *Slot) Return() { s.home.put(s) }

// Mark notes the work that is queued on one of the application's streams. wait,
// which must be called once, returns when that is done or ctx ends.
func (d *Device) Mark(stream uintptr) (wait func(ctx context.Context) error) {
	var event uintptr
	if err := d.call(cuEventCreate, uintptr(unsafe.Pointer(&event)), eventDisableTiming); err != nil {
		return func(context.Context) error { return err }
	}
	err := d.call(cuEventRecord, event, stream)
	return func(ctx context.Context) error {
		defer d.call(cuEventDestroy, event) //nolint:errcheck // the wait's outcome is what counts
		// cuEventSynchronize could not be cancelled. The pause grows with the wait.
		for began := time.Now(); err == nil && ctx.Err() == nil; time.Sleep(min(time.Since(began)/8, time.Millisecond)) {
			if err := d.call(cuEventQuery, event); !errors.Is(err, notReady) {
				return err
			}
		}
		return errors.Join(err, context.Cause(ctx))
	}
}
