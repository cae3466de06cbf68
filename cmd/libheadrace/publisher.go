package main

// #include "const.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/safetensors"
)

type publisher struct {
	*dispatch.Publisher
	lodging

	mu       sync.Mutex
	regions  *registry
	updating bool
	// allocations are those of regions, for checks, which cannot wait for the lock.
	allocations atomic.Pointer[[]place]
}

// offered copies what the caller's offer describes. The caller must then take over the cookies.
func offered(offer *C.const_offer) (dispatch.Update, []*C.const_memory, error) {
	given, err := borrow[C.headrace_live_tensor](unsafe.Pointer(offer.tensors), offer.tensor_count)
	update := dispatch.Update{Version: int64(offer.version), Tensors: make([]dispatch.LiveTensor, len(given))}
	memories := make([]*C.const_memory, len(given))
	for i := range given {
		shape, invalid := borrow[int64](unsafe.Pointer(given[i].shape), given[i].rank)
		update.Tensors[i].Tensor = safetensors.Tensor{
			Name: C.GoString(given[i].name), DType: safetensors.DType(C.GoString(given[i].dtype)), Shape: slices.Clone(shape),
		}
		box, invalidBox := boxAt(given[i].box, given[i].rank)
		update.Tensors[i].Box, memories[i], err = box, new(given[i].memory), errors.Join(err, invalid, invalidBox)
	}
	if offer.metadata != nil {
		update.Metadata = make(map[string]string)
		for pair := range slices.Chunk(texts(unsafe.Pointer(offer.metadata)), 2) {
			if len(pair) < 2 {
				return update, memories, invalidf("the metadata's key %q has no value", pair[0])
			}
			update.Metadata[pair[0]] = pair[1]
		}
	}
	return update, memories, err
}

func releaseAll(memories []*C.const_memory) {
	for _, memory := range memories {
		release(uint64(memory.cookie))
	}
}

func refuse(memories []*C.const_memory, err error) *C.headrace_error {
	releaseAll(memories)
	return fail(err)
}

func (p *publisher) register(update dispatch.Update, memories []*C.const_memory) error {
	regions, err := p.regions.replace(memories)
	for i := range regions {
		update.Tensors[i].Region = regions[i]
	}
	p.allocations.Store(new(p.regions.allocations()))
	return err
}

// check notices an allocator that frees GPU memory behind a tensor and keeps its
// address, as those do that put a model to sleep. The caller can notice the rest.
func (p *publisher) check(ctx context.Context, cookie C.uint64_t) error {
	if cookie != 0 {
		if err := ask(ctx, cookie); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(*p.allocations.Load(), place.isRenewed) {
		return fmt.Errorf("%w: the publisher has freed GPU memory of a tensor outside an update", dispatch.ErrChanged)
	}
	return nil
}

//export headrace_publish
func headrace_publish(h handle, settings *C.const_string, offer *C.const_offer, among *C.const_ranks, check C.uint64_t, op *handle) *C.headrace_error {
	first, memories, err := offered(offer)
	ranks, p := dispatch.Ranks{Size: 1}, new(publisher)
	if among != nil {
		ranks = dispatch.Ranks{Rank: int(among.rank), Size: int(among.size), Leader: C.GoString(among.leader), Timeout: duration(among.timeout)}
	}
	if invalid := ranks.Validate(); err == nil && invalid != nil {
		err = invalidError{invalid}
	}
	if err == nil {
		p.lodging, err = lodge(h, pairs(unsafe.Pointer(settings)))
	}
	if err != nil {
		return refuse(memories, err)
	}
	p.regions = newRegistry(p.Engine)
	opts := dispatch.PublishOptions{
		Metadata: first.Metadata, Version: first.Version, Logger: p.config.Logger,
		Check: func(ctx context.Context) error { return p.check(ctx, check) },
	}
	start(op, func(ctx context.Context, out *result) error {
		err := p.register(first, memories)
		if err == nil {
			p.Publisher, err = dispatch.PublishShards(ctx, p.Engine, ranks, first.Tensors, opts)
		}
		if err != nil {
			p.regions.clear()
			return errors.Join(err, p.leave())
		}
		out.object = enter(p, 0)
		return nil
	})
	return nil
}

func (p *publisher) describe() fields { return fields{"address": p.Address(), "version": p.Version()} }

func (p *publisher) Close() error {
	err := p.Publisher.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.updating = false
	p.regions.clear()
	return errors.Join(err, p.leave())
}

//export headrace_begin_update
func headrace_begin_update(h handle, wait C.double, letGo C.bool, op *handle) *C.headrace_error {
	return startOn(h, op, func(ctx context.Context, p *publisher, out *result) error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if !p.updating {
			cutOff, err := p.BeginUpdate(ctx, duration(wait))
			if err != nil {
				return err
			}
			p.updating, out.bytes = true, C.int64_t(cutOff)
		}
		if letGo {
			p.regions.clear()
		}
		return nil
	})
}

//export headrace_commit
func headrace_commit(h handle, offer *C.const_offer, op *handle) *C.headrace_error {
	update, memories, invalid := offered(offer)
	p, err := find[*publisher](h)
	if err := errors.Join(err, invalid); err != nil {
		return refuse(memories, err)
	}
	start(op, func(ctx context.Context, out *result) error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if !p.updating {
			releaseAll(memories)
			return invalidf("no update has begun")
		}
		if err := p.register(update, memories); err != nil {
			return err
		}
		version, err := p.Commit(ctx, update)
		p.updating, out.bytes = err != nil, C.int64_t(version)
		return err
	})
	return nil
}

// A question waits for the caller's answer to an event.
type question chan error

func (question) Close() error { return nil }

func ask(ctx context.Context, cookie C.uint64_t) error {
	answer := make(question, 1)
	h := enter(answer, 0)
	defer forget(h)
	events.post(event{kind: C.HEADRACE_EVENT_CHECK, cookie: cookie, question: h})
	select {
	case err := <-answer:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

//export headrace_answer
func headrace_answer(h handle, problem *C.const_char) {
	var answer error
	if problem != nil {
		answer = fmt.Errorf("%w: %s", dispatch.ErrChanged, C.GoString(problem))
	}
	q, _ := find[question](h)
	select {
	case q <- answer:
	default: // the reader has left, or has had its answer
	}
}
