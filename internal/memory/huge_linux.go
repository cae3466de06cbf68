package memory

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// MakeHuge backs part of a memfd or a file on tmpfs with huge pages, and keeps its
// bytes. Most systems give shared memory none unless told to collapse it. part
// must be whole huge pages; the file grows to hold it.
func MakeHuge(fd int, part Range) error {
	for end := part.Offset + HugePage; end <= part.Offset+part.Length; end += HugePage {
		// A collapse needs one small page to start from.
		if err := unix.Fallocate(fd, 0, end-1, 1); err != nil {
			return err
		}
	}
	bytes, unmap, err := MapAligned(fd, part, unix.PROT_READ)
	if err != nil {
		return err
	}
	defer unmap() //nolint:errcheck // it fails only on bad arguments
	return unix.Madvise(bytes, unix.MADV_COLLAPSE)
}

// MapAligned maps a file at the start of a huge page, which mmap alone does not.
func MapAligned(fd int, part Range, protection int) (bytes []byte, unmap func() error, err error) {
	reserved := uintptr(part.Length + HugePage)
	room, err := unix.MmapPtr(-1, 0, nil, reserved, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE|unix.MAP_NORESERVE)
	if err != nil {
		return nil, nil, err
	}
	unmap = func() error { return unix.MunmapPtr(room, reserved) }
	start := unsafe.Add(room, -uintptr(room)%HugePage)
	if _, err := unix.MmapPtr(fd, part.Offset, start, uintptr(part.Length), protection, unix.MAP_SHARED|unix.MAP_FIXED); err != nil {
		_ = unmap()
		return nil, nil, err
	}
	return unsafe.Slice((*byte)(start), part.Length), unmap, nil
}
