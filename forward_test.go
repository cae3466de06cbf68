package headrace_test

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// A forward is a port forward that can fail, and records the first that its
// targets send. With several it is a load balancer, which gives each the next
// connection in turn.
type forward struct {
	address string
	seen    syncBuffer
	// silent is held while nothing passes. What was sent meanwhile arrives late.
	silent sync.RWMutex

	// A trap takes what a lane's dialler sends next, closes that side alone, and
	// delivers the bytes when the trap is closed.
	trap atomic.Pointer[chan struct{}]

	mu    sync.Mutex
	conns []net.Conn
}

const recorded = 1 << 20

func startForward(t *testing.T, targets ...string) *forward {
	listener := must(net.Listen("tcp", loopback))(t)
	f := &forward{address: listener.Addr().String()}
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		defer f.cut(0)
		context.AfterFunc(t.Context(), func() { _ = listener.Close() })
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far, err := net.Dial("tcp", targets[0])
			if targets = append(targets[1:], targets[0]); err != nil {
				_ = near.Close()
				continue
			}
			f.mu.Lock()
			f.conns = append(f.conns, near, far)
			isLane := len(f.conns) > 2
			f.mu.Unlock()
			running.Go(func() { f.relay(far, near, io.Discard, isLane) })
			running.Go(func() { f.relay(near, far, &f.seen, false) })
		}
	})
	return f
}

func (f *forward) relay(to, from net.Conn, record io.Writer, trappable bool) {
	defer to.Close()
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if trap := f.trap.Load(); trappable && n > 0 && trap != nil && f.trap.CompareAndSwap(trap, nil) {
			_ = from.Close()
			<-*trap
		}
		f.silent.RLock()
		if len(f.seen.text()) < recorded {
			_, _ = record.Write(buffer[:n])
		}
		f.silent.RUnlock()
		if _, unsent := to.Write(buffer[:n]); err != nil || unsent != nil {
			return
		}
	}
}

// cut closes all connections but the first few, and returns how many that were.
func (f *forward) cut(spared int) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	cut := f.conns[2*spared:]
	for _, conn := range cut {
		_ = conn.Close()
	}
	f.conns = f.conns[:2*spared]
	return len(cut) / 2
}
