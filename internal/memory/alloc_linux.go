package memory

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// Alloc returns zeroed, page-aligned memory off the Go heap, which other
// processes can map. A memfd does not count against the size of /dev/shm.
func Alloc(size int64) (_ *Region, err error) {
	if size == 0 {
		return Wrap(nil), nil
	}
	fd, err := unix.MemfdCreate("headrace", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	defer func() {
		if err != nil {
			_ = unix.Close(fd)
		}
	}()
	if err := unix.Ftruncate(fd, size); err != nil {
		return nil, fmt.Errorf("size a memfd: %w", err)
	}
	// A file that cannot shrink cannot raise SIGBUS in those who map it.
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL); err != nil {
		return nil, fmt.Errorf("seal a memfd: %w", err)
	}
	bytes, err := unix.Mmap(fd, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map a memfd: %w", err)
	}
	_ = unix.Madvise(bytes, unix.MADV_HUGEPAGE) // only a hint
	free := func() error {
		// The hole gives the pages back even while a frozen peer maps them.
		_ = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, size)
		return errors.Join(unix.Munmap(bytes), unix.Close(fd))
	}
	return &Region{bytes: bytes, fd: fd, size: size, free: free}, nil
}
