package bench

import (
	"bytes"
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/zeebo/xxh3"

	"github.com/headrace/headrace"
)

// A buffer is a region that starts with a pattern which both ends know.
type buffer struct{ *headrace.Region }

// step is how much of a buffer is made or changed at once.
const step = 1 << 20

func newBuffer(engine *headrace.Engine, memory Memory, size int64) (b buffer, err error) {
	switch memory {
	case Host:
		b.Region, err = engine.Alloc(size)
	case Caller:
		b.Region, err = engine.Register(make([]byte, size))
	case File:
		b.Region, err = newFileRegion(engine, size)
	case CUDA:
		b.Region, err = engine.AllocGPU(0, size)
	default:
		err = fmt.Errorf("there is no memory of kind %q", memory)
	}
	piece := make([]byte, min(step, size))
	for offset := int64(0); offset < size && err == nil; offset += step {
		fill(piece, offset)
		_, err = b.WriteAt(piece[:min(step, size-offset)], offset)
	}
	if err != nil && b.Region != nil {
		b.Close()
	}
	return b, err
}

func newFileRegion(engine *headrace.Engine, size int64) (*headrace.Region, error) {
	file, err := os.CreateTemp("", "headrace-bench-")
	if err != nil {
		return nil, fmt.Errorf("%w; set TMPDIR to a directory that can be written", err)
	}
	defer file.Close()
	if err := errors.Join(os.Remove(file.Name()), file.Truncate(size)); err != nil {
		return nil, err
	}
	return engine.RegisterFile(file)
}

// fill writes the pattern as it goes on from offset, a multiple of 8. No two of
// its words are equal, so a block in the wrong place shows.
func fill(p []byte, offset int64) {
	const odd = 0x9e3779b97f4a7c15
	word := uint64(offset/8+1) * odd
	for ; len(p) >= 8; p, word = p[8:], word+odd {
		binary.LittleEndian.PutUint64(p, word)
	}
	copy(p, binary.LittleEndian.AppendUint64(nil, word))
}

// invert changes every byte of the spans.
func (b buffer) invert(spans []headrace.Span) error {
	piece, ones := make([]byte, step), bytes.Repeat([]byte{0xff}, step)
	for _, span := range spans {
		for at, end := span.Local, span.Local+span.Length; at < end; at += step {
			p := piece[:min(step, end-at)]
			if _, err := b.ReadAt(p, at); err != nil {
				return err
			}
			subtle.XORBytes(p, p, ones)
			if _, err := b.WriteAt(p, at); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b buffer) sum() (uint64, error) {
	hash := xxh3.New()
	_, err := io.CopyBuffer(hash, io.NewSectionReader(b, 0, b.Size()), make([]byte, step))
	return hash.Sum64(), err
}
