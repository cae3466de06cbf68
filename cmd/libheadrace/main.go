// Command libheadrace is the C ABI, which headrace.h declares and the Python
// package uses. Build it with -buildmode=c-shared.
package main

// #include <stdlib.h>
// #include "const.h"
import "C"

import (
	"math"
	"time"
	"unsafe"
)

func main() {}

//export headrace_free
func headrace_free(pointer unsafe.Pointer) { C.free(pointer) }

// duration makes a time that is too long to count the longest there is.
func duration(seconds C.double) time.Duration {
	if nanoseconds := float64(seconds) * float64(time.Second); nanoseconds < math.MaxInt64 {
		return time.Duration(nanoseconds)
	}
	return math.MaxInt64
}

// borrow returns an array of the caller's as a slice.
func borrow[T any](first unsafe.Pointer, count C.int64_t) ([]T, error) {
	if count < 0 || count > 0 && first == nil {
		return nil, invalidf("an array of %d at %p", count, first)
	}
	return unsafe.Slice((*T)(first), count), nil
}

// store writes memory of the caller's, which may hold anything, without the
// write barrier that would take its old contents for pointers.
func store[T any](out *T, value T) {
	size := unsafe.Sizeof(value)
	copy(unsafe.Slice((*byte)(unsafe.Pointer(out)), size), unsafe.Slice((*byte)(unsafe.Pointer(&value)), size))
}
