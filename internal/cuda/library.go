// Package cuda calls the CUDA driver without cgo. The library is loaded on first
// use, so a program that imports this package also runs where it is missing.
//
// Devices, and the streams and pinned memory that they keep for reuse, last as
// long as the process.
package cuda

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// ErrAbsent means that this process has no GPU.
var ErrAbsent = errors.New("there is no CUDA GPU")

// A function is one of the driver's. The header gives many a suffix by macro, and
// the plain names are then old versions.
type function struct {
	name    string
	address uintptr // 0 if this driver lacks it
}

var functions []*function

func declare(name string) *function {
	functions = append(functions, &function{name: name})
	return functions[len(functions)-1]
}

var (
	cuInit           = declare("cuInit")
	cuGetErrorString = declare("cuGetErrorString")
)

var load = sync.OnceValue(func() error {
	library, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	if err != nil {
		return fmt.Errorf("%w: NVIDIA's driver is not installed, or not given to this container (%w)", ErrAbsent, err)
	}
	for _, f := range functions {
		f.address, _ = purego.Dlsym(library, f.name) // call reports one that is missing
	}
	if err = cuInit.call(0); errors.Is(err, noDevice) || errors.Is(err, stubLibrary) {
		return fmt.Errorf("%w: %w; check CUDA_VISIBLE_DEVICES", ErrAbsent, err)
	}
	return err
})

// A result is a CUresult other than success.
type result uint32

const (
	outOfMemory  result = 2
	stubLibrary  result = 34
	noDevice     result = 100
	notReady     result = 600
	notSupported result = 801
)

func (r result) Error() string {
	var text *byte
	if purego.SyscallN(cuGetErrorString.address, uintptr(r), uintptr(unsafe.Pointer(&text))); text == nil {
		return fmt.Sprintf("CUDA error %d", uint32(r))
	}
	return unix.BytePtrToString(text)
}

func (r result) Is(target error) bool { return r == outOfMemory && target == unix.ENOMEM }

//go:uintptrescapes
func (f *function) call(args ...uintptr) error {
	if f.address == 0 {
		return fmt.Errorf("%s: %w; the driver is too old", f.name, notSupported)
	}
	code, _, _ := purego.SyscallN(f.address, args...)
	return f.check(result(code))
}

func (f *function) check(code result) error {
	if code != 0 {
		return fmt.Errorf("%s: %w", f.name, code)
	}
	return nil
}

// AddressOf is for memory that the Go runtime does not move, which b must start with.
func AddressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(&b[0])) }
