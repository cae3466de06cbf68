package group

import (
	"errors"
	"net"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/testhost"
)

func addAddress(alias, address string) {
	socket, request := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)), must(unix.NewIfreq(alias))
	defer unix.Close(socket)
	must(0, request.SetInet4Addr(net.ParseIP(address).To4()))
	must(0, unix.IoctlIfreq(socket, unix.SIOCSIFADDR, request))
}

func TestAddressesFollowTheMeeting(t *testing.T) {
	if !testhost.Isolated(t) {
		return
	}
	addAddress("lo:1", "172.17.0.1") // an engine's own guess
	addAddress("lo:2", "10.9.0.1")
	addAddress("lo:3", "192.168.0.1")
	config := newConfig(3)
	config.Address = "10.9.0.1"
	all := newRanks(t, config)
	config.Engine.Advertise = "192.168.0.1"
	all[1] = newRank(t, config, 1)
	all.update(t)
	var hosts []string
	for _, s := range all[2].Status() {
		host, _, _ := net.SplitHostPort(s.Address)
		hosts = append(hosts, host)
	}
	if !slices.Equal(hosts, []string{"10.9.0.1", "192.168.0.1", "10.9.0.1"}) {
		t.Errorf("the ranks are at %v", hosts)
	}

	_ = all[0].Close()
	all[1:].do(t, func(g *Group) error { return g.Update(t.Context(), must(g.Without(0))) })
	all[1:].checkBroadcast(t, onHeap, 0, 10)
	if host, _, _ := net.SplitHostPort(all[2].Place().Address); host != "192.168.0.1" {
		t.Errorf("without rank 0 the ranks meet at %s", host)
	}

	// Two ranks go, as with their host, and the last one learns of them one by one.
	all = append(all[1:], newRank(t, config, 2))
	all[2].place.Address = all[0].Place().Address
	all.update(t)
	must(0, all[2].Prepare(must(all[2].Without(0))))
	if place := must(all[2].Without(0)); place.Size != 1 || !strings.HasPrefix(place.Address, "192.168.0.1:") {
		t.Errorf("the last rank is at %+v", place)
	}
	if _, err := newRank(t, config, 1).Without(0); !errors.Is(err, ErrInvalid) {
		t.Errorf("a rank that has met nobody went without rank 0: %v", err)
	}
}
