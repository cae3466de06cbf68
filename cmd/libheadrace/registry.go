package main

// #include "const.h"
import "C"

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/cuda"
)

// A loan is a region of the caller's memory, whose cookie is posted when it ends.
type loan struct {
	*headrace.Region
	cookie atomic.Uint64
	// end is called by the engine for GPU memory, and by Close for the host's.
	end func()
}

func release(cookie uint64) {
	if cookie != 0 {
		events.post(event{kind: C.HEADRACE_EVENT_RELEASED, cookie: C.uint64_t(cookie)})
	}
}

func onGPU(memory *C.const_memory) bool { return memory.flags&C.HEADRACE_GPU != 0 }

// register ends the loan at once if it fails.
func register(e *headrace.Engine, memory *C.const_memory) (_ *loan, err error) {
	l := new(loan)
	l.cookie.Store(uint64(memory.cookie))
	l.end = func() { release(l.cookie.Swap(0)) }
	if onGPU(memory) {
		l.Region, err = e.RegisterGPU(uintptr(memory.address), int64(memory.size), l.end)
	} else if bytes, invalid := borrow[byte](unsafe.Add(nil, memory.address), memory.size); invalid != nil {
		err = invalid
	} else {
		l.Region, err = e.Register(bytes)
	}
	if err != nil {
		l.end()
	}
	return l, err
}

func (l *loan) close() {
	if _ = l.Close(); l.Location() == headrace.Host {
		l.end()
	}
}

// A registry has regions for a set of tensors that is given again and again, and
// keeps those that are still good. An address proves nothing, since it can be
// freed and allocated again. So GPU memory is known by the driver's number for
// its allocation, and host memory is kept only where no adapter can have pinned it.
type registry struct {
	engine  *headrace.Engine
	hasRDMA func() bool
	loans   map[place]*loan
}

type place struct {
	address, size uint64
	allocation    cuda.AllocationID
	// round differs in each call of replace, for memory that cannot be known again.
	round uint64
}

var rounds atomic.Uint64

func newRegistry(e *headrace.Engine) *registry {
	return &registry{engine: e, hasRDMA: sync.OnceValue(func() bool {
		return slices.ContainsFunc(e.RDMAPorts(), func(port headrace.RDMAPort) bool { return port.Err == nil })
	})}
}

func (r *registry) placeOf(memory *C.const_memory, round uint64) place {
	p := place{address: uint64(memory.address), size: uint64(memory.size)}
	var known bool
	if onGPU(memory) {
		p.allocation, known = cuda.Identify(uintptr(memory.address), int64(memory.size))
	} else {
		known = !r.hasRDMA()
	}
	if !known {
		p.round = round
	}
	return p
}

// replace returns a region for each memory that has bytes, and closes all others.
// It takes over every cookie, even if it fails.
func (r *registry) replace(memories []*C.const_memory) (regions []*headrace.Region, err error) {
	round, kept := rounds.Add(1), make(map[place]*loan, len(memories))
	regions = make([]*headrace.Region, len(memories))
	for i, memory := range memories {
		if memory.size == 0 || err != nil {
			release(uint64(memory.cookie))
			continue
		}
		p := r.placeOf(memory, round)
		l := cmp.Or(kept[p], r.loans[p])
		if l != nil {
			release(l.cookie.Swap(uint64(memory.cookie)))
		} else if l, err = register(r.engine, memory); err != nil {
			continue
		}
		delete(r.loans, p)
		kept[p], regions[i] = l, l.Region
	}
	r.clear()
	r.loans = kept
	return regions, err
}

// allocations returns a place in each allocation on a GPU that is known.
func (r *registry) allocations() []place {
	known := map[cuda.AllocationID]place{}
	for p := range r.loans {
		if p.round == 0 && p.allocation != (cuda.AllocationID{}) {
			known[p.allocation] = p
		}
	}
	return slices.Collect(maps.Values(known))
}

// isRenewed reports whether the GPU memory has been freed, even if its address is in use again.
func (p place) isRenewed() bool {
	now, _ := cuda.Identify(uintptr(p.address), int64(p.size))
	return now != p.allocation
}

func (r *registry) clear() {
	for _, l := range r.loans {
		l.close()
	}
	r.loans = nil
}
