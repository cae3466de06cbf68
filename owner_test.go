package headrace

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/wire"
)

// These tests go round the checks that a requester makes for itself, to show
// that the owner makes them too.

func ok[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connectedPair(t *testing.T) (owner, requester *Engine, peer *Peer) {
	config := Config{Key: NewKey(), Listen: "127.0.0.1:0", Logger: slog.New(slog.DiscardHandler)}
	owner, requester = ok(New(config)), ok(New(config))
	t.Cleanup(func() {
		if err := errors.Join(requester.Close(), owner.Close()); err != nil {
			t.Error(err)
		}
	})
	return owner, requester, ok(requester.Connect(t.Context(), owner.Addr()))
}

func TestOwnerChecksEveryRequest(t *testing.T) {
	const size = 1 << 20
	owner, requester, peer := connectedPair(t)
	region, local := ok(owner.Alloc(3*size)), ok(requester.Register(bytes.Repeat([]byte{1}, 2*size)))
	export := func(rights Rights) *attachment {
		return ok(peer.describe(t.Context(), ok(region.Export(ExportConfig{Offset: size, Length: size, Rights: rights})).id))
	}
	readable, writable := export(Read), export(Write)
	for _, path := range peer.Paths(t.Context()) {
		if path.Err != nil {
			continue
		}
		l := ok(peer.paths[path.Transport].acquire(t.Context(), claim{}))
		try := func(access Rights, a *attachment, offset, length int64, want error) {
			t.Helper()
			l.local, l.remote = []memory.Range{{Length: length}}, []memory.Range{{Offset: offset, Length: length}}
			var err error
			if access == Read {
				_, err = l.read(a, local.memory)
			} else {
				err = l.write(a, local.memory)
			}
			if !errors.Is(err, want) || !l.inStep {
				t.Errorf("%v of %d at %d over %v: got %v, want %v; in step: %v", access, length, offset, path.Transport, err, want, l.inStep)
			}
		}
		try(Write, readable, 0, size, ErrRights)
		try(Read, writable, 0, size, ErrRights)
		try(Write, writable, 1, size, ErrRange)
		try(Write, writable, 1<<63-1, 2, ErrRange)
		try(Read, readable, size, 1, ErrRange)
		try(Read, &attachment{id: newID()}, 0, 1, ErrExportClosed)
		if err := l.notify(readable, nil); !errors.Is(err, ErrRights) {
			t.Errorf("notifying a read-only export: %v", err)
		}
		l.giveBack(unused)
	}
	if bytes.Contains(region.Bytes(), []byte{1}) || bytes.Contains(local.Bytes(), []byte{0}) {
		t.Error("a refused request moved bytes")
	}
}

func TestTicketAdmitsOneConnectionThatKnowsItsSecret(t *testing.T) {
	owner, requester, peer := connectedPair(t)
	announce := func() credentials {
		call := wire.LaneCall{Transport: "tcp", ID: newID(), Secret: []byte("secret")}
		stream, _, err := peer.open(t.Context(), wire.Call{Lane: &call})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = stream.Close() })
		return credentials{lane: call.ID, secret: call.Secret}
	}
	admitted := func(with credentials) bool {
		conn := ok(net.Dial("tcp", owner.Addr()))
		defer conn.Close()
		_, err := requester.authenticate(conn, dialler, with)
		return err == nil
	}
	ticket, guessed := announce(), announce()
	guessed.secret = []byte("a guess")
	if admitted(guessed) || admitted(credentials{lane: newID(), secret: ticket.secret}) {
		t.Error("a connection without a ticket was admitted")
	}
	if first, second := admitted(ticket), admitted(ticket); !first || second {
		t.Errorf("a ticket admitted the first connection: %v, and the second: %v", first, second)
	}
}

// An interceptor that ends TLS on both sides sees the proofs and passes them on.
func TestProofsCannotBeRelayed(t *testing.T) {
	owner, requester, _ := connectedPair(t)
	listener := ok(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		near, far := ok(listener.Accept()), ok(net.Dial("tcp", owner.Addr()))
		defer near.Close()
		defer far.Close()
		ok(io.CopyN(far, near, int64(wire.PreambleSize)))
		victim, target := tls.Server(near, ok(throwawayServerConfig())), tls.Client(far, clientTLS)
		running.Go(func() { _, _ = io.Copy(victim, target) })
		_, _ = io.Copy(target, victim)
	})
	if _, err := requester.Connect(t.Context(), listener.Addr().String()); !errors.Is(err, ErrKeyMismatch) {
		t.Errorf("connecting through an interceptor: %v", err)
	}
}

func TestWriteGivenUpOnOneConnectionIsFencedOnTheNext(t *testing.T) {
	owner, requester, first := connectedPair(t)
	stray := ok(first.paths[TCP].rails[0].openLane())
	defer stray.close()
	requester.unsettled.add(first.ID(), stray.id)

	token := ok(ok(owner.Alloc(1)).Export(ExportConfig{Rights: Write})).Token()
	remote := ok(ok(requester.Connect(t.Context(), owner.Addr())).Attach(t.Context(), token))
	ok(remote.Write(t.Context(), ok(requester.Alloc(1)), []Span{{Length: 1}}))
	err := stray.use(context.Background(), remote.current, func(l *lane) error { return l.check(remote.current) })
	if err == nil || len(requester.unsettled.of(first.ID())) != 0 {
		t.Error("the old lane outlived a later write")
	}
}

func TestTerms(t *testing.T) {
	ours := wire.Hello{Version: 1, Encrypt: "auto", Boot: "a", Local: "10.0.0.1:1", Remote: "10.0.0.2:2"}
	theirs := wire.Hello{Version: 1, Encrypt: "never", Boot: "a", Local: ours.Remote, Remote: ours.Local}
	if !ok(settleTerms(ours, theirs, false)).encrypted {
		t.Error("two network namespaces of one kernel may be joined by anything, and were trusted")
	}
	theirs.Boot = "b"
	if settled := ok(settleTerms(ours, theirs, true)); !settled.encrypted || settled.sameHost {
		t.Errorf("another kernel gave %+v", settled)
	}
	theirs.Version = 2
	if _, err := settleTerms(ours, theirs, true); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("another version gave %v", err)
	}
}

func TestPeersTextIsMadeSafe(t *testing.T) {
	if text := decodeError(wire.Storage, "open \x1b[2J\xff\u202e").Error(); text != `at the peer: "open \x1b[2J\xff\u202e"` {
		t.Errorf("got %q", text)
	}
}

// HideSharedMemory makes an engine look to later peers as if it ran on another host.
func HideSharedMemory(e *Engine) { e.boot = "another" }

// LanesLent returns what a peer's paths count as in use.
func LanesLent(peer *Peer) (count int) {
	for _, t := range preference {
		p := peer.paths[t]
		p.mu.Lock()
		count += p.busy + p.waiting.Len()
		for _, r := range p.rails {
			count += r.lent.lanes + len(r.busy)
		}
		p.mu.Unlock()
	}
	return count + int(peer.workers.busy.Load())
}
