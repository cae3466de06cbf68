package store

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// directFrom is the least that goes past the page cache. It has to be on disk
	// before its answer anyway, and filling fresh pages can cost more than its MD5.
	directFrom = MinPartSize
	// Direct writes are aligned in memory for any disk, and in the file for any size of page.
	memoryAlignment, fileAlignment = 4 << 10, 64 << 10
	// writebackStep keeps the disk busy while other bodies arrive, so that little is left for the sync.
	writebackStep = 4 << 20
)

var errSize = errors.New("a body is not of the size that it began with")

// A spool writes a run of bytes into a file, and never past it.
type spool struct {
	file *os.File
	// The bytes from started to offset have not been sent on their way to the disk.
	started, offset, end int64
	direct               bool
}

// expect readies the run. It fails early if the disk has no room.
func (s *spool) expect(offset, size int64) (err error) {
	s.started, s.offset, s.end = offset, offset, offset+size
	if size >= directFrom && offset%fileAlignment == 0 {
		s.direct, err = beginDirect(int(s.file.Fd()), offset, size)
	}
	return err
}

func (s *spool) Write(p []byte) (n int, err error) {
	if len(p) == 0 {
		return 0, nil
	} else if s.offset+int64(len(p)) > s.end {
		return 0, errSize
	}
	if s.direct {
		if len(p)%fileAlignment == 0 && uintptr(unsafe.Pointer(&p[0]))%memoryAlignment == 0 {
			if n, err = s.file.WriteAt(p, s.offset); !errors.Is(err, unix.EINVAL) {
				s.offset += int64(n)
				s.started = s.offset
				return n, err
			}
		}
		if err := endDirect(int(s.file.Fd())); err != nil {
			return 0, err
		}
		s.direct = false
	}
	n, err = s.file.WriteAt(p, s.offset)
	if s.offset += int64(n); s.offset-s.started >= writebackStep {
		startWriteback(int(s.file.Fd()), s.started, s.offset-s.started)
		s.started = s.offset
	}
	return n, err
}
