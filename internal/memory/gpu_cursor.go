package memory

import (
	"iter"

	"github.com/headrace/headrace/internal/cuda"
)

// A stager is a cursor's pipeline to or from a GPU: the host works on one slot of
// pinned memory while the bus moves the other. It is finished with the cursor, and
// until then the GPU may not have all that the cursor was given.
type stager struct {
	stream *cuda.Stream
	slots  [2]*cuda.Slot
	turn   int
	// rest is what is left of the host's slot, to fill or to take.
	rest []byte
	// ahead is how many bytes are on their way into the other slot.
	ahead int64
}

// openStream reports false if the cursor is not on a GPU, or has failed.
func (c *Cursor) openStream() bool {
	if c.region.IsGPU() && c.err == nil && c.stager.stream == nil {
		c.stager.stream, c.err = c.region.Device().BorrowStream()
	}
	return c.region.IsGPU() && c.err == nil
}

// nextSlot returns the other slot, once the bus is done with it.
func (c *Cursor) nextSlot() *cuda.Slot {
	s := &c.stager
	if s.turn = 1 - s.turn; s.slots[s.turn] == nil {
		s.slots[s.turn], c.err = c.region.Device().BorrowSlot(c.left)
	} else {
		c.err = s.slots[s.turn].Wait()
	}
	return s.slots[s.turn]
}

// room returns pinned memory for the next bytes, or nil if the cursor is not on a GPU
// or has failed.
func (c *Cursor) room() []byte {
	s := &c.stager
	if c.openStream() && len(s.rest) == 0 {
		if slot := c.nextSlot(); c.err == nil {
			s.rest = slot.Bytes
		}
	}
	if c.err != nil {
		return nil
	}
	return s.rest
}

// upload takes the first n bytes of what room returned.
func (c *Cursor) upload(n int64) {
	s := &c.stager
	c.copyFrom(cuda.AddressOf(s.rest), n)
	if s.rest = s.rest[n:]; len(s.rest) == 0 {
		c.Fail(s.stream.Start(s.slots[s.turn]))
	}
}

// CopyRanges gives a GPU cursor ranges of GPU or pinned memory, which must stay
// there until Settle or Finish.
func (c *Cursor) CopyRanges(base uintptr, ranges iter.Seq[Range]) {
	for r := range ranges {
		c.copyFrom(base+uintptr(r.Offset), r.Length)
	}
}

func (c *Cursor) copyFrom(address uintptr, n int64) {
	for n > 0 {
		piece := c.Peek()
		length := min(piece.Length, n)
		if c.openStream() {
			c.stager.stream.Add(c.region.Address()+uintptr(piece.Offset), address, length)
		}
		c.Advance(length)
		address, n = address+uintptr(length), n-length
	}
}

// downloaded returns the next bytes, or nil if the cursor has failed.
func (c *Cursor) downloaded() []byte {
	s := &c.stager
	if c.openStream() && len(s.rest) == 0 {
		if s.ahead == 0 {
			c.download(0)
		}
		slot, length := s.slots[s.turn], s.ahead
		if s.ahead = 0; c.err == nil && length < c.left {
			c.download(length)
		}
		if c.err == nil {
			s.rest, c.err = slot.Bytes[:length], slot.Wait()
		}
	}
	if c.err != nil {
		return nil
	}
	return s.rest
}

// download starts to fill the other slot, from skip bytes past the position.
func (c *Cursor) download(skip int64) {
	s, slot := &c.stager, c.nextSlot()
	if c.err != nil {
		return
	}
	for r := range c.Ahead {
		passed := min(skip, r.Length)
		skip -= passed
		if length := min(r.Length-passed, int64(len(slot.Bytes))-s.ahead); length > 0 {
			s.stream.Add(cuda.AddressOf(slot.Bytes[s.ahead:]), c.region.Address()+uintptr(r.Offset+passed), length)
			s.ahead += length
		} else if passed < r.Length {
			break
		}
	}
	c.err = s.stream.Start(slot)
}

// Settle waits until a GPU has all that the cursor was given.
func (c *Cursor) Settle() {
	if c.stager.stream == nil {
		return
	}
	c.Fail(c.stager.stream.Return())
	for _, slot := range c.stager.slots {
		if slot != nil {
			slot.Return()
		}
	}
	c.stager = stager{}
}
