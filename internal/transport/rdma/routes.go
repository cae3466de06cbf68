package rdma

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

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
	return fmt.Sprintf("%s:%d (%s)", printable(t.Device), t.Number, printable(t.GID.String()))
}

// A candidate is a pair of addresses that may reach each other.
type candidate struct {
	near, far choice
	name      string
	routed    bool // not known to be on one subnet
	family    family
}

// candidates lists the routes worth a probe, likeliest first: within a subnet,
// then by family, then between ports in the same place in each list, which is
// how the rails of a cluster are cabled.
func candidates(near, far []port) []candidate {
	var found []candidate
	for from, a := range terminals(near) {
		for to, b := range terminals(far) {
			subnet, err := a.GID.Prefix(a.Bits)
			routed := a.Bits == 0 || err != nil || !subnet.Contains(b.GID)
			// A LID means nothing in another InfiniBand subnet.
			if a.Family == b.Family && (a.Family != infiniBand || !routed) {
				found = append(found, candidate{from, to, routeName(a, b), routed, a.Family})
			}
		}
	}
	slices.SortStableFunc(found, func(a, b candidate) int {
		return cmp.Or(
			falseFirst(a.routed, b.routed),
			cmp.Compare(a.family, b.family),
			falseFirst(a.near.Port != a.far.Port, b.near.Port != b.far.Port))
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

// maxProven is well above the number of hosts in a cluster.
const maxProven = 1 << 16

// provenRoutes holds the names of the routes whose last probe crossed. Trying
// those first saves time, and keeps a peer's lanes on one device, to which its
// handles belong.
type provenRoutes struct {
	sync.Mutex
	names map[string]bool
}

func (p *provenRoutes) record(name string, works bool) {
	p.Lock()
	defer p.Unlock()
	if !works {
		delete(p.names, name)
		return
	}
	if p.names == nil || len(p.names) >= maxProven {
		p.names = make(map[string]bool)
	}
	p.names[name] = true
}

func (p *provenRoutes) moveToFront(routes []candidate) {
	p.Lock()
	defer p.Unlock()
	slices.SortStableFunc(routes, func(a, b candidate) int { return falseFirst(!p.names[a.name], !p.names[b.name]) })
}
