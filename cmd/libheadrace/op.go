package main

// #include <stdlib.h>
// #include "const.h"
import "C"

import (
	"context"
	"encoding/json"
	"io"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

type result = C.headrace_result

// An operation runs on a goroutine, so that its caller can stop waiting to run
// a signal handler.
type operation struct {
	cancel  func()
	done    chan struct{}
	result  result // its pointers are to C memory
	err     error
	claimed atomic.Bool // result.object has reached the caller
	free    sync.Once
}

type work func(ctx context.Context, out *result) error

func start(op *handle, run work) { begin(op, func(context.Context) work { return run }) }

// begin is start for work whose first part has to run before the call returns.
func begin(op *handle, first func(context.Context) work) {
	ctx, cancel := context.WithCancel(context.Background())
	o := &operation{cancel: cancel, done: make(chan struct{})}
	*op = enter(o, 0)
	rest := first(ctx)
	go func() {
		defer close(o.done)
		defer cancel()
		o.err = rest(ctx, &o.result)
		o.result.done = true
	}()
}

// startOn starts an operation on the object that h names.
func startOn[T any](h handle, op *handle, run func(context.Context, T, *result) error) *C.headrace_error {
	return with(h, func(object T) error {
		start(op, func(ctx context.Context, out *result) error { return run(ctx, object, out) })
		return nil
	})
}

// startMaking starts an operation whose result is an object that owner owns.
func startMaking[T any](owner handle, op *handle, build func(context.Context, T) (io.Closer, error)) *C.headrace_error {
	return startOn(owner, op, func(ctx context.Context, object T, out *result) error {
		made, err := build(ctx, object)
		if err == nil {
			out.object = enter(made, owner)
		}
		return err
	})
}

func setJSON(out *result, value any) error {
	text, err := json.Marshal(value)
	out.text = C.CString(string(text))
	return err
}

func (o *operation) stop() {
	o.cancel()
	<-o.done
}

func (o *operation) Close() error {
	o.stop()
	o.free.Do(func() {
		C.free(unsafe.Pointer(o.result.text))
		C.free(o.result.data)
		if !o.claimed.Load() {
			_ = closeHandle(o.result.object)
		}
	})
	return nil
}

func (o *operation) endsWithin(patience time.Duration) bool {
	var expired <-chan time.Time
	select {
	case <-o.done:
		return true
	default:
	}
	if patience >= 0 {
		timer := time.NewTimer(patience)
		defer timer.Stop()
		expired = timer.C
	}
	select {
	case <-o.done:
		return true
	case <-expired:
		return false
	}
}

//export headrace_wait
func headrace_wait(op handle, seconds C.double, out *result) *C.headrace_error {
	store(out, result{})
	return with(op, func(o *operation) error {
		if !o.endsWithin(duration(seconds)) {
			return nil
		}
		o.claimed.Store(true)
		store(out, o.result)
		return o.err
	})
}

//export headrace_cancel
func headrace_cancel(op handle) {
	if o, err := find[*operation](op); err == nil {
		o.stop()
	}
}

//export headrace_finish
func headrace_finish(op handle, out *result) {
	o, err := find[*operation](op)
	if err != nil {
		return
	}
	_ = closeHandle(op)
	if out != nil {
		last := o.result
		last.text, last.data = nil, nil
		store(out, last)
	}
}

//export headrace_detach
func headrace_detach(op handle) {
	if o, err := find[*operation](op); err == nil {
		go func() {
			<-o.done
			_ = closeHandle(op)
		}()
	}
}
