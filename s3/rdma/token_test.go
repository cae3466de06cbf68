package rdma

import (
	"errors"
	"net/http"
	"net/netip"
	"strings"
	"testing"
)

const (
	descriptor = "00007f0000001000:00001000:00001234:0000:000011:1:00000000000000000000ffffc0000201"
	rcToken    = "rc:0102030405060708090a0b0c0d0e0f10:00007f0000001000:00001000:00001234"
	packed     = "011100000000000000000000000000ffffc00002013412000000100000007f00000010000000000000010000"
)

func TestTokensOfEveryForm(t *testing.T) {
	dc := Token{Kind: DC, Address: 0x7f0000001000, Size: 4096, RKey: 0x1234, Target: 0x11, GID: netip.MustParseAddr("::ffff:192.0.2.1")}
	part, byLID := dc, dc
	part.Address, part.Size = 0x7f0000001100, 16
	byLID.LID, byLID.GID = 7, netip.Addr{}
	rc := Token{Kind: RC, Address: dc.Address, Size: 4096, RKey: 0x1234, Session: [16]byte{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}}
	for text, want := range map[string]Token{
		descriptor:                  dc,
		strings.ToUpper(descriptor): dc,
		descriptor + ":00007f0000001100:0000000000000010":                    part,
		descriptor + ":00007f0000001100:0000000000000010;":                   part,
		strings.Replace(descriptor, ":0000:000011:1:", ":0007:000011:0:", 1): byLID,
		rcToken:                              rc,
		packed:                               {Kind: Foreign},
		packed + ":00007f0000001000:1000":    {Kind: Foreign},
		"7f0000001000:1000:ofi1:anything:at": {Kind: Foreign},
	} {
		if got, err := ParseToken(text); got != want || err != nil {
			t.Errorf("%s: got %+v and %v", text, got, err)
		}
	}
	if dc.String() != descriptor || rc.String() != rcToken {
		t.Errorf("got %s and %s", dc, rc)
	}
}

func TestMalformedTokensAreRefused(t *testing.T) {
	bad := []string{
		descriptor + ":", descriptor + "0", rcToken + ":0", "0x" + descriptor[2:], "+" + descriptor[1:], strings.Repeat("a:", maxToken),
		"ffffffffffffffff" + descriptor[16:], descriptor + ":0000000000000000:8000000000000000",
	}
	for _, whole := range []string{descriptor, rcToken} {
		for end := range len(whole) {
			bad = append(bad, whole[:end])
		}
	}
	for _, text := range bad {
		if got, err := ParseToken(text); !errors.Is(err, ErrInvalidToken) {
			t.Errorf("%q: got %+v and %v", text, got, err)
		}
	}
}

func TestEndpointIsPackedLittleEndian(t *testing.T) {
	want := endpoint{Transport: transportRC, QPN: 0x11, GID: netip.MustParseAddr("192.0.2.1").As16(), RKey: 0x1234, Address: 0x7f0000001000, Length: 4096, Port: 1}
	if got, err := parseEndpoint(packed); got != want || err != nil || want.String() != packed {
		t.Errorf("got %+v, %v and %s", got, err, want)
	}
}

func FuzzToken(f *testing.F) {
	for _, seed := range []string{descriptor, descriptor + ":00007f0000001100:0000000100000010;", rcToken, packed, "a:b:ofi1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		token, err := ParseToken(text)
		if err != nil || token.Kind == Foreign {
			return
		}
		if again, err := ParseToken(token.String()); again != token || err != nil || token.Size < 0 {
			t.Errorf("%+v came back as %+v and %v", token, again, err)
		}
	})
}

func FuzzGreeting(f *testing.F) {
	f.Add(packed, "00abcd", "1024", "16", "3")
	f.Add(packed, "ffffff", "", "", "")
	f.Fuzz(func(t *testing.T, token, psn, mtu, reads, rail string) {
		g, err := readGreeting(token, http.Header{headerPSN: {psn}, headerMTU: {mtu}, headerReads: {reads}, headerRail: {rail}})
		if err == nil && (g.qp.PSN >= 1<<24 || g.qp.QPN >= 1<<24 || g.rail < 0 || g.MTU < 0 || g.MTU > probeSize) {
			t.Errorf("took %+v", g)
		}
	})
}
