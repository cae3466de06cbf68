package verbs

import (
	"fmt"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

func openLibrary() (uintptr, error) {
	handle, err := purego.Dlopen("libibverbs.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return 0, fmt.Errorf("%w (%w); to use RDMA, install libibverbs1 and ibverbs-providers, or rdma-core", ErrNoLibrary, err)
	}
	return handle, nil
}

// mayLock asks the kernel whether size bytes could be locked. The process's
// capabilities would not tell: CAP_IPC_LOCK is void in a user namespace. An
// inaccessible mapping is checked like any other, but is given no pages.
func mayLock(size int) bool {
	mapping, err := unix.Mmap(-1, 0, size, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE|unix.MAP_LOCKED)
	return err == nil && unix.Munmap(mapping) == nil
}
