// Package verbs calls libibverbs without cgo. The library is loaded on first
// use, so a program that imports this package also runs where it is missing.
package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
)

// ErrNoLibrary and ErrNoDevice mean that this host has no RDMA.
var (
	ErrNoLibrary = errors.New("libibverbs is not available")
	ErrNoDevice  = errors.New("no RDMA device")
)

// lib holds the functions' addresses, once load has succeeded.
var lib struct {
	errnoLocation                           uintptr
	getDeviceList, freeDeviceList           uintptr
	openDevice, closeDevice                 uintptr
	queryDevice, queryPort, queryGIDTable   uintptr
	allocPD, deallocPD, regMR, deregMR      uintptr
	regDMABuf                               uintptr // 0 if the library is too old
	createChannel, destroyChannel           uintptr
	createCQ, destroyCQ, getEvent, ackEvent uintptr
	createQP, modifyQP, queryQP, destroyQP  uintptr
}

var load = sync.OnceValue(func() error {
	handle, err := openLibrary()
	if err != nil {
		return err
	}
	for _, symbol := range []struct {
		name    string
		address *uintptr
	}{
		{"__errno_location", &lib.errnoLocation},
		{"ibv_get_device_list", &lib.getDeviceList},
		{"ibv_free_device_list", &lib.freeDeviceList},
		{"ibv_open_device", &lib.openDevice},
		{"ibv_close_device", &lib.closeDevice},
		{"ibv_query_device", &lib.queryDevice},
		{"ibv_query_port", &lib.queryPort},
		{"_ibv_query_gid_table", &lib.queryGIDTable},
		{"ibv_alloc_pd", &lib.allocPD},
		{"ibv_dealloc_pd", &lib.deallocPD},
		{"ibv_reg_mr_iova2", &lib.regMR},
		{"ibv_dereg_mr", &lib.deregMR},
		{"ibv_create_comp_channel", &lib.createChannel},
		{"ibv_destroy_comp_channel", &lib.destroyChannel},
		{"ibv_create_cq", &lib.createCQ},
		{"ibv_destroy_cq", &lib.destroyCQ},
		{"ibv_get_cq_event", &lib.getEvent},
		{"ibv_ack_cq_events", &lib.ackEvent},
		{"ibv_create_qp", &lib.createQP},
		{"ibv_modify_qp", &lib.modifyQP},
		{"ibv_query_qp", &lib.queryQP},
		{"ibv_destroy_qp", &lib.destroyQP},
	} {
		if *symbol.address, err = purego.Dlsym(handle, symbol.name); err != nil {
			return fmt.Errorf("libibverbs lacks %s; install rdma-core 32 or later", symbol.name)
		}
	}
	lib.regDMABuf, _ = purego.Dlsym(handle, "ibv_reg_dmabuf_mr")
	return nil
})

// create calls a function that returns an object, or NULL with errno set.
//
//go:uintptrescapes
func create[T any](name string, function uintptr, args ...uintptr) (*T, error) {
	// errno belongs to the thread, and purego does not return it on Linux.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	location, _, _ := purego.SyscallN(lib.errnoLocation)
	errno := foreign[int32](location)
	*errno = 0
	object, _, _ := purego.SyscallN(function, args...)
	if object == 0 {
		return nil, fmt.Errorf("%s: %w", name, syscall.Errno(*errno))
	}
	return foreign[T](object), nil
}

// call calls a function that returns 0 or an errno.
//
//go:uintptrescapes
func call(name string, function uintptr, args ...uintptr) error {
	result, _, _ := purego.SyscallN(function, args...)
	return check(name, result)
}

// Some providers negate the errno.
func check(name string, result uintptr) error {
	if code := int32(result); code != 0 {
		return fmt.Errorf("%s: %w", name, syscall.Errno(max(code, -code)))
	}
	return nil
}

// foreign makes a pointer of an address outside the Go heap.
func foreign[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// addressOf is for memory that belongs to C or is pinned.
func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
