package rdma

import (
	"net/netip"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

// This file lends the transport's ports, routes and memory to a protocol that has
// a handshake of its own, as S3 over RDMA does.

// A Terminal is one address of a usable port. It is valid until its transport is closed.
type Terminal struct {
	terminal
	// Rank is the port's place among the usable ones.
	Rank int

	device   *device
	settings *settings
}

// Terminals looks at the ports afresh. Each port's best address comes before its
// others. The error is a *transport.Unavailable.
func (t *Transport) Terminals() (found []Terminal, _ error) {
	_, ports, unavailable := t.inventory()
	if unavailable != nil {
		return nil, unavailable
	}
	for rank, p := range ports {
		for _, a := range p.Addresses {
			found = append(found, Terminal{terminal{p.port, a}, rank, p.device, &t.settings})
		}
	}
	return found, nil
}

// A Peer is what a foreign handshake tells of the other end.
type Peer struct {
	GID netip.Addr // the zero value if packets go by LID alone
	LID uint16     // 0 on RoCE
	// MTU and ReadsServed are 0 if they are not known.
	MTU         int
	ReadsServed uint8
}

// Peer describes the terminal as another end would see it.
func (t Terminal) Peer() Peer { return Peer{t.GID, t.LID, t.MTU, t.ReadsServed} }

// Toward returns those of from that are likeliest to reach the peer, all equally so.
func Toward(from []Terminal, peer Peer) (best []Terminal) {
	var near []port
	var far port
	for _, t := range from {
		p := t.port
		p.Addresses = []address{t.address}
		near = append(near, p)
		if peer.LID != 0 && !peer.GID.IsValid() && t.Family == infiniBand && far.Addresses == nil {
			far.Addresses = p.Addresses // a LID alone means this subnet
		}
	}
	switch {
	case !peer.GID.IsValid():
	case peer.LID != 0:
		far.Addresses = []address{{Family: infiniBand, GID: peer.GID}}
	default: // a GID does not say which version of RoCE it speaks
		v2 := familyOf(verbs.GID{Addr: netip.AddrFrom16(peer.GID.As16()), Type: verbs.RoCEv2})
		far.Addresses = []address{{Family: v2, GID: peer.GID.Unmap()}, {Family: roceV1, GID: peer.GID.Unmap()}}
	}
	routes := candidates(near, []port{far})
	for _, c := range routes {
		if first := routes[0]; c.routed == first.routed && c.family == first.family && c.ports.Standby == first.ports.Standby {
			best = append(best, from[c.near.Port])
		}
	}
	return best
}

// Route returns the way to the peer, in which what is not known of it is this
// end's MTU and one READ at a time.
func (t Terminal) Route(peer Peer) verbs.Route {
	far := port{LID: peer.LID, NeedsGRH: peer.GID.IsValid(), MTU: t.MTU, ReadsServed: max(peer.ReadsServed, 1), ReadsIssued: t.ReadsServed}
	if peer.MTU != 0 {
		far.MTU = peer.MTU
	}
	return route(t.terminal, terminal{far, address{GID: peer.GID}})
}

// Adapter returns the open device, whose protection domain is the transport's own.
func (t Terminal) Adapter() *verbs.Device { return t.device.Device }

// Tuning returns the settings for a queue pair.
func (t Terminal) Tuning() verbs.Tuning { return t.settings.connection() }

// Register registers region until it is closed: for this end's own requests if
// access is 0, and otherwise for a peer's. GPU memory is refused unless GPUDirect
// has passed its self-test.
func (t Terminal) Register(region *memory.Region, access transport.Access) (*verbs.MR, error) {
	l := &lane{queue: queue{settings: t.settings}, device: t.device, near: t.terminal}
	if region.IsGPU() {
		l.pipe = transport.NewPipe(nil) // the self-test says nothing on it
	}
	if access == 0 {
		return l.local(region)
	}
	return l.offered(region, access)
}

// Staging is registered memory that no peer can reach. It is as large as a lane's
// window, and counts against the same budget.
type Staging struct{ *window }

// NewStaging returns memory for the terminal's adapter.
func (t Terminal) NewStaging() (Staging, error) {
	w, err := newWindowWith(t.device, verbs.LocalWrite)
	return Staging{w}, err
}

// Bytes returns the memory, whose length is a power of two.
func (s Staging) Bytes() []byte { return s.slots() }

// MR returns its registration.
func (s Staging) MR() *verbs.MR { return s.mr }
