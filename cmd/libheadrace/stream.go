package main

// #include "const.h"
import "C"

import (
	"context"
	"errors"
	"io"
	"time"
	"unsafe"

	"github.com/headrace/headrace"
)

type listener struct {
	*headrace.StreamListener
	engine handle
}

//export headrace_stream_listen
func headrace_stream_listen(h handle, name *C.const_char, out *handle) *C.headrace_error {
	return create(h, out, func(e engine) (io.Closer, error) {
		listening, err := e.ListenStream(C.GoString(name))
		return listener{listening, h}, err
	})
}

// accept gives the stream to the engine, since it outlives the listener.
func (l listener) accept(ctx context.Context, _ handle) (handle, error) {
	accepted, err := l.Accept(ctx)
	if err != nil {
		return 0, err
	}
	return enter(newStream(accepted), l.engine), nil
}

//export headrace_stream_open
func headrace_stream_open(h handle, name *C.const_char, op *handle) *C.headrace_error {
	text := C.GoString(name)
	return startMaking(h, op, func(ctx context.Context, p peer) (io.Closer, error) {
		opened, err := p.OpenStream(ctx, text)
		return newStream(opened), err
	})
}

type stream struct {
	*headrace.Stream
	reads, writes half
}

func newStream(s *headrace.Stream) stream {
	return stream{s, half{make(chan struct{}, 1), s.Read, s.SetReadDeadline}, half{make(chan struct{}, 1), s.Write, s.SetWriteDeadline}}
}

func (s stream) describe() fields { return fields{"peer_id": s.Peer().ID()} }

// A half is one direction of a stream. A call is cancelled by a deadline, which
// would end any other too, so calls take turns.
type half struct {
	turn        chan struct{}
	move        func([]byte) (int, error)
	setDeadline func(time.Time) error
}

func (h half) start(buffer unsafe.Pointer, size C.int64_t, op *handle) error {
	bytes, err := borrow[byte](buffer, size)
	if err != nil {
		return err
	}
	start(op, func(ctx context.Context, out *result) error {
		n, err := h.run(ctx, bytes)
		out.bytes = C.int64_t(n)
		return err
	})
	return nil
}

func (h half) run(ctx context.Context, bytes []byte) (int, error) {
	select {
	case h.turn <- struct{}{}:
		defer func() { <-h.turn }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = h.setDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	n, err := h.move(bytes)
	if !stop() {
		<-interrupted
		_ = h.setDeadline(time.Time{})
		if err != nil {
			err = ctx.Err()
		}
	}
	if errors.Is(err, io.EOF) && !errors.Is(err, headrace.ErrPeerLost) {
		err = nil
	}
	return n, err
}

//export headrace_stream_read
func headrace_stream_read(h handle, buffer unsafe.Pointer, size C.int64_t, op *handle) *C.headrace_error {
	return with(h, func(s stream) error { return s.reads.start(buffer, size, op) })
}

//export headrace_stream_write
func headrace_stream_write(h handle, buffer C.const_pointer, size C.int64_t, op *handle) *C.headrace_error {
	return with(h, func(s stream) error { return s.writes.start(unsafe.Pointer(buffer), size, op) })
}

//export headrace_stream_close_write
func headrace_stream_close_write(h handle) *C.headrace_error {
	return with(h, func(s stream) error { return s.CloseWrite() })
}
