package rdma

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
	"github.com/headrace/headrace/s3/internal/lab"
)

// The server is on rxe1, which only rxe0 reaches. Control requests go straight to its handler.

const patient = 5 * time.Minute

type pair struct {
	*Server
	client *Client
}

func newPair(t *testing.T, config Config) pair {
	lab.Need(t)
	config.Address, config.Timeout = netip.MustParseAddr("10.77.0.2"), patient
	s := newServer(t, config)
	return pair{s, newClient(t, s, Config{Devices: []string{"rxe0"}, Timeout: patient}, nil)}
}

func newClient(t *testing.T, s *Server, config Config, edit func(http.Header)) *Client {
	if edit == nil {
		edit = func(http.Header) {}
	}
	c, err := NewClient(config, func(ctx context.Context, path string, header http.Header) (*http.Response, error) {
		r, w := httptest.NewRequestWithContext(ctx, "POST", path, nil), httptest.NewRecorder()
		r.Header = header
		edit(r.Header)
		s.ServeControl(w, r, "user")
		edit(w.Result().Header)
		return w.Result(), nil
	})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

func (p pair) open(text, accessKey string) (*Window, error) {
	return p.Window(&http.Request{Method: "GET", Header: http.Header{HeaderToken: {text}}}, accessKey)
}

// with runs serve on a window of buf.
func (p pair) with(t *testing.T, buf []byte, rights headrace.Rights, serve func(context.Context, *Window) (int64, error)) error {
	return p.client.Lend(t.Context(), buf, rights, func(ctx context.Context, token string) error {
		w, err := p.open(token, "user")
		if err != nil {
			return err
		}
		n, err := serve(ctx, w)
		if err == nil && n != int64(len(buf)) {
			t.Errorf("moved %d bytes of %d", n, len(buf))
		}
		return err
	})
}

func (p pair) roundTrip(t *testing.T, size int) error {
	object, got := noise(size+3), make([]byte, size)
	var stored bytes.Buffer
	err := errors.Join(
		p.with(t, got, headrace.Write, func(ctx context.Context, w *Window) (int64, error) {
			return w.Send(ctx, bytes.NewReader(object), 3, int64(size))
		}),
		p.with(t, got, headrace.Read, func(ctx context.Context, w *Window) (int64, error) { return w.Receive(ctx, &stored) }))
	if err == nil && (!bytes.Equal(got, object[3:]) || !bytes.Equal(stored.Bytes(), got)) {
		err = errors.New("the bytes differ")
	}
	return err
}

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(b)
	return b
}

func TestRDMAMovesObjectsOfAnySize(t *testing.T) {
	p := newPair(t, Config{})
	must(t, p.client.Ready(t.Context()))
	for _, size := range []int{0, 1, 3*maxOperation + 5} {
		before := lab.PacketsSent(t, "rxe1")
		must(t, p.roundTrip(t, size))
		if sent := lab.PacketsSent(t, "rxe1") - before; sent < int64(size/lab.Packet+2) {
			t.Errorf("%d bytes took only %d packets", size, sent)
		}
	}
	if p.Sessions() != 1 {
		t.Errorf("one client in sequence has %d sessions", p.Sessions())
	}
	must(t, p.client.Close())
	if p.Sessions() != 0 {
		t.Error("the client did not disconnect")
	}
}

func TestRDMABuffersMoveInPlace(t *testing.T) {
	const size = 2*maxOperation + 7
	tuning := headrace.DefaultRDMATuning()
	tuning.CQDepth = 1
	p := newPair(t, Config{Tuning: &tuning})
	from, errFrom := p.Register(noise(size))
	to, errTo := p.Alloc(size)
	must(t, errors.Join(errFrom, errTo))
	window := make([]byte, size+9)
	must(t, p.with(t, window, headrace.Read|headrace.Write, func(ctx context.Context, w *Window) (int64, error) {
		_, err := w.SendBuffer(ctx, from, 10, size)
		wantError(t, err, ErrInvalidToken)
		_, err = w.ReceiveBuffer(ctx, to, 0, size+1)
		wantError(t, err, headrace.ErrRange)
		_, err = w.SendBuffer(ctx, from, 9, size)
		must(t, errors.Join(err, from.Close()))
		_, err = w.SendBuffer(ctx, from, 9, size)
		wantError(t, err, headrace.ErrClosed)
		n, err := w.ReceiveBuffer(ctx, to, 9, size)
		return 9 + n, err
	}))
	if !bytes.Equal(window, append(make([]byte, 9), noise(size)...)) || !bytes.Equal(to.Bytes(), noise(size)) {
		t.Error("the bytes differ")
	}
}

func TestRDMATransfersShareTheChannels(t *testing.T) {
	tuning := headrace.DefaultRDMATuning()
	tuning.Channels = 2
	p := newPair(t, Config{Tuning: &tuning})
	var group errgroup.Group
	for i := range 6 {
		group.Go(func() error { return p.roundTrip(t, 100_000+i) })
	}
	must(t, group.Wait())
}

func TestRDMASessionsBelongToTheirKey(t *testing.T) {
	p := newPair(t, Config{})
	must(t, p.client.Lend(t.Context(), make([]byte, 1), headrace.Write, func(_ context.Context, token string) error {
		_, err := p.open(token, "other")
		wantError(t, err, ErrInvalidToken)
		wantError(t, p.disconnect(http.Header{headerSession: {strings.Split(token, ":")[1]}}, "other"), ErrInvalidToken)
		_, err = p.open(token, "user")
		return err
	}))
}

func TestRDMAReachesOnlyWhatIsOnLoan(t *testing.T) {
	p := newPair(t, Config{})
	buf := make([]byte, 100)
	send := func(ctx context.Context, w *Window) (int64, error) {
		return w.Send(ctx, bytes.NewReader(noise(100)), 0, 100)
	}
	wantError(t, p.with(t, buf, headrace.Read, send), ErrTransferFailed)

	// A request that the server takes up after the call has returned, well or badly.
	for _, outcome := range []error{nil, context.Canceled} {
		var late *Window
		wantError(t, p.with(t, buf, headrace.Write, func(_ context.Context, w *Window) (int64, error) {
			late = w
			return 100, outcome
		}), outcome)
		late.patience = time.Second // the client's queue pair may be gone
		if _, err := send(t.Context(), late); err == nil || !bytes.Equal(buf, make([]byte, 100)) {
			t.Fatalf("a late write ended with %v", err)
		}
		if outcome == nil { // the client learns of the lost session from its next request
			wantError(t, p.with(t, buf, headrace.Write, send), ErrInvalidToken)
		}
	}
	must(t, p.roundTrip(t, 100))
}

func TestRDMAServerGrantsNoAccess(t *testing.T) {
	p := newPair(t, Config{})
	l, err := p.client.borrowLink(t.Context())
	must(t, err)
	defer p.client.hangUp(l)
	here, there := memory.Wrap(make([]byte, 8)), memory.Wrap(noise(8))
	defer here.Close()
	defer there.Close()
	local, errLocal := l.near.Register(here, 0)
	remote, errRemote := p.sessions.touch(l.session, "user").channel.near.Register(there, transport.Read) // which the server itself never does
	must(t, errors.Join(errLocal, errRemote))
	c := &channel{QP: l.qp, near: l.near, depth: 1}
	_, err = c.run(t.Context(), move{Request: verbs.Request{Op: verbs.OpRead, Local: local, Remote: remote.Key(), Length: 8}}, patient)
	wantError(t, err, verbs.RemoteInvalid)
}

type cancelling struct{ cancel func() }

func (c cancelling) Write(p []byte) (int, error) {
	c.cancel()
	return len(p), nil
}

func TestRDMAFailuresEndOnlyTheirSession(t *testing.T) {
	p := newPair(t, Config{})
	buf := make([]byte, 3*maxOperation)
	wantError(t, p.with(t, buf, headrace.Write, func(ctx context.Context, w *Window) (int64, error) {
		return w.Send(ctx, bytes.NewReader(buf), maxOperation, w.Size())
	}), io.ErrUnexpectedEOF)
	wantError(t, p.with(t, buf, headrace.Read, func(ctx context.Context, w *Window) (int64, error) {
		reader, writer := io.Pipe()
		reader.CloseWithError(iotest.ErrTimeout)
		return w.Receive(ctx, writer)
	}), iotest.ErrTimeout)
	wantError(t, p.with(t, buf, headrace.Read, func(ctx context.Context, w *Window) (int64, error) {
		ctx, cancel := context.WithCancel(ctx)
		return w.Receive(ctx, cancelling{cancel})
	}), context.Canceled)
	if p.Sessions() != 0 {
		t.Errorf("%d sessions outlived their failure", p.Sessions())
	}
	must(t, p.roundTrip(t, 100))
}

func TestRDMAIdleSessionsExpire(t *testing.T) {
	p := newPair(t, Config{IdleTimeout: 200 * time.Millisecond})
	_ = p.client.Ready(t.Context()) // on a slow machine the session expires before its probe
	for deadline := time.Now().Add(patient); p.Sessions() > 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the session is still there")
		}
	}
	if p.client.rails.search.err != nil {
		wantError(t, p.client.rails.search.err, ErrInvalidToken)
	} else {
		wantError(t, p.with(t, nil, headrace.Read, nil), ErrInvalidToken)
	}
}

func TestRDMAWithoutTheAdditionalHeaders(t *testing.T) {
	p := newPair(t, Config{})
	p.client = newClient(t, p.Server, Config{Devices: []string{"rxe0"}, Timeout: patient}, func(h http.Header) {
		for _, name := range []string{headerMTU, headerReads, headerRail} {
			h.Del(name)
		}
	})
	must(t, p.roundTrip(t, maxOperation))
	state, err := p.sessions.touch(p.client.rails.idle[0].session, "user").channel.Query()
	if must(t, err); state.ReadsIssued != 1 || state.TrafficClass != 96 || state.AckTimeout != 16 {
		t.Errorf("the server's queue pair has %+v", state)
	}
}

func TestRDMAFindsTheRailThatWorks(t *testing.T) {
	p := newPair(t, Config{})
	p.client = newClient(t, p.Server, Config{Devices: []string{"rxe0", "rxe2"}, Timeout: patient}, nil)
	must(t, p.roundTrip(t, 100))

	hasty := newServer(t, Config{Devices: []string{"rxe1"}, Timeout: 5 * time.Second})
	cutOff := newClient(t, hasty, Config{Devices: []string{"rxe2"}, Timeout: 5 * time.Second}, nil)
	if broken, ok := errors.AsType[*headrace.PathError](cutOff.Ready(t.Context())); !ok || broken.Absent {
		t.Errorf("got %v", broken)
	}
}

func TestRDMADeclinesDCWithoutTheAdapter(t *testing.T) {
	p := newPair(t, Config{})
	token := Token{Kind: DC, Size: 1, GID: netip.MustParseAddr("10.77.0.1")}
	if _, err := p.open(token.String(), "user"); !errors.Is(err, ErrDeclined) || !strings.Contains(err.Error(), "but the device is rxe1") {
		t.Errorf("got %v", err)
	}
}
