// Package rdma moves bytes over reliable connections of InfiniBand and RoCE.
package rdma

import (
	"errors"

	"github.com/headrace/headrace/internal/transport"
)

// Config chooses the hardware.
type Config struct {
	// Devices names the devices to use. Empty means all that are usable.
	Devices []string
}

// A Device describes one port of an RDMA device.
type Device struct {
	Name      string
	Port      int
	State     string // "active", "down", ...
	LinkLayer string // "InfiniBand" or "Ethernet"
	GID       string // the address that lanes prefer
	MTU       int
	Err       error // why the port cannot be used, or nil
}

// A Transport makes RDMA lanes.
type Transport struct{}

// New returns a transport that loads libibverbs when it is first needed.
func New(Config) *Transport { return &Transport{} }

// Check returns a *transport.Unavailable if this host has no usable port.
func (*Transport) Check() error {
	return &transport.Unavailable{Reason: errors.New("this build has no verbs binding"), Absent: true}
}

// Open implements transport.Transport.
func (t *Transport) Open(*transport.Pipe, transport.Role) (transport.Lane, error) {
	return nil, t.Check()
}

// Close implements transport.Transport.
func (*Transport) Close() error { return nil }

// Devices describes every port of this host. Its error is a *transport.Unavailable.
func Devices() ([]Device, error) { return nil, New(Config{}).Check() }
