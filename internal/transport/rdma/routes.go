package rdma

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

// A choice picks an address from a list of ports.
type choice struct {
	Port    int `json:"port"`
	Address int `json:"address"`
}

// A terminal is one end of a route.
type terminal struct {
	port
	address
}

func (c choice) in(ports []port) (terminal, bool) {
	if c.Port < 0 || c.Port >= len(ports) || c.Address < 0 || c.Address >= len(ports[c.Port].Addresses) {
		return terminal{}, false
	}
	return terminal{ports[c.Port], ports[c.Port].Addresses[c.Address]}, true
}

func (t terminal) String() string {
	return fmt.Sprintf("%s (%s)", t.name(), printable(t.GID.String()))
}

func portsOf(near, far terminal) transport.Route {
	return transport.Route{Local: near.name(), Remote: far.name(), Standby: near.Standby || far.Standby}
}

// A candidate is a pair of addresses that may reach each other.
type candidate struct {
	near, far choice
	ports     transport.Route
	name      string
	routed    bool // not known to be on one subnet
	family    family
	skew      int // how far apart the ports are in their lists
}

// candidates lists the routes worth a probe, likeliest first: within a subnet,
// then by family, then between ports that are not on standby, then between
// ports in the same place in each list, which is how rails are cabled.
func candidates(near, far []port) []candidate {
	var found []candidate
	shorter := min(len(near), len(far))
	for from, a := range terminals(near) {
		for to, b := range terminals(far) {
			subnet, err := a.GID.Prefix(a.Bits)
			routed := a.Bits == 0 || err != nil || !subnet.Contains(b.GID)
			// A LID means nothing in another InfiniBand subnet.
			if a.Family == b.Family && (a.Family != infiniBand || !routed) {
				skew := ((to.Port-from.Port)%shorter + shorter) % shorter
				found = append(found, candidate{from, to, portsOf(a, b), routeName(a, b), routed, a.Family, skew})
			}
		}
	}
	slices.SortStableFunc(found, func(a, b candidate) int {
		return cmp.Or(
			falseFirst(a.routed, b.routed),
			cmp.Compare(a.family, b.family),
			falseFirst(a.ports.Standby, b.ports.Standby),
			cmp.Compare(a.skew, b.skew))
	})
	return found
}

func terminals(ports []port) func(func(choice, terminal) bool) {
	return func(yield func(choice, terminal) bool) {
		for i, p := range ports {
			for j, a := range p.Addresses {
				if !yield(choice{i, j}, terminal{p, a}) {
					return
				}
			}
		}
	}
}

func falseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

func routeName(near, far terminal) string { return near.String() + " to " + far.String() }

// route gives the two ends of a connection settings that agree.
func route(near, far terminal) verbs.Route {
	return verbs.Route{
		Port:        near.Number,
		GIDIndex:    near.Index,
		Global:      near.Family != infiniBand || near.NeedsGRH || far.NeedsGRH,
		PeerGID:     far.GID,
		PeerLID:     far.LID,
		MTU:         min(near.MTU, far.MTU),
		ReadsIssued: min(near.ReadsIssued, far.ReadsServed),
		ReadsServed: min(near.ReadsServed, far.ReadsIssued),
	}
}
