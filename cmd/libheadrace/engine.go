package main

// #include "const.h"
import "C"

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"unsafe"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/setting"
)

type engine struct {
	*headrace.Engine
	config headrace.Config
}

//export headrace_engine_new
func headrace_engine_new(settings *C.const_string, out *handle) *C.headrace_error {
	started, err := newEngine(pairs(unsafe.Pointer(settings)))
	if err == nil {
		*out = enter(started, 0)
	}
	return fail(err)
}

func newEngine(settings map[string]string) (e engine, err error) {
	followEnvironment()
	if e.config, err = configure(settings); err != nil {
		return e, invalidError{err}
	}
	e.Engine, err = headrace.New(e.config)
	return e, err
}

// A lodging is the engine of a checkpoint or a publisher: the caller's, or one of its own.
type lodging struct {
	*headrace.Engine
	config headrace.Config
	leave  func() error
}

func lodge(h handle, settings map[string]string) (lodging, error) {
	if h != 0 {
		e, err := find[engine](h)
		return lodging{e.Engine, e.config, func() error { return nil }}, err
	}
	e, err := newEngine(settings)
	return lodging{e.Engine, e.config, e.Close}, err
}

// configure takes each setting from given, which it empties, or else from its variable.
func configure(given map[string]string) (headrace.Config, error) {
	take := func(name string) string {
		defer delete(given, name)
		return given[name]
	}
	config := headrace.Config{
		Key: take("key"), Listen: take("listen"), Advertise: take("advertise"),
		RDMA: new(headrace.DefaultRDMATuning()), Logger: slog.Default(),
	}
	if given["log"] == "events" {
		delete(given, "log")
		config.Logger = slog.New(newEventLog())
	}
	for _, s := range slices.Concat(setting.Engine(&config), setting.Tuning(config.RDMA), []setting.Setting{setting.Transport(&config.Transport)}) {
		origin, text := s.Name, take(s.Name)
		if text == "" {
			origin, text = setting.Variable(s.Name)
		}
		if text == "" {
			continue
		}
		if err := s.Set(text); err != nil {
			return config, fmt.Errorf("invalid value %q in %s: %w", text, origin, err)
		}
	}
	for name := range given {
		return config, fmt.Errorf("cannot set %q", name)
	}
	return config, nil
}

func (e engine) describe() fields {
	stats := e.Stats()
	traffic := []fields{}
	for _, t := range stats.Traffic {
		traffic = append(traffic, fields{
			"transport": t.Transport, "rail": t.Rail, "served": t.Served, "op": t.Op.String(),
			"requests": t.Requests, "bytes": t.Bytes, "errors": t.Errors, "retries": t.Retries, "fallbacks": t.Fallbacks,
			"latency": t.Latency, "total_seconds": t.TotalLatency.Seconds(),
		})
	}
	return fields{"id": e.ID(), "address": e.Addr(), "stats": fields{
		"peers": stats.Peers, "refused_connections": stats.RefusedConnections, "failed_transfers": stats.FailedTransfers,
		"rail_failures": stats.RailFailures, "traffic": traffic,
	}}
}

type peer struct{ *headrace.Peer }

func (p peer) describe() fields {
	return fields{"id": p.ID(), "address": p.Addr(), "version": p.Version(), "error": message(p.Err())}
}

//export headrace_connect
func headrace_connect(h handle, address *C.const_char, wait C.double, op *handle) *C.headrace_error {
	text := C.GoString(address)
	return startMaking(h, op, func(ctx context.Context, e engine) (io.Closer, error) {
		connected, err := e.Await(ctx, text, duration(wait))
		return peer{connected}, err
	})
}

type acceptor interface {
	accept(ctx context.Context, self handle) (handle, error)
}

func (e engine) accept(ctx context.Context, self handle) (handle, error) {
	accepted, err := e.Accept(ctx)
	if err != nil {
		return 0, err
	}
	return enter(peer{accepted}, self), nil
}

//export headrace_accept
func headrace_accept(h handle, op *handle) *C.headrace_error {
	return startOn(h, op, func(ctx context.Context, a acceptor, out *result) (err error) {
		out.object, err = a.accept(ctx, h)
		return err
	})
}

//export headrace_paths
func headrace_paths(h handle, op *handle) *C.headrace_error {
	return startOn(h, op, func(ctx context.Context, p peer, out *result) error {
		paths := []fields{}
		for _, path := range p.Paths(ctx) {
			rails := []fields{}
			for _, rail := range path.Rails {
				rails = append(rails, fields{"local": rail.Local, "remote": rail.Remote, "standby": rail.Standby, "error": message(rail.Err)})
			}
			paths = append(paths, fields{"transport": path.Transport, "encrypted": path.Encrypted, "error": message(path.Err), "rails": rails})
		}
		return setJSON(out, paths)
	})
}
