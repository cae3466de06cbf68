package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

var (
	cuDeviceGetCount                  = declare("cuDeviceGetCount")
	cuDeviceGet                       = declare("cuDeviceGet")
	cuDeviceGetName                   = declare("cuDeviceGetName")
	cuDeviceGetPCIBusID               = declare("cuDeviceGetPCIBusId")
	cuDevicePrimaryCtxRetain          = declare("cuDevicePrimaryCtxRetain")
	cuCtxPushCurrent                  = declare("cuCtxPushCurrent_v2")
	cuCtxPopCurrent                   = declare("cuCtxPopCurrent_v2")
	cuThreadExchangeStreamCaptureMode = declare("cuThreadExchangeStreamCaptureMode")
)

// A Description names a GPU.
type Description struct {
	// Ordinal counts the GPUs that this process sees.
	Ordinal          int
	Name, PCIAddress string

	handle int32
}

// List describes the GPUs, and starts none of them.
func List() ([]Description, error) {
	if err := load(); err != nil {
		return nil, err
	}
	var count int32
	if err := cuDeviceGetCount.call(uintptr(unsafe.Pointer(&count))); err != nil {
		return nil, err
	}
	all := make([]Description, count)
	for i := range all {
		d := &all[i]
		d.Ordinal = i
		err := cuDeviceGet.call(uintptr(unsafe.Pointer(&d.handle)), uintptr(i))
		for f, field := range map[*function]*string{cuDeviceGetName: &d.Name, cuDeviceGetPCIBusID: &d.PCIAddress} {
			if text := make([]byte, 256); err == nil {
				err = f.call(uintptr(unsafe.Pointer(&text[0])), uintptr(len(text)), uintptr(d.handle))
				*field = unix.ByteSliceToString(text)
			}
		}
		if err != nil {
			return nil, err
		}
	}
	return all, nil
}

// A Device is a GPU's primary context, which torch uses too. It is safe for
// concurrent use.
type Device struct {
	Description
	context uintptr

	streams      pool[*Stream]
	small, large pool[*Slot]
	largeSlots   atomic.Int32 // ever made
}

var devices struct {
	sync.Mutex
	byOrdinal map[int]*Device
}

// Open returns a GPU, and starts it on the first call.
func Open(ordinal int) (*Device, error) {
	devices.Lock()
	defer devices.Unlock()
	if d := devices.byOrdinal[ordinal]; d != nil {
		return d, nil
	}
	all, err := List()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= len(all) {
		return nil, fmt.Errorf("there is no GPU %d; this process sees %d, numbered from 0", ordinal, len(all))
	}
	d := &Device{Description: all[ordinal]}
	if err := cuDevicePrimaryCtxRetain.call(uintptr(unsafe.Pointer(&d.context)), uintptr(d.handle)); err != nil {
		return nil, err
	}
	if devices.byOrdinal == nil {
		devices.byOrdinal = map[int]*Device{}
	}
	devices.byOrdinal[ordinal] = d
	return d, nil
}

const captureModeRelaxed = 2

// within makes the device current for steps, and keeps them from spoiling a CUDA
// graph that another thread is capturing. The thread may be a C caller's, so it
// gets its own settings back.
func (d *Device) within(steps func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cuCtxPushCurrent.call(d.context); err != nil {
		return err
	}
	var popped uintptr
	mode := uint32(captureModeRelaxed)
	swapMode := func() error { return cuThreadExchangeStreamCaptureMode.call(uintptr(unsafe.Pointer(&mode))) }
	return errors.Join(swapMode(), steps(), swapMode(), cuCtxPopCurrent.call(uintptr(unsafe.Pointer(&popped))))
}

//go:uintptrescapes
func (d *Device) call(f *function, args ...uintptr) error {
	return d.within(func() error { return f.call(args...) })
}

// A pool keeps what is dear to make.
type pool[T any] struct {
	mu   sync.Mutex
	idle []T
}

func (p *pool[T]) take() (value T, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		value, p.idle, ok = p.idle[last], p.idle[:last], true
	}
	return value, ok
}

func (p *pool[T]) put(value T) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, value)
}
