package main

// #include <stdlib.h>
// #include "const.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
)

type region struct {
	*headrace.Region
	engine   *headrace.Engine
	readOnly bool
}

func (r region) describe() fields {
	address := uintptr(unsafe.Pointer(unsafe.SliceData(r.Bytes())))
	if r.Location() == headrace.GPU {
		address = r.GPUPointer()
	}
	return fields{"size": r.Size(), "location": r.Location().String(), "address": address}
}

var errReadOnly = errors.New("the memory is read-only")

// allows keeps writes from memory that may be mapped read-only, where they would end the process.
func (r region) allows(rights headrace.Rights) error {
	if r.readOnly && rights&headrace.Write != 0 {
		return errReadOnly
	}
	return nil
}

//export headrace_alloc
func headrace_alloc(h handle, device C.int32_t, size C.int64_t, out *handle) *C.headrace_error {
	return create(h, out, func(e engine) (_ io.Closer, err error) {
		r := region{engine: e.Engine}
		if device < 0 {
			r.Region, err = e.Alloc(int64(size))
		} else {
			r.Region, err = e.AllocGPU(int(device), int64(size))
		}
		return r, err
	})
}

//export headrace_register
func headrace_register(h handle, memory *C.const_memory, out *handle) *C.headrace_error {
	e, err := find[engine](h)
	if err != nil {
		return refuse([]*C.const_memory{memory}, err)
	}
	lent := *memory
	if !onGPU(memory) {
		lent.cookie = 0
	}
	l, err := register(e.Engine, &lent)
	if err == nil {
		*out = enter(region{l.Region, e.Engine, memory.flags&C.HEADRACE_READ_ONLY != 0}, h)
	}
	return fail(err)
}

//export headrace_register_file
func headrace_register_file(h handle, fd C.int, out *handle) *C.headrace_error {
	return create(h, out, func(e engine) (io.Closer, error) {
		// An os.File closes its descriptor when it is collected.
		own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return nil, invalidf("descriptor %d: %w", fd, err)
		}
		file := os.NewFile(uintptr(own), fmt.Sprint("descriptor ", fd))
		defer file.Close()
		registered, err := e.RegisterFile(file)
		return region{Region: registered, engine: e.Engine}, err
	})
}

type hold func()

func (release hold) Close() error {
	release()
	return nil
}

//export headrace_hold
func headrace_hold(h handle, out *handle) *C.headrace_error {
	return with(h, func(r region) error {
		release, err := r.Hold()
		if err == nil {
			*out = enter(hold(release), 0)
		}
		return err
	})
}

//export headrace_read_at
func headrace_read_at(h handle, buffer unsafe.Pointer, size, offset C.int64_t) *C.headrace_error {
	return with(h, func(r region) error { return r.copyAt(r.ReadAt, buffer, size, offset) })
}

//export headrace_write_at
func headrace_write_at(h handle, buffer C.const_pointer, size, offset C.int64_t) *C.headrace_error {
	return with(h, func(r region) error {
		if err := r.allows(headrace.Write); err != nil {
			return err
		}
		return r.copyAt(r.WriteAt, unsafe.Pointer(buffer), size, offset)
	})
}

func (r region) copyAt(move func([]byte, int64) (int, error), buffer unsafe.Pointer, size, offset C.int64_t) error {
	bytes, err := borrow[byte](buffer, size)
	if err == nil {
		_, err = move(bytes, int64(offset))
	}
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%w: %d bytes at %d of a region of %d", headrace.ErrRange, size, offset, r.Size())
	}
	return err
}

//export headrace_wait_stream
func headrace_wait_stream(h handle, stream C.uint64_t, op *handle) *C.headrace_error {
	return startOn(h, op, func(ctx context.Context, r region, _ *result) error { return r.WaitStream(ctx, uintptr(stream)) })
}

type export struct {
	*headrace.Export
	rights headrace.Rights
}

func (x export) describe() fields { return fields{"token": x.Token()} }

//export headrace_export
func headrace_export(h handle, offset, length C.int64_t, rights C.uint32_t, lifetime C.double, out *handle) *C.headrace_error {
	return create(h, out, func(r region) (io.Closer, error) {
		if rights < C.HEADRACE_READ || rights > C.HEADRACE_READ|C.HEADRACE_WRITE {
			return nil, invalidf("%d is not a set of rights", rights)
		}
		config := headrace.ExportConfig{Offset: int64(offset), Length: int64(length), Rights: headrace.Rights(rights), Lifetime: duration(lifetime)}
		if err := r.allows(config.Rights); err != nil {
			return nil, err
		}
		opened, err := r.Export(config)
		return export{opened, config.Rights}, err
	})
}

//export headrace_export_update
func headrace_export_update(h, to handle, offset, length C.int64_t) *C.headrace_error {
	return with(h, func(x export) error {
		r, err := find[region](to)
		if err != nil {
			return err
		}
		if err := r.allows(x.rights); err != nil {
			return err
		}
		if err := x.Update(r.Region, int64(offset), int64(length)); err != nil {
			return err
		}
		move(h, to)
		return nil
	})
}

//export headrace_notification
func headrace_notification(h handle, op *handle) *C.headrace_error {
	return startOn(h, op, func(ctx context.Context, x export, out *result) error {
		arrived, err := x.Notification(ctx)
		if err == nil {
			out.text, out.data, out.bytes = C.CString(arrived.Peer.ID()), C.CBytes(arrived.Message), C.int64_t(len(arrived.Message))
		}
		return err
	})
}
