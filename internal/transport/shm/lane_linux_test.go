package shm

import (
	"bytes"
	"encoding/binary"
	"net"
	"sync"
	"testing"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/wire"
)

func ok[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func openLanes(t *testing.T) (ends [2]*lane) {
	listener := ok(Listen())
	defer listener.Close()
	var opening sync.WaitGroup
	for i, connect := range []func() (net.Conn, error){listener.Accept, func() (net.Conn, error) { return Dial(t.Context(), listener.Addr().String()) }} {
		opening.Go(func() { ends[i] = ok(new(Transport).Open(transport.NewPipe(ok(connect())), transport.Owner)).(*lane) })
	}
	opening.Wait()
	return ends
}

// FuzzPeer sends arbitrary frames or an arbitrary offer, with descriptors to go with them.
func FuzzPeer(f *testing.F) {
	const size, guard = 64, 0xCA
	for kind := range frameGPU + 1 {
		header := binary.LittleEndian.AppendUint64(append([]byte{byte(kind)}, make([]byte, 8)...), 1)
		f.Add(append(wire.AppendRanges(header, []memory.Range{{Length: size}}), make([]byte, 100)...), false)
		var message bytes.Buffer
		_ = wire.WriteMessage(&message, offer{Kind: kind, Slot: 1})
		f.Add(message.Bytes(), true)
	}
	shared := ok(memory.Alloc(4096))
	fd, _, _ := shared.Backing()
	f.Fuzz(func(t *testing.T, sent []byte, isOffer bool) {
		ends := openLanes(t)
		for _, l := range ends {
			defer l.transport.Close()
			defer l.pipe.Abort(nil)
			defer l.Close()
		}
		ends[1].pipe.Queue(sent[:min(len(sent), 32<<10)]) // which the socket holds
		if err := ends[1].flushWith(fd, fd); err != nil || ends[1].conn.CloseWrite() != nil {
			t.Fatal(err)
		}

		guarded := bytes.Repeat([]byte{guard}, 3*size)
		target, middle := memory.Wrap(guarded), []memory.Range{{Offset: size, Length: size}}
		var dst memory.Cursor
		if dst.Start(target, middle); !isOffer {
			if ends[0].Receive(&dst) == nil && dst.Len() != 0 {
				t.Error("part of a payload was taken for all of it")
			}
		} else if h, err := ends[0].Import(); err == nil {
			_ = ends[0].Copy(transport.Read, target, middle, h, middle)
			_ = h.Close()
		}
		if bytes.Count(guarded[:size], []byte{guard})+bytes.Count(guarded[2*size:], []byte{guard}) != 2*size {
			t.Error("bytes outside the destination were written")
		}
	})
}
