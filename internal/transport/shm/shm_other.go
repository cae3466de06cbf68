//go:build !linux

package shm

import (
	"context"
	"errors"
	"log/slog"
	"net"

	"github.com/headrace/headrace/internal/transport"
)

var errNotLinux = &transport.Unavailable{Reason: errors.New("shared memory needs Linux"), Absent: true}

// Transport is never available on this system.
type Transport struct{}

// Open implements transport.Transport.
func (*Transport) Open(*transport.Pipe, transport.Role) (transport.Lane, error) {
	return nil, errNotLinux
}

// Close implements transport.Transport.
func (*Transport) Close() error { return nil }

// Listen always fails.
func Listen() (net.Listener, error) { return nil, errNotLinux }

// Dial always fails.
func Dial(context.Context, string) (net.Conn, error) { return nil, errNotLinux }

// New returns a transport that is unavailable.
func New(*slog.Logger) *Transport { return new(Transport) }
