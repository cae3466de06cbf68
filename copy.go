package headrace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"

	"github.com/headrace/headrace/internal/memory"
)

// maxCopiers is enough to fill a GPU's bus from the page cache.
const maxCopiers = 16

// Copy moves spans between two of the engine's own regions, wherever they lie, on
// as many cores as other copies leave idle. Local is the offset in dst, and Remote
// that in src; no byte may be both. Once it has returned, nothing more is written.
// If it fails, the spans' bytes in dst are undefined.
func (e *Engine) Copy(ctx context.Context, dst, src *Region, spans []Span) error {
	if dst == nil || src == nil || dst.engine != e || src.engine != e {
		return errors.New("copy: both regions must belong to the engine")
	}
	total, err := measure(spans, dst.Size(), src.Size())
	if err == nil {
		err = whileOpen(ctx, func(ctx context.Context) error {
			return e.copiers.share(ctx, spans, total, min(runtime.GOMAXPROCS(0), maxCopiers), maxPiece, func(ctx context.Context, p piece) error {
				if ctx.Err() != nil {
					return context.Cause(ctx)
				}
				to, from := p.ranges(spans, nil, nil)
				return copyRanges(dst.memory, to, src.memory, from)
			})
		}, dst, src)
	}
	if err != nil {
		return fmt.Errorf("copy: %w", callerError(ctx, err))
	}
	return nil
}

// whileOpen runs work with a context that ends if one of the regions is closed.
func whileOpen(ctx context.Context, work func(context.Context) error, regions ...*Region) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	for _, r := range regions {
		inside := r.users.enter(func() { cancel(closedError("region")) })
		if inside == nil {
			return closedError("region")
		}
		defer inside.leave()
	}
	return work(ctx)
}

func copyRanges(dst *memory.Region, to []memory.Range, src *memory.Region, from []memory.Range) error {
	var writer, reader memory.Cursor
	writer.Start(dst, to)
	reader.Start(src, from)
	fault := survivingFaults(func() error {
		memory.Copy(&writer, &reader)
		return nil
	})
	return cmp.Or(fault, storageError(errors.Join(writer.Finish(), reader.Finish())))
}

// ReadAt implements io.ReaderAt, wherever the region lies.
func (r *Region) ReadAt(p []byte, offset int64) (int, error) {
	n := int(max(min(int64(len(p)), r.Size()-max(offset, 0)), 0))
	if n > 0 || offset < 0 {
		if err := r.engine.Copy(context.Background(), r.borrowed(p), r, []Span{{Remote: offset, Length: int64(n)}}); err != nil {
			return 0, err
		}
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// WriteAt implements io.WriterAt, wherever the region lies. If p does not fit, it
// writes nothing.
func (r *Region) WriteAt(p []byte, offset int64) (int, error) {
	if err := r.engine.Copy(context.Background(), r, r.borrowed(p), []Span{{Local: offset, Length: int64(len(p))}}); err != nil {
		return 0, err
	}
	return len(p), nil
}

// borrowed is a region for the length of a call, which needs no Close.
func (r *Region) borrowed(p []byte) *Region { return &Region{engine: r.engine, memory: memory.Wrap(p)} }
