//go:build !linux

package gateway

import "syscall"

func unpace(_, _ string, _ syscall.RawConn) error { return nil }
