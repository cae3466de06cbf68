package headrace

import (
	"testing"
	"time"

	"github.com/headrace/headrace/internal/transport"
)

// The lab's devices are all equally near, so these rails are staged.
func TestAStandbyRailIsChosenLast(t *testing.T) {
	p := new(path)
	p.setRails(make([]transport.Rail, 2))
	far, near := p.rails[0], p.rails[1]
	far.state, far.route.Standby, near.state, near.lent.bytes = up, true, up, 1<<30
	if chosen, _ := p.choose(claim{bytes: 1 << 20}); chosen != near {
		t.Error("a busy rail lost to one on standby")
	}
	near.state = down
	if chosen, _ := p.choose(claim{bytes: 1 << 20}); chosen != far {
		t.Error("the standby rail did not take over")
	}
}

func TestASlowRailIsMeasuredAgain(t *testing.T) {
	p := new(path)
	p.setRails(make([]transport.Rail, 2))
	slow, fast, later := p.rails[0], p.rails[1], time.Now().Add(time.Hour)
	slow.state, slow.rate, slow.rateUntil = up, 1e6, later
	fast.state, fast.rate, fast.rateUntil, fast.lent = up, 1e9, later, load{4, 4 << 20}
	if chosen, _ := p.choose(claim{bytes: 1 << 20}); chosen != fast {
		t.Error("the slow rail was chosen")
	}
	slow.rateUntil = time.Now().Add(-time.Second)
	if chosen, _ := p.choose(claim{bytes: 1 << 20}); chosen != slow {
		t.Error("the slow rail gets no second chance")
	}
}
