//go:build !linux

package memory

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// Alloc returns zeroed, page-aligned memory off the Go heap.
func Alloc(size int64) (*Region, error) {
	if size == 0 {
		return Wrap(nil), nil
	}
	bytes, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return nil, fmt.Errorf("mmap: %w", err)
	}
	region := Wrap(bytes)
	region.free = func() error { return unix.Munmap(bytes) }
	return region, nil
}

// AllocHuge is Alloc on this system.
func AllocHuge(size int64) (*Region, error) { return Alloc(size) }

// MakeHuge does nothing on this system.
func MakeHuge(int, Range) error { return errors.ErrUnsupported }
