package gateway

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// unpace is for a listener on loopback, whose connections inherit its congestion
// control. There is no queue to protect there, and BBR's timers only slow it.
func unpace(_, _ string, socket syscall.RawConn) error {
	return socket.Control(func(fd uintptr) { _ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") })
}
