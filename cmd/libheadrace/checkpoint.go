package main

// #include "const.h"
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
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/setting"
	"github.com/headrace/headrace/safetensors"
)

// idleRegistrations is how long a checkpoint keeps the regions of its last read.
// An adapter's registration can keep freed GPU memory from other uses.
const idleRegistrations = 5 * time.Minute

type checkpoint struct {
	*dispatch.Checkpoint
	lodging

	reading struct {
		sync.Mutex
		destinations *registry
		idle         *time.Timer
	}
	listed struct {
		sync.Mutex
		tensors []safetensors.Tensor
		count   int64
	}
}

func wantOf(want C.headrace_want) dispatch.Want {
	return dispatch.Want{AtLeast: int64(want.at_least), Exactly: int64(want.exactly), Wait: duration(want.wait)}
}

//export headrace_open
func headrace_open(h handle, text *C.const_char, options *C.const_open_options, op *handle) *C.headrace_error {
	followEnvironment() // the Hub and S3 have their settings there, even with the caller's engine
	source, err := dispatch.ParseSource(C.GoString(text))
	if err != nil {
		return fail(invalidError{err})
	}
	settings := pairs(unsafe.Pointer(options.settings))
	if !source.IsPeer() { // no peer will ask for the key, and the user may have none
		settings["key"] = headrace.NewKey()
	}
	timeout := duration(options.timeout)
	if timeout != 0 {
		settings["timeout"] = timeout.String()
	}
	direct, err := variable("direct", setting.Switch)
	if err != nil {
		return fail(err)
	}
	direct = direct || bool(options.direct)
	var home lodging
	// Only a publisher has versions to want, and its readers do not relay.
	if h == 0 && source.IsPeer() && !direct && options.want.at_least == 0 && options.want.exactly == 0 {
		home, err = lodgeRelay(settings)
	} else {
		home, err = lodge(h, settings)
	}
	if err != nil {
		return fail(err)
	}
	opts := dispatch.OpenOptions{
		Filter: dispatch.Filter{Include: texts(unsafe.Pointer(options.include)), Exclude: texts(unsafe.Pointer(options.exclude))},
		Expect: C.GoString(options.expect), Want: wantOf(options.want), FollowLinks: bool(options.follow_links),
		Wait: duration(options.want.wait), Timeout: cmp.Or(timeout, home.config.Timeout), Logger: home.config.Logger,
		Direct: direct, Rate: int64(options.rate),
	}
	start(op, func(ctx context.Context, out *result) error {
		opened, err := dispatch.Open(ctx, home.Engine, source, opts)
		if err != nil {
			return errors.Join(err, home.leave())
		}
		c := &checkpoint{Checkpoint: opened, lodging: home}
		c.reading.destinations = newRegistry(home.Engine)
		c.reading.idle = time.AfterFunc(idleRegistrations, c.unregister)
		out.object = enter(c, 0)
		return nil
	})
	return nil
}

func (c *checkpoint) unregister() {
	c.reading.Lock()
	defer c.reading.Unlock()
	c.reading.idle.Stop()
	c.reading.destinations.clear()
}

func (c *checkpoint) Close() error {
	err := c.Checkpoint.Close()
	c.unregister()
	return errors.Join(err, c.leave())
}

func (c *checkpoint) describe() fields {
	c.listed.Lock()
	defer c.listed.Unlock()
	if tensors := c.Tensors(); unsafe.SliceData(tensors) != unsafe.SliceData(c.listed.tensors) {
		c.listed.tensors = tensors
		c.listed.count++
	}
	version := c.Version()
	return fields{"id": version.ID, "version": version.Number, "listing": c.listed.count, "connected": c.Connected()}
}

//export headrace_list
func headrace_list(h handle, op *handle) *C.headrace_error {
	return startOn(h, op, func(_ context.Context, c *checkpoint, out *result) error {
		tensors := []fields{}
		for _, t := range c.Tensors() {
			tensors = append(tensors, fields{"name": t.Name, "dtype": t.DType, "shape": append([]int64{}, t.Shape...)})
		}
		return setJSON(out, fields{"metadata": c.Metadata(), "tensors": tensors})
	})
}

//export headrace_refresh
func headrace_refresh(h handle, want *C.const_want, op *handle) *C.headrace_error {
	wanted := wantOf(*want)
	return startOn(h, op, func(ctx context.Context, c *checkpoint, _ *result) error { return c.Refresh(ctx, wanted) })
}

//export headrace_release
func headrace_release(h handle) *C.headrace_error {
	return with(h, func(c *checkpoint) error {
		c.Release()
		return nil
	})
}

// boxAt copies a start and a shape of rank dimensions each.
func boxAt(first *C.int64_t, rank C.int64_t) (*safetensors.Box, error) {
	if first == nil {
		return nil, nil //nolint:nilnil // nil is the whole tensor
	}
	both, err := borrow[int64](unsafe.Pointer(first), 2*rank)
	both = slices.Clone(both)
	return &safetensors.Box{Start: both[:len(both)/2], Shape: both[len(both)/2:]}, err
}

//export headrace_load
func headrace_load(h handle, first *C.const_load, count C.int64_t, op *handle) *C.headrace_error {
	loads, err := borrow[C.headrace_tensor_load](unsafe.Pointer(first), count)
	if err != nil {
		return fail(err)
	}
	loads, reads := slices.Clone(loads), make([]dispatch.TensorRead, len(loads))
	for i, l := range loads {
		if reads[i].Box, err = boxAt(l.box, l.rank); err != nil {
			return fail(err)
		}
	}
	return startOn(h, op, func(ctx context.Context, c *checkpoint, out *result) error {
		read, err := c.load(ctx, loads, reads)
		out.bytes, out.encrypted, out.text = C.int64_t(read.Bytes), C.bool(read.Encrypted), C.CString(read.Transport)
		out.wrote = read.Bytes > 0 || C.bool(errors.Is(err, dispatch.ErrPartlyWritten))
		return err
	})
}

func (c *checkpoint) load(ctx context.Context, loads []C.headrace_tensor_load, reads []dispatch.TensorRead) (none dispatch.ReadResult, _ error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	defer c.reading.idle.Reset(idleRegistrations)
	tensors, memories := c.Tensors(), make([]*C.const_memory, len(loads))
	for i := range loads {
		l := &loads[i]
		if l.index < 0 || int(l.index) >= len(tensors) {
			return none, invalidf("the checkpoint has no tensor number %d", l.index)
		} else if l.memory.flags&C.HEADRACE_READ_ONLY != 0 {
			return none, errReadOnly
		}
		l.memory.cookie = 0
		reads[i].Name, memories[i] = tensors[l.index].Name, &l.memory
	}
	regions, err := c.reading.destinations.replace(memories)
	if err != nil {
		return none, err
	}
	for i := range reads {
		reads[i].Region = regions[i]
	}
	return c.Read(ctx, reads)
}
