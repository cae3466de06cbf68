//go:build race

package shm

import "syscall"

// noteRead tells the race detector that what the peer has said came after this
// process's earlier output. read does so and recvmsg does not, and without it a
// program that hands a buffer to a peer's write would be reported.
func (c *conn) noteRead() {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _, _ = syscall.Read(int(fd), nil) })
	}
}
