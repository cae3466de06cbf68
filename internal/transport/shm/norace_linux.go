//go:build !race

package shm

func (c *conn) noteRead() {}
