package verbs

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// A PollMode says after which polls of a completion queue a waiter pauses.
type PollMode uint8

// The modes.
const (
	PollNone     PollMode = iota // after none
	PollBatch                    // after each that finds nothing
	PollEntry                    // after each, and it takes one completion at a time
	PollAdaptive                 // as PollBatch, with a pause that grows from nothing
)

var pollModeNames = []string{"none", "batch", "entry", "adaptive"}

func (m PollMode) String() string {
	if m > PollAdaptive {
		return fmt.Sprintf("invalid(%d)", uint8(m))
	}
	return pollModeNames[m]
}

// MarshalText implements encoding.TextMarshaler.
func (m PollMode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText takes none, batch, entry or adaptive.
func (m *PollMode) UnmarshalText(text []byte) error {
	index := slices.Index(pollModeNames, strings.ToLower(strings.TrimSpace(string(text))))
	if index < 0 {
		return fmt.Errorf("%q is not one of %s", text, strings.Join(pollModeNames, ", "))
	}
	*m = PollMode(index)
	return nil
}

// Polling says how a waiter polls before it sleeps.
type Polling struct {
	Spin  time.Duration // how long
	Delay time.Duration
	Mode  PollMode
}

// pauseAfter returns the pause after a poll that follows empty ones that found nothing.
func (p Polling) pauseAfter(empty int, found bool) time.Duration {
	switch {
	case p.Mode == PollNone, found && p.Mode != PollEntry:
		return 0
	case p.Mode == PollAdaptive:
		const steps = 16
		return p.Delay * time.Duration(min(empty, steps)) / steps
	}
	return p.Delay
}

// pause keeps the thread for a time too short to sleep.
func pause(d time.Duration) {
	const shortestSleep = 100 * time.Microsecond
	if d >= shortestSleep {
		time.Sleep(d)
		return
	}
	for start := time.Now(); time.Since(start) < d; {
	}
}
