package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/headrace/headrace/internal/verbs"
)

// maxAddresses of each port are offered to a peer, which keeps the offer of a
// host with many ports within one message.
const maxAddresses = 8

// A Device describes one port of an RDMA device. If the device cannot be
// opened, only Name and Err are set.
type Device struct {
	Name      string
	Port      int
	State     string // "active", "down", ...
	LinkLayer string // "InfiniBand" or "Ethernet"
	GID       string // the address that lanes prefer
	MTU       int
	Standby   bool  // other devices are nearer to Tuning.Near
	Err       error // why the port cannot be used, or nil
}

// A port is what two ends tell each other about each usable link.
type port struct {
	Device      string    `json:"device"`
	Number      uint8     `json:"number"`
	LID         uint16    `json:"lid,omitempty"`
	NeedsGRH    bool      `json:"needs_grh,omitempty"`
	MTU         int       `json:"mtu"`
	MaxMessage  int64     `json:"max_message"`
	ReadsIssued uint8     `json:"reads_issued"`
	ReadsServed uint8     `json:"reads_served"`
	Addresses   []address `json:"addresses"` // best first
	Standby     bool      `json:"standby,omitempty"`
}

func (p port) name() string { return fmt.Sprintf("%s:%d", printable(p.Device), p.Number) }

type localPort struct {
	port
	device      *device
	description Device
}

// An address is a GID. Only two of the same family can talk.
type address struct {
	Family family     `json:"family"`
	GID    netip.Addr `json:"gid"`
	Index  uint8      `json:"index"`
	Bits   int        `json:"bits"` // of the subnet; 0 if unknown
}

type family uint8

// The families, best first.
const (
	infiniBand family = iota
	ipv4
	ipv6
	linkLocal
	linkLocalIPv4
	roceV1
)

func familyOf(gid verbs.GID) family {
	switch {
	case gid.Type == verbs.InfiniBand:
		return infiniBand
	case gid.Type == verbs.RoCEv1:
		return roceV1
	case gid.Addr.Is4In6() && gid.Addr.IsLinkLocalUnicast():
		return linkLocalIPv4
	case gid.Addr.Is4In6():
		return ipv4
	case gid.Addr.IsLinkLocalUnicast():
		return linkLocal
	}
	return ipv6
}

func describePort(d *device, p verbs.Port, assigned []net.Addr, tuning Tuning) localPort {
	gids := slices.DeleteFunc(slices.Clone(p.GIDs), func(g verbs.GID) bool { return tuning.GIDIndex >= 0 && int(g.Index) != tuning.GIDIndex })
	slices.SortStableFunc(gids, func(a, b verbs.GID) int { return cmp.Compare(familyOf(a), familyOf(b)) })
	var addresses []address
	for _, gid := range gids[:min(len(gids), maxAddresses)] {
		a := address{Family: familyOf(gid), GID: gid.Addr.Unmap(), Index: gid.Index}
		switch a.Family {
		case infiniBand:
			a.Bits = 64
		case ipv4, ipv6:
			a.Bits = subnetBits(assigned, a.GID)
		case linkLocal, linkLocalIPv4, roceV1: // such addresses look alike on separate networks
		}
		addresses = append(addresses, a)
	}

	description := Device{Name: d.Name, Port: int(p.Number), State: p.State.String(), LinkLayer: "InfiniBand", MTU: p.MTU}
	if p.Ethernet {
		description.LinkLayer = "Ethernet"
	}
	if len(addresses) > 0 {
		description.GID = addresses[0].GID.String()
	}
	switch {
	case p.State == verbs.PortInit && !p.Ethernet:
		description.Err = fmt.Errorf("port %d is %s; start a subnet manager, such as opensm", p.Number, p.State)
	case p.State != verbs.PortActive:
		description.Err = fmt.Errorf("port %d is %s; check its cable, and that its network interface is up", p.Number, p.State)
	case len(addresses) == 0 && len(p.GIDs) > 0:
		description.Err = fmt.Errorf("%w port %d, which has no GID with index %d, only %v", errTuning, p.Number, tuning.GIDIndex, p.GIDs)
	case len(addresses) == 0:
		description.Err = fmt.Errorf("port %d has no GID; give its network interface an IP address", p.Number)
	case d.ReadsIssued == 0 || d.ReadsServed == 0:
		description.Err = errors.New("the device cannot do RDMA READs")
	default:
		description.Err = tuning.fits(d.Device, p)
	}
	return localPort{device: d, description: description, port: port{
		Device: d.Name, Number: p.Number, LID: p.LID, NeedsGRH: p.NeedsGRH, MTU: p.MTU, MaxMessage: p.MaxMessage,
		ReadsIssued: cmp.Or(uint8(tuning.OutstandingReads), d.ReadsIssued), ReadsServed: d.ReadsServed, Addresses: addresses,
	}}
}

// subnetBits returns the length of the subnet in which the host has addr, or 0.
func subnetBits(assigned []net.Addr, addr netip.Addr) int {
	for _, a := range assigned {
		if subnet, ok := a.(*net.IPNet); ok && subnet.IP.Equal(addr.AsSlice()) {
			bits, _ := subnet.Mask.Size()
			return bits
		}
	}
	return 0
}
