package rdma

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/headrace/headrace/internal/topology"
	"github.com/headrace/headrace/internal/verbs"
)

// These tests stand sysfs trees in for hardware that is absent. The product asks
// libibverbs for a port's state, and TestSysfsAgreesWithVerbs ties the two.

type sysfs struct {
	fstest.MapFS
	assigned []net.Addr
}

// twoSockets returns a host without devices.
func twoSockets() *sysfs {
	s := &sysfs{MapFS: fstest.MapFS{}}
	s.put("devices/system/node/node0/distance", "10 21")
	s.put("devices/system/node/node1/distance", "21 10")
	s.put("devices/system/node/online", "0-1")
	return s
}

func (s *sysfs) put(name, text string) { s.MapFS[name] = &fstest.MapFile{Data: []byte(text + "\n")} }
func (s *sysfs) link(name, target string) {
	s.MapFS[name] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(target)}
}

// pci adds a function behind the switch on a root bus, and returns its directory.
func (s *sysfs) pci(node, root, slot int) string {
	address := fmt.Sprintf("0000:%02x:00.0", root+3+slot)
	dir := fmt.Sprintf("devices/pci0000:%02x/0000:%02[1]x:01.0/0000:%02x:00.0/0000:%02x:%02x.0/%s", root, root+1, root+2, slot, address)
	s.put(dir+"/numa_node", strconv.Itoa(node))
	s.link("bus/pci/devices/"+address, "../../../"+dir)
	return dir
}

func (s *sysfs) nic(pci, name, kind, state string, lid int, gids ...gid) {
	dir := pci + "/infiniband/" + name
	s.link("class/infiniband/"+name, "../../"+dir)
	s.link(dir+"/device", "../../../"+path.Base(pci))
	s.put(dir+"/node_type", kind)
	s.put(dir+"/ports/1/state", state)
	s.put(dir+"/ports/1/lid", fmt.Sprintf("%#x", lid))
	s.put(dir+"/ports/1/link_layer", map[bool]string{true: "InfiniBand", false: "Ethernet"}[lid != 0])
	for i, g := range gids {
		addr := netip.MustParseAddr(g.text)
		s.put(fmt.Sprint(dir, "/ports/1/gids/", i), netip.AddrFrom16(addr.As16()).StringExpanded())
		s.put(fmt.Sprint(dir, "/ports/1/gid_attrs/types/", i), map[bool]string{true: "RoCE v2", false: "IB/RoCE v1"}[g.kind == verbs.RoCEv2])
		s.assigned = append(s.assigned, &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(min(addr.BitLen()-8, 64), addr.BitLen())})
	}
}

const adapter, up = "1: CA", "4: ACTIVE"

// roce is the table of an mlx5 port: each address as v1 and then as v2.
func roce(addresses ...string) (gids []gid) {
	for _, address := range addresses {
		gids = append(gids, v1(address), v2(address))
	}
	return gids
}

// gpuServer has eight PCIe switches, four to a socket, each with a GPU and a NIC.
// Each NIC is on a subnet of its own.
func gpuServer(number int) *sysfs {
	s := twoSockets()
	for i := range 8 {
		s.pci(i/4, 0x10*(i+1), 0)
		s.nic(s.pci(i/4, 0x10*(i+1), 1), fmt.Sprint("mlx5_", i), adapter, up, 0,
			roce(fmt.Sprintf("fe80::%d:%d", i, number), fmt.Sprintf("10.0.%d.%d", i, number))...)
	}
	return s
}

// withNICs is a host with a NIC for each table of GIDs.
func withNICs(name string, lid int, tables ...[]gid) *sysfs {
	s := twoSockets()
	for i, gids := range tables {
		s.nic(s.pci(0, 0x10, i), fmt.Sprint(name, i), adapter, up, lid, gids...)
	}
	return s
}

func readPort(sys fs.FS, device string) verbs.Port {
	read := func(name ...any) string {
		text, _ := fs.ReadFile(sys, "class/infiniband/"+device+"/ports/1/"+fmt.Sprint(name...))
		return strings.TrimSpace(string(text))
	}
	lid, _ := strconv.ParseUint(read("lid"), 0, 16)
	p := verbs.Port{Number: 1, State: verbs.PortState(read("state")[0] - '0'), Ethernet: read("link_layer") == "Ethernet", LID: uint16(lid), PKeys: 1}
	for i := 0; read("gid_attrs/types/", i) != ""; i++ {
		g := verbs.GID{Addr: netip.MustParseAddr(read("gids/", i)), Index: uint8(i)}
		if read("gid_attrs/types/", i) == "RoCE v2" {
			g.Type = verbs.RoCEv2
		} else if p.Ethernet {
			g.Type = verbs.RoCEv1
		}
		p.GIDs = append(p.GIDs, g)
	}
	return p
}

func TestSysfsAgreesWithVerbs(t *testing.T) {
	tr := on(t)
	if names := tr.host.Devices(); len(names) != 4 || tr.host.LacksRC(names[0]) {
		t.Fatalf("sysfs has %v", names)
	}
	_, ports, err := tr.query("rxe2")
	must(t, err)
	got, want := readPort(os.DirFS("/sys"), "rxe2"), ports[0]
	if got.State != want.State || got.Ethernet != want.Ethernet || got.LID != want.LID || !slices.Equal(got.GIDs, want.GIDs) {
		t.Errorf("sysfs says %+v, and verbs %+v", got, want)
	}
	_, err = tr.host.Find("00:01.0")
	must(t, err)
}

func (s *sysfs) tryTransport(change func(*Tuning)) (*Transport, error) {
	tuning, tree := DefaultTuning, topology.Host{FS: s.MapFS}
	if change != nil {
		change(&tuning)
	}
	tr := new(Transport)
	return tr, tr.init(Config{Tuning: tuning, Timeout: time.Minute}, host{
		Host: tree,
		list: func() ([]string, error) { return tree.Devices(), nil },
		query: func(name string) (*device, []verbs.Port, error) {
			return &device{Device: &verbs.Device{Name: name, ReadsIssued: 16, ReadsServed: 16}}, []verbs.Port{readPort(s.MapFS, name)}, nil
		},
		addresses: func() ([]net.Addr, error) { return s.assigned, nil },
	})
}

func (s *sysfs) transport(t *testing.T, change func(*Tuning)) *Transport {
	tr, err := s.tryTransport(change)
	must(t, err)
	return tr
}

// firstRoutes describes what each rail would probe first.
func firstRoutes(t *testing.T, near, far *Transport) (described []string) {
	rails, err := near.Plan(far.Describe())
	must(t, err)
	mine, _, _ := near.inventory()
	theirs, _, _ := far.inventory()
	for _, r := range rails {
		routes, err := r.(*rail).routes(mine, theirs)
		if err != nil {
			described = append(described, err.Error())
			continue
		}
		a, _ := routes[0].near.in(mine.Ports)
		b, _ := routes[0].far.in(theirs.Ports)
		text := fmt.Sprintf("%s gid %d > %s gid %d", a.Device, a.Index, b.Device, b.Index)
		if connection := route(a, b); !connection.Global {
			text = fmt.Sprintf("%s > lid %d", a.Device, connection.PeerLID)
		}
		if !routes[0].ports.Standby {
			described = append(described, text)
		}
	}
	return described
}

func near(place string) func(*Tuning) { return func(t *Tuning) { t.Near = place } }

func straight(from, to int) (routes []string) {
	for i := from; i <= to; i++ {
		routes = append(routes, fmt.Sprintf("mlx5_%d gid 3 > mlx5_%[1]d gid 3", i))
	}
	return routes
}

func TestChoicesBetweenHosts(t *testing.T) {
	flat := func(host, count int) (tables [][]gid) {
		for i := range count {
			tables = append(tables, roce("fe80::1", fmt.Sprintf("10.0.0.%d%d", host, i)))
		}
		return tables
	}
	unplugged := gpuServer(2)
	for name := range unplugged.MapFS {
		if strings.HasSuffix(name, "mlx5_7/ports/1/state") {
			unplugged.put(name, "1: DOWN")
		}
	}
	for name, c := range map[string]struct {
		near, far         *sysfs
		nearTune, farTune func(*Tuning)
		want              []string
	}{
		"eight rails":             {near: gpuServer(1), far: gpuServer(2), want: straight(0, 7)},
		"near a GPU":              {gpuServer(1), gpuServer(2), near("0000:63:00.0"), nil, straight(5, 5)},
		"as nvidia-smi prints it": {gpuServer(1), gpuServer(2), near(" 00000000:13:00.0\r\n"), nil, straight(0, 0)},
		"near the owner's GPU":    {gpuServer(1), gpuServer(2), nil, near("33:00.0"), straight(2, 2)},
		"near a NUMA node":        {gpuServer(1), gpuServer(2), near("NUMA:1"), nil, straight(4, 7)},
		"the GPU's own NIC is down, so its socket's serve": {
			unplugged, gpuServer(1), near("0000:83:00.0"), nil,
			append(straight(4, 6), "mlx5_6 gid 3 > mlx5_7 gid 3"), // in case the rails are routed
		},
		"a port that is down keeps its rail": {
			near: unplugged, far: withNICs("mlx5_", 0, roce("fe80::1", "10.0.0.9")),
			want: []string{
				"mlx5_0 gid 3 > mlx5_0 gid 3", "mlx5_1 gid 3 > mlx5_0 gid 3", "mlx5_2 gid 3 > mlx5_0 gid 3", "mlx5_3 gid 3 > mlx5_0 gid 3",
				"mlx5_4 gid 3 > mlx5_0 gid 3", "mlx5_5 gid 3 > mlx5_0 gid 3", "mlx5_6 gid 3 > mlx5_0 gid 3",
				"mlx5_7:1 is down here: port 1 is down; check its cable, and that its network interface is up",
			},
		},
		"two NICs share the work of four": {
			near: withNICs("a", 0, flat(1, 2)...), far: withNICs("b", 0, flat(2, 4)...),
			want: []string{"a0 gid 3 > b0 gid 3", "a1 gid 3 > b1 gid 3", "a0 gid 3 > b2 gid 3", "a1 gid 3 > b3 gid 3"},
		},
		"IPv6 only": {
			near: withNICs("a", 0, roce("fe80::1", "fd00::1")), far: withNICs("b", 0, roce("fe80::2", "fd00:9::2")),
			want: []string{"a0 gid 3 > b0 gid 3"},
		},
		"a bond with a self-assigned address, and the peer on its VLAN": {
			near: withNICs("mlx5_bond_", 0, roce("fe80::1", "169.254.3.1", "10.1.0.1", "10.2.0.1")),
			far:  withNICs("mlx5_bond_", 0, roce("fe80::2", "169.254.3.2", "10.2.0.2")),
			want: []string{"mlx5_bond_0 gid 7 > mlx5_bond_0 gid 5"},
		},
		"an override": {
			withNICs("a", 0, roce("fe80::1", "10.0.0.1")), withNICs("b", 0, roce("fe80::2", "10.0.0.2")),
			func(t *Tuning) { t.GIDIndex = 1 }, nil, []string{"a0 gid 1 > b0 gid 1"},
		},
		"InfiniBand": {
			near: withNICs("a", 4, []gid{ib("fe80::1")}), far: withNICs("b", 17, []gid{ib("fe80::2")}),
			want: []string{"a0 > lid 17"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			if got := firstRoutes(t, c.near.transport(t, c.nearTune), c.far.transport(t, c.farTune)); !slices.Equal(got, c.want) {
				t.Errorf("got %q\nwant %q", got, c.want)
			}
		})
	}
}

func TestHostsThatCannotUseRDMA(t *testing.T) {
	efa := twoSockets()
	efa.nic(efa.pci(0, 0x10, 0), "rdmap16s27", "7: unspecified", up, 0, v1("fe80::1"))
	tr := efa.transport(t, nil)
	wantUnavailable(t, tr.Check(), true)
	wantText(t, tr.Devices()[0].Err, "TCP only")

	pod := gpuServer(1).transport(t, nil)
	pod.host.list = func() ([]string, error) { return nil, verbs.ErrNoDevice }
	wantUnavailable(t, pod.Check(), true)
	wantText(t, pod.Check(), "mlx5_0, mlx5_1", "/dev/infiniband")

	_, err := gpuServer(1).transport(t, nil).Plan(withNICs("b", 17, []gid{ib("fe80::2")}).transport(t, nil).Describe())
	wantUnavailable(t, err, true)
	wantText(t, err, "in common")
}

func TestTuningThatTheHostCannotTake(t *testing.T) {
	for want, change := range map[string]func(*Tuning){
		"no NUMA node 2, only [0 1]":    near("numa:2"),
		"no PCI device 0000:ff:00.0":    near("ff:00.0"),
		"neither a NUMA node":           near("../../etc"),
		"no GID with index 9, only [0 ": func(t *Tuning) { t.GIDIndex = 9 },
	} {
		_, err := gpuServer(1).tryTransport(change)
		wantText(t, err, want)
	}
}

func FuzzPlan(f *testing.F) {
	tr, err := withNICs("a", 0, roce("fe80::1", "10.0.0.1")).tryTransport(nil)
	must(f, err)
	f.Add([]byte(tr.Describe()))
	f.Add([]byte(`{"ports":[{"device":"\u001b","addresses":[{"family":1,"gid":"","bits":-4}]}],"down":["x"]}`))
	f.Fuzz(func(t *testing.T, description []byte) {
		rails, err := tr.Plan(description)
		if (len(rails) == 0) == (err == nil) || len(rails) > 2*maxPorts || errors.Is(err, errTuning) {
			t.Fatalf("%d rails, and %v", len(rails), err)
		}
		for _, r := range rails {
			if name := r.Anchor().Remote; printable(name) != name {
				t.Fatalf("a rail is named %q", name)
			}
		}
	})
}
