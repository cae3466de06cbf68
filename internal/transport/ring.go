package transport

import (
	"encoding/binary"
	"fmt"

	"github.com/headrace/headrace/internal/memory"
)

// RingSlots is the number of equal parts of a ring's window.
const RingSlots = 4

// A Ring stages payloads that the receiver cannot reach where they lie. The
// sender copies them into the slots of its window and names each slot on the
// pipe; the receiver fetches the slot, by whatever means its transport has, and
// answers with one byte. Only the receiver ever writes the destination.
type Ring struct {
	Pipe *Pipe
	// Window is this end's staging memory, which the other end can read.
	Window []byte
	// PeerWindowSize is the length of the other end's Window.
	PeerWindowSize int64
	// Fetch copies part of the other end's window into dst, and advances dst.
	Fetch func(part memory.Range, dst *memory.Cursor) error

	next, unanswered int
	message          [8]byte
}

// Send is a Lane's Send for a transport that stages everything.
func (r *Ring) Send(src *memory.Cursor) (lent bool, err error) {
	defer r.EndPayload()
	for src.Len() > 0 && err == nil {
		err = r.Put(src)
	}
	return false, err
}

// Receive is the other half of Send.
func (r *Ring) Receive(dst *memory.Cursor) (err error) {
	for dst.Len() > 0 && err == nil {
		err = r.Take(dst)
	}
	return err
}

// Put sends up to one slot of src.
func (r *Ring) Put(src *memory.Cursor) error {
	if r.unanswered == RingSlots {
		if err := r.Pipe.ReadFull(r.message[:1]); err != nil {
			return err
		}
		r.unanswered--
	}
	slotSize := len(r.Window) / RingSlots
	offset, length := r.next*slotSize, int(min(int64(slotSize), src.Len()))
	src.Gather(r.Window[offset : offset+length])
	r.next = (r.next + 1) % RingSlots
	r.unanswered++

	binary.LittleEndian.PutUint32(r.message[:], uint32(offset))
	binary.LittleEndian.PutUint32(r.message[4:], uint32(length))
	r.Pipe.Queue(r.message[:])
	return r.flushUnlessLast(src)
}

// EndPayload follows a payload's last Put. It does not wait for the last
// answers: the other end says nothing else until it has sent them, and the
// window is not used again until it has said something.
func (r *Ring) EndPayload() {
	r.Pipe.skip += r.unanswered
	r.next, r.unanswered = 0, 0
}

// Take receives what one Put sent.
func (r *Ring) Take(dst *memory.Cursor) error {
	if err := r.Pipe.ReadFull(r.message[:]); err != nil {
		return err
	}
	part := memory.Range{
		Offset: int64(binary.LittleEndian.Uint32(r.message[:])),
		Length: int64(binary.LittleEndian.Uint32(r.message[4:])),
	}
	if part.Length == 0 || part.Length > dst.Len() || !part.Within(r.PeerWindowSize) {
		return fmt.Errorf("the peer named a slot of %d bytes at %d, which does not fit", part.Length, part.Offset)
	}
	if err := r.Fetch(part, dst); err != nil {
		return err
	}
	r.Pipe.Moved(part.Length)
	r.Pipe.Queue(r.message[:1])
	return r.flushUnlessLast(dst)
}

// The last message of a payload travels with whatever the engine says next.
func (r *Ring) flushUnlessLast(c *memory.Cursor) error {
	if c.Len() == 0 {
		return nil
	}
	return r.Pipe.Flush()
}
