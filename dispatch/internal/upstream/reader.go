package upstream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

const (
	firstPause = 50 * time.Millisecond
	maxPause   = 2 * time.Second
)

// A rangeReader reads one range of a file, in as many requests as that takes.
type rangeReader struct {
	ReadOptions
	file        *File
	offset, end int64

	body     io.ReadCloser // nil between requests
	skip     int64         // of what body has left
	cancel   context.CancelFunc
	watchdog *time.Timer
	// wasted is the time spent on reads and pauses since the last new byte.
	wasted time.Duration
}

func (s *Selection) newReader(entry int32, offset, length int64) *rangeReader {
	return &rangeReader{ReadOptions: s.ReadOptions, file: s.files[entry], offset: offset, end: offset + length}
}

// ReadAt fills p from a file, or from its local copy, and checks nothing.
func (s *Selection) ReadAt(ctx context.Context, entry int32, p []byte, offset int64) (local bool, _ error) {
	if s.files[entry].readLocal(p, offset) {
		return true, nil
	}
	r := s.newReader(entry, offset, int64(len(p)))
	defer r.close()
	return false, r.fill(ctx, p)
}

// openLocal returns nil unless the local copy is a file of the right size.
func (f *File) openLocal() *os.File {
	if f.Local == "" {
		return nil
	}
	if info, err := os.Stat(f.Local); err != nil || !info.Mode().IsRegular() || info.Size() != f.Size {
		return nil
	}
	local, _ := os.Open(f.Local)
	return local
}

func (f *File) readLocal(p []byte, offset int64) bool {
	local := f.openLocal()
	if local == nil {
		return false
	}
	defer local.Close()
	_, err := local.ReadAt(p, offset)
	return err == nil
}

// fill reads the next len(p) bytes of the range.
func (r *rangeReader) fill(ctx context.Context, p []byte) error {
	defer r.Pulse.Wait()()
	for len(p) > 0 {
		if r.body == nil {
			if err := r.open(ctx); err != nil {
				return err
			}
		}
		n, err := r.read(p)
		if p = p[n:]; err == nil || r.offset == r.end && !errors.Is(err, manifest.ErrChanged) {
			continue
		}
		r.close()
		if errors.Is(err, manifest.ErrChanged) {
			return err
		} else if r.wasted >= r.Timeout && ctx.Err() == nil {
			//nolint:errorlint // the cause must not pass for the caller's cancellation or the end of a stream
			return fmt.Errorf("download %q: %w: no progress in %v (%v)", r.file.Path, headrace.ErrTimeout, r.Timeout, err)
		}
		pause := min(firstPause+r.wasted, maxPause, r.Timeout)
		select {
		case <-time.After(pause):
			r.wasted += pause
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (r *rangeReader) open(ctx context.Context) error {
	offset, length := r.offset, r.end-r.offset
	if r.WholeFiles {
		offset, length, r.skip = 0, r.file.Size, r.offset
	}
	ctx, cancel := context.WithCancel(ctx)
	body, err := r.file.Open(ctx, offset, length)
	if err != nil {
		cancel()
		return err
	}
	// A connection that stalls has half the timeout, and a new one the rest.
	r.body, r.cancel, r.watchdog = body, cancel, time.AfterFunc(r.Timeout/2, cancel)
	return nil
}

// read is one read of the body, and returns how many new bytes it put in p.
func (r *rangeReader) read(p []byte) (int, error) {
	if r.skip > 0 {
		p = p[:min(int64(len(p)), r.skip)]
	}
	began := time.Now()
	r.watchdog.Reset(r.Timeout / 2)
	n, err := r.body.Read(p)
	if !r.watchdog.Stop() && err != nil {
		err = errors.New("the connection is silent")
	}
	switch {
	case n == 0:
		r.wasted += time.Since(began)
	case r.skip > 0:
		r.skip, n = r.skip-int64(n), 0
	default:
		r.offset, r.wasted = r.offset+int64(n), 0
	}
	return n, err
}

func (r *rangeReader) close() {
	if r.body != nil {
		_ = r.body.Close()
		r.cancel()
		r.body = nil
	}
}

// Verify ends the check of a file.
func (f *File) Verify(check Check) error {
	if err := check.Verify(); err != nil {
		return fmt.Errorf("download %q: %w: %w", f.Path, ErrCorrupt, err)
	}
	return nil
}
