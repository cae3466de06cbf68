package memory

import "sync"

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
// through a staging buffer into files. read fills its argument or fails.
func (c *Cursor) Fill(n int64, read func([]byte) error) error {
	var staging *Staging
	if !c.region.IsHost() {
		staging = BorrowStaging()
		defer staging.Return()
	}
	for end := c.left - n; c.left > end; {
		if staging == nil {
			part := c.Peek().Bytes
			part = part[:min(int64(len(part)), c.left-end)]
			if err := read(part); err != nil {
				return err
			}
			c.Advance(int64(len(part)))
			continue
		}
		part := staging[:min(StagingSize, c.left-end)]
		if err := read(part); err != nil {
			return err
		}
		c.Scatter(part)
	}
	return nil
}
