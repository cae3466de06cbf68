//go:build !linux

package dispatch

func preferHugePages([]byte) {}
