package main

// #include "group_const.h"
import "C"

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/group"
)

type symmetric struct {
	*group.Symmetric
	membership *membership
}

func (s symmetric) Close() error {
	s.membership.removeShared(s.Region())
	return s.Symmetric.Close()
}

//export headrace_group_share
func headrace_group_share(h handle, name *C.const_char, regionHandle handle, op *handle) *C.headrace_error {
	text := C.GoString(name)
	return with(h, func(m *membership) error {
		r, err := find[region](regionHandle)
		if err := cmp.Or(err, r.allows(headrace.Write)); err != nil {
			return err
		}
		start(op, blaming(func(ctx context.Context, out *result) error {
			shared, err := m.Share(ctx, text, r.Region)
			if err == nil {
				m.addShared(r.Region)
				out.object = enter(symmetric{shared, m}, h)
			}
			return err
		}))
		return nil
	})
}

// An access is a put or a get whose buffer is open.
type access struct {
	symmetric
	rank  int
	local *lentBuffer
	spans []headrace.Span // in the buffer's region
}

// startAccess leaves it to run to end the buffer.
func startAccess(h handle, given *C.const_access, written bool, op *handle, run func(context.Context, access) error) *C.headrace_error {
	s, err := find[symmetric](h)
	spans, invalid := spansAt(given.spans, given.span_count)
	a := access{s, int(given.rank), lend(given.local), slices.Clone(spans)}
	if err := cmp.Or(err, invalid); err != nil {
		a.local.end()
		return fail(err)
	}
	start(op, blaming(func(ctx context.Context, _ *result) error {
		if err := a.open(ctx, written); err != nil {
			a.local.end()
			return err
		}
		return run(ctx, a)
	}))
	return nil
}

func (a access) open(ctx context.Context, written bool) error {
	if err := a.local.open(ctx, a.membership, written, false); err != nil {
		return err
	}
	for i, span := range a.spans {
		if span.Local < 0 || span.Length < 0 || span.Local > a.local.size-span.Length {
			return fmt.Errorf("%w: span %d is %d bytes at %d of a buffer of %d", headrace.ErrRange, i, span.Length, span.Local, a.local.size)
		}
		a.spans[i].Local += a.local.offset
	}
	return nil
}

//export headrace_group_get
func headrace_group_get(h handle, given *C.const_access, op *handle) *C.headrace_error {
	return startAccess(h, given, true, op, func(ctx context.Context, a access) error {
		defer a.local.end()
		return a.Get(ctx, a.rank, a.local.region, a.spans)
	})
}

//export headrace_group_put
func headrace_group_put(h handle, given *C.const_access, op *handle) *C.headrace_error {
	var options []group.PutOption
	if given.has_signal {
		options = append(options, group.Signal(uint32(given.signal)))
	}
	if !given.background {
		return startAccess(h, given, false, op, func(ctx context.Context, a access) error {
			defer a.local.end()
			return a.Put(ctx, a.rank, a.local.region, a.spans, options...)
		})
	}
	return startAccess(h, given, false, op, func(ctx context.Context, a access) error {
		// The put outlives this operation, which can cancel it only until it has started.
		putting, cancel := context.WithCancel(context.Background())
		defer context.AfterFunc(ctx, cancel)()
		put, err := a.StartPut(putting, a.rank, a.local.region, a.spans, options...)
		var rest handle
		start(&rest, func(context.Context, *result) error {
			defer a.local.end()
			defer cancel()
			if put != nil {
				_ = put.Wait() // a flush reports it
			}
			return nil
		})
		headrace_detach(rest)
		return err
	})
}

//export headrace_group_wait_signal
func headrace_group_wait_signal(h handle, rank C.int64_t, value C.uint32_t, op *handle) *C.headrace_error {
	return with(h, func(s symmetric) error {
		start(op, blaming(func(ctx context.Context, out *result) error {
			sender, err := s.WaitSignal(ctx, int(rank), uint32(value))
			out.bytes = C.int64_t(sender)
			return err
		}))
		return nil
	})
}
