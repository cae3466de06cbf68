package rdma

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

// Check implements transport.Fabric.
func (t *Transport) Check() error {
	if _, unavailable := t.survey(); unavailable != nil {
		return unavailable
	}
	return nil
}

// Devices describes the ports that the transport may use, usable or not.
func (t *Transport) Devices() (described []Device) {
	ports, _ := t.survey()
	for _, p := range ports {
		p.description.Standby = p.Standby
		described = append(described, p.description)
	}
	return described
}

// survey looks at the ports afresh, since links come and go. If none is usable,
// it also says why.
func (t *Transport) survey() ([]localPort, *transport.Unavailable) {
	openable, listErr := t.host.list()
	names := slices.Compact(slices.Sorted(slices.Values(slices.Concat(openable, t.host.Devices()))))
	if len(names) == 0 {
		return nil, &transport.Unavailable{Reason: listErr, Absent: isAbsence(listErr) && len(t.names) == 0}
	}
	for _, name := range t.names {
		if !slices.Contains(names, name) {
			return nil, &transport.Unavailable{Reason: fmt.Errorf("no RDMA device is named %q; choose from %s", name, strings.Join(names, ", "))}
		}
	}

	assigned, _ := t.host.addresses() // they only order the probes
	var ports []localPort
	for _, name := range names {
		var d *device
		var found []verbs.Port
		var err error
		switch {
		case len(t.names) > 0 && !slices.Contains(t.names, name):
		case t.host.LacksRC(name):
			err = verbs.ErrNoRC
		case !slices.Contains(openable, name):
			err = errHidden
			if listErr != nil && !errors.Is(listErr, verbs.ErrNoDevice) {
				err = listErr
			}
		default:
			d, found, err = t.host.query(name)
		}
		if err != nil {
			ports = append(ports, localPort{description: Device{Name: name, Err: err}})
		}
		for _, p := range found {
			ports = append(ports, describePort(d, p, assigned, t.settings.Tuning))
		}
	}
	t.markStandby(ports)
	return ports, t.whyNone(ports)
}

var errHidden = errors.New("the kernel has the device, but libibverbs does not find it; " +
	"load ib_uverbs, install ibverbs-providers, and give a container /dev/infiniband")

func isAbsence(err error) bool {
	return slices.ContainsFunc([]error{verbs.ErrNoLibrary, verbs.ErrNoDevice, verbs.ErrNoRC, errHidden}, func(kind error) bool { return errors.Is(err, kind) })
}

func (t *Transport) markStandby(ports []localPort) {
	if t.settings.Near == "" {
		return
	}
	var working []string
	for _, p := range usable(ports) {
		working = append(working, p.Device)
	}
	nearest := t.host.Nearest(t.near, working)
	for i := range ports {
		ports[i].Standby = !slices.Contains(nearest, ports[i].Device)
	}
}

func usable(ports []localPort) []localPort {
	return slices.DeleteFunc(slices.Clone(ports), func(p localPort) bool { return p.description.Err != nil })
}

// whyNone gives each reason once, with the devices that have it.
func (t *Transport) whyNone(ports []localPort) *transport.Unavailable {
	if len(usable(ports)) > 0 {
		return nil
	}
	unavailable := &transport.Unavailable{Reason: errors.New("no usable RDMA port"), Absent: len(t.names) == 0}
	separator := ":"
	for len(ports) > 0 {
		reason := ports[0].description.Err
		var names []string
		ports = slices.DeleteFunc(slices.Clone(ports), func(p localPort) bool {
			same := p.description.Err.Error() == reason.Error()
			if same {
				names = append(names, p.description.Name)
			}
			return same
		})
		unavailable.Reason = fmt.Errorf("%w%s %s: %w", unavailable.Reason, separator, strings.Join(names, ", "), reason)
		unavailable.Absent, separator = unavailable.Absent && isAbsence(reason), ";"
	}
	return unavailable
}
