package shm

import (
	"encoding/binary"
	"errors"
	"os"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/transport/cudaipc"
)

// Only a receiver that has a GPU of its own as the destination maps a peer's GPU
// memory. Another would need a context on that GPU, and room there for it.

// sendGPU offers all of src by CUDA IPC. If the receiver declines, nothing has moved.
func (l *lane) sendGPU(src *memory.Cursor) (taken bool, _ error) {
	reference, fd, ok := l.transport.lender.Lend(src.Region())
	if !ok {
		return false, nil
	}
	l.queueRanges(frameGPU, 0, src)
	_ = binary.Write(l.pipe, binary.LittleEndian, reference) // a pipe's Write never fails
	if err := l.flushWith(fd); err != nil {
		return false, err
	}
	answer, err := l.decoder.Bytes(1)
	if err != nil || answer[0] == 0 {
		return false, err
	}
	src.Advance(src.Len())
	return true, nil
}

func (l *lane) receiveGPU(f frame, dst *memory.Cursor) error {
	if err := l.readRanges(f, dst); err != nil {
		return err
	}
	var reference cudaipc.Reference
	if err := binary.Read(l.pipe, binary.LittleEndian, &reference); err != nil {
		return err
	}
	source, err := l.borrow(reference)
	if err != nil {
		return err
	}
	if !dst.Region().IsGPU() || errors.Is(source.Reach(dst.Region().Device()), transport.ErrNotDirect) {
		l.pipe.Queue([]byte{0})
		return nil
	}
	l.pipe.Queue([]byte{1})
	if err := l.copyFromGPU(source, l.ranges, dst); !errors.Is(err, transport.ErrRevoked) {
		return err
	}
	return errLaneClosed // it is out of step, and the next lane finds out why
}

func (l *lane) borrow(reference cudaipc.Reference) (*cudaipc.Source, error) {
	fd, err := l.conn.takeDescriptor()
	if err != nil {
		return nil, err
	}
	return l.transport.borrower.Borrow(reference, fd, l.conn.pid == os.Getpid())
}

func (l *lane) copyFromGPU(source *cudaipc.Source, ranges []memory.Range, dst *memory.Cursor) error {
	if !dst.Region().IsGPU() {
		return transport.ErrNotDirect
	}
	length := dst.Len()
	err := l.checkOpen()
	if err == nil {
		err = source.CopyTo(dst, ranges)
	}
	if err == nil {
		err = l.copied(length)
	}
	return err
}
