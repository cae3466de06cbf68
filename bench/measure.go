package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"slices"
)

// A trial does a row's work once, and returns its rate in bytes per second.
type trial func(context.Context) (float64, error)

// A setting is one way to run an entrant.
type setting struct {
	name string
	run  trial
}

// An entrant is Headrace, a peer or a limit. Its best setting counts.
type entrant struct {
	name     string
	target   float64 // for a peer, the multiple of its rate that Headrace should reach
	settings []setting
}

// A field is everything that a row compares.
type field struct {
	ours   entrant
	peers  []entrant
	limits []entrant
	bytes  int64 // what a whole command moves; 0 where only the rate matters
}

// A figure is the rates of one setting, in order from the slowest.
type figure struct {
	Entrant, Setting string
	Target           float64
	Rates            []float64
}

func (f figure) median() float64 {
	n := len(f.Rates)
	return (f.Rates[(n-1)/2] + f.Rates[n/2]) / 2
}

func fastest(figures []figure) figure {
	return slices.MaxFunc(figures, func(a, b figure) int { return cmp.Compare(a.median(), b.median()) })
}

// An outcome is a measured row.
type outcome struct {
	Work   string
	Bytes  int64
	Ours   figure
	Peers  []figure // the best setting of each
	Limits []figure // every setting of each
	All    []figure
}

// measure runs every setting once in each round, so that a noisy spell falls on
// all of them, and starts each round with another.
func measure(ctx context.Context, r row) (result outcome, err error) {
	s, err := newStage(ctx)
	if err != nil {
		return result, err
	}
	defer s.close()
	f, err := r.prepare(s)
	if err != nil {
		return result, err
	}

	var trials []trial
	var all []figure
	for _, e := range slices.Concat([]entrant{f.ours}, f.peers, f.limits) {
		for _, setting := range e.settings {
			trials = append(trials, setting.run)
			all = append(all, figure{Entrant: e.name, Setting: setting.name, Target: e.target})
		}
	}
	for round := range *rounds {
		for turn := range trials {
			i := (round + turn) % len(trials)
			rate, err := trials[i](ctx)
			if err != nil {
				return result, fmt.Errorf("%s: %w", all[i].title(), err)
			}
			log.Printf("%s, round %d: %s: %s", r.name, round+1, all[i].title(), describe(rate, f.bytes))
			all[i].Rates = append(all[i].Rates, rate)
			slices.Sort(all[i].Rates)
		}
	}

	result = outcome{Work: r.work, Bytes: f.bytes, Ours: all[0], All: all}
	rest := all[1:]
	for _, peer := range f.peers {
		result.Peers = append(result.Peers, fastest(rest[:len(peer.settings)]))
		rest = rest[len(peer.settings):]
	}
	result.Limits = rest
	return result, nil
}
