package s3

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace/s3/internal/checksum"
)

const headerChecksumMode = "X-Amz-Checksum-Mode"

// noteChecksum takes the headers of an answer for the whole object.
func (o *Object) noteChecksum(h http.Header) {
	var best checksum.Sum
	for name, values := range h {
		if algorithm := checksum.OfHeader(name); algorithm != checksum.None && (best.Algorithm == checksum.None || algorithm < best.Algorithm) {
			if sum, ok := algorithm.Parse(values[0]); ok {
				best = sum
			}
		}
	}
	if best.Parts == 0 && h.Get("X-Amz-Checksum-Type") == checksum.Composite { // the count is then only in the ETag
		count, _ := strconv.Atoi(o.ETag[strings.LastIndexByte(o.ETag, '-')+1:])
		best.Parts = max(count, 1)
	}
	o.sum.Store(&best)
}

func (o *Object) head(ctx context.Context, query string, use func(*http.Response)) error {
	return o.client.persist(ctx, o.Bucket, func(b *bucket) error {
		header := o.conditions()
		header.Set(headerChecksumMode, "ENABLED")
		response, err := o.sendPinned(ctx, b, request{method: http.MethodHead, query: query, header: header})
		if err != nil {
			return err
		}
		use(response)
		return response.Body.Close()
	})
}

// A Check is written a whole object, in order. Verify then returns an error that
// matches ErrChecksum, unless those bytes have the object's checksum. Writes never fail.
type Check interface {
	io.Writer
	Verify() error
}

// NewCheck returns nil and no error if the object has no checksum. It asks the
// server only if no answer so far has said. The check may be a *CRC.
func (o *Object) NewCheck(ctx context.Context) (Check, error) {
	check, err := o.newCheck(ctx)
	return check, describe(ctx, "find the checksum of", o.Location, err)
}

func (o *Object) newCheck(ctx context.Context) (_ Check, err error) {
	if o.sum.Load() == nil {
		if err := o.head(ctx, "", func(r *http.Response) { o.noteChecksum(r.Header) }); err != nil {
			return nil, err
		}
	}
	sum := *o.sum.Load()
	switch {
	case sum.Algorithm == checksum.None:
		return nil, nil
	case sum.Parts == 0 && sum.Algorithm.IsCRC():
		return &CRC{want: sum, value: sumOf(sum.Algorithm, nil)}, nil
	case sum.Parts == 0:
		return &digest{want: sum, whole: sum.Algorithm.New()}, nil
	}
	check := &digest{want: sum, whole: sum.Algorithm.New(), part: sum.Algorithm.New()}
	if check.sizes, err = o.partSizes(ctx, sum.Parts); errors.Is(err, errNoParts) {
		o.client.unverifiable.Do(func() {
			o.client.config.Logger.Warn("a checksum of parts cannot be checked, since the server does not give their sizes", "object", o.String())
		})
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return check, nil
}

var errNoParts = errors.New("the server does not give the sizes of the parts")

// partSizes asks for every one, since an uploader may choose each.
func (o *Object) partSizes(ctx context.Context, count int) ([]int64, error) {
	if count > maxParts {
		return nil, errNoParts
	} else if count == 1 {
		return []int64{o.Size}, nil
	}
	sizes := make([]int64, count)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(o.client.config.Streams)
	for i := range count {
		group.Go(func() error {
			return o.head(ctx, "partNumber="+strconv.Itoa(i+1), func(r *http.Response) { sizes[i] = r.ContentLength })
		})
	}
	err := group.Wait()
	if refused, ok := errors.AsType[*Error](err); ok && !isTransient(err) && refused.Unwrap() == nil {
		return nil, errNoParts
	}
	left := o.Size
	for _, size := range sizes {
		if left -= size; err == nil && (size < 0 || left < 0) {
			return nil, errNoParts
		}
	}
	if err == nil && left != 0 {
		return nil, errNoParts
	}
	return sizes, err
}

// A digest is the check of a hash, or of any composite checksum.
type digest struct {
	want  checksum.Sum
	whole hash.Hash
	// For a composite checksum, part is given the bytes of each part, and whole their sums.
	part  hash.Hash
	sizes []int64 // what is left of each part
}

func (d *digest) Write(p []byte) (int, error) {
	rest := p
	for len(d.sizes) > 0 && (len(rest) > 0 || d.sizes[0] == 0) {
		n := min(int64(len(rest)), d.sizes[0])
		d.part.Write(rest[:n])
		if rest, d.sizes[0] = rest[n:], d.sizes[0]-n; d.sizes[0] == 0 {
			d.whole.Write(d.part.Sum(nil))
			d.part.Reset()
			d.sizes = d.sizes[1:]
		}
	}
	d.whole.Write(rest) // all of a whole checksum, and what is too much for a composite one
	return len(p), nil
}

func (d *digest) Verify() error {
	_, _ = d.Write(nil) // for empty parts
	return compare(d.whole.Sum(nil), d.want)
}

// A CRC is a Check that can also be given the sum of a part in place of its
// bytes, so that parts can be summed as they arrive.
type CRC struct {
	want  checksum.Sum
	value []byte
}

// SumOf returns the sum of a part. Many goroutines may call it at once.
func (c *CRC) SumOf(part []byte) []byte { return sumOf(c.want.Algorithm, part) }

// Join is Write for the next part, given its sum.
func (c *CRC) Join(sum []byte, length int64) {
	c.value = c.want.Algorithm.Combine(c.value, sum, length)
}

// Write implements Check.
func (c *CRC) Write(p []byte) (int, error) {
	c.Join(c.SumOf(p), int64(len(p)))
	return len(p), nil
}

// Verify implements Check.
func (c *CRC) Verify() error { return compare(c.value, c.want) }

func sumOf(algorithm checksum.Algorithm, data []byte) []byte {
	h := algorithm.New()
	h.Write(data)
	return h.Sum(nil)
}

func compare(value []byte, want checksum.Sum) error {
	if bytes.Equal(value, want.Value) {
		return nil
	}
	got := want
	got.Value = value
	return fmt.Errorf("%w: their %v is %v, not %v", ErrChecksum, got.Algorithm, got, want)
}
