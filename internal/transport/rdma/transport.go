// Package rdma moves bytes over reliable connections of InfiniBand and RoCE.
//
// A lane is one queue pair. Its pipe carries the set-up and names the slots of
// the ring, but never a payload. docs/rdma.md describes the two modes.
package rdma

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

// Config chooses the hardware.
type Config struct {
	// Devices names the devices to use. Empty means all that are usable.
	Devices []string
}

// settings are the tunables of a lane.
type settings struct {
	verbs.Tuning
	depth         int           // requests under way
	requestBytes  int64         // longer spans are split
	chainBytes    int64         // progress is seen at least this often
	inFlightBytes int64         // covers a sleeping thread's wake-up at 400 Gb/s
	spin          time.Duration // how long to poll before sleeping

	// The likeliest route gets longer to answer its probe than the others.
	firstProbe, laterProbe, allProbes time.Duration
}

var defaults = settings{
	Tuning:        verbs.Tuning{TrafficClass: 96, HopLimit: 64, AckTimeout: 16, RetryCount: 7},
	depth:         256,
	requestBytes:  1 << 20,
	chainBytes:    4 << 20,
	inFlightBytes: 16 << 20,
	spin:          100 * time.Microsecond,
	firstProbe:    3 * time.Second,
	laterProbe:    time.Second,
	allProbes:     8 * time.Second,
}

// A Transport makes RDMA lanes.
type Transport struct {
	names    []string
	settings settings
	proven   provenRoutes

	devices struct {
		sync.Mutex
		byName map[string]*device
	}
}

// New returns a transport that loads libibverbs when it is first needed.
func New(config Config) *Transport {
	t := &Transport{names: slices.Clone(config.Devices), settings: defaults}
	t.devices.byName = make(map[string]*device)
	return t
}

// Check returns a *transport.Unavailable if this host has no usable port.
func (t *Transport) Check() error {
	if _, unavailable := t.usablePorts(); unavailable != nil {
		return unavailable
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

// Devices describes every port of this host. If there is none, the error is a
// *transport.Unavailable.
func Devices() ([]Device, error) {
	t := New(Config{})
	ports, unavailable := t.survey()
	if unavailable != nil {
		return nil, unavailable
	}
	described := make([]Device, len(ports))
	for i, p := range ports {
		described[i] = p.description
	}
	return described, t.Close()
}

func (t *Transport) usablePorts() ([]localPort, *transport.Unavailable) {
	ports, unavailable := t.survey()
	if unavailable != nil {
		return nil, unavailable
	}
	var usable []localPort
	var reasons []string
	absent := len(t.names) == 0
	for _, p := range ports {
		if err := p.description.Err; err != nil {
			reasons = append(reasons, fmt.Sprintf("%s: %v", p.description.Name, err))
			absent = absent && errors.Is(err, verbs.ErrNoRC)
		} else {
			usable = append(usable, p)
		}
	}
	if len(usable) == 0 {
		return nil, &transport.Unavailable{Reason: fmt.Errorf("no usable RDMA port: %s", strings.Join(reasons, "; ")), Absent: absent}
	}
	return usable, nil
}

// survey looks at the ports afresh, since links come and go.
func (t *Transport) survey() ([]localPort, *transport.Unavailable) {
	names, err := verbs.Names()
	if err != nil {
		absent := errors.Is(err, verbs.ErrNoLibrary) || errors.Is(err, verbs.ErrNoDevice)
		return nil, &transport.Unavailable{Reason: err, Absent: absent && len(t.names) == 0}
	}
	slices.Sort(names)
	for _, name := range t.names {
		if !slices.Contains(names, name) {
			return nil, &transport.Unavailable{Reason: fmt.Errorf("no RDMA device is named %q; choose from %s", name, strings.Join(names, ", "))}
		}
	}
	if len(t.names) > 0 {
		names = t.names
	}
	assigned, _ := net.InterfaceAddrs() // they only order the probes
	var ports []localPort
	for _, name := range names {
		found, err := t.portsOf(name, assigned)
		if err != nil {
			found = []localPort{{description: Device{Name: name, Err: err}}}
		}
		ports = append(ports, found...)
	}
	return ports, nil
}

func (t *Transport) portsOf(name string, assigned []net.Addr) ([]localPort, error) {
	t.devices.Lock()
	defer t.devices.Unlock()
	d := t.devices.byName[name]
	if d == nil {
		opened, err := verbs.Open(name)
		if err != nil {
			return nil, err
		}
		d = &device{Device: opened}
		t.devices.byName[name] = d
	}
	found, err := d.Ports()
	ports := make([]localPort, len(found))
	for i, p := range found {
		ports[i] = describePort(d, p, assigned)
	}
	return ports, err
}
