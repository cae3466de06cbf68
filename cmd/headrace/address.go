package main

import (
	"errors"
	"net"
	"strconv"
	"strings"

	"github.com/headrace/headrace"
)

// parseListen also takes a bare port.
func parseListen(text string) (string, error) {
	if _, err := strconv.Atoi(text); err == nil {
		text = ":" + text
	}
	return headrace.ParseAddress(text)
}

// parseMetrics has no default port, since the engine's is taken.
func parseMetrics(text string) (string, error) {
	address, err := parseListen(text)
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
