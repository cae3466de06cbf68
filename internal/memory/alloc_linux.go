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
	bytes, unmap, err := MapAligned(fd, Range{Length: size}, unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return nil, fmt.Errorf("map a memfd: %w", err)
	}
	free := func() error {
		// The hole gives the pages back even while a frozen peer maps them.
		_ = unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, size)
		return errors.Join(unmap(), unix.Close(fd))
	}
	return &Region{bytes: bytes, fd: fd, size: size, free: free}, nil
}

const collapseStep = 32 * HugePage

// AllocHuge is Alloc with the memory in place, and in huge pages as far as the
// kernel can make them. That costs less than faulting in small ones, and sockets
// and adapters then handle a page where they would handle 512.
func AllocHuge(size int64) (*Region, error) {
	var host unix.Sysinfo_t
	if err := unix.Sysinfo(&host); err == nil && uint64(size)/uint64(host.Unit) > host.Totalram {
		return nil, fmt.Errorf("%w: the machine has %d", unix.ENOMEM, host.Totalram*uint64(host.Unit))
	}
	region, err := Alloc(size)
	if err != nil {
		return nil, err
	}
	_ = unix.Madvise(region.bytes, unix.MADV_HUGEPAGE)
	for at, end := int64(0), size/HugePage*HugePage; at < end && err == nil; at += collapseStep {
		err = MakeHuge(region.fd, Range{at, min(collapseStep, end-at)})
	}
	return region, nil
}
