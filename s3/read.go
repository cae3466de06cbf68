package s3

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/s3/rdma"
)

// get asks once for length bytes at offset, and checks that the answer is those.
// With a token, RDMA must have brought them.
func (o *Object) get(ctx context.Context, b *bucket, offset, length int64, token string) (_ *http.Response, err error) {
	header, whole := o.conditions(), length == o.Size
	if header.Set("Accept-Encoding", "identity"); whole {
		header.Set(headerChecksumMode, "ENABLED")
	} else {
		header.Set("Range", fmt.Sprintf("bytes=%d-%d", offset, offset+length-1))
	}
	if token != "" {
		header.Set(rdma.HeaderToken, token)
	}
	response, err := o.sendPinned(ctx, b, request{method: http.MethodGet, header: header})
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = response.Body.Close()
		}
	}()
	sent, served := response.ContentLength, true
	if token != "" {
		sent, served = rdma.Served(response.Header)
	}
	switch covers := response.Header.Get("Content-Range"); {
	case !served && response.Header.Get(rdma.HeaderReply) != "":
		return nil, fmt.Errorf("%w by the server", rdma.ErrDeclined)
	case !served:
		return nil, errIgnored
	case token != "" && sent < 0:
		return nil, fmt.Errorf("%w: the server does not say how many bytes it wrote", rdma.ErrTransferFailed)
	case !whole && covers == "":
		return nil, ErrNoRanges
	case covers != "" && covers != fmt.Sprintf("bytes %d-%d/%d", offset, offset+length-1, o.Size), sent >= 0 && sent != length:
		return nil, fmt.Errorf("%w: the server sends other bytes than %d at offset %d of %d", ErrChanged, length, offset, o.Size)
	case whole:
		o.noteChecksum(response.Header)
	}
	if sent < 0 {
		response.Body = &measured{response.Body, length}
	}
	return response, nil
}

// A measured is a body whose length was not declared, as when a server unpacks an
// object that is stored compressed. It holds back its last bytes if more follow.
type measured struct {
	io.ReadCloser
	left int64
}

func (m *measured) Read(p []byte) (int, error) {
	n, err := m.ReadCloser.Read(p[:min(int64(len(p)), m.left)])
	if m.left -= int64(n); m.left > 0 || err != nil {
		return n, err
	}
	if _, err = io.ReadFull(m.ReadCloser, make([]byte, 1)); err == nil {
		return 0, fmt.Errorf("%w: the server sends more bytes than it lists", ErrChanged)
	} else if !errors.Is(err, io.EOF) {
		return 0, err
	}
	return n, io.EOF
}

func (o *Object) fetchDirect(ctx context.Context, b *bucket, into span, offset int64) error {
	return o.client.lend(ctx, into, headrace.Write, func(ctx context.Context, token string) error {
		response, err := o.get(ctx, b, offset, into.size, token)
		if err != nil {
			return err
		}
		return response.Body.Close()
	})
}

// fetch fills buf by the best path that works.
func (o *Object) fetch(ctx context.Context, buf []byte, offset int64) (path Path, _ error) {
	err := o.client.persist(ctx, o.Bucket, func(b *bucket) error {
		if err := o.fetchDirect(ctx, b, hostSpan(buf), offset); !o.client.fallsBack(err) {
			path = RDMA
			return err
		}
		response, err := o.get(ctx, b, offset, int64(len(buf)), "")
		if err != nil {
			return err
		}
		defer response.Body.Close()
		path = pathOf(response)
		_, err = io.ReadFull(response.Body, buf)
		return err
	})
	return path, err
}

// A Reader gives a range of an object. One goroutine uses it at a time.
type Reader struct {
	object      *Object
	offset, end int64
	path        Path

	// Over HTTP the range is one response.
	body io.ReadCloser
	// By RDMA it comes a window at a time.
	ctx            context.Context
	window, unread []byte
	giveBack       func()
}

// Open starts to read length bytes at offset. The end of ctx ends the reading. A
// read that fails is not repeated, and the bytes are not checked: see NewCheck.
func (o *Object) Open(ctx context.Context, offset, length int64) (*Reader, error) {
	r := &Reader{object: o, offset: offset, end: offset + length, ctx: ctx}
	if err := r.start(); err != nil {
		return nil, describe(ctx, "get", o.Location, errors.Join(err, r.Close()))
	}
	return r, nil
}

func (r *Reader) start() error {
	o, c, length := r.object, r.object.client, r.end-r.offset
	if !(memory.Range{Offset: r.offset, Length: length}).Within(o.Size) {
		return fmt.Errorf("%d bytes at offset %d are %w of its %d", length, r.offset, headrace.ErrRange, o.Size)
	} else if length == 0 {
		return nil
	}
	if err := c.whyNotDirect(r.ctx); err == nil {
		r.window, r.giveBack = c.borrow(min(length, c.windowSize()))
		return r.refill()
	} else if !c.fallsBack(err) {
		return err
	}
	return c.persist(r.ctx, o.Bucket, func(b *bucket) error {
		response, err := o.get(r.ctx, b, r.offset, length, "")
		if err == nil {
			r.body, r.path = response.Body, pathOf(response)
		}
		return err
	})
}

func (r *Reader) refill() error {
	next := r.window[:min(int64(len(r.window)), r.end-r.offset)]
	path, err := r.object.fetch(r.ctx, next, r.offset)
	if err == nil {
		r.unread, r.path = next, r.path|path
	}
	return err
}

// Read implements io.Reader.
func (r *Reader) Read(p []byte) (n int, err error) {
	if r.offset == r.end {
		return 0, io.EOF
	}
	if r.body != nil {
		n, err = r.body.Read(p[:min(int64(len(p)), r.end-r.offset)])
	} else {
		if len(r.unread) == 0 {
			err = r.refill()
		}
		n = copy(p, r.unread)
		r.unread = r.unread[n:]
	}
	if r.offset += int64(n); r.offset == r.end {
		return n, nil
	} else if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return n, describe(r.ctx, "get", r.object.Location, err)
}

// Path says how the bytes have travelled so far.
func (r *Reader) Path() Path { return r.path }

// Close ends the reading.
func (r *Reader) Close() (err error) {
	if r.giveBack != nil {
		r.giveBack()
	}
	if r.body != nil {
		err = r.body.Close()
	}
	*r = Reader{path: r.path}
	return err
}
