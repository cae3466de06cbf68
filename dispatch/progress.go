package dispatch

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

// A Phase is a stage of a pull.
type Phase int32

// The phases, in order. A pull whose source changes goes back to PhaseListing.
const (
	PhaseConnecting Phase = iota
	PhaseListing
	PhaseWaiting // for another pull into the same destination
	PhaseTransferring
	PhaseCommitting
	PhaseDone
	PhaseVerifying // a destination that may be the expected version; it comes first
)

func (p Phase) String() string {
	return nameOf([]string{"connecting", "listing", "waiting", "transferring", "committing", "done", "verifying"}, p)
}

// Progress counts the work of one pull. The zero value is ready for use, and
// Snapshot may be called at any time from any goroutine.
type Progress struct {
	phase        atomic.Int32
	files, bytes atomic.Int64
	counters     pipeline.Counters
}

// A Snapshot is the state of a pull at one moment.
type Snapshot struct {
	Phase Phase
	// The totals are known from PhaseTransferring on.
	TotalFiles, TotalBytes int64
	// What is done has been verified, whether it was fetched or already there.
	DoneFiles, DoneBytes int64
	FetchedBytes         int64
}

// Snapshot returns the current state.
func (p *Progress) Snapshot() Snapshot {
	return Snapshot{
		Phase:        Phase(p.phase.Load()),
		DoneFiles:    p.counters.Files.Load(),
		DoneBytes:    p.counters.Bytes.Load(),
		FetchedBytes: p.counters.Fetched.Load(),
		TotalFiles:   p.files.Load(),
		TotalBytes:   p.bytes.Load(),
	}
}

func (p *Progress) enter(phase Phase) { p.phase.Store(int32(phase)) }

func (p *Progress) reset() {
	p.counters.Fetched.Store(0)
	p.start(PhaseConnecting, 0, 0)
}

func (p *Progress) start(phase Phase, files, bytes int64) {
	p.counters.Files.Store(0)
	p.counters.Bytes.Store(0)
	p.files.Store(files)
	p.bytes.Store(bytes)
	p.enter(phase)
}

// pathsUsed sums up the paths that carried a pull's bytes.
type pathsUsed struct {
	mu        sync.Mutex
	transport string
	plain     bool
}

func (p *pathsUsed) add(transport string, encrypted bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.transport != "" && p.transport != transport {
		transport = "mixed"
	}
	p.transport, p.plain = transport, p.plain || !encrypted
}

func (p *pathsUsed) summary() (transport string, encrypted bool) {
	return cmp.Or(p.transport, "none"), p.transport != "" && !p.plain
}

// shares counts the bytes of each source and relay.
type shares struct {
	mu        sync.Mutex
	addresses []string
	bytes     map[string]*atomic.Int64
}

func (s *shares) of(address string) *atomic.Int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bytes == nil {
		s.bytes = map[string]*atomic.Int64{}
	}
	if s.bytes[address] == nil {
		s.addresses, s.bytes[address] = append(s.addresses, address), new(atomic.Int64)
	}
	return s.bytes[address]
}

// list leaves out those that gave nothing, but for the first few.
func (s *shares) list(first int) (results []SourceResult) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, address := range s.addresses {
		if bytes := s.bytes[address].Load(); bytes > 0 || i < first {
			results = append(results, SourceResult{address, bytes})
		}
	}
	return results
}
