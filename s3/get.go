package s3

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/memory"
)

// GetOptions configures Get. The zero value takes the whole object.
type GetOptions struct {
	// Offset and Length select a range of the object. Length 0 means to its end.
	Offset, Length int64
	// At is where in the region the bytes go.
	At int64
	// IfMatch, unless it is empty, is the only ETag to take.
	IfMatch string
}

// Get copies an object, or a range of it, into a region of host memory, GPU memory
// or files. All of it is of one version, or the error is ErrChanged. A whole
// object is checked against its checksum, if it has one.
//
// Once Get has returned, for whatever reason, nothing more is written to dst. If
// it fails, the range's bytes there are undefined. Closing dst stops it.
func (c *Client) Get(ctx context.Context, l Location, dst *headrace.Region, opts GetOptions) (Result, error) {
	result, err := c.get(ctx, l, dst, opts)
	if err != nil {
		return Result{}, describe(ctx, "get", l, err)
	}
	return result, nil
}

func (c *Client) get(ctx context.Context, l Location, dst *headrace.Region, opts GetOptions) (result Result, _ error) {
	o, err := c.stat(ctx, l)
	if err != nil {
		return result, err
	}
	if opts.IfMatch != "" && unquoted(opts.IfMatch) != o.ETag {
		return result, fmt.Errorf("%w: its ETag is %q", ErrChanged, o.ETag)
	}
	wanted := memory.Range{Offset: opts.Offset, Length: opts.Length}
	if wanted.Length == 0 {
		wanted.Length = o.Size - wanted.Offset
	}
	if !wanted.Within(o.Size) {
		return result, fmt.Errorf("%d bytes at offset %d are %w of its %d", opts.Length, opts.Offset, headrace.ErrRange, o.Size)
	}
	into, err := placeIn(dst, opts.At, wanted.Length)
	if result = (Result{Bytes: wanted.Length, ETag: o.ETag}); err != nil || wanted.Length == 0 && o.Size > 0 {
		return result, err
	}
	var check Check
	if wanted.Length == o.Size {
		if check, err = o.newCheck(ctx); err != nil {
			return result, err
		} else if check != nil {
			result.Checksum = o.sum.Load().Algorithm.String()
		}
	}
	err = dst.Use(ctx, func(ctx context.Context) (err error) {
		result.Path, err = o.fill(ctx, into, wanted, check)
		return err
	})
	return result, err
}

// fill sums the parts in parallel where a CRC allows it, and otherwise in order afterwards.
func (o *Object) fill(ctx context.Context, into place, wanted memory.Range, check Check) (Path, error) {
	c, partSize := o.client, o.client.config.PartSize
	if c.whyNotDirect(ctx) == nil {
		partSize = c.windowSize()
	}
	parts := cut(wanted.Length, partSize)
	crc, _ := check.(*CRC)
	sums := make([][]byte, len(parts))
	var paths atomic.Uint32
	err := c.eachPart(ctx, parts, func(ctx context.Context, i int) error {
		path, err := o.fillPart(ctx, into, parts[i], wanted.Offset)
		if paths.Or(uint32(path)); err != nil || crc == nil {
			return err
		}
		landed, release, err := c.view(into, parts[i])
		if err == nil {
			sums[i] = crc.SumOf(landed)
			release()
		}
		return err
	})
	switch {
	case err != nil || check == nil:
	case crc != nil:
		for i, sum := range sums {
			crc.Join(sum, parts[i].Length)
		}
		err = crc.Verify()
	default:
		err = c.checkInOrder(ctx, into, parts, check)
	}
	return Path(paths.Load()), err
}

// fillPart goes through host memory where the bytes cannot land in place.
func (o *Object) fillPart(ctx context.Context, into place, part memory.Range, base int64) (Path, error) {
	s, ok := into.span(part)
	if ok && s.pointer == 0 {
		return o.fetch(ctx, s.host, base+part.Offset)
	} else if ok && o.client.whyNotDirect(ctx) == nil {
		err := o.client.persist(ctx, o.Bucket, func(b *bucket) error { return o.fetchDirect(ctx, b, s, base+part.Offset) })
		if !isPathError(err) {
			return RDMA, err
		}
	}
	staged, release := o.client.borrow(part.Length)
	defer release()
	path, err := o.fetch(ctx, staged, base+part.Offset)
	if err == nil {
		_, err = into.region.WriteAt(staged, into.at+part.Offset)
	}
	return path, err
}

func (c *Client) checkInOrder(ctx context.Context, p place, parts []memory.Range, check Check) error {
	for _, part := range parts {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		landed, release, err := c.view(p, part)
		if err != nil {
			return err
		}
		_, _ = check.Write(landed)
		release()
	}
	return check.Verify()
}
