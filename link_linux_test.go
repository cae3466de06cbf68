package headrace_test

import (
	"slices"
	"testing"

	"github.com/headrace/headrace/internal/testhost"
)

// The soak's forward holds bytes back, but its own kernel still acknowledges them.
// Here the packets are lost, and sent again once the link is back.
func TestALinkThatLosesEveryPacket(t *testing.T) {
	if !testhost.Isolated(t) {
		return
	}
	down, up := func(r *round) { testhost.SetLoopback(r.T, false) }, func(r *round) { testhost.SetLoopback(r.T, true) }
	runSoak(t, trustedTCP, slices.Repeat([]fault{
		{name: "for a moment", strike: func(r *round) {
			down(r)
			r.pause()
			up(r)
		}},
		{name: "for good", fails: timedOut, endsPeer: true, mend: up, strike: func(r *round) {
			down(r)
			<-r.peer.Done()
		}},
	}, 2), kinds)
}
