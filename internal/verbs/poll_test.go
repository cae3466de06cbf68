package verbs

import (
	"slices"
	"testing"
	"time"
)

func TestPauses(t *testing.T) {
	for text, want := range map[string][]time.Duration{
		// After the first, fifth and hundredth empty poll, and after one that found something.
		"none": {0, 0, 0, 0}, "batch": {160, 160, 160, 0}, "Entry\n": {160, 160, 160, 160}, "adaptive": {0, 40, 160, 0},
	} {
		p := Polling{Delay: 160}
		if err := p.Mode.UnmarshalText([]byte(text)); err != nil {
			t.Fatal(err)
		}
		if got := []time.Duration{p.pauseAfter(0, false), p.pauseAfter(4, false), p.pauseAfter(99, false), p.pauseAfter(4, true)}; !slices.Equal(got, want) {
			t.Errorf("%v: got %v, want %v", p.Mode, got, want)
		}
	}
}
