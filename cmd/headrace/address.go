package main

import (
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
