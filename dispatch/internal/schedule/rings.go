package schedule

import (
	"cmp"
	"slices"
)

const (
	// rings is how many rings run through the members. In each, a member fetches from
	// the one before it. The first is in the order of addresses, which keeps it within
	// hosts and racks. The others are in random orders: they are the shortcuts that
	// make the delay grow with the logarithm of the fleet, and the ways round a slow member.
	rings = 4
	// MaxUpstreams is the most members that one is assigned.
	MaxUpstreams = rings
	// maxRefusals is how many members one may find useless before it is offered no others.
	maxRefusals = 32
)

func (t *Tracker) enterRings(m *Member) {
	for i := range t.rings {
		m.places[i] = t.random.Uint64()
		at, _ := slices.BinarySearchFunc(t.rings[i], m, func(a, b *Member) int {
			if i == 0 && a.Address != b.Address {
				return cmp.Compare(a.Address, b.Address)
			}
			return cmp.Compare(a.places[i], b.places[i])
		})
		t.rings[i] = slices.Insert(t.rings[i], at, m)
	}
}

// reassign tells those members whose upstreams have changed, which a join or a leave does for a few.
func (t *Tracker) reassign() {
	type choice struct {
		upstreams [rings]*Member
		count     int
	}
	choices := make(map[*Member]choice, len(t.members))
	for _, ring := range t.rings {
		relays := slices.DeleteFunc(slices.Clone(ring), func(m *Member) bool { return m.Address == "" })
		passed := 0
		for _, m := range ring {
			c := choices[m]
			for back := 1; back <= len(relays); back++ {
				other := relays[(passed-back+len(relays))%len(relays)]
				if other == m || slices.Contains(c.upstreams[:], other) || slices.Contains(m.refused, other) {
					continue
				}
				if len(m.refused) < maxRefusals || slices.Contains(m.upstreams, other) {
					c.upstreams[c.count], c.count = other, c.count+1
				}
				break
			}
			if choices[m] = c; m.Address != "" {
				passed++
			}
		}
	}
	for _, m := range t.rings[0] {
		if c := choices[m]; !slices.Equal(c.upstreams[:c.count], m.upstreams) {
			m.upstreams = slices.Clone(c.upstreams[:c.count])
			m.Assign(m.upstreams)
		}
	}
}
