package headrace_test

import (
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/headrace/headrace"
)

// streamPair returns a stream that the listening engine opened, and its other end.
func streamPair(t *testing.T) (opened, accepted *headrace.Stream) {
	server, client := newEngine(t, headrace.Config{Listen: loopback}), newEngine(t, headrace.Config{})
	listener := must(client.ListenStream("chat"))(t)
	must(client.Connect(t.Context(), server.Addr()))(t)
	opened = must(must(server.Accept(t.Context()))(t).OpenStream(t.Context(), "chat"))(t)
	return opened, must(listener.Accept(t.Context()))(t)
}

func TestStreamCarriesBytesBothWays(t *testing.T) {
	opened, accepted := streamPair(t)
	want := pattern(1, 9<<20)
	go func() {
		_, _ = io.Copy(accepted, accepted)
		_ = accepted.Close()
	}()
	go func() {
		_, _ = opened.Write(want)
		_ = opened.CloseWrite()
	}()
	wantBytes(t, "the echo", must(io.ReadAll(opened))(t), want)
}

func TestSlowReaderHoldsUpOnlyItsOwnStream(t *testing.T) {
	opened, _ := streamPair(t)
	check(t, opened.SetWriteDeadline(time.Now().Add(quietPeriod)))
	n, err := opened.Write(make([]byte, 32<<20))
	wantError(t, err, os.ErrDeadlineExceeded)
	if n > 4<<20 {
		t.Errorf("%d bytes were buffered for a reader that read none", n)
	}
	_, err = opened.Peer().OpenStream(t.Context(), "other")
	wantError(t, err, headrace.ErrNoListener)
}

func TestWhatWasWrittenSurvivesClosingThePeer(t *testing.T) {
	opened, accepted := streamPair(t)
	want := pattern(2, 100_000)
	must(opened.Write(want))(t)
	check(t, opened.Close())
	check(t, opened.Peer().Close())
	<-accepted.Peer().Done()
	wantBytes(t, "after the peer has gone", must(io.ReadAll(accepted))(t), want)
	_, err := opened.Read(make([]byte, 1))
	wantError(t, err, net.ErrClosed)
}

func TestLostPeerIsNoCleanEnd(t *testing.T) {
	opened, accepted := streamPair(t)
	check(t, opened.Peer().Close())
	_, err := io.ReadAll(accepted)
	wantError(t, err, headrace.ErrPeerLost)
}

func TestWritingToAClosedStreamFails(t *testing.T) {
	opened, accepted := streamPair(t)
	check(t, accepted.Close())
	if _, err := opened.Write(make([]byte, 32<<20)); err == nil {
		t.Error("a write to a closed stream succeeded")
	}
}

func TestStreamNames(t *testing.T) {
	engine := newEngine(t, headrace.Config{})
	listener := must(engine.ListenStream("a"))(t)
	for _, name := range []string{"a", "", "\xff", string(make([]byte, 256))} {
		if _, err := engine.ListenStream(name); err == nil {
			t.Errorf("listening for %q succeeded", name)
		}
	}
	check(t, listener.Close())
	_, err := listener.Accept(t.Context())
	wantError(t, err, headrace.ErrClosed)
	must(engine.ListenStream("a"))(t)
}
