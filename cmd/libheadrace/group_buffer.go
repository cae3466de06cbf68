package main

// #include "group_const.h"
import "C"

import (
	"context"
	"errors"
	"time"

	"github.com/headrace/headrace"
)

// A lentBuffer is a copy of a headrace_buffer, and its region once it is open. Each
// must be ended, which returns its cookie.
type lentBuffer struct {
	given C.headrace_buffer
	label string

	region       *headrace.Region
	offset, size int64 // of the buffer in the region
	loan         *loan // if the region was made for it
}

type lentBuffers []*lentBuffer

func lend(given C.headrace_buffer) *lentBuffer {
	b := &lentBuffer{given: given, label: C.GoString(given.label)}
	b.given.label = nil
	return b
}

func lendAll(given []C.headrace_buffer) lentBuffers {
	all := make(lentBuffers, len(given))
	for i := range given {
		all[i] = lend(given[i])
	}
	return all
}

// open finds or makes the region, which with whole is no more than the buffer, and waits for the stream.
func (b *lentBuffer) open(ctx context.Context, m *membership, written, whole bool) error {
	if err := b.locate(m, written, whole); err != nil || !b.given.after_stream {
		return err
	}
	// The GPU's work may be as slow as a rank's, which the engine's timeout is not meant for.
	for began := time.Now(); ; {
		err := b.region.WaitStream(ctx, uintptr(b.given.cuda_stream))
		if !errors.Is(err, headrace.ErrTimeout) || time.Since(began) > m.timeout {
			return err
		}
	}
}

func (b *lentBuffer) locate(m *membership, written, whole bool) (err error) {
	memory, rights := &b.given.memory, headrace.Read
	if written {
		rights = headrace.Write
	}
	if b.given.region != 0 {
		r, err := find[region](b.given.region)
		if err != nil {
			return err
		}
		b.region, b.size = r.Region, r.Size()
		return r.allows(rights)
	}
	if err := (region{readOnly: memory.flags&C.HEADRACE_READ_ONLY != 0}).allows(rights); err != nil {
		return err
	}
	if b.size = int64(memory.size); b.size == 0 { // an empty tensor has no address on its GPU
		memory.flags &^= C.HEADRACE_GPU
	} else if r, offset := m.findShared(memory); r != nil && (!whole || r.Size() == b.size) {
		b.region, b.offset = r, offset
		return nil
	}
	l, err := register(m.Engine(), memory)
	if memory.cookie = 0; err == nil {
		b.region, b.loan = l.Region, l
	}
	return err
}

func (b *lentBuffer) end() {
	if release(uint64(b.given.memory.cookie)); b.loan != nil {
		b.loan.close()
	}
}

func (all lentBuffers) end() {
	for _, b := range all {
		b.end()
	}
}
