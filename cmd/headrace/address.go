package main

import (
	"context"
	"errors"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/headrace/headrace"
)

const redialInterval = 200 * time.Millisecond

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

// dial makes an engine and connects it, trying for as long as wait while the
// network says that nobody is there. The caller closes the engine.
func dial(ctx context.Context, config headrace.Config, address string, wait time.Duration) (*headrace.Engine, *headrace.Peer, error) {
	engine, err := headrace.New(config)
	if err != nil {
		return nil, nil, err
	}
	for end := time.Now().Add(wait); ; {
		peer, err := engine.Connect(ctx, address)
		if err == nil {
			return engine, peer, nil
		}
		if _, nobody := errors.AsType[net.Error](err); !nobody || ctx.Err() != nil || time.Now().After(end) {
			engine.Close()
			return nil, nil, err
		}
		select {
		case <-time.After(redialInterval):
		case <-ctx.Done():
		}
	}
}
