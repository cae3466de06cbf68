package s3

import (
	"context"
	"fmt"
	"io"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/memory"
)

// A place is bytes to send or to fill: part of a region, or all of a reader.
type place struct {
	io.ReaderAt
	region *headrace.Region // nil for a reader
	at     int64
}

func placeIn(region *headrace.Region, at, size int64) (place, error) {
	if !(memory.Range{Offset: at, Length: size}).Within(region.Size()) {
		return place{}, fmt.Errorf("%d bytes at offset %d are %w of a region of %d", size, at, headrace.ErrRange, region.Size())
	}
	return place{io.NewSectionReader(region, at, size), region, at}, nil
}

// span returns a part as memory that an adapter may reach, or reports that it is not.
func (p place) span(part memory.Range) (_ span, ok bool) {
	switch {
	case p.region == nil || p.region.Location() == headrace.File:
		return span{}, false
	case p.region.Location() == headrace.GPU && part.Length > 0:
		return span{pointer: p.region.GPUPointer() + uintptr(p.at+part.Offset), size: part.Length}, true
	case part.Length == 0:
		return span{}, true
	}
	return hostSpan(p.region.Bytes()[p.at+part.Offset:][:part.Length]), true
}

// view returns a part as host memory: itself, or a copy.
func (c *Client) view(p place, part memory.Range) (_ []byte, release func(), _ error) {
	if s, ok := p.span(part); ok && s.pointer == 0 {
		return s.host, func() {}, nil
	}
	buf, release := c.borrow(part.Length)
	if _, err := io.ReadFull(io.NewSectionReader(p, part.Offset, part.Length), buf); err != nil {
		release()
		return nil, nil, err
	}
	return buf, release, nil
}

// cut returns at least one part, which is empty if size is 0.
func cut(size, partSize int64) (parts []memory.Range) {
	for offset := int64(0); offset < size || offset == 0; offset += partSize {
		parts = append(parts, memory.Range{Offset: offset, Length: min(partSize, size-offset)})
	}
	return parts
}

// eachPart runs work within the client's limit of streams, of which a large part takes several.
func (c *Client) eachPart(ctx context.Context, parts []memory.Range, work func(ctx context.Context, index int) error) error {
	weight := min(max(parts[0].Length/c.config.PartSize, 1), int64(c.config.Streams))
	if len(parts) == 1 {
		if err := c.streams.Acquire(ctx, weight); err != nil {
			return context.Cause(ctx)
		}
		defer c.streams.Release(weight)
		return work(ctx, 0)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		for i := range parts {
			if err := c.streams.Acquire(ctx, weight); err != nil {
				return context.Cause(ctx)
			}
			group.Go(func() error {
				defer c.streams.Release(weight)
				return work(ctx, i)
			})
		}
		return nil
	})
	return group.Wait()
}
