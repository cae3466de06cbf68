package verbs

import "testing"

// Soft-RoCE reports none of these back, so they are checked on their way to it.
func TestWhatOnlyInfiniBandTakesIsPassedOn(t *testing.T) {
	attr := new(QP).attributes(Endpoint{}, Route{Global: true, PeerLID: 17}, Tuning{ServiceLevel: 5, HopLimit: 9, PKeyIndex: 3})
	if attr.serviceLevel != 5 || attr.hopLimit != 9 || attr.pkeyIndex != 3 || attr.dlid != 17 {
		t.Errorf("got %+v", attr)
	}
}
