package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

var (
	cuMemAlloc                    = declare("cuMemAlloc_v2")
	cuMemFree                     = declare("cuMemFree_v2")
	cuMemGetAddressRange          = declare("cuMemGetAddressRange_v2")
	cuMemGetHandleForAddressRange = declare("cuMemGetHandleForAddressRange")
	cuMemHostRegister             = declare("cuMemHostRegister_v2")
	cuMemHostUnregister           = declare("cuMemHostUnregister")
	cuPointerGetAttribute         = declare("cuPointerGetAttribute")
	cuPointerSetAttribute         = declare("cuPointerSetAttribute")
	cuIpcGetMemHandle             = declare("cuIpcGetMemHandle")
	cuIpcOpenMemHandle            = declare("cuIpcOpenMemHandle_v2")
	cuIpcCloseMemHandle           = declare("cuIpcCloseMemHandle")
)

const (
	attributeMemoryType    = 2
	attributeSyncMemops    = 6
	attributeBufferID      = 7
	attributeDeviceOrdinal = 9
	memoryTypeDevice       = 2
	hostPortable           = 1 // pinned for every context
	handleTypeDMABuf       = 1
	ipcLazyPeerAccess      = 1
)

// Alloc returns zeroed memory. size must not be 0.
func (d *Device) Alloc(size int64) (address uintptr, _ error) {
	s, err := d.BorrowStream()
	if err != nil {
		return 0, err
	}
	if err := d.call(cuMemAlloc, uintptr(unsafe.Pointer(&address)), uintptr(size)); err != nil {
		return 0, errors.Join(err, s.Return())
	}
	if err := errors.Join(d.call(cuMemsetD8Async, address, 0, uintptr(size), s.handle), s.Return()); err != nil {
		return 0, errors.Join(err, d.Free(address))
	}
	return address, nil
}

// Free takes what Alloc returned.
func (d *Device) Free(address uintptr) error { return d.call(cuMemFree, address) }

// An AllocationID is never given to another allocation, even at the same address.
type AllocationID [2]uint64

// Identify returns what holds the first and the last of size bytes.
func Identify(address uintptr, size int64) (id AllocationID, ok bool) {
	ok = load() == nil &&
		cuPointerGetAttribute.call(uintptr(unsafe.Pointer(&id[0])), attributeBufferID, address) == nil &&
		cuPointerGetAttribute.call(uintptr(unsafe.Pointer(&id[1])), attributeBufferID, address+uintptr(size-1)) == nil
	return id, ok
}

// Locate returns the GPU that holds the first and the last of size bytes.
func Locate(address uintptr, size int64) (*Device, error) {
	if err := load(); err != nil {
		return nil, err
	}
	var ordinals [2]int32
	for i, at := range []uintptr{address, address + uintptr(size-1)} {
		var kind uint32
		err := cmp.Or(
			cuPointerGetAttribute.call(uintptr(unsafe.Pointer(&kind)), attributeMemoryType, at),
			cuPointerGetAttribute.call(uintptr(unsafe.Pointer(&ordinals[i])), attributeDeviceOrdinal, at))
		if err == nil && (kind != memoryTypeDevice || ordinals[i] != ordinals[0]) {
			err = errors.New("some are the host's, or another GPU's")
		}
		if err != nil {
			return nil, fmt.Errorf("%d bytes at %#x are not the memory of one GPU: %w", size, address, err)
		}
	}
	return Open(int(ordinals[0]))
}

// Pin lets copies reach host memory without staging, until unpin is called.
func (d *Device) Pin(host []byte) (unpin func() error, _ error) {
	return func() error { return d.call(cuMemHostUnregister, AddressOf(host)) },
		d.call(cuMemHostRegister, AddressOf(host), uintptr(len(host)), hostPortable)
}

// An Allocation is a block from the driver, out of which torch carves tensors.
type Allocation struct {
	Address uintptr
	Size    int64
}

// AllocationOf returns the block that holds address.
func (d *Device) AllocationOf(address uintptr) (a Allocation, _ error) {
	err := d.call(cuMemGetAddressRange, uintptr(unsafe.Pointer(&a.Address)), uintptr(unsafe.Pointer(&a.Size)), address)
	return a, err
}

// An IPCHandle lets another process map an allocation.
type IPCHandle struct{ Bytes [64]byte }

// Share fails for memory from a pool or from cuMemCreate, such as torch's
// expandable segments.
func (d *Device) Share(a Allocation) (handle IPCHandle, _ error) {
	err := d.call(cuIpcGetMemHandle, uintptr(unsafe.Pointer(&handle)), a.Address)
	return handle, err
}

// SyscallN cannot pass a struct by value.
var openHandle = sync.OnceValue(func() (open func(*uintptr, IPCHandle, uint32) result) {
	purego.RegisterFunc(&open, cuIpcOpenMemHandle.address)
	return open
})

// Map opens another process's handle. That process must not free the memory until
// Unmap has returned.
func (d *Device) Map(handle IPCHandle) (address uintptr, _ error) {
	if cuIpcOpenMemHandle.address == 0 {
		return 0, cuIpcOpenMemHandle.call()
	}
	err := d.within(func() error { return cuIpcOpenMemHandle.check(openHandle()(&address, handle, ipcLazyPeerAccess)) })
	return address, err
}

// Unmap takes what Map returned.
func (d *Device) Unmap(address uintptr) error { return d.call(cuIpcCloseMemHandle, address) }

// PrepareForRDMA makes the application's synchronous copies into the allocation
// complete before they return, which an adapter cannot wait for by itself. Memory
// from cuMemCreate refuses that, and works all the same.
func (d *Device) PrepareForRDMA(address uintptr) {
	on := uint32(1)
	_ = d.call(cuPointerSetAttribute, uintptr(unsafe.Pointer(&on)), attributeSyncMemops, address)
}

// DMABuf returns a descriptor, which the caller closes, of the pages that hold size
// bytes, and the offset of address in it.
func (d *Device) DMABuf(address uintptr, size int64) (fd int, offset int64, _ error) {
	page := uintptr(os.Getpagesize())
	start, end := address/page*page, (address+uintptr(size)+page-1)/page*page
	var descriptor int32
	err := d.call(cuMemGetHandleForAddressRange, uintptr(unsafe.Pointer(&descriptor)), start, end-start, handleTypeDMABuf, 0)
	return int(descriptor), int64(address - start), err
}
