package memory

import "golang.org/x/sys/unix"

// MaxVectors is the most that one vectored system call takes (IOV_MAX).
const MaxVectors = 1024

// AppendVectors describes up to limit bytes of a host cursor for a vectored
// system call, without moving on. It joins ranges that touch.
func (c *Cursor) AppendVectors(vectors []unix.Iovec, limit int64) []unix.Iovec {
	var start, end int64 = 0, -1
	for r := range c.Ahead {
		if r.Offset != end {
			if len(vectors) == MaxVectors {
				break
			}
			start = r.Offset
			vectors = append(vectors, unix.Iovec{Base: &c.region.bytes[start]})
		}
		length := min(r.Length, limit)
		end = r.Offset + length
		vectors[len(vectors)-1].SetLen(int(end - start))
		if limit -= length; limit == 0 {
			break
		}
	}
	return vectors
}

// Vector describes b, which is not empty.
func Vector(b []byte) unix.Iovec {
	vector := unix.Iovec{Base: &b[0]}
	vector.SetLen(len(b))
	return vector
}
