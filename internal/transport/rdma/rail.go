package rdma

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/headrace/headrace/internal/transport"
)

// maxPorts of a host are used.
const maxPorts = 32

// An inventory is what one end tells the other of its ports.
type inventory struct {
	Ports []port `json:"ports,omitempty"`
	// Down has the reason for each port that is of no use now, and may be mended.
	Down   map[string]string `json:"down,omitempty"`
	Error  string            `json:"error,omitempty"`
	Absent bool              `json:"absent,omitempty"`
}

// inventory also returns the usable ports, in the same order.
func (t *Transport) inventory() (mine inventory, _ []localPort, _ *transport.Unavailable) {
	ports, unavailable := t.survey()
	if unavailable != nil {
		return inventory{Error: unavailable.Error(), Absent: unavailable.Absent}, nil, unavailable
	}
	working := usable(ports)
	working = working[:min(len(working), maxPorts)]
	for _, p := range working {
		mine.Ports = append(mine.Ports, p.port)
	}
	mine.Down = map[string]string{}
	for _, p := range ports {
		if p.description.Err != nil && p.device != nil && len(mine.Down) < maxPorts {
			mine.Down[p.name()] = p.description.Err.Error()
		}
	}
	return mine, working, nil
}

// check is for a peer's inventory.
func (i inventory) check() error {
	switch {
	case i.Error != "":
		return &transport.Unavailable{Reason: peerError(i.Error), Absent: i.Absent}
	case len(i.Ports) > maxPorts || len(i.Down) > maxPorts || slices.ContainsFunc(i.Ports, func(p port) bool { return len(p.Addresses) > maxAddresses }):
		return fmt.Errorf("the peer offered more than the limit of %d RDMA ports, or of %d addresses for one", maxPorts, maxAddresses)
	}
	return nil
}

func (i inventory) names() (names []string) {
	for _, p := range i.Ports {
		names = append(names, p.name())
	}
	for _, name := range slices.Sorted(maps.Keys(i.Down)) {
		names = append(names, printable(name))
	}
	return names
}

func (i inventory) preferred() (count int) {
	for _, p := range i.Ports {
		if !p.Standby {
			count++
		}
	}
	return count
}

// Describe implements transport.Fabric.
func (t *Transport) Describe() json.RawMessage {
	mine, _, _ := t.inventory()
	description, _ := json.Marshal(mine) // it has no value that could fail
	return description
}

// Plan implements transport.Fabric. Each port of the end that has more anchors a
// rail, so that every port of both ends has work.
func (t *Transport) Plan(peer json.RawMessage) (rails []transport.Rail, _ error) {
	mine, _, unavailable := t.inventory()
	if unavailable != nil {
		return nil, unavailable
	}
	var theirs inventory
	if err := json.Unmarshal(peer, &theirs); err != nil {
		return nil, fmt.Errorf("the peer's RDMA ports: %w", err)
	}
	if err := theirs.check(); err != nil {
		return nil, err
	}
	if len(candidates(mine.Ports, theirs.Ports)) == 0 {
		return nil, &transport.Unavailable{Absent: len(mine.Down)+len(theirs.Down) == 0, Reason: errNothingInCommon}
	}
	if cmp.Or(theirs.preferred()-mine.preferred(), len(theirs.names())-len(mine.names())) > 0 {
		for _, name := range theirs.names() {
			rails = append(rails, &rail{transport: t, anchor: transport.Route{Remote: name}})
		}
		return rails, nil
	}
	for _, name := range mine.names() {
		rails = append(rails, &rail{transport: t, anchor: transport.Route{Local: name}})
	}
	return rails, nil
}

var errNothingInCommon = errors.New("the two hosts' active RDMA ports have no link layer, InfiniBand subnet or address family in common")

// A rail keeps to the first pair of ports that a probe crosses. So a failure is
// found with one probe, and a port that has been mended gets its work back.
type rail struct {
	transport *Transport
	anchor    transport.Route
	proven    atomic.Pointer[candidate]
}

func (r *rail) Anchor() transport.Route { return r.anchor }

func (r *rail) Open(pipe *transport.Pipe) (transport.Lane, error) {
	return r.transport.open(pipe, r)
}

// routes returns those that the rail may take, likeliest first.
func (r *rail) routes(mine, theirs inventory) ([]candidate, error) {
	ports, proven := r.anchor, r.proven.Load()
	if proven != nil {
		ports = proven.ports
	}
	routes := slices.DeleteFunc(candidates(mine.Ports, theirs.Ports), func(c candidate) bool {
		return ports.Local != "" && ports.Local != c.ports.Local || ports.Remote != "" && ports.Remote != c.ports.Remote
	})
	if same := slices.IndexFunc(routes, func(c candidate) bool { return proven != nil && c.name == proven.name }); same >= 0 {
		return routes[same : same+1], nil
	}
	switch {
	case len(routes) > 0:
		return routes, nil
	case mine.Down[ports.Local] != "":
		return nil, fmt.Errorf("%s is down here: %s", ports.Local, mine.Down[ports.Local])
	case theirs.Down[ports.Remote] != "":
		return nil, fmt.Errorf("%s is down at the peer: %s", ports.Remote, printable(theirs.Down[ports.Remote]))
	}
	return nil, errNothingInCommon
}
