package rdma

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace/internal/transport"
)

func impatient(requester *Transport) {
	requester.settings.firstProbe, requester.settings.laterProbe = 500*time.Millisecond, 500*time.Millisecond
}

func wantText(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(err), part) {
			t.Errorf("%q does not mention %q", err, part)
		}
	}
}

func wantUnavailable(t *testing.T, err error, absent bool) {
	t.Helper()
	var unavailable *transport.Unavailable
	if !errors.As(err, &unavailable) || unavailable.Absent != absent {
		t.Fatalf("got %#v (%[1]v), want Unavailable with Absent %v", err, absent)
	}
}

// refused returns the errors of the two ends, which must both be Unavailable.
func refused(t *testing.T, requester, owner *Transport, absent bool) []error {
	t.Helper()
	_, requesterErr, ownerErr := tryOpen(t, requester, owner)
	wantUnavailable(t, requesterErr, absent)
	wantUnavailable(t, ownerErr, absent)
	return []error{requesterErr, ownerErr}
}

func TestAHostWithoutRDMA(t *testing.T) {
	if devices, _ := os.ReadDir("/sys/class/infiniband"); len(devices) > 0 {
		t.Skip("this host has RDMA devices")
	}
	tr := tuned(t, DefaultTuning)
	wantUnavailable(t, tr.Check(), true)
	refused(t, tr, tr, true)
	wantUnavailable(t, tuned(t, DefaultTuning, "mlx5_0").Check(), false)
}

func TestAnUnknownDevice(t *testing.T) {
	wrong := on(t, "rxe0", "mlx5_0")
	wantUnavailable(t, wrong.Check(), false)
	for _, err := range append(refused(t, wrong, on(t), false), refused(t, on(t), wrong, false)...) {
		wantText(t, err, `"mlx5_0"`, "rxe0, rxe1")
	}
}

func TestAPortThatIsDown(t *testing.T) {
	down, requester := on(t, "rxe3"), on(t, "rxe2")
	run(t, "ip", "link", "set", "veth3", "down")
	mend := func() {
		run(t, "ip", "link", "set", "veth3", "up")
		eventually(t, func() bool { return down.Check() == nil && requester.Check() == nil })
	}
	t.Cleanup(mend)
	eventually(t, func() bool { return down.Check() != nil })
	for _, err := range refused(t, on(t, "rxe0"), down, false) {
		wantText(t, err, "rxe3: port 1 is down")
	}

	devices := on(t).Devices()
	if want := (Device{"rxe0", 1, "active", "Ethernet", "10.77.0.1", 4096, false, nil}); devices[0] != want {
		t.Errorf("got %+v, want %+v", devices[0], want)
	}
	wantText(t, devices[3].Err, "down")

	mend()
	open(t, requester, down)
}

func eventually(t *testing.T, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > 20*time.Second {
			t.Fatal("timed out")
		}
	}
}

// blackHole makes a device's interface drop all it sends, while its port stays active.
func blackHole(t *testing.T, link string) {
	run(t, "tc", "qdisc", "add", "dev", link, "root", "netem", "loss", "100%")
	t.Cleanup(func() { run(t, "tc", "qdisc", "del", "dev", link, "root") })
}

func TestADeadRouteIsPassedOver(t *testing.T) {
	requester, owner := on(t, "rxe0", "rxe2"), on(t, "rxe1", "rxe3")
	impatient(requester)
	open(t, on(t, "rxe0"), on(t, "rxe1")) // with its neighbour known, only a probe finds the rail dead
	blackHole(t, "veth1")
	if l := open(t, requester, owner); l.requester.device.Name != "rxe2" || l.owner.device.Name != "rxe3" {
		t.Errorf("took %s to %s", l.requester.device.Name, l.owner.device.Name)
	}
	for _, err := range refused(t, requester, on(t, "rxe1"), false) {
		wantText(t, err, "rxe0:1 (10.77.0.1)", "rxe1:1 (10.77.0.2)", "no answer")
	}
}

func TestASwitchThatDropsFullPackets(t *testing.T) {
	requester, owner := on(t, "rxe0"), on(t, "rxe1")
	impatient(requester)
	// A bucket never passes a packet larger than itself.
	run(t, "tc", "qdisc", "add", "dev", "veth1", "root", "tbf", "rate", "1gbit", "burst", "1600", "limit", "100k")
	t.Cleanup(func() { run(t, "tc", "qdisc", "del", "dev", "veth1", "root") })
	for _, err := range refused(t, requester, owner, false) {
		wantText(t, err, "small packets cross", "MTU")
	}
}

func TestABondedPort(t *testing.T) {
	needLab(t)
	for _, line := range []string{
		"ip link add slave0 type veth peer name other0", "ip link add bond7 type bond mode active-backup", "ip link set slave0 master bond7",
		"ip address add 10.77.9.1/24 dev bond7", "ip address add 10.77.9.2/24 dev other0", "ip link set bond7 up", "ip link set other0 up",
		"rdma link add rxe_bond type rxe netdev bond7", "rdma link add rxe_other type rxe netdev other0",
	} {
		run(t, strings.Fields(line)...)
	}
	t.Cleanup(func() {
		run(t, "sh", "-c", "rdma link del rxe_bond && rdma link del rxe_other && ip link del bond7 && ip link del slave0")
	})
	requester, owner := on(t, "rxe_bond"), on(t, "rxe_other")
	eventually(t, func() bool { return requester.Check() == nil && owner.Check() == nil })
	l := open(t, requester, owner)
	source, local := noise(t, 20000), zeros(t, 20000)
	must(t, l.copyAll(transport.Read, local, l.offer(t, source, transport.Read)))
	same(t, local.Bytes(), source.Bytes())
}

func TestPortsOfDifferentMTUs(t *testing.T) {
	requester, owner := on(t, "rxe2"), on(t, "rxe3")
	run(t, "ip", "link", "set", "veth3", "mtu", "1500")
	t.Cleanup(func() { run(t, "ip", "link", "set", "veth3", "mtu", "4200") })
	l := open(t, requester, owner)
	source, target := noise(t, 20000), zeros(t, 20000)
	must(t, l.copyAll(transport.Write, source, l.offer(t, target, transport.Write)))
	same(t, target.Bytes(), source.Bytes())
}

// The lab cannot carry global IPv6, which the kernel routes through loopback when
// both addresses are its own.
func TestAPortWithOnlyALinkLocalAddress(t *testing.T) {
	requester, owner := on(t, "rxe2"), on(t, "rxe3")
	run(t, "ip", "address", "del", "10.77.1.2/24", "dev", "veth3")
	t.Cleanup(func() { run(t, "ip", "address", "add", "10.77.1.2/24", "dev", "veth3") })
	eventually(t, func() bool { return strings.HasPrefix(owner.Devices()[0].GID, "fe80:") })
	l := open(t, requester, owner)
	source, local := noise(t, 20000), zeros(t, 20000)
	must(t, l.copyAll(transport.Read, local, l.offer(t, source, transport.Read)))
	same(t, local.Bytes(), source.Bytes())
}

func TestPeerTextCannotDriveATerminal(t *testing.T) {
	if got, want := peerError("a\x1b[2J").Error(), `at the peer: "a\x1b[2J"`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
