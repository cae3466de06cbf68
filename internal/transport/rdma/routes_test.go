package rdma

import (
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/headrace/headrace/internal/verbs"
)

type gid struct {
	kind verbs.GIDType
	text string
}

func v1(text string) gid { return gid{verbs.RoCEv1, text} }
func v2(text string) gid { return gid{verbs.RoCEv2, text} }
func ib(text string) gid { return gid{verbs.InfiniBand, text} }

// described is a port whose subnets are /24 or /64.
func described(p verbs.Port, gids ...gid) localPort {
	var assigned []net.Addr
	for i, g := range gids {
		addr := netip.MustParseAddr(g.text)
		p.GIDs = append(p.GIDs, verbs.GID{Addr: netip.AddrFrom16(addr.As16()), Index: uint8(i), Type: g.kind})
		assigned = append(assigned, &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(min(addr.BitLen()-8, 64), addr.BitLen())})
	}
	return describePort(&device{Device: &verbs.Device{Name: "nic", ReadsIssued: 16, ReadsServed: 16}}, p, assigned, DefaultTuning)
}

func active(gids ...gid) port { return described(verbs.Port{State: verbs.PortActive}, gids...).port }

func TestCandidates(t *testing.T) {
	for name, c := range map[string]struct {
		near, far []port
		want      []string
	}{
		"IPv4, IPv6, link-local, then RoCEv1": {
			[]port{active(v1("fe80::a"), v2("fe80::1"), v2("fd00::1"), v2("10.0.0.1"))},
			[]port{active(v1("fe80::b"), v2("fe80::2"), v2("fd00::2"), v2("10.0.0.2"))},
			[]string{"10.0.0.1 10.0.0.2", "fd00::1 fd00::2", "fe80::1 fe80::2", "fe80::a fe80::b"},
		},
		"a shared subnet first": {
			[]port{active(v2("10.0.0.1")), active(v2("10.0.1.1"))},
			[]port{active(v2("10.0.1.2"))},
			[]string{"10.0.1.1 10.0.1.2", "10.0.0.1 10.0.1.2"},
		},
		"routed rails pair up in order": {
			[]port{active(v2("10.0.0.1")), active(v2("10.1.0.1"))},
			[]port{active(v2("10.0.9.1")), active(v2("10.1.9.1"))},
			[]string{"10.0.0.1 10.0.9.1", "10.1.0.1 10.1.9.1", "10.0.0.1 10.1.9.1", "10.1.0.1 10.0.9.1"},
		},
		"one end has only IPv6": {
			[]port{active(v2("10.0.0.1"), v2("fd00::1"))}, []port{active(v2("fd00:1::2"))},
			[]string{"fd00::1 fd00:1::2"},
		},
		"InfiniBand before RoCE, and within its subnet": {
			[]port{active(v2("10.0.0.1")), active(ib("fe80::1"))},
			[]port{active(v2("10.0.0.2")), active(ib("fec0::2")), active(ib("fe80::3"))},
			[]string{"fe80::1 fe80::3", "10.0.0.1 10.0.0.2"},
		},
		"InfiniBand does not reach RoCE": {[]port{active(ib("fe80::1"))}, []port{active(v1("fe80::2"), v2("fe80::2"))}, nil},
	} {
		var got []string
		for _, found := range candidates(c.near, c.far) {
			near, _ := found.near.in(c.near)
			far, _ := found.far.in(c.far)
			got = append(got, near.GID.String()+" "+far.GID.String())
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestRoute(t *testing.T) {
	near := terminal{port{Number: 2, LID: 5, MTU: 4096, ReadsIssued: 16, ReadsServed: 128}, address{Family: infiniBand, Index: 3}}
	far := terminal{port{Number: 1, LID: 9, MTU: 1024, ReadsIssued: 32, ReadsServed: 8}, address{Family: infiniBand, GID: netip.MustParseAddr("fe80::9")}}
	want := verbs.Route{Port: 2, GIDIndex: 3, PeerGID: far.GID, PeerLID: 9, MTU: 1024, ReadsIssued: 8, ReadsServed: 32}
	if got := route(near, far); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	far.NeedsGRH = true
	if !route(near, far).Global || !route(far, near).Global {
		t.Error("a port that needs a global route did not get one")
	}
}

func TestUnusablePorts(t *testing.T) {
	wantText(t, described(verbs.Port{State: verbs.PortInit}, ib("fe80::1")).description.Err, "subnet manager")
	wantText(t, described(verbs.Port{State: verbs.PortDown, Ethernet: true}, v2("fe80::1")).description.Err, "down")
	wantText(t, described(verbs.Port{State: verbs.PortActive, Ethernet: true}).description.Err, "IP address")
}

func TestAChoiceOutOfRange(t *testing.T) {
	for _, c := range []choice{{-1, 0}, {1, 0}, {0, -1}, {0, 1}} {
		if _, ok := c.in([]port{active(v2("10.0.0.1"))}); ok {
			t.Errorf("accepted %v", c)
		}
	}
}

// FuzzProposal has the owner take in a requester's ports and its choice among them.
func FuzzProposal(f *testing.F) {
	tr, err := gpuServer(1).tryTransport(nil)
	must(f, err)
	mine, _, _ := tr.inventory()
	f.Add([]byte(tr.Describe()), []byte(`{"requester":{"port":7,"address":1},"owner":{"port":0,"address":0}}`), []byte(`{"error":"\u001b"}`))
	f.Fuzz(func(t *testing.T, ports, proposed, answer []byte) {
		var theirs inventory
		var p proposal
		var o outcome
		if errors.Join(json.Unmarshal(ports, &theirs), json.Unmarshal(proposed, &p), json.Unmarshal(answer, &o), theirs.check()) != nil {
			return
		}
		near, nearOK := p.Owner.in(mine.Ports)
		far, farOK := p.Requester.in(theirs.Ports)
		if !nearOK || !farOK {
			return
		}
		if r := route(near, far); r.MTU > near.MTU || r.ReadsIssued > near.ReadsIssued || r.ReadsServed > near.ReadsServed {
			t.Errorf("the peer has pushed the route past this port's limits: %+v", r)
		}
		if text := routeName(near, far) + peerError(o.Error).Error(); strings.ContainsFunc(text, unicode.IsControl) {
			t.Errorf("%q could drive a terminal", text)
		}
	})
}
