package memory

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// ErrShrunk means that a file ended before the bytes that were asked of it.
var ErrShrunk = errors.New("the file is shorter than when it was registered")

// A Cursor walks ranges of a region as one run of bytes: a payload.
//
// An error of a file or a GPU does not stop it. It keeps the first one for Finish, and from
// then on gives zeros and drops what it is given. So both ends of a lane stay in
// step, and transports need not handle such errors at all.
type Cursor struct {
	region *Region
	ranges []Range
	used   int64 // of ranges[0]
	left   int64
	extent Extent // the open file, if its Size is not 0
	stager stager
	err    error
}

// A Piece is a contiguous run at a cursor's position.
type Piece struct {
	Length int64
	Offset int64  // in the region
	Bytes  []byte // nil unless the region is host memory

	FD       int // the file or memfd that holds the run, or -1
	FDOffset int64
}

// Start points the cursor at ranges, which must lie within region and each
// hold at least one byte. Each Start needs one Finish.
func (c *Cursor) Start(region *Region, ranges []Range) {
	*c = Cursor{region: region, ranges: ranges}
	for _, r := range ranges {
		c.left += r.Length
	}
}

// StartDropping points the cursor at n bytes of nothing, for a payload that was
// refused with err.
func (c *Cursor) StartDropping(n int64, err error) {
	c.Start(nowhere, []Range{{Length: n}})
	c.err = err
}

// nowhere is a file region whose files a failed cursor never asks for.
var nowhere = &Region{files: struct{ FileSet }{}, fd: -1}

// Finish lets go of the region and returns the first error.
func (c *Cursor) Finish() error {
	c.Settle()
	c.closeExtent()
	err := c.err
	*c = Cursor{}
	return err
}

// Region returns the region that the cursor walks.
func (c *Cursor) Region() *Region { return c.region }

// Len returns the number of bytes left.
func (c *Cursor) Len() int64 { return c.left }

// Fail records an error that a transport met while it used a Piece.
func (c *Cursor) Fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

// Peek returns the next piece without moving on. Len must not be 0. The piece's
// descriptor is valid until the next Peek, Gather, Scatter or Finish.
func (c *Cursor) Peek() Piece {
	r, region := c.ranges[0], c.region
	piece := Piece{Offset: r.Offset + c.used, Length: r.Length - c.used, FD: region.fd}
	piece.FDOffset = region.base + piece.Offset
	if region.IsHost() {
		piece.Bytes = region.bytes[piece.Offset : piece.Offset+piece.Length]
	} else if region.IsFiles() && c.openExtent(piece.FDOffset) {
		piece.FD = c.extent.FD
		piece.FDOffset -= c.extent.Start
		piece.Length = min(piece.Length, c.extent.Size-piece.FDOffset)
	}
	return piece
}

// Advance moves on by n bytes, at most Len.
func (c *Cursor) Advance(n int64) {
	c.left -= n
	c.used += n
	for len(c.ranges) > 0 && c.used >= c.ranges[0].Length {
		c.used -= c.ranges[0].Length
		c.ranges = c.ranges[1:]
	}
}

// Ahead yields the ranges that are left, without moving on.
func (c *Cursor) Ahead(yield func(Range) bool) {
	used := c.used
	for _, r := range c.ranges {
		if !yield(Range{r.Offset + used, r.Length - used}) {
			return
		}
		used = 0
	}
}

// Gather fills p from the region and moves on. p must not be longer than Len.
func (c *Cursor) Gather(p []byte) {
	if c.region.IsGPU() {
		_ = c.Drain(int64(len(p)), func(part []byte) error {
			p = p[copy(p, part):]
			return nil
		})
	}
	for len(p) > 0 {
		piece := c.Peek()
		part := p[:min(piece.Length, int64(len(p)))]
		if piece.Bytes != nil {
			copy(part, piece.Bytes)
		} else {
			if piece.FD >= 0 {
				c.Fail(ReadFull(piece.FD, part, piece.FDOffset))
			}
			if c.err != nil {
				clear(part) // it may hold another peer's bytes
			}
		}
		c.Advance(int64(len(part)))
		p = p[len(part):]
	}
}

// Scatter stores p in the region and moves on. p must not be longer than Len.
func (c *Cursor) Scatter(p []byte) {
	for len(p) > 0 && c.room() != nil {
		n := copy(c.room(), p)
		c.upload(int64(n))
		p = p[n:]
	}
	for len(p) > 0 {
		piece := c.Peek()
		part := p[:min(piece.Length, int64(len(p)))]
		if piece.Bytes != nil {
			copy(piece.Bytes, part)
		} else if piece.FD >= 0 {
			c.Fail(transferFull(unix.Pwrite, piece.FD, part, piece.FDOffset))
		}
		c.Advance(int64(len(part)))
		p = p[len(part):]
	}
}

func (c *Cursor) openExtent(offset int64) bool {
	holds := func(e Extent) bool { return offset >= e.Start && offset-e.Start < e.Size }
	if c.err != nil || holds(c.extent) {
		return c.err == nil
	}
	c.closeExtent()
	extent, err := c.region.files.Acquire(offset)
	switch {
	case err != nil:
		c.err = err
	case !holds(extent):
		c.region.files.Release(extent)
		c.err = fmt.Errorf("the file set gave bytes %d to %d for offset %d", extent.Start, extent.Start+extent.Size, offset)
	default:
		c.extent = extent
	}
	return c.err == nil
}

func (c *Cursor) closeExtent() {
	if c.extent.Size != 0 {
		c.region.files.Release(c.extent)
		c.extent = Extent{}
	}
}

// ReadFull fills p from the file fd at offset.
func ReadFull(fd int, p []byte, offset int64) error {
	return transferFull(unix.Pread, fd, p, offset)
}

func transferFull(call func(int, []byte, int64) (int, error), fd int, p []byte, offset int64) error {
	for len(p) > 0 {
		n, err := call(fd, p, offset)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case n == 0:
			return ErrShrunk
		}
		p, offset = p[n:], offset+int64(n)
	}
	return nil
}
