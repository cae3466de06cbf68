package group

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// proxyOf returns the process that made the socket with that descriptor, which a script
// between the launcher and this process does not hide. Failing that, it is the parent.
func proxyOf(descriptor string) int {
	if fd, err := strconv.Atoi(descriptor); err == nil {
		if maker, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil && maker.Pid != 0 {
			return int(maker.Pid)
		}
	}
	return os.Getppid()
}
