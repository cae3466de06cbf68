package gateway

import "sync"

const (
	// bufferSize is also how much a client must take in each timeout.
	bufferSize = 512 << 10
	// smallBufferSize keeps hundreds of small requests from holding a large buffer each.
	smallBufferSize = 64 << 10
)

var (
	buffers      = sync.Pool{New: func() any { return new(make([]byte, bufferSize)) }}
	smallBuffers = sync.Pool{New: func() any { return new(make([]byte, smallBufferSize)) }}
)

// borrow returns a buffer that suits a body of some size.
func borrow(size int64) (_ []byte, release func()) {
	pool := &buffers
	if size < smallBufferSize {
		pool = &smallBuffers
	}
	buffer := pool.Get().(*[]byte)
	return *buffer, func() { pool.Put(buffer) }
}
