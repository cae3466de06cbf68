package codec

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/zeebo/xxh3"
)

// ErrVersion means that a stored file is sound, but of another version.
var ErrVersion = errors.New("unknown format version")

const checksumSize = 8

// A Format is a kind of stored file: a name, a version, a body and an XXH3-64
// of all three.
type Format struct {
	Name    string
	Version int64
}

// Write stores the body that encode gives.
func (f Format) Write(w io.Writer, encode func(Encoder)) error {
	checksum := xxh3.New()
	e := NewEncoder(io.MultiWriter(w, checksum))
	e.Text(f.Name)
	e.Uint(f.Version)
	encode(e)
	if err := e.Flush(); err != nil {
		return err
	}
	_, err := w.Write(checksum.Sum(nil))
	return err
}

// Open checks the whole file, and then returns a decoder of its body.
func (f Format) Open(file *os.File) (*Decoder, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	size := info.Size() - checksumSize
	if size < 0 || !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%w: it has no checksum", ErrMalformed)
	}
	checksum, stored := xxh3.New(), make([]byte, checksumSize)
	if _, err := io.Copy(checksum, io.NewSectionReader(file, 0, size)); err != nil {
		return nil, err
	}
	if _, err := file.ReadAt(stored, size); err != nil {
		return nil, err
	}
	d := NewDecoder(io.NewSectionReader(file, 0, size))
	d.atEnd = fmt.Errorf("%w: it ends early", ErrMalformed)
	if !bytes.Equal(stored, checksum.Sum(nil)) {
		d.Fail("the checksum is wrong")
	}
	if name := d.Text("the length of a format's name", 64); name != f.Name {
		d.Fail("it is not a %s", f.Name)
	}
	if version := d.Bits(); d.Err() == nil && version != uint64(f.Version) {
		return nil, fmt.Errorf("%w %d of the %s; this headrace reads version %d", ErrVersion, version, f.Name, f.Version)
	}
	return d, d.Err()
}
