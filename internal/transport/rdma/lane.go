package rdma

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
	"github.com/headrace/headrace/internal/wire"
)

type lane struct {
	queue
	ring       transport.Ring
	device     *device
	window     *window
	near       terminal
	route      transport.Route
	peerWindow verbs.Key
	stopWaking func() bool
}

var _ transport.DirectLane = (*lane)(nil)

func newLane(d *device, pipe *transport.Pipe, settings *settings) (*lane, error) {
	depth := min(settings.CQDepth, d.MaxDepth)
	qp, err := d.NewQP(depth)
	if err != nil {
		return nil, err
	}
	window, err := newWindow(d)
	if err != nil {
		return nil, errors.Join(err, qp.Close())
	}
	l := &lane{queue: queue{qp: qp, pipe: pipe, settings: settings, depth: int64(depth)}, device: d, window: window}
	l.ring = transport.Ring{Pipe: pipe, Window: window.slots(), Fetch: l.fetch}
	l.stopWaking = context.AfterFunc(pipe.Context(), func() { qp.SetDeadline(time.Now()) })
	return l, nil
}

func (l *lane) endpoint() endpoint {
	return endpoint{QP: l.qp.Endpoint(), Window: l.window.mr.Key(), WindowSize: l.window.size, Nonce: l.window.nonce()}
}

func (l *lane) connect(near, far terminal, peer endpoint) error {
	l.requestBytes = min(requestBytes, near.MaxMessage, far.MaxMessage)
	if l.requestBytes <= 0 {
		return errors.New("a port allows no message of any size")
	}
	l.near, l.route, l.peerWindow, l.ring.PeerWindowSize = near, portsOf(near, far), peer.Window, peer.WindowSize
	if err := l.qp.Connect(peer.QP, route(near, far), l.settings.connection()); err != nil {
		return fmt.Errorf("%w; check that each port has a route to the other", err)
	}
	l.settings.warnIfIgnored(l.qp)
	return nil
}

// LogValue gives the queue pair's settings as the device reports them.
func (l *lane) LogValue() slog.Value {
	state, err := l.qp.Query()
	if err != nil {
		return slog.AnyValue(err)
	}
	return slog.StringValue(fmt.Sprintf("%+v", state))
}

func (l *lane) Route() transport.Route { return l.route }

// Close destroys the queue pair first: that is what stops requests in flight.
func (l *lane) Close() error {
	if l.window == nil {
		return nil
	}
	l.stopWaking()
	err := errors.Join(l.qp.Close(), l.window.Close())
	l.window = nil
	return err
}

func (l *lane) Send(src *memory.Cursor) (lent bool, err error) { return l.ring.Send(src) }
func (l *lane) Receive(dst *memory.Cursor) error               { return l.ring.Receive(dst) }

// fetch reads a slot of the peer's window straight into dst, if the device can
// write there.
func (l *lane) fetch(part memory.Range, dst *memory.Cursor) error {
	mr, err := l.local(dst.Region())
	if err != nil || mr.Access()&verbs.LocalWrite == 0 {
		return l.fetchStaged(part, dst)
	}
	for end := part.Offset + part.Length; part.Offset < end; {
		piece := dst.Peek()
		length := min(piece.Length, end-part.Offset)
		if err := l.readWindow(mr, piece.Offset, part.Offset, length); err != nil {
			return err
		}
		dst.Advance(length)
		part.Offset += length
	}
	return l.drain()
}

// fetchStaged goes through this end's window, which is free while it receives.
// The peer's window may be the larger.
func (l *lane) fetchStaged(part memory.Range, dst *memory.Cursor) error {
	for end := part.Offset + part.Length; part.Offset < end; {
		length := min(l.window.size, end-part.Offset)
		if err := l.readWindow(l.window.mr, 0, part.Offset, length); err != nil {
			return err
		}
		if err := l.drain(); err != nil {
			return err
		}
		dst.Scatter(l.window.slots()[:length])
		part.Offset += length
	}
	return nil
}

func (l *lane) readWindow(into *verbs.MR, to, from, length int64) error {
	return l.add(verbs.Request{Op: verbs.OpRead, Local: into, LocalOffset: to, Remote: l.peerWindow, RemoteOffset: from, Length: length})
}

func (l *lane) readNonce() error {
	return l.readWindow(l.window.mr, l.window.size+nonceSize, l.ring.PeerWindowSize, nonceSize)
}

// An offer is the owner's half of Offer and Import.
type offer struct {
	Key     verbs.Key `json:"key,omitzero"`
	Refusal string    `json:"refusal,omitempty"`
}

// A handle holds nothing that needs freeing.
type handle struct{ key verbs.Key }

func (*handle) Close() error { return nil }

func (l *lane) Offer(view *memory.Region, access transport.Access) error {
	mr, err := l.offered(view, access)
	if err != nil {
		return send(l.pipe, offer{Refusal: err.Error()})
	}
	return send(l.pipe, offer{Key: mr.Key()})
}

func (l *lane) Import() (transport.Handle, error) {
	var o offer
	if err := wire.ReadMessage(l.pipe, &o); err != nil {
		return nil, err
	}
	if o.Refusal != "" {
		return nil, fmt.Errorf("%w: %w", transport.ErrNotDirect, peerError(o.Refusal))
	}
	return &handle{o.Key}, nil
}

func (l *lane) Copy(access transport.Access, region *memory.Region, local []memory.Range, imported transport.Handle, remote []memory.Range) error {
	if len(local) == 0 {
		return nil
	}
	h := imported.(*handle)
	mr, err := l.local(region)
	if err != nil || access == transport.Read && mr.Access()&verbs.LocalWrite == 0 {
		return transport.ErrNotDirect
	}
	request := verbs.Request{Op: verbs.OpRead, Local: mr, Remote: h.key}
	if access == transport.Write {
		request.Op = verbs.OpWrite
	}
	for i := 0; i < len(local) && err == nil; i++ {
		request.LocalOffset, request.RemoteOffset, request.Length = local[i].Offset, remote[i].Offset, local[i].Length
		err = l.add(request)
	}
	// A WRITE completes once the owner's device has the bytes, which may be before
	// its memory has. A READ cannot overtake them on the way there.
	if err == nil && access == transport.Write {
		err = l.readNonce()
	}
	if err == nil {
		err = l.drain()
	}
	if errors.Is(err, verbs.RemoteAccess) {
		return transport.ErrRevoked
	}
	return err
}
