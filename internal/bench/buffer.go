package bench

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/zeebo/xxh3"

	"github.com/headrace/headrace"
)

// A buffer is a region that starts with a pattern which both ends know.
type buffer struct {
	*headrace.Region
	file *os.File // nil for host memory
}

func newBuffer(engine *headrace.Engine, memory Memory, size int64) (b buffer, err error) {
	switch memory {
	case Host:
		b.Region, err = engine.Alloc(size)
	case Caller:
		b.Region, err = engine.Register(make([]byte, size))
	case File:
		return newFileBuffer(engine, size)
	default:
		err = fmt.Errorf("there is no memory of kind %q", memory)
	}
	if err == nil {
		fill(b.Bytes(), 0)
	}
	return b, err
}

func newFileBuffer(engine *headrace.Engine, size int64) (b buffer, err error) {
	if b.file, err = os.CreateTemp("", "headrace-bench-"); err != nil {
		return b, fmt.Errorf("%w; set TMPDIR to a directory that can be written", err)
	}
	err = os.Remove(b.file.Name())
	piece := make([]byte, 1<<20)
	for offset := int64(0); offset < size && err == nil; offset += int64(len(piece)) {
		fill(piece, offset)
		_, err = b.file.Write(piece[:min(int64(len(piece)), size-offset)])
	}
	if err == nil {
		b.Region, err = engine.RegisterFile(b.file)
	}
	if err != nil {
		b.file.Close()
	}
	return b, err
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
func (b buffer) invert(spans []headrace.Span) {
	for _, span := range spans {
		p := b.Bytes()[span.Local:][:span.Length]
		for ; len(p) >= 8; p = p[8:] {
			binary.LittleEndian.PutUint64(p, ^binary.LittleEndian.Uint64(p))
		}
		for i := range p {
			p[i] = ^p[i]
		}
	}
}

// hash is the sum of host memory, which cannot fail.
func (b buffer) hash() uint64 { return xxh3.Hash(b.Bytes()) }

func (b buffer) sum() (uint64, error) {
	if b.file == nil {
		return b.hash(), nil
	}
	hash := xxh3.New()
	_, err := io.Copy(hash, io.NewSectionReader(b.file, 0, b.Size()))
	return hash.Sum64(), err
}

func (b buffer) Close() error {
	err := b.Region.Close()
	if b.file != nil {
		err = errors.Join(err, b.file.Close())
	}
	return err
}
