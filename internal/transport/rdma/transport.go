// Package rdma moves bytes over reliable connections of InfiniBand and RoCE.
//
// A lane is one queue pair. Its pipe carries the set-up and names the slots of
// the ring, but never a payload. docs/rdma.md describes the two modes.
package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/headrace/headrace/internal/topology"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

// Config chooses the hardware and how it is driven.
type Config struct {
	// Devices names the devices to use. Empty means all that are usable.
	Devices []string
	Tuning  Tuning
	// Timeout is the engine's. The probes of a rail end well within it.
	Timeout time.Duration
	// Logger is told of settings that a device has not taken.
	Logger *slog.Logger
}

type settings struct {
	Tuning
	// The likeliest route gets longer to answer its probe than the others.
	firstProbe, laterProbe, allProbes time.Duration

	logger  *slog.Logger
	checked sync.Once
}

// A Transport makes RDMA lanes. It is a transport.Fabric.
type Transport struct {
	names    []string
	settings settings
	near     topology.Place
	host     host

	devices struct {
		sync.Mutex
		byName map[string]*device
	}
}

var _ transport.Fabric = (*Transport)(nil)

// A host is where a survey gets its facts.
type host struct {
	topology.Host
	// list returns the devices that libibverbs can open.
	list      func() ([]string, error)
	query     func(name string) (*device, []verbs.Port, error)
	addresses func() ([]net.Addr, error)
}

// New returns a transport that loads libibverbs when it is first needed. It fails
// only if the tuning is wrong, or is all that keeps the host from having a port.
func New(config Config) (*Transport, error) {
	t := new(Transport)
	return t, t.init(config, host{topology.Host{FS: os.DirFS("/sys")}, verbs.Names, t.query, net.InterfaceAddrs})
}

func (t *Transport) init(config Config, h host) (err error) {
	t.names, t.host, t.devices.byName = slices.Clone(config.Devices), h, map[string]*device{}
	t.settings = settings{
		Tuning: config.Tuning, logger: cmp.Or(config.Logger, slog.Default()),
		firstProbe: min(3*time.Second, config.Timeout/3), laterProbe: min(time.Second, config.Timeout/8), allProbes: min(8*time.Second, config.Timeout/2),
	}
	if err := config.Tuning.Check(); err != nil || config.Tuning == DefaultTuning {
		return err
	}
	if config.Tuning.Near != "" {
		if t.near, err = h.Find(config.Tuning.Near); err != nil {
			return fmt.Errorf("RDMA tuning: %w", err)
		}
	}
	if err := t.Check(); errors.Is(err, errTuning) {
		return errors.Join(err, t.Close())
	}
	return nil
}

// Close implements transport.Transport.
func (t *Transport) Close() error {
	t.devices.Lock()
	defer t.devices.Unlock()
	var err error
	for _, d := range t.devices.byName {
		err = errors.Join(err, d.Close())
	}
	clear(t.devices.byName)
	return err
}

// query opens a device on first use, and looks at its ports afresh.
func (t *Transport) query(name string) (*device, []verbs.Port, error) {
	t.devices.Lock()
	defer t.devices.Unlock()
	d := t.devices.byName[name]
	if d == nil {
		opened, err := verbs.Open(name)
		if err != nil {
			return nil, nil, err
		}
		d = &device{Device: opened}
		t.devices.byName[name] = d
	}
	ports, err := d.Ports()
	return d, ports, err
}
