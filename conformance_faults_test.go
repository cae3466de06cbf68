package headrace_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/headrace/headrace"
)

// These cases hold the first promise: one outcome, and no late write. Each plants
// a canary in memory that a call has given back, and looks again later.

type mover func(context.Context, *headrace.Region, []headrace.Span, ...headrace.Option) (headrace.Result, error)

// repeated is a batch that goes over the same bytes for longer than any test
// waits, so that whatever ends it does so in flight.
func repeated(size int64) []headrace.Span {
	spans := make([]headrace.Span, 100_000)
	for i := range spans {
		spans[i].Length = size
	}
	return spans
}

// inFlight starts an endless transfer, calls interrupt once started reports that
// bytes are arriving, and returns the transfer's error.
func (f *fixture) inFlight(move mover, local *store, started func() bool, interrupt func(cancel func())) error {
	f.Helper()
	ctx, cancel := context.WithCancel(f.ctx)
	defer cancel()
	ended := make(chan error, 1)
	go func() {
		_, err := move(ctx, local.Region, repeated(local.Size()))
		ended <- err
	}()
	for !started() {
		select {
		case err := <-ended:
			f.Fatalf("the transfer ended early: %v", err)
		case <-time.After(time.Millisecond):
		}
	}
	interrupt(cancel)
	return <-ended
}

// after is a start signal for where looking at the bytes would be a data race.
func after(d time.Duration) func() bool {
	deadline := time.Now().Add(d)
	return func() bool { return time.Now().After(deadline) }
}

func cancelIt(cancel func()) { cancel() }

// beside keeps reading another export, and fails the test if any read fails.
func (f *fixture) beside() (stop func()) {
	const size = 300_000
	local, remote := f.here(allocated, size), f.there(oneFile, size)
	want := pattern(11, size)
	remote.put(0, want)
	quit, ended := make(chan struct{}), make(chan error)
	go func() {
		for {
			clear(local.memory)
			if _, err := remote.Read(f.ctx, local.Region, whole(size)); err != nil || !bytes.Equal(local.memory, want) {
				ended <- fmt.Errorf("a bystander did not get its bytes (error: %w)", err)
				return
			}
			select {
			case <-quit:
				ended <- nil
				return
			case <-time.After(time.Millisecond):
			}
		}
	}()
	return func() {
		close(quit)
		check(f, <-ended)
	}
}

func testCancelledRead(f *fixture) {
	defer f.beside()()
	for _, k := range []kind{allocated, own, oneFile} {
		local, remote := f.here(allocated, f.large), f.there(k, f.large)
		remote.fill(poison)
		err := f.inFlight(remote.Read, local, func() bool { return local.memory[0] == poison }, cancelIt)
		local.fill(canary)
		wantError(f, err, context.Canceled)
		time.Sleep(quietPeriod)
		if !local.holdsOnly(canary) {
			f.Fatalf("a read from %s memory wrote after it had returned", k)
		}
		must(remote.Read(f.ctx, local.Region, whole(1)))(f)
	}
}

func testCancelledWrite(f *fixture) {
	defer f.beside()()
	for _, k := range []kind{allocated, oneFile} {
		local, remote := f.here(allocated, f.large), f.there(k, f.large)
		local.fill(poison)
		err := f.inFlight(remote.Write, local, func() bool { return remote.get(0, 1)[0] == poison }, cancelIt)
		wantError(f, err, context.Canceled)
		must(remote.Write(f.ctx, local.Region, nil))(f) // in case a busy machine took over half a second
		remote.fill(canary)
		time.Sleep(quietPeriod)
		wantBytes(f, "after a cancelled write", remote.all(), bytes.Repeat([]byte{canary}, int(f.large)))
	}
}

func testCancelledWriteToFrozenOwner(f *fixture) {
	const size = 1 << 20
	for _, k := range []kind{allocated, own} {
		local, remote := f.here(k, size), f.there(oneFile, 2*size)
		local.fill(1)
		must(remote.Write(f.ctx, local.Region, whole(size)))(f)

		f.child.freeze()
		local.fill(2)
		ctx, cancel := context.WithTimeout(f.ctx, quietPeriod)
		_, err := remote.Write(ctx, local.Region, []headrace.Span{{Length: size}, {Remote: size, Length: size}})
		cancel()
		wantError(f, err, context.DeadlineExceeded)
		local.fill(poison) // the caller has its memory back, and puts a secret there

		// A later write must win over the one given up.
		later := f.here(own, size)
		later.fill(canary)
		overtaking := remote.StartWrite(f.ctx, later.Region, whole(size))
		f.child.thaw()
		must(overtaking.Wait())(f)
		time.Sleep(quietPeriod)
		wantBytes(f, "the later write", remote.get(0, size), later.all())
		if bytes.IndexByte(remote.all(), poison) >= 0 {
			f.Fatalf("bytes written to %s memory after the call had returned reached the owner", k)
		}
	}
}

func testClosingLocalRegion(f *fixture) {
	// Off the Go heap, where the race detector does not mind that the spans overlap.
	local, remote := &store{memory: f.here(allocated, f.large).memory}, f.there(allocated, f.large)
	local.Region = must(f.engine.Register(local.memory))(f)
	remote.fill(poison)
	must(remote.Read(f.ctx, local.Region, whole(f.large)))(f)
	err := f.inFlight(remote.Read, local, after(quietPeriod), func(func()) {
		check(f, local.Close())
		local.fill(canary)
	})
	wantError(f, err, headrace.ErrClosed)
	time.Sleep(quietPeriod)
	if !local.holdsOnly(canary) {
		f.Fatal("a read wrote to a region after its Close had returned")
	}
	_, err = remote.Read(f.ctx, local.Region, whole(1))
	wantError(f, err, headrace.ErrClosed)
}

// testCloseUnderPeer owns the memory here, and has the child read or write it
// without pause. The child is frozen wherever it happens to be, or left running.
func testCloseUnderPeer(f *fixture) {
	for i, c := range []struct {
		kind   kind
		rights headrace.Rights
		frozen bool
	}{
		{allocated, headrace.Read, true}, {own, headrace.Read, true}, {oneFile, headrace.Read, true},
		{allocated, headrace.Write, true}, {own, headrace.Write, true}, {oneFile, headrace.Write, true},
		{allocated, headrace.Read, false}, {oneFile, headrace.Read, false}, {own, headrace.Write, false},
	} {
		s := f.here(c.kind, f.large/4)
		export := must(s.Export(headrace.ExportConfig{Rights: c.rights}))(f)
		f.child.do("StartLoop", Args{Address: f.engine.Addr(), Token: export.Token(), Rights: c.rights})
		time.Sleep(time.Duration(i) * time.Millisecond)
		if c.frozen {
			f.child.freeze()
		}
		if c.kind == own {
			check(f, s.Close())
		} else {
			check(f, export.Close())
		}
		s.fill(poison)
		f.child.thaw()
		if report := call[LoopReport](f.child, "WaitLoop", Args{}); report.SawPoison || !report.ExportClosed {
			f.Fatalf("%+v: the peer's loop ended with %+v", c, report)
		}
		if !s.holdsOnly(poison) {
			f.Fatalf("%+v: the peer wrote after Close had returned", c)
		}
	}
}

func testCloseFailsNoOther(f *fixture) {
	defer f.beside()()
	for _, k := range []kind{allocated, oneFile} {
		local, remote := f.here(allocated, f.large), f.there(k, f.large)
		remote.fill(1)
		err := f.inFlight(remote.Read, local, func() bool { return local.memory[0] == 1 }, func(func()) {
			f.child.do("CloseExport", remote.args)
		})
		wantError(f, err, headrace.ErrExportClosed)
		_, err = remote.Write(f.ctx, local.Region, whole(f.large))
		wantError(f, err, headrace.ErrExportClosed)
	}
}

// The owner poisons each range as soon as the export has left it.
func testUpdateNeverMixes(f *fixture) {
	size := f.large / 8
	local, remote := f.here(allocated, size), f.there(allocated, size)
	stores := []*far{remote, f.there(oneFile, size), f.there(own, size)}
	ctx, stop := context.WithCancel(f.ctx)
	defer stop()
	seen, ended := make(chan byte), make(chan error, 1)
	go func() {
		defer close(seen)
		for ctx.Err() == nil {
			_, err := remote.Read(f.ctx, local.Region, whole(size))
			switch version := local.memory[0]; {
			case errors.Is(err, headrace.ErrExportChanged):
			case err != nil || version == poison || !local.holdsOnly(version):
				ended <- fmt.Errorf("a read gave a mix, or poison (error: %w)", err)
				return
			default:
				select {
				case seen <- version:
				default:
				}
			}
		}
		ended <- nil
	}()
	for version := 1; version <= 12; version++ {
		old, next := stores[(version-1)%len(stores)], stores[version%len(stores)]
		next.fill(byte(version))
		f.child.do("Update", Args{Token: remote.args.Token, Store: next.args.Store})
		old.fill(poison)
		for got := range seen {
			if got == byte(version) {
				break
			}
		}
	}
	stop()
	check(f, <-ended)
}

func testFrozenOwner(f *fixture) {
	config := f.config()
	config.Timeout = f.short
	f.engine = newEngine(f, config)
	f.peer = must(f.engine.Connect(f.ctx, f.child.address))(f)
	local, remote := f.here(allocated, f.large), f.there(oneFile, f.large)
	remote.fill(poison)
	must(remote.Read(f.ctx, local.Region, whole(f.large)))(f)

	f.child.freeze()
	var ops []*headrace.Op
	for range 50 { // more than there are lanes, so that some wait for one
		ops = append(ops, remote.StartRead(f.ctx, local.Region, whole(f.large)), remote.StartWrite(f.ctx, local.Region, whole(f.large)))
	}
	for _, op := range ops {
		_, err := op.Wait()
		wantError(f, err, headrace.ErrTimeout)
	}
	local.fill(canary)
	<-f.peer.Done()
	wantError(f, f.peer.Err(), headrace.ErrPeerLost)
	_, err := f.engine.Connect(f.ctx, f.child.address)
	wantError(f, err, headrace.ErrTimeout)

	f.child.thaw()
	time.Sleep(quietPeriod)
	if !local.holdsOnly(canary) {
		f.Fatal("a read that had timed out wrote once the owner thawed")
	}
}

func testKilledOwner(f *fixture) {
	local, remote := f.here(allocated, f.large), f.there(allocated, f.large)
	remote.fill(1)
	err := f.inFlight(remote.Read, local, func() bool { return local.memory[0] == 1 }, func(func()) { f.child.kill() })
	wantError(f, err, headrace.ErrPeerLost)
	<-f.peer.Done()
	_, err = remote.Write(f.ctx, local.Region, whole(1))
	wantError(f, err, headrace.ErrPeerLost)
}
