package main

// #include "const.h"
import "C"

import (
	"context"
	"errors"
	"io"
	"slices"
	"unsafe"

	"github.com/headrace/headrace"
)

type remote struct{ *headrace.Remote }

func (r remote) describe() fields {
	return fields{"size": r.Size(), "rights": uint8(r.Rights()), "location": r.Location().String()}
}

//export headrace_attach
func headrace_attach(h handle, token *C.const_char, op *handle) *C.headrace_error {
	text := C.GoString(token)
	return startMaking(h, op, func(ctx context.Context, p peer) (io.Closer, error) {
		attached, err := p.Attach(ctx, text)
		return remote{attached}, err
	})
}

// spansAt relies on the two kinds of span having one layout.
func spansAt(first *C.const_span, count C.int64_t) ([]headrace.Span, error) {
	return borrow[headrace.Span](unsafe.Pointer(first), count)
}

func optionsOf(batch *C.const_batch) (options []headrace.Option, err error) {
	if batch.via < C.HEADRACE_AUTO || batch.via > C.HEADRACE_TCP {
		return nil, invalidf("%d is not a transport", batch.via)
	}
	if batch.via != C.HEADRACE_AUTO {
		options = append(options, headrace.Via(headrace.Transport(batch.via)))
	}
	if batch.after_stream {
		options = append(options, headrace.AfterStream(uintptr(batch.cuda_stream)))
	}
	if batch.notification != nil {
		var message []byte
		message, err = borrow[byte](batch.notification, batch.notification_size)
		options = append(options, headrace.Notify(message))
	}
	return options, err
}

// A direction is reading or writing.
type direction struct {
	localRights headrace.Rights
	run         func(*headrace.Remote, context.Context, *headrace.Region, []headrace.Span, ...headrace.Option) (headrace.Result, error)
	start       func(*headrace.Remote, context.Context, *headrace.Region, []headrace.Span, ...headrace.Option) *headrace.Op
}

var (
	reading = direction{headrace.Write, (*headrace.Remote).Read, (*headrace.Remote).StartRead}
	writing = direction{headrace.Read, (*headrace.Remote).Write, (*headrace.Remote).StartWrite}
)

func (d direction) transfer(h, local handle, batch *C.const_batch, op *handle) *C.headrace_error {
	r, err := find[region](local)
	spans, spansErr := spansAt(batch.spans, batch.span_count)
	options, optionsErr := optionsOf(batch)
	if err := errors.Join(err, spansErr, optionsErr, r.allows(d.localRights)); err != nil {
		return fail(err)
	}
	return with(h, func(other remote) error {
		begin(op, func(ctx context.Context) work {
			wait := func() (headrace.Result, error) { return d.run(other.Remote, ctx, r.Region, spans, options...) }
			if !batch.borrow_spans || batch.after_stream { // starting copies the spans and marks the stream
				wait = d.start(other.Remote, ctx, r.Region, spans, options...).Wait
			}
			return func(_ context.Context, out *result) error {
				moved, err := wait()
				out.bytes, out.transport = C.int64_t(moved.Bytes), C.int32_t(moved.Transport)
				out.encrypted, out.direct = C.bool(moved.Encrypted), C.bool(moved.Direct)
				return err
			}
		})
		return nil
	})
}

//export headrace_read
func headrace_read(h, local handle, batch *C.const_batch, op *handle) *C.headrace_error {
	return reading.transfer(h, local, batch, op)
}

//export headrace_write
func headrace_write(h, local handle, batch *C.const_batch, op *handle) *C.headrace_error {
	return writing.transfer(h, local, batch, op)
}

//export headrace_copy
func headrace_copy(destination, source handle, first *C.const_span, count C.int64_t, op *handle) *C.headrace_error {
	to, err := find[region](destination)
	spans, spansErr := spansAt(first, count)
	if err := errors.Join(err, spansErr, to.allows(headrace.Write)); err != nil {
		return fail(err)
	}
	spans = slices.Clone(spans)
	return startOn(source, op, func(ctx context.Context, from region, _ *result) error {
		return to.engine.Copy(ctx, to.Region, from.Region, spans)
	})
}
