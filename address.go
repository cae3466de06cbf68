package headrace

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"unicode"
)

// DefaultPort is the port of an address that names none.
const DefaultPort = 7400

// ParseAddress turns HOST or HOST:PORT into HOST:PORT. An IPv6 address needs
// brackets only when a port follows. The host may be empty, as in ":7400".
func ParseAddress(text string) (string, error) { return withPort(text, strconv.Itoa(DefaultPort)) }

func withPort(text, defaultPort string) (string, error) {
	text = strings.TrimSpace(text)
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = text, defaultPort
		if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
			host = text[1 : len(text)-1]
		}
	}
	notInName := func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("-._", r)
	}
	if ip, err := netip.ParseAddr(host); text == "" || strings.ContainsFunc(ip.Zone(), notInName) ||
		(err != nil && strings.ContainsFunc(host, notInName)) {
		return "", fmt.Errorf("%q is not HOST, HOST:PORT or [IPv6]:PORT", text)
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return "", fmt.Errorf("the port of %q is not a number from 0 to 65535", text)
	}
	return net.JoinHostPort(host, port), nil
}

// advertised returns the address by which others should reach a listener.
func advertised(bound *net.TCPAddr, override string) (string, error) {
	port := strconv.Itoa(bound.Port)
	switch {
	case override != "":
		return withPort(override, port)
	case bound.IP.IsUnspecified():
		return net.JoinHostPort(hostAddress(), port), nil
	}
	return bound.String(), nil
}

// hostAddress guesses this host's main address. Host names often do not resolve
// inside a cluster, so it is the first routable IP address, IPv4 before IPv6.
func hostAddress() string {
	best := "localhost"
	interfaces, _ := net.Interfaces()
	for _, device := range interfaces {
		if device.Flags&net.FlagRunning == 0 {
			continue
		}
		addresses, _ := device.Addrs()
		for _, address := range addresses {
			switch network, ok := address.(*net.IPNet); {
			case !ok || !network.IP.IsGlobalUnicast():
			case network.IP.To4() != nil:
				return network.IP.String()
			case best == "localhost":
				best = network.IP.String()
			}
		}
	}
	return best
}

// bootID names the running kernel, which the containers of a host share. It is
// empty where the system has no such name.
func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// endpoint writes one end of a connection so that both ends spell it alike.
func endpoint(address net.Addr) netip.AddrPort {
	end := address.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(end.Addr().Unmap().WithZone(""), end.Port())
}
