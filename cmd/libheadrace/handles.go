package main

// #include "const.h"
import "C"

import (
	"encoding/json"
	"fmt"
	"io"
	"sync"

	"github.com/headrace/headrace"
)

type handle = C.headrace_handle

// An entry's owner closes it in the engine, so closing the owner only has to
// forget the handles below it.
type entry struct {
	object io.Closer
	owner  handle
	owned  map[handle]struct{}
}

var table = struct {
	sync.Mutex
	last    handle
	entries map[handle]*entry
}{entries: make(map[handle]*entry)}

var errNoObject = fmt.Errorf("the object is %w", headrace.ErrClosed)

// enter gives an object a handle. owner may be 0.
func enter(object io.Closer, owner handle) handle {
	table.Lock()
	defer table.Unlock()
	table.last++
	if owner == 0 || adopt(owner, table.last) {
		table.entries[table.last] = &entry{object: object, owner: owner}
	}
	return table.last
}

// adopt reports false if the owner has been closed. The table is locked.
func adopt(owner, h handle) bool {
	e := table.entries[owner]
	if e == nil {
		return false
	}
	if e.owned == nil {
		e.owned = make(map[handle]struct{})
	}
	e.owned[h] = struct{}{}
	return true
}

// move gives an object another owner.
func move(h, owner handle) {
	table.Lock()
	defer table.Unlock()
	if e := table.entries[h]; e != nil && e.owner != owner && adopt(owner, h) {
		delete(table.entries[e.owner].owned, h)
		e.owner = owner
	}
}

func forget(h handle) {
	table.Lock()
	defer table.Unlock()
	forgetLocked(h)
}

func forgetLocked(h handle) {
	e := table.entries[h]
	if e == nil {
		return
	}
	for owned := range e.owned {
		forgetLocked(owned)
	}
	if owner := table.entries[e.owner]; owner != nil {
		delete(owner.owned, h)
	}
	delete(table.entries, h)
}

func find[T any](h handle) (object T, err error) {
	table.Lock()
	defer table.Unlock()
	e := table.entries[h]
	if e == nil {
		return object, errNoObject
	}
	object, ok := e.object.(T)
	if !ok {
		return object, invalidf("handle %d names another kind of object", h)
	}
	return object, nil
}

// with calls use with the object that h names.
func with[T any](h handle, use func(T) error) *C.headrace_error {
	object, err := find[T](h)
	if err == nil {
		err = use(object)
	}
	return fail(err)
}

// create stores in out the handle of what build makes from its owner.
func create[T any](owner handle, out *handle, build func(T) (io.Closer, error)) *C.headrace_error {
	return with(owner, func(object T) error {
		made, err := build(object)
		if err == nil {
			*out = enter(made, owner)
		}
		return err
	})
}

// closeHandle keeps the handle until the object is closed, so that a second
// caller waits too.
func closeHandle(h handle) error {
	object, _ := find[io.Closer](h)
	if object == nil {
		return nil
	}
	defer forget(h)
	return object.Close()
}

//export headrace_close
func headrace_close(object handle) *C.headrace_error { return fail(closeHandle(object)) }

// fields become a JSON object.
type fields = map[string]any

//export headrace_describe
func headrace_describe(object handle, out **C.char) *C.headrace_error {
	return with(object, func(described interface{ describe() fields }) error {
		text, err := json.Marshal(described.describe())
		if err == nil {
			store(out, C.CString(string(text)))
		}
		return err
	})
}
