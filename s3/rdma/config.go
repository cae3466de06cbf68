package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/headrace/headrace"
	fabric "github.com/headrace/headrace/internal/transport/rdma"
)

// The defaults of a Config.
const (
	DefaultMaxSessions = 1024
	DefaultIdleTimeout = 5 * time.Minute
)

// Config sets up a Server or a Client. The zero value uses every usable port.
type Config struct {
	// Address, unless it is the zero value or unspecified, chooses the RoCE port
	// that has this IP address, or the InfiniBand port that has this GID.
	Address netip.Addr
	// Devices names the devices to use; all usable ones if it is empty.
	Devices []string
	// Tuning is headrace.DefaultRDMATuning if nil. Its Channels is the most
	// transfers under way at once; others wait for their turn.
	Tuning *headrace.RDMATuning
	// Timeout is how long a transfer may go without progress, or wait for its
	// turn; headrace.DefaultTimeout if 0.
	Timeout time.Duration
	// MaxSessions bounds a server's reliable connections. At the limit a new one
	// replaces the longest idle of the access key that has the most.
	MaxSessions int
	// IdleTimeout is how long a server keeps a session that is not used.
	IdleTimeout time.Duration
	// Logger is slog.Default if nil.
	Logger *slog.Logger
}

// adapters are the devices of a server or a client, each in a protection domain
// that nothing else shares.
type adapters struct {
	config    Config
	tuning    headrace.RDMATuning
	transport *fabric.Transport
}

func openAdapters(c Config) (a adapters, err error) {
	if c.Timeout < 0 || c.IdleTimeout < 0 || c.MaxSessions < 0 {
		return a, errors.New("S3 over RDMA: a timeout or the limit of sessions is negative")
	}
	c.Timeout, c.IdleTimeout = cmp.Or(c.Timeout, headrace.DefaultTimeout), cmp.Or(c.IdleTimeout, DefaultIdleTimeout)
	c.MaxSessions, c.Logger = cmp.Or(c.MaxSessions, DefaultMaxSessions), cmp.Or(c.Logger, slog.Default())
	a.config, a.tuning = c, *cmp.Or(c.Tuning, new(headrace.DefaultRDMATuning()))
	a.transport, err = fabric.New(fabric.Config{Devices: c.Devices, Tuning: fabric.Tuning(a.tuning), Timeout: c.Timeout, Logger: c.Logger})
	return a, err
}

// terminals looks at the ports afresh, and returns at least one or an error.
func (a *adapters) terminals() ([]fabric.Terminal, error) {
	all, err := a.transport.Terminals()
	address := a.config.Address.Unmap().WithZone("")
	if err != nil || !address.IsValid() || address.IsUnspecified() {
		return all, err
	}
	chosen := slices.DeleteFunc(slices.Clone(all), func(t fabric.Terminal) bool { return t.GID != address })
	if len(chosen) == 0 {
		return nil, fmt.Errorf("no usable RDMA port has the address %v; there are %v", address, all)
	}
	return chosen, nil
}

// probePatience is how long a route gets to carry its first packet.
func (a *adapters) probePatience() time.Duration { return a.config.Timeout / 10 }
