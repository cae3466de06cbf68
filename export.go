package headrace

import (
	"context"
	"crypto/rand"
	"encoding/base32"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/wire"
)

// Rights say what peers may do with an export.
type Rights uint8

// The rights, which can be joined with |.
const (
	Read  = Rights(transport.Read)
	Write = Rights(transport.Write)
)

func (r Rights) String() string { return nameOf([]string{"none", "read", "write", "read|write"}, r) }

// ExportConfig describes an export.
type ExportConfig struct {
	// Offset and Length select part of the region. Length 0 means to its end.
	Offset, Length int64
	// Rights is Read, Write or both.
	Rights Rights
	// Lifetime, unless it is 0, closes the export after that long.
	Lifetime time.Duration
}

// An Export grants access to part of a region to every peer that has its token.
type Export struct {
	engine  *Engine
	id      wire.ID
	rights  Rights
	expires time.Time // zero for never
	current atomic.Pointer[grant]

	// changing is held through Update and Close.
	changing sync.Mutex
	expiry   *time.Timer
	closed   chan struct{}

	notifications func() chan notification
}

// A grant is an export between two updates.
type grant struct {
	generation uint64
	location   Location
	view       *memory.Region
	users      gate // requests being served
	revoke     func() error
}

// A Notification says that a peer's write is complete, and all its bytes visible.
type Notification struct {
	Peer    *Peer
	Message []byte
}

// A notification is not handed out until its writer has been answered. Its
// receiver may well close the engine at once, and that must not fail the write.
type notification struct {
	Notification
	confirmed chan struct{}
}

// notificationBacklog is how many wait to be taken before writers have to.
const notificationBacklog = 1024

// Export opens an export on the region.
func (r *Region) Export(config ExportConfig) (*Export, error) {
	if config.Rights == 0 || config.Rights > Read|Write {
		return nil, errors.New("export: Rights must be Read, Write or both")
	}
	if config.Lifetime < 0 {
		return nil, fmt.Errorf("export: the lifetime of %v is negative", config.Lifetime)
	}
	x := &Export{engine: r.engine, id: newID(), rights: config.Rights, closed: make(chan struct{})}
	x.notifications = sync.OnceValue(func() chan notification { return make(chan notification, notificationBacklog) })
	x.changing.Lock()
	defer x.changing.Unlock()
	first, err := x.newGrant(r, config.Offset, config.Length, 1)
	if err != nil {
		return nil, fmt.Errorf("export: %w", err)
	}
	x.current.Store(first)
	if config.Lifetime > 0 {
		x.expires = time.Now().Add(config.Lifetime)
		x.expiry = time.AfterFunc(config.Lifetime, func() { _ = x.Close() })
	}
	x.engine.exports.add(x.id, x)
	return x, nil
}

func (x *Export) newGrant(r *Region, offset, length int64, generation uint64) (*grant, error) {
	part := memory.Range{Offset: offset, Length: length}
	if length == 0 {
		part.Length = r.Size() - offset
	}
	if r.engine != x.engine {
		return nil, errors.New("the region belongs to another engine")
	}
	if !part.Within(r.Size()) {
		return nil, fmt.Errorf("%w: %d bytes at %d of a region of %d", ErrRange, length, offset, r.Size())
	}
	g := &grant{generation: generation, location: r.Location(), view: r.memory.View(part)}
	inRegion := r.users.enter(func() { _ = x.closeIf(g) })
	if inRegion == nil {
		return nil, closedError("region")
	}
	g.revoke = func() error {
		defer inRegion.leave()
		g.users.close()
		return g.view.Close()
	}
	return g, nil
}

var tokenEncoding = base32.StdEncoding.WithPadding(base32.NoPadding)

// Token returns the 26 letters and digits by which peers attach.
func (x *Export) Token() string { return tokenEncoding.EncodeToString(x.id[:]) }

func parseToken(token string) (wire.ID, error) {
	id, err := tokenEncoding.DecodeString(strings.ToUpper(strings.TrimSpace(token)))
	if err != nil || len(id) != len(wire.ID{}) {
		return wire.ID{}, errors.New("an export's token is 26 letters and digits")
	}
	return wire.ID(id), nil
}

func newID() (id wire.ID) {
	rand.Read(id[:])
	return id
}

// Update moves the export to another range, of the same region or another.
// Length 0 means to the region's end. The token, rights and lifetime stay, and
// attached peers follow. Once Update has returned, the old range is as safe as
// after Close. A transfer that it interrupts starts again on the new range, so
// one that succeeds never mixes the two. If Update fails, nothing has changed.
func (x *Export) Update(region *Region, offset, length int64) error {
	x.changing.Lock()
	defer x.changing.Unlock()
	old := x.current.Load()
	if old == nil {
		return fmt.Errorf("update: %w", closedError("export"))
	}
	next, err := x.newGrant(region, offset, length, old.generation+1)
	if err != nil {
		return fmt.Errorf("update: %w", err)
	}
	x.current.Store(next)
	return old.revoke()
}

// Close withdraws the export. Once it has returned, no peer writes the range,
// and no read succeeds that could have seen it since. No peer can hold it up.
func (x *Export) Close() error { return x.closeIf(nil) }

// closeIf closes the export, unless only is set and the export has moved on.
func (x *Export) closeIf(only *grant) error {
	x.changing.Lock()
	defer x.changing.Unlock()
	old := x.current.Load()
	if old == nil || (only != nil && only != old) {
		return nil
	}
	x.current.Store(nil)
	x.engine.exports.take(x.id)
	if x.expiry != nil {
		x.expiry.Stop()
	}
	defer close(x.closed)
	return old.revoke()
}

// Notification waits for the next notification that came with a write to this
// export. Each is returned once. Those that had arrived when the export was
// closed are still returned, and then ErrClosed.
func (x *Export) Notification(ctx context.Context) (Notification, error) {
	var n notification
	select {
	case n = <-x.notifications():
	case <-ctx.Done():
		return Notification{}, ctx.Err()
	case <-x.closed:
		select {
		case n = <-x.notifications():
		default:
			return Notification{}, closedError("export")
		}
	}
	select {
	case <-n.confirmed:
	case <-ctx.Done():
	}
	return n.Notification, nil
}

// lookUp returns an open export and its grant.
func (e *Engine) lookUp(id wire.ID) (*Export, *grant, error) {
	if x, ok := e.exports.get(id); ok {
		if g := x.current.Load(); g != nil && (x.expires.IsZero() || time.Now().Before(x.expires)) {
			return x, g, nil
		}
	}
	return nil, nil, ErrExportClosed
}

func (e *Engine) describe(id wire.ID) (wire.Grant, error) {
	x, g, err := e.lookUp(id)
	if err != nil {
		return wire.Grant{}, err
	}
	described := wire.Grant{Generation: g.generation, Size: g.view.Size(), Rights: uint8(x.rights), Location: uint8(g.location)}
	if !x.expires.IsZero() {
		described.Lifetime = max(time.Until(x.expires), 1)
	}
	return described, nil
}
