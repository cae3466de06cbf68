package wire

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
)

// The limits of one request. The engine splits larger operations.
const (
	MaxRanges       = 4096
	MaxRangeLength  = 1 << 30
	MaxNotification = 4096
)

// An Op is what a request asks for.
type Op uint8

// The operations on a lane. Each is answered by a Status.
const (
	// OpRead is followed by Count ranges. An OK status is followed by the payload
	// and a second status.
	OpRead Op = iota + 1
	// OpWrite is followed by Count ranges and the payload.
	OpWrite
	// OpNotify is followed by a message of Count bytes.
	OpNotify
	// OpCheck asks whether the generation is still current.
	OpCheck
	// OpOffer asks for direct access. An OK status is followed by the
	// transport's offer and a second status.
	OpOffer
)

// RequestSize is the length of an encoded Request.
const RequestSize = 32

// A Request starts each exchange on a lane.
type Request struct {
	Op         Op
	History    History
	Count      int
	Generation uint64
	Export     ID
}

// A History tells the owner, for its counters, how a request came about.
type History uint8

// The facts, which can be joined with |.
const (
	Retry    History = 1 << iota // an earlier lane broke under it
	Fallback                     // a better transport is broken
)

// Append encodes r.
func (r Request) Append(b []byte) []byte {
	b = append(b, byte(r.Op), byte(r.History), 0, 0)
	b = binary.LittleEndian.AppendUint32(b, uint32(r.Count))
	b = binary.LittleEndian.AppendUint64(b, r.Generation)
	return append(b, r.Export[:]...)
}

// A Status answers a Request.
type Status struct {
	Code Code
	// Lent means that the payload went by reference, so that the reader must
	// check the grant now that it has its copy.
	Lent bool
	Text string
}

const maxStatusText = 4096

// Append encodes s. It cuts a long text short.
func (s Status) Append(b []byte) []byte {
	var lent byte
	if s.Lent {
		lent = 1
	}
	text := s.Text[:min(len(s.Text), maxStatusText)]
	b = binary.LittleEndian.AppendUint16(append(b, byte(s.Code), lent), uint16(len(text)))
	return append(b, text...)
}

// Range is the shape of the ranges that the codec takes and gives.
type Range = struct{ Offset, Length int64 }

const rangeSize = 12

// AppendRanges encodes ranges, without their count.
func AppendRanges[R ~Range](b []byte, ranges []R) []byte {
	for _, r := range ranges {
		b = binary.LittleEndian.AppendUint64(b, uint64(Range(r).Offset))
		b = binary.LittleEndian.AppendUint32(b, uint32(Range(r).Length))
	}
	return b
}

// A Decoder reads a lane's messages. It reuses one buffer, so a well-formed
// exchange allocates nothing.
type Decoder struct {
	From   io.Reader
	buffer []byte
}

// Bytes returns the next n bytes, which are valid until the next call.
func (d *Decoder) Bytes(n int) ([]byte, error) {
	d.buffer = slices.Grow(d.buffer[:0], n)[:n]
	_, err := io.ReadFull(d.From, d.buffer)
	return d.buffer, err
}

// Request decodes a request and checks its count against the limits.
func (d *Decoder) Request() (Request, error) {
	b, err := d.Bytes(RequestSize)
	if err != nil {
		return Request{}, err
	}
	op, count := Op(b[0]), binary.LittleEndian.Uint32(b[4:])
	var limit uint32
	switch op {
	case OpRead, OpWrite:
		limit = MaxRanges
	case OpNotify:
		limit = MaxNotification
	case OpCheck, OpOffer:
	default:
		return Request{}, fmt.Errorf("unknown operation %d", op)
	}
	if count > limit {
		return Request{}, fmt.Errorf("operation %d has a count of %d, over the limit of %d", op, count, limit)
	}
	return Request{Op: op, History: History(b[1]), Count: int(count), Generation: binary.LittleEndian.Uint64(b[8:]), Export: ID(b[16:])}, nil
}

// Status decodes a status.
func (d *Decoder) Status() (Status, error) {
	b, err := d.Bytes(4)
	if err != nil {
		return Status{}, err
	}
	status := Status{Code: Code(b[0]), Lent: b[1] != 0}
	length := int(binary.LittleEndian.Uint16(b[2:]))
	if length > maxStatusText {
		return Status{}, fmt.Errorf("a status text of %d bytes is over the limit of %d", length, maxStatusText)
	}
	text, err := d.Bytes(length)
	status.Text = string(text)
	return status, err
}

// DecodeRanges appends count ranges to ranges, and returns their total length.
// None of them is empty or starts below 0.
func DecodeRanges[R ~Range](d *Decoder, count int, ranges []R) (_ []R, total int64, err error) {
	if count < 0 || count > MaxRanges {
		return nil, 0, fmt.Errorf("%d ranges are over the limit of %d", count, MaxRanges)
	}
	b, err := d.Bytes(count * rangeSize)
	if err != nil {
		return nil, 0, err
	}
	for ; len(b) > 0; b = b[rangeSize:] {
		r := Range{int64(binary.LittleEndian.Uint64(b)), int64(binary.LittleEndian.Uint32(b[8:]))}
		if r.Offset < 0 || r.Length == 0 || r.Length > MaxRangeLength {
			return nil, 0, fmt.Errorf("malformed range of %d bytes at %d", r.Length, r.Offset)
		}
		ranges = append(ranges, R(r))
		total += r.Length
	}
	return ranges, total, nil
}
