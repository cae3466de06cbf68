package headrace

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/wire"
)

// A Remote is a peer's export, to read and write. It follows the export's
// updates.
type Remote struct {
	peer      *Peer
	transfers gate
	close     func()

	mu      sync.Mutex
	current *attachment
}

// An attachment is what is known of one generation of an export.
type attachment struct {
	id wire.ID
	wire.Grant
	expires time.Time // never later than at the owner, which may be frozen; zero for never

	users atomic.Int32 // transfers, and the Remote while this is current
	// A handle is nil if the owner declined.
	handles registry[ownerPort, transport.Handle]
}

type ownerPort struct {
	transport Transport
	name      string
}

// Attach finds the peer's export that has the token.
func (p *Peer) Attach(ctx context.Context, token string) (*Remote, error) {
	r, err := p.attach(ctx, token)
	if err != nil {
		return nil, fmt.Errorf("attach to an export of %s: %w", p.address, callerError(ctx, err))
	}
	return r, nil
}

func (p *Peer) attach(ctx context.Context, token string) (*Remote, error) {
	id, err := parseToken(token)
	if err != nil {
		return nil, err
	}
	first, err := p.describe(ctx, id)
	if err != nil {
		return nil, err
	}
	r := &Remote{peer: p, current: first}
	var ok bool
	r.close, ok = p.tasks.own(func() {
		r.transfers.close()
		r.current.release()
	})
	if !ok {
		return nil, p.Err()
	}
	return r, nil
}

func (p *Peer) describe(ctx context.Context, id wire.ID) (*attachment, error) {
	asked := time.Now()
	answer, err := p.ask(ctx, wire.Call{Attach: &id})
	if err != nil {
		return nil, err
	}
	if answer.Grant == nil {
		return nil, errors.New("the peer did not describe the export")
	}
	a := &attachment{id: id, Grant: *answer.Grant}
	if a.Lifetime > 0 {
		a.expires = asked.Add(a.Lifetime)
	}
	a.users.Store(1)
	return a, nil
}

// Size returns the export's length, as of the last transfer or the Attach.
func (r *Remote) Size() int64 { return r.grant().Size }

// Rights returns what the export allows.
func (r *Remote) Rights() Rights { return Rights(r.grant().Rights) }

// Location returns where the export lies, as of the last transfer or the Attach.
func (r *Remote) Location() Location { return Location(r.grant().Location) }

func (r *Remote) grant() wire.Grant {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.current.Grant
}

// Close fails the transfers under way and lets go of the peer's memory.
func (r *Remote) Close() error {
	r.close()
	return nil
}

// attachment returns the latest one known, which the caller must release.
func (r *Remote) attachment() *attachment {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.current.users.Add(1)
	return r.current
}

// refresh asks the owner how the export stands.
func (r *Remote) refresh(ctx context.Context, known *attachment) (updated bool, err error) {
	latest, err := r.peer.describe(ctx, known.id)
	if err != nil {
		return false, err
	}
	updated = latest.Generation != known.Generation
	r.mu.Lock()
	defer r.mu.Unlock()
	if latest.Generation > r.current.Generation {
		r.current.release()
		r.current = latest
	}
	return updated, nil
}

func (a *attachment) release() {
	if a.users.Add(-1) > 0 {
		return
	}
	for _, handle := range a.handles.values() {
		if handle != nil {
			_ = handle.Close()
		}
	}
}

// handle returns nil if the export cannot be reached directly over l.
func (a *attachment) handle(l *lane) (transport.Handle, error) {
	port := ownerPort{l.rail.path.transport, l.route.Remote}
	if handle, ok := a.handles.get(port); ok {
		return handle, nil
	}
	handle, err := l.importHandle(a)
	if err != nil {
		return nil, err
	}
	if !a.handles.add(port, handle) && handle != nil {
		_ = handle.Close()
	}
	handle, _ = a.handles.get(port)
	return handle, nil
}

// mayHaveExpired is true from a little before the owner's clock says so.
func (a *attachment) mayHaveExpired() bool { return !a.expires.IsZero() && time.Now().After(a.expires) }
