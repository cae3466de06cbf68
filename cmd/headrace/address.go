package main

import (
	"errors"
	"net"
	"strings"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/setting"
)

// parseMetrics has no default port, since the engine's is taken.
func parseMetrics(text string) (string, error) {
	address, err := setting.Listen(text)
	if _, port, _ := net.SplitHostPort(address); err == nil && !strings.HasSuffix(":"+text, ":"+port) {
		err = errors.New("give a port, as in :9400 or 127.0.0.1:9400")
	}
	return address, err
}

// parseAdvertise leaves a missing port for the engine, which knows the real one.
func parseAdvertise(text string) (string, error) {
	_, err := headrace.ParseAddress(text)
	return text, err
}

// optionalAddress returns the address that args hold, or "" if they are empty.
func optionalAddress(args []string) (string, error) {
	if len(args) == 0 {
		return "", nil
	}
	address, err := headrace.ParseAddress(strings.TrimPrefix(args[0], "headrace://"))
	if err != nil {
		return "", usageError{err}
	}
	return address, nil
}
