package shm

import (
	"encoding/binary"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/wire"
)

// A frame tells the receiver where to find the next part of a payload.
type frame struct {
	kind  frameKind
	base  int64 // an offset in the descriptor, or an address
	count int64 // bytes, or from frameMapped on the ranges that follow
}

type frameKind uint8

const (
	frameInline  frameKind = iota // the bytes follow on the socket
	frameSlot                     // a message of the ring follows
	frameFile                     // in the file that came with the frame
	frameMapped                   // in the memfd that came with the frame
	frameProcess                  // in the sender's address space
	frameGPU                      // in GPU memory, whose reference follows the ranges; one byte answers whether it is taken
)

const (
	frameSize = 17
	// Up to inlineLimit bytes travel with the frame, in the same system call.
	inlineLimit = 4 << 10
	// From lendLimit bytes, a reference saves more than it costs to pass.
	lendLimit = 64 << 10
)

func (l *lane) queueFrame(f frame) {
	l.message = append(l.message[:0], byte(f.kind))
	l.message = binary.LittleEndian.AppendUint64(l.message, uint64(f.base))
	l.message = binary.LittleEndian.AppendUint64(l.message, uint64(f.count))
	l.pipe.Queue(l.message)
}

func (l *lane) readFrame() (frame, error) {
	b, err := l.decoder.Bytes(frameSize)
	if err != nil {
		return frame{}, err
	}
	return frame{frameKind(b[0]), int64(binary.LittleEndian.Uint64(b[1:])), int64(binary.LittleEndian.Uint64(b[9:]))}, nil
}

// flushWith sends descriptors with what is queued, while they are sure to be open.
func (l *lane) flushWith(fds ...int) error {
	l.conn.outgoing = append(l.conn.outgoing, fds...)
	return l.pipe.Flush()
}

// locate says how the peer can reach a region where it lies: by frameMapped
// with the descriptors to pass, by frameProcess, or else only by frameSlot.
func (l *lane) locate(region *memory.Region) (kind frameKind, base int64, fds []int) {
	if fd, offset, ok := region.Backing(); ok {
		return frameMapped, offset, []int{fd}
	}
	if region.IsHost() && l.peer.readsUs {
		return frameProcess, addressOf(region.Bytes()), nil
	}
	return frameSlot, 0, nil
}

func (l *lane) queueRanges(kind frameKind, base int64, src *memory.Cursor) {
	l.ranges = slices.AppendSeq(l.ranges[:0], src.Ahead)
	l.queueFrame(frame{kind, base, int64(len(l.ranges))})
	l.message = wire.AppendRanges(l.message[:0], l.ranges)
	l.pipe.Queue(l.message)
}

func (l *lane) Send(src *memory.Cursor) (lent bool, err error) {
	defer l.ring.EndPayload()
	if src.Len() >= lendLimit && src.Region().IsGPU() {
		if lent, err = l.sendGPU(src); lent || err != nil {
			return lent, err
		}
	} else if src.Len() >= lendLimit {
		if kind, base, fds := l.locate(src.Region()); kind != frameSlot {
			l.queueRanges(kind, base, src)
			src.Advance(src.Len())
			return true, l.flushWith(fds...)
		}
	}
	for src.Len() > 0 && err == nil {
		switch piece := src.Peek(); {
		case piece.FD >= 0 && piece.Length >= lendLimit:
			l.queueFrame(frame{frameFile, piece.FDOffset, piece.Length})
			src.Advance(piece.Length)
			lent, err = true, l.flushWith(piece.FD)
		case src.Len() <= inlineLimit:
			l.queueFrame(frame{kind: frameInline, count: src.Len()})
			for src.Len() > 0 && err == nil {
				err = l.pipe.QueuePayload(src, src.Len())
			}
		default:
			l.queueFrame(frame{kind: frameSlot})
			err = l.ring.Put(src)
		}
	}
	return lent, err
}

func (l *lane) Receive(dst *memory.Cursor) error {
	for dst.Len() > 0 {
		f, err := l.readFrame()
		if err != nil {
			return err
		}
		if f.base < 0 || f.count < 0 || f.count > dst.Len() {
			return fmt.Errorf("malformed frame %+v", f)
		}
		switch f.kind {
		case frameInline:
			err = dst.Fill(f.count, l.pipe.ReadFull)
		case frameSlot:
			err = l.ring.Take(dst)
		case frameFile:
			err = l.receiveFile(f, dst)
		case frameMapped, frameProcess:
			err = l.receiveMemory(f, dst)
		case frameGPU:
			err = l.receiveGPU(f, dst)
		default:
			err = fmt.Errorf("malformed frame %+v", f)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *lane) fetchSlot(part memory.Range, dst *memory.Cursor) error {
	dst.Scatter(l.peer.window.bytes[ringOffset+part.Offset:][:part.Length])
	return l.copied(part.Length)
}

// receiveFile reads the file and does not map it: one that shrinks must give an
// error, not SIGBUS.
func (l *lane) receiveFile(f frame, dst *memory.Cursor) error {
	fd, err := l.conn.takeDescriptor()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	offset := f.base
	return dst.Fill(f.count, func(part []byte) error {
		if err := l.checkOpen(); err != nil {
			return err
		}
		dst.Fail(memory.ReadFull(fd, part, offset))
		offset += int64(len(part))
		l.pipe.Moved(int64(len(part)))
		return nil
	})
}

func (l *lane) readRanges(f frame, dst *memory.Cursor) (err error) {
	var total int64
	if l.ranges, total, err = wire.DecodeRanges(&l.decoder, int(f.count), l.ranges[:0]); err == nil && total != dst.Len() {
		return fmt.Errorf("the peer sent %d bytes where %d were due", total, dst.Len())
	}
	return err
}

func (l *lane) receiveMemory(f frame, dst *memory.Cursor) (err error) {
	if err := l.readRanges(f, dst); err != nil {
		return err
	}
	from := source{base: f.base}
	if f.kind == frameMapped {
		if from.mapping, err = l.transport.mappings.open(l.conn); err != nil {
			return err
		}
		l.remember(from.mapping)
	}
	return l.copyFrom(from, l.ranges, dst)
}

// remember takes over a reference to m.
func (l *lane) remember(m *mapping) {
	replaced := slices.Index(l.recent[:], m)
	if replaced < 0 {
		replaced = len(l.recent) - 1
	}
	l.recent[replaced].release()
	copy(l.recent[1:], l.recent[:replaced])
	l.recent[0] = m
}
