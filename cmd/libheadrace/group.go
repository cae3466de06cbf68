package main

// #include "group_const.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/group"
)

type membership struct {
	*group.Group
	timeout time.Duration

	mu     sync.Mutex
	shared []*headrace.Region
}

func placeAt(p *C.const_place) group.Place {
	return group.Place{Rank: int(p.rank), Size: int(p.size), Address: C.GoString(p.address), Job: C.GoString(p.job)}
}

//export headrace_group_new
func headrace_group_new(place *C.const_place, timeout C.double, settings *C.const_string, out, engineOut *handle) *C.headrace_error {
	followEnvironment()
	config := group.Config{Timeout: duration(timeout)}
	var err error
	if config.Engine, err = configure(pairs(unsafe.Pointer(settings))); err != nil {
		return fail(invalidError{err})
	}
	if place != nil {
		config.Place = placeAt(place)
	} else if config.Place, err = group.FromEnv(); err != nil {
		return fail(coded(err))
	}
	g, err := group.New(config)
	if err != nil {
		return fail(coded(err))
	}
	*out = enter(&membership{Group: g, timeout: cmp.Or(config.Timeout, group.DefaultTimeout)}, 0)
	*engineOut = enter(engine{Engine: g.Engine(), config: config.Engine}, *out)
	return nil
}

// A leftError has the code of a peer that is lost.
type leftError struct{ error }

func (leftError) Unwrap() error { return headrace.ErrPeerLost }

// coded gives the group's own kinds of error their codes.
func coded(err error) error {
	switch {
	case errors.Is(err, group.ErrInvalid), errors.Is(err, group.ErrMismatch):
		return invalidError{err}
	case errors.Is(err, group.ErrLeft):
		return leftError{err}
	}
	return err
}

// blaming makes work whose result names the rank to blame for its error.
func blaming(run work) work {
	return func(ctx context.Context, out *result) error {
		err := run(ctx, out)
		if culprit, ok := errors.AsType[*group.RankError](err); ok {
			out.bytes = C.int64_t(culprit.Rank)
		} else if err != nil {
			out.bytes = -1
		}
		return coded(err)
	}
}

func startOnGroup(h handle, op *handle, run func(*membership, context.Context) error) *C.headrace_error {
	return with(h, func(m *membership) error {
		start(op, blaming(func(ctx context.Context, _ *result) error { return run(m, ctx) }))
		return nil
	})
}

func (m *membership) describe() fields {
	place, ranks := m.Place(), []fields{}
	for _, s := range m.Status() {
		var transport any
		if s.Transport != headrace.Auto {
			transport = s.Transport
		}
		ranks = append(ranks, fields{"rank": s.Rank, "address": s.Address, "state": s.State, "transport": transport, "encrypted": s.Encrypted, "error": message(s.Err)})
	}
	return fields{"rank": place.Rank, "size": place.Size, "address": place.Address, "job": place.Job, "epoch": m.Epoch(), "ranks": ranks}
}

//export headrace_group_prepare
func headrace_group_prepare(h handle, place *C.const_place) *C.headrace_error {
	return with(h, func(m *membership) error {
		if place == nil {
			return coded(m.Prepare(m.Place()))
		}
		return coded(m.Prepare(placeAt(place)))
	})
}

//export headrace_group_prepare_without
func headrace_group_prepare_without(h handle, ranks *C.const_int64, count C.int64_t) *C.headrace_error {
	return with(h, func(m *membership) error {
		gone, err := borrow[int](unsafe.Pointer(ranks), count) // an int has 64 bits wherever the engine builds
		if err != nil {
			return err
		}
		place, err := m.Without(gone...)
		if err == nil {
			err = m.Prepare(place)
		}
		return coded(err)
	})
}

//export headrace_group_connect
func headrace_group_connect(h handle, op *handle) *C.headrace_error {
	return startOnGroup(h, op, (*membership).Connect)
}

//export headrace_group_fail
func headrace_group_fail(h handle, reason *C.const_char) *C.headrace_error {
	return with(h, func(m *membership) error {
		m.Fail(errors.New(C.GoString(reason)))
		return nil
	})
}

//export headrace_group_probe
func headrace_group_probe(h handle, rank C.int64_t, op *handle) *C.headrace_error {
	return startOnGroup(h, op, func(m *membership, ctx context.Context) error {
		_, err := m.Probe(ctx, int(rank))
		return err
	})
}

//export headrace_group_barrier
func headrace_group_barrier(h handle, op *handle) *C.headrace_error {
	return startOnGroup(h, op, (*membership).Barrier)
}

//export headrace_group_flush
func headrace_group_flush(h handle, op *handle) *C.headrace_error {
	return startOnGroup(h, op, (*membership).Flush)
}

//export headrace_group_decline
func headrace_group_decline(h handle, reason *C.const_char, op *handle) *C.headrace_error {
	why := errors.New(C.GoString(reason))
	return startOnGroup(h, op, func(m *membership, ctx context.Context) error { return m.Decline(ctx, why) })
}

//export headrace_group_broadcast
func headrace_group_broadcast(h handle, first *C.const_buffer, count, root C.int64_t, op *handle) *C.headrace_error {
	written := func(m *membership, _ int) bool { return m.Rank() != int(root) }
	return startCollective(h, first, count, op, written, func(ctx context.Context, m *membership, buffers []group.Buffer) error {
		return m.Broadcast(ctx, int(root), buffers...)
	})
}

//export headrace_group_all_gather
func headrace_group_all_gather(h handle, first *C.const_buffer, count C.int64_t, op *handle) *C.headrace_error {
	if count == 0 {
		return fail(invalidf("an all-gather needs an input"))
	}
	written := func(_ *membership, i int) bool { return i > 0 }
	return startCollective(h, first, count, op, written, func(ctx context.Context, m *membership, buffers []group.Buffer) error {
		return m.AllGather(ctx, buffers[0], buffers[1:]...)
	})
}

// startCollective declines the collective if a buffer cannot be used.
func startCollective(h handle, first *C.const_buffer, count C.int64_t, op *handle,
	written func(*membership, int) bool, run func(context.Context, *membership, []group.Buffer) error,
) *C.headrace_error {
	given, err := borrow[C.headrace_buffer](unsafe.Pointer(first), count)
	if err != nil {
		return fail(err)
	}
	lent := lendAll(given)
	m, err := find[*membership](h)
	if err != nil {
		lent.end()
		return fail(err)
	}
	start(op, blaming(func(ctx context.Context, _ *result) error {
		defer lent.end()
		buffers := make([]group.Buffer, len(lent))
		for i, b := range lent {
			if err := b.open(ctx, m, written(m, i), true); err != nil {
				return cmp.Or(m.Decline(ctx, err), err)
			}
			buffers[i] = group.Buffer{Region: b.region, Label: b.label}
		}
		return run(ctx, m, buffers)
	}))
	return nil
}

func (m *membership) addShared(r *headrace.Region) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.shared = append(m.shared, r)
}

func (m *membership) removeShared(r *headrace.Region) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if i := slices.Index(m.shared, r); i >= 0 {
		m.shared = slices.Delete(m.shared, i, i+1)
	}
}

// findShared returns the symmetric region that holds the memory, which saves registering it.
// The address proves that it is the same memory, as long as the region is open.
func (m *membership) findShared(memory *C.const_memory) (_ *headrace.Region, offset int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.shared {
		start := cmp.Or(r.GPUPointer(), uintptr(unsafe.Pointer(unsafe.SliceData(r.Bytes()))))
		if offset := int64(memory.address) - int64(start); start != 0 && offset >= 0 && int64(memory.size) <= r.Size()-offset {
			if release, err := r.Hold(); err == nil {
				release()
				return r, offset
			}
		}
	}
	return nil, 0
}
