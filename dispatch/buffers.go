package dispatch

import (
	"context"
	"sync"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
	"github.com/headrace/headrace/internal/memory"
)

// A bufferPool holds what workers receive into. Buffers share regions, each of one huge page.
type bufferPool struct {
	engine *headrace.Engine
	paths  *pathsUsed

	mu      sync.Mutex
	byStart map[*byte]*buffer
	free    []*buffer
}

// A buffer is pipeline.BatchBytes of a region, and belongs to one worker until its Close.
type buffer struct {
	pool   *bufferPool
	region *headrace.Region
	start  int64
}

func (p *bufferPool) take() (*buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.free) == 0 {
		region, err := p.engine.Alloc(memory.HugePage)
		if err != nil {
			return nil, err
		}
		if p.byStart == nil {
			p.byStart = map[*byte]*buffer{}
		}
		for start := int64(0); start < memory.HugePage; start += pipeline.BatchBytes {
			b := &buffer{p, region, start}
			p.free, p.byStart[&region.Bytes()[start]] = append(p.free, b), b
		}
	}
	b := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	return b, nil
}

// holding returns the buffer whose Read returned data.
func (p *bufferPool) holding(data []byte) *buffer {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.byStart[&data[0]]
}

func (p *bufferPool) close() {
	for _, b := range p.byStart {
		_ = b.region.Close()
	}
}

// Read returns spans end to end, which the caller must verify. It sets their local offsets.
func (b *buffer) Read(ctx context.Context, from *headrace.Remote, spans []headrace.Span) ([]byte, error) {
	end := b.start
	for i := range spans {
		spans[i].Local, end = end, end+spans[i].Length
	}
	result, err := from.Read(ctx, b.region, spans, headrace.CallerChecks())
	if err != nil {
		return nil, err
	}
	b.pool.paths.add(result.Transport.String(), result.Encrypted)
	return b.region.Bytes()[b.start:end], nil
}

func (b *buffer) Close() {
	b.pool.mu.Lock()
	defer b.pool.mu.Unlock()
	b.pool.free = append(b.pool.free, b)
}
