// Package codec reads and writes the varints and byte strings of which the
// manifest and the stored formats are made. Errors are sticky, so a caller
// checks once after a run of fields.
package codec

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// ErrMalformed means that the bytes break the format or its limits.
var ErrMalformed = errors.New("malformed data")

const (
	bufferSize     = 64 << 10
	chatBufferSize = 4 << 10
)

// An Encoder buffers what it is given until Flush, which reports any error.
type Encoder struct{ w *bufio.Writer }

// NewEncoder returns an encoder that writes to w.
func NewEncoder(w io.Writer) Encoder { return Encoder{bufio.NewWriterSize(w, bufferSize)} }

// Uint writes a number that is not negative.
func (e Encoder) Uint(v int64) { e.Bits(uint64(v)) }

// Bits writes any 64 bits.
func (e Encoder) Bits(v uint64) { e.Raw(binary.AppendUvarint(e.w.AvailableBuffer(), v)) }

// Int writes a number of either sign.
func (e Encoder) Int(v int64) { e.Raw(binary.AppendVarint(e.w.AvailableBuffer(), v)) }

// Bool writes 0 or 1.
func (e Encoder) Bool(v bool) {
	if v {
		e.Uint(1)
	} else {
		e.Uint(0)
	}
}

// Text writes a length and then bytes.
func (e Encoder) Text(s string) {
	e.Uint(int64(len(s)))
	_, _ = e.w.WriteString(s)
}

// Raw writes bytes whose length the reader knows.
func (e Encoder) Raw(p []byte) { _, _ = e.w.Write(p) }

// Flush writes out the buffer and returns the first error.
func (e Encoder) Flush() error { return e.w.Flush() }

// A Decoder returns zero values from its first error on.
type Decoder struct {
	r   *bufio.Reader
	err error
	// atEnd is the error for too little input.
	atEnd error
}

// NewDecoder returns a decoder that reads from r, and may read ahead.
func NewDecoder(r io.Reader) *Decoder {
	return &Decoder{r: bufio.NewReaderSize(r, bufferSize), atEnd: io.ErrUnexpectedEOF}
}

// NewChat returns both halves of a conversation in short messages, of which a process may hold thousands.
func NewChat(stream io.ReadWriter) (Encoder, *Decoder) {
	return Encoder{bufio.NewWriterSize(stream, chatBufferSize)}, &Decoder{r: bufio.NewReaderSize(stream, chatBufferSize), atEnd: io.ErrUnexpectedEOF}
}

// Err returns the first error. The end of a stream is io.ErrUnexpectedEOF.
func (d *Decoder) Err() error { return d.err }

// Fail records that the input is malformed, unless there is an error already.
func (d *Decoder) Fail(format string, args ...any) {
	if d.err == nil {
		d.err = fmt.Errorf("%w: %w", ErrMalformed, fmt.Errorf(format, args...))
	}
}

func (d *Decoder) check(err error) {
	if errors.Is(err, io.EOF) || err == io.ErrUnexpectedEOF { //nolint:errorlint // a wrapped one names a lost connection
		err = d.atEnd
	}
	d.err = err
}

// Bits reads what Encoder.Bits wrote.
func (d *Decoder) Bits() uint64 {
	var v uint64
	for shift := 0; d.err == nil; shift += 7 {
		b, err := d.r.ReadByte()
		switch {
		case err != nil:
			d.check(err)
		case shift == 63 && b > 1:
			d.Fail("a number has more than 64 bits")
		case b < 0x80:
			return v | uint64(b)<<shift
		}
		v |= uint64(b&0x7f) << shift
	}
	return 0
}

// Uint reads a number from 0 to limit. The error for a greater one names what.
func (d *Decoder) Uint(what string, limit int64) int64 {
	v := d.Bits()
	if v > uint64(limit) {
		d.Fail("%s is %d, over the limit of %d", what, v, limit)
		return 0
	}
	return int64(v)
}

// Int reads what Encoder.Int wrote.
func (d *Decoder) Int() int64 {
	v := d.Bits()
	return int64(v>>1) ^ -int64(v&1)
}

// Bool reads what Encoder.Bool wrote.
func (d *Decoder) Bool() bool { return d.Uint("a flag", 1) == 1 }

// Text reads a string of at most limit bytes.
func (d *Decoder) Text(what string, limit int64) string {
	length := int(d.Uint(what, limit))
	if d.err == nil && length <= d.r.Buffered() {
		buffered, _ := d.r.Peek(length)
		text := string(buffered)
		_, _ = d.r.Discard(length)
		return text
	}
	text := make([]byte, length)
	if d.Raw(text); d.err != nil {
		return ""
	}
	return string(text)
}

// Raw fills p.
func (d *Decoder) Raw(p []byte) {
	if d.err == nil {
		_, err := io.ReadFull(d.r, p)
		d.check(err)
	}
}
