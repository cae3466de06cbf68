//go:build !linux

package headrace_test

func denyProcessReadsIfAsked() {}

func canReadProcess(int) bool { return false }
