package shm

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
)

// copyStep bounds how long a copy goes on after the lane has been given up.
const copyStep = 4 << 20

// A source is memory of the peer's: at an offset in a mapping, or if that is
// nil at an address in its process.
type source struct {
	mapping *mapping
	base    int64
}

// copyFrom fills dst from ranges of the source, which are as long in total.
func (l *lane) copyFrom(from source, ranges []memory.Range, dst *memory.Cursor) error {
	l.source.Start(nil, ranges)
	err := l.checkOpen()
	for dst.Len() > 0 && err == nil {
		before := dst.Len()
		switch {
		case from.mapping != nil:
			err = l.stepMapped(from, dst)
		case dst.Region().IsHost():
			var n int64
			n, err = l.readProcess(from.base, dst.AppendVectors(l.nonceVector(), copyStep))
			dst.Advance(n)
		default:
			err = dst.Fill(min(dst.Len(), copyStep), func(part []byte) error { return l.readProcessFull(from.base, part) })
		}
		if err == nil {
			err = l.copied(before - dst.Len())
		}
	}
	return err
}

func (l *lane) stepMapped(from source, dst *memory.Cursor) error {
	bytes := from.mapping.bytes[min(from.base, int64(len(from.mapping.bytes))):]
	var done int64
	for r := range l.source.Ahead {
		if !r.Within(int64(len(bytes))) {
			return fmt.Errorf("%d bytes at %d lie outside the peer's memory", r.Length, r.Offset)
		}
		length := min(r.Length, copyStep-done)
		dst.Scatter(bytes[r.Offset:][:length])
		if done += length; done == copyStep {
			break
		}
	}
	l.source.Advance(done)
	return nil
}

// probeProcess reports whether the kernel lets us read the peer's memory.
// Seccomp, Yama and PID namespaces can each forbid it.
func (l *lane) probeProcess() bool {
	l.source.Start(nil, nil)
	_, err := l.readProcess(0, l.nonceVector())
	return err == nil
}

// nonceVector starts the local vectors of a readProcess.
func (l *lane) nonceVector() []unix.Iovec {
	l.message = append(l.message[:0], make([]byte, wordSize)...)
	return append(l.localVectors[:0], memory.Vector(l.message))
}

// readProcess reads as much of l.source as one call takes, and moves it on. The
// same call reads the peer's nonce, which proves that the pid is still the peer's.
func (l *lane) readProcess(base int64, local []unix.Iovec) (int64, error) {
	remote := l.remoteVectors[:0]
	remote = append(remote, unix.RemoteIovec{Base: uintptr(l.peer.Address), Len: wordSize})
	for r := range l.source.Ahead {
		if len(remote) == memory.MaxVectors {
			break
		}
		remote = append(remote, unix.RemoteIovec{Base: uintptr(base + r.Offset), Len: int(r.Length)})
	}
	l.localVectors, l.remoteVectors = local, remote
	n, err := unix.ProcessVMReadv(l.conn.pid, local, remote, 0)
	clear(local) // an idle lane must not keep a caller's memory alive
	switch {
	case err != nil:
		return 0, fmt.Errorf("process_vm_readv: %w", err)
	case n < wordSize || binary.NativeEndian.Uint64(l.message) != l.peer.Nonce:
		return 0, errLaneClosed
	case n == wordSize && l.source.Len() > 0:
		return 0, fmt.Errorf("process_vm_readv: %w", unix.EFAULT)
	}
	l.source.Advance(int64(n - wordSize))
	return int64(n - wordSize), nil
}

func (l *lane) readProcessFull(base int64, part []byte) error {
	for len(part) > 0 {
		n, err := l.readProcess(base, append(l.nonceVector(), memory.Vector(part)))
		if err != nil {
			return err
		}
		part = part[n:]
	}
	return nil
}
