// Package transport is the boundary between the engine and the ways in which
// bytes can travel.
//
// The unit is the lane: a channel between two engines that carries one batch at
// a time. One end, the requester, asks; the other, the owner, answers. The
// engine splits an operation over lanes, and stops one by destroying its lanes,
// so that no other operation is touched. Checks, retries and deadlines are the
// engine's; a transport only moves bytes.
package transport

import (
	"encoding/json"
	"errors"
	"io"

	"github.com/headrace/headrace/internal/memory"
)

// A Role says which end of a lane this is.
type Role uint8

// The two ends of a lane.
const (
	Requester Role = iota
	Owner
)

// A Transport makes lanes. It is safe for concurrent use.
type Transport interface {
	// Open turns an authenticated pipe into a lane while the other end does the
	// same, and succeeds only once a probe has crossed. It returns promptly when
	// the pipe is aborted. If the path does not work, both ends return an
	// *Unavailable with the reason.
	Open(pipe *Pipe, role Role) (Lane, error)
	// Close frees the transport, after all its lanes, handles and
	// registrations have been closed.
	Close() error
}

// A Fabric is a transport with several rails to a peer, each of which can fail,
// also without a word. Its lanes have a method Route() Route.
type Fabric interface {
	Transport
	// Check returns an *Unavailable if this host has no usable port.
	Check() error
	// Describe returns what a peer needs to plan rails to this host.
	Describe() json.RawMessage
	// Plan returns the rails that are worth a probe, or an *Unavailable.
	Plan(peer json.RawMessage) ([]Rail, error)
}

// A Rail is one port, and whichever port at the other end it proves to reach.
type Rail interface {
	// Anchor returns the route with only that one port in it.
	Anchor() Route
	// Open is Transport.Open for the requester, over this rail.
	Open(pipe *Pipe) (Lane, error)
}

// A Route names the two ports of a lane.
type Route struct {
	Local, Remote string
	// Standby means that one end prefers other ports.
	Standby bool
}

// A Lane moves payloads. One goroutine uses it at a time. Its calls report
// progress to the pipe, and return promptly when the pipe is aborted. After an
// error the lane is only closed.
type Lane interface {
	// Send moves all of src while the other end calls Receive for as many
	// bytes. The end of it may wait in the pipe for the next Flush or Read. lent
	// means that bytes went by reference: the other end may see what src holds
	// after Send has returned.
	Send(src *memory.Cursor) (lent bool, err error)
	// Receive fills all of dst.
	Receive(dst *memory.Cursor) error
	// Close frees the lane, without waiting for the other end. Once it returns,
	// nothing that was started on the lane, at either end, touches this
	// process's memory. The engine closes the pipe.
	Close() error
}

// A DirectLane can also reach a peer's memory with no help from the peer's CPU.
type DirectLane interface {
	Lane
	// Offer is called by the owner while the requester calls Import. It lets the
	// requester reach all of view with the given access, until view is closed.
	// If view cannot be reached directly, Offer tells the requester and succeeds.
	Offer(view *memory.Region, access Access) error
	// Import returns a handle that works on every lane to the same peer and
	// remote port, or ErrNotDirect.
	Import() (Handle, error)
	// Copy reads (access is Read) or writes the handle's memory. local[i] and
	// remote[i] have the same length, which is not 0, and are in range. When a
	// write returns, its bytes are visible to the owner's CPU. Copy returns
	// ErrRevoked if the view was closed before the copy was over, and
	// ErrNotDirect if region cannot take part.
	Copy(access Access, region *memory.Region, local []memory.Range, handle Handle, remote []memory.Range) error
}

// A Handle names memory that a peer has offered.
type Handle io.Closer

// Access is a set of rights.
type Access uint8

// The rights.
const (
	Read Access = 1 << iota
	Write
)

var (
	// ErrNotDirect asks the engine to use Send and Receive. Unlike any other
	// error, it leaves the lane usable.
	ErrNotDirect = errors.New("the memory cannot be reached directly")
	// ErrRevoked means that a handle's memory is no longer on offer.
	ErrRevoked = errors.New("the owner has withdrawn the memory")
)

// Unavailable says why a transport cannot be used.
type Unavailable struct {
	Reason error // ends with the remedy, where one is known
	// Absent means that the hardware or the placement rules the path out, so
	// that nothing is broken.
	Absent bool
}

func (u *Unavailable) Error() string { return u.Reason.Error() }
func (u *Unavailable) Unwrap() error { return u.Reason }
