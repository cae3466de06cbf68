package memory

import (
	"sync"

	"github.com/headrace/headrace/internal/cuda"
)

// StagingSize is large enough to amortise a system call and small enough to
// stay in a core's cache.
const StagingSize = 256 << 10

// A Staging buffer holds bytes on their way between two places that cannot be
// copied one to the other.
type Staging [StagingSize]byte

var stagingPool = sync.Pool{New: func() any { return new(Staging) }}

// BorrowStaging returns a buffer with arbitrary content.
func BorrowStaging() *Staging { return stagingPool.Get().(*Staging) }

// Return gives the buffer back.
func (s *Staging) Return() { stagingPool.Put(s) }

// Fill stores the next n bytes that read yields: straight into host memory, and
// through staging into files and GPUs. read fills its argument or fails.
func (c *Cursor) Fill(n int64, read func([]byte) error) error {
	var staging *Staging
	for end := c.left - n; c.left > end; {
		part, store := c.room(), (*Cursor).upload
		if c.region.IsHost() {
			part, store = c.Peek().Bytes, (*Cursor).Advance
		} else if part == nil {
			if staging == nil {
				staging = BorrowStaging()
				defer staging.Return()
			}
			part, store = staging[:], nil
		}
		part = part[:min(int64(len(part)), c.left-end)]
		if err := read(part); err != nil {
			return err
		}
		if store == nil {
			c.Scatter(part)
		} else {
			store(c, int64(len(part)))
		}
	}
	return nil
}

var zeros Staging

// Drain gives the next n bytes of a GPU cursor to write, from where they are staged.
func (c *Cursor) Drain(n int64, write func([]byte) error) error {
	for n > 0 {
		part := c.downloaded()
		if part == nil {
			part = zeros[:]
		}
		part = part[:min(int64(len(part)), n, StagingSize)]
		if err := write(part); err != nil {
			return err
		}
		if c.err == nil {
			c.stager.rest = c.stager.rest[len(part):]
		}
		c.Advance(int64(len(part)))
		n -= int64(len(part))
	}
	return nil
}

// Copy moves all of src into dst, which is as long. Their Finish reports errors,
// and dst's must come first.
func Copy(dst, src *Cursor) {
	switch from := src.region; {
	case dst.region.IsGPU() && from.IsGPU():
		dst.CopyRanges(from.Address(), src.Ahead)
	case dst.region.IsGPU() && from.pin(dst.region.Device()):
		dst.CopyRanges(cuda.AddressOf(from.bytes), src.Ahead)
	case from.IsGPU():
		_ = src.Drain(src.left, func(part []byte) error {
			dst.Scatter(part)
			return nil
		})
	default:
		_ = dst.Fill(dst.left, func(part []byte) error {
			src.Gather(part)
			return src.err
		})
	}
}
