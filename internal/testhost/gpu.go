package testhost

import (
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/headrace/headrace/internal/cuda"
)

// NeedGPU is Need for a GPU, or the double that scripts/cuda-double builds.
func NeedGPU(t testing.TB) {
	t.Helper()
	_, err := cuda.List()
	Need(t, err == nil, "a GPU, or LD_LIBRARY_PATH=$(scripts/cuda-double)")
}

// The functions below are an application's own use of the first GPU. They share
// no code with the engine's, so that a mistake there cannot cancel itself out.

var driver = sync.OnceValues(func() (library, context uintptr) {
	library, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	if err != nil {
		panic(err)
	}
	invoke(library, "cuInit", 0)
	invoke(library, "cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&context)), 0)
	return library, context
})

func symbol(library uintptr, name string) uintptr {
	address, err := purego.Dlsym(library, name)
	if err != nil {
		panic(err)
	}
	return address
}

//go:uintptrescapes
func invoke(library uintptr, name string, args ...uintptr) {
	if code, _, _ := purego.SyscallN(symbol(library, name), args...); uint32(code) != 0 {
		panic(fmt.Sprintf("%s: CUDA error %d", name, uint32(code)))
	}
}

//go:uintptrescapes
func onGPU(name string, args ...uintptr) {
	library, context := driver()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	invoke(library, "cuCtxPushCurrent_v2", context)
	invoke(library, name, args...)
	invoke(library, "cuCtxPopCurrent_v2", uintptr(unsafe.Pointer(&context)))
}

// GPUAlloc allocates memory, which has no IPC handle if it is pooled.
func GPUAlloc(size int64, pooled bool) (address uintptr) {
	if pooled {
		onGPU("cuMemAllocAsync", uintptr(unsafe.Pointer(&address)), uintptr(size), 0)
		onGPU("cuStreamSynchronize", 0)
	} else {
		onGPU("cuMemAlloc_v2", uintptr(unsafe.Pointer(&address)), uintptr(size))
	}
	return address
}

// GPUFree takes what GPUAlloc returned.
func GPUFree(address uintptr) { onGPU("cuMemFree_v2", address) }

// GPUPut copies b, which is not empty, to the GPU.
func GPUPut(address uintptr, b []byte) {
	onGPU("cuMemcpyHtoD_v2", address, uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)))
	onGPU("cuStreamSynchronize", 0) // the copy may return once b is staged
}

// GPUGet fills b, which is not empty, from the GPU.
func GPUGet(address uintptr, b []byte) {
	onGPU("cuMemcpyDtoH_v2", uintptr(unsafe.Pointer(&b[0])), address, uintptr(len(b)))
}

// GPUFillLater returns a new stream, whose work sets the memory to value after a delay.
func GPUFillLater(address uintptr, size int64, value byte, delay time.Duration) (stream uintptr) {
	const nonBlocking = 1
	onGPU("cuStreamCreate", uintptr(unsafe.Pointer(&stream)), nonBlocking)
	onGPU("cuLaunchHostFunc", stream, symbol(purego.RTLD_DEFAULT, "usleep"), uintptr(delay.Microseconds()))
	onGPU("cuMemsetD8Async", address, uintptr(value), uintptr(size), stream)
	return stream
}
