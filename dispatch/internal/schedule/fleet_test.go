package schedule_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/headrace/headrace/dispatch/internal/schedule"
)

var (
	shaped = network{bitsPerSecond: 400e6, message: 5 * time.Millisecond, connect: 50 * time.Millisecond, work: time.Millisecond, workers: 4}
	fabric = network{bitsPerSecond: 100e9, message: 50 * time.Microsecond, connect: 10 * time.Millisecond, work: 300 * time.Microsecond, workers: 32}
)

// fleet returns machines that start within spread of each other, after those given.
func fleet(size int, spread time.Duration, odd ...machine) []machine {
	random := rand.New(rand.NewPCG(uint64(size), 0))
	for len(odd) < size {
		odd = append(odd, machine{start: time.Duration(random.Int64N(int64(spread) + 1))})
	}
	return odd
}

// race returns the slowest healthy puller's time over that of a lone one, and the source's units over the tree's.
func race(n network, units int, machines []machine, seed uint64) (slowdown, sent float64, _ *world) {
	alone := simulate(n, units, fleet(1, 0), seed, time.Hour).slowest()
	w := simulate(n, units, machines, seed, 100*alone)
	return float64(w.slowest()) / float64(alone), float64(w.sourceUnits) / float64(units), w
}

func TestFleetsInSimulatedTime(t *testing.T) {
	const spread, s = 50 * time.Millisecond, time.Second
	hidden := machine{unreachable: true}
	for name, c := range map[string]struct {
		machines       []machine
		slowdown, sent float64
	}{
		"2":                        {fleet(2, spread), 1.1, 1.05},
		"8":                        {fleet(8, spread), 1.2, 1.05},
		"32":                       {fleet(32, spread), 1.3, 1.05},
		"one dies, one is slow":    {fleet(8, spread, machine{slowdown: 10}, machine{dies: 3 * s}), 1.4, 1.15},
		"the other one is slow":    {fleet(2, spread, machine{slowdown: 10}), 1.3, 1.15},
		"one freezes":              {fleet(8, spread, machine{freezes: 3 * s}), 1.4, 1.15},
		"the other one freezes":    {fleet(2, spread, machine{freezes: 3 * s}), 1.4, 1.15},
		"half die":                 {fleet(8, spread, machine{dies: s}, machine{dies: 2 * s}, machine{dies: 4 * s}, machine{dies: 7 * s}), 1.5, 1.2},
		"two cannot be reached":    {fleet(8, spread, hidden, hidden), 1.7, 1.3},
		"none can be reached":      {[]machine{hidden, hidden, hidden}, 3.5, 3},
		"one is late":              {fleet(8, spread, machine{start: 4 * s}), 1.4, 1.7},
		"one is late, others stay": {[]machine{{staysLong: true}, {staysLong: true}, {start: 20 * s}}, 1.1, 1.05},
		"one has it all":           {fleet(8, spread, machine{whole: true}), 1.6, 0.3},
		"a slow one has it all":    {fleet(8, spread, machine{whole: true, slowdown: 10}), 2.2, 1.8},
	} {
		t.Run(name, func(t *testing.T) {
			var worst, most float64
			for seed := range uint64(10) {
				slowdown, sent, _ := race(shaped, 384, c.machines, seed)
				worst, most = max(worst, slowdown), max(most, sent)
			}
			t.Logf("%s: %.2f times as long as one puller; the source sent %.2f times the tree", name, worst, most)
			if worst > c.slowdown || most > c.sent {
				t.Errorf("want at most %v and %v", c.slowdown, c.sent)
			}
		})
	}
}

// Pullers with many cores keep many fetches under way, so a slow one holds each for seconds.
func TestSlowMembersDoNotSetThePace(t *testing.T) {
	const s = time.Second
	wide, slow := shaped, machine{slowdown: 20}
	wide.workers = 32
	wave := func(size int, start time.Duration) []machine { return slices.Repeat([]machine{{start: start}}, size) }
	for name, c := range map[string]struct {
		machines       []machine
		slowdown, sent float64
	}{
		"none is slow":             {fleet(8, 50*time.Millisecond), 1.25, 1.05},
		"two have all the grants":  {append(wave(1, 2*s), slow, slow), 1.6, 1.3},
		"and six come after them":  {append(wave(6, 2*s), slow, slow), 2, 1.5},
		"six have all the grants":  {append(wave(1, 2*s), slices.Repeat([]machine{{slowdown: 10}}, 6)...), 2.6, 1.5},
		"one has the turn of many": {slices.Concat(wave(3, 0), wave(6, 15*s), []machine{slow, {slowdown: 50, start: 14 * s}}), 2, 2.6},
	} {
		for seed := range uint64(3) {
			if slowdown, sent, _ := race(wide, 384, c.machines, seed); slowdown > c.slowdown || sent > c.sent {
				t.Errorf("%s: %.2f times as long as one puller, and %.2f trees sent; want at most %v and %v", name, slowdown, sent, c.slowdown, c.sent)
			}
		}
	}
}

func TestAFetchThatWaitsForTheRateIsNotOverdue(t *testing.T) {
	board := schedule.NewBoard(3, 4, false, 0)
	board.SetPace(time.Second)
	first, second := board.NewSource(), board.NewSource()
	for range 3 {
		board.Add(0)
	}
	quick, _ := board.Take(first, 0)
	board.Take(second, 0)
	board.Take(second, 0)
	board.Claim(quick, true, time.Millisecond)
	if _, again := board.Take(first, 2*time.Second); again {
		t.Error("a unit is fetched twice while its fetch may not have started")
	}
	if _, again := board.Take(first, 3*time.Second); !again {
		t.Error("a unit is left with a source that is late")
	}
}

// BenchmarkSimulatedFleet reports simulated figures, so one iteration is enough.
func BenchmarkSimulatedFleet(b *testing.B) {
	for _, gib := range []int{4, 16} {
		for _, size := range []int{10, 100, 1000} {
			b.Run(fmt.Sprintf("%dGiB/%d", gib, size), func(b *testing.B) {
				for b.Loop() {
					slowdown, sent, w := race(fabric, gib<<10, fleet(size, 20*time.Millisecond), 1)
					b.ReportMetric(slowdown, "x-one-puller")
					b.ReportMetric(sent, "x-tree-sent")
					b.ReportMetric(float64(w.messages), "messages")
					b.ReportMetric(float64(w.messages)/w.now.Seconds(), "messages/s")
				}
			})
		}
	}
}
