package dirsink

import (
	"testing"
	"time"
)

func TestAStepCostsItsWorkAndLittleOfItsWaits(t *testing.T) {
	const length = 50 * time.Millisecond
	began := time.Now()
	cost := costOf(func() { time.Sleep(length) })
	if took := time.Since(began); cost < length/waitDiscount || cost > took/2 {
		t.Errorf("a wait of %v costs %v", took, cost)
	}
	cost = costOf(func() {
		for start := threadTime(); threadTime()-start < length && time.Since(began) < time.Minute; {
			continue
		}
	})
	if cost < length {
		t.Errorf("work of %v costs %v", length, cost)
	}
}
