//go:build !linux

package group

import "os"

func proxyOf(string) int { return os.Getppid() }
