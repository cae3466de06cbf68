//go:build !linux

package verbs

import "fmt"

func openLibrary() (uintptr, error) {
	return 0, fmt.Errorf("%w: RDMA needs Linux", ErrNoLibrary)
}

func mayLock(int) bool { return false }
