package dispatch_test

import (
	"bytes"
	"io"
	"math"
	"net"
	"sync"
	"testing"
)

// A proxy is a port forward, or with several targets a load balancer. It passes
// on only as many bytes from them as a test allows, and so stops a pull midway.
type proxy struct {
	addr string

	mu      sync.Mutex
	allowed int64
	target  []byte // to damage when it next passes
	changed sync.Cond
}

func newProxy(t testing.TB, allowed int64, targets ...string) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	p := &proxy{addr: listener.Addr().String(), allowed: allowed}
	p.changed.L = &p.mu
	var tasks sync.WaitGroup
	tasks.Go(func() {
		for n := 0; ; n++ {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			tasks.Go(func() { p.forward(client, targets[n%len(targets)], t.Context().Done()) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		p.open()
		tasks.Wait()
	})
	return p
}

func (p *proxy) forward(client net.Conn, target string, stop <-chan struct{}) {
	defer client.Close()
	server, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	defer server.Close()
	ended := make(chan struct{}, 2)
	go func() { _, _ = io.Copy(server, client); ended <- struct{}{} }()
	go func() { _, _ = io.Copy(metered{p, client}, server); ended <- struct{}{} }()
	select {
	case <-ended:
	case <-stop:
	}
}

type metered struct {
	*proxy
	to io.Writer
}

func (m metered) Write(data []byte) (int, error) {
	m.mu.Lock()
	for m.allowed <= 0 {
		m.changed.Wait()
	}
	m.allowed -= int64(len(data))
	if at := bytes.Index(data, m.target); m.target != nil && at >= 0 {
		data = bytes.Clone(data)
		data[at], m.target = ^data[at], nil
	}
	m.mu.Unlock()
	return m.to.Write(data)
}

func (p *proxy) allow(bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.allowed = bytes
	p.changed.Broadcast()
}

func (p *proxy) damage(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = []byte(target)
}

func (p *proxy) hasDamaged() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.target == nil
}

func (p *proxy) open() { p.allow(math.MaxInt64) }

func (p *proxy) awaitStop(t testing.TB) {
	t.Helper()
	eventually(t, "the proxy has passed on all that it may", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.allowed <= 0
	})
}

// passUntil passes on a little at a time, however many workers share the bytes.
func (p *proxy) passUntil(t testing.TB, enough func() bool) {
	t.Helper()
	eventually(t, "enough has passed the proxy", func() bool {
		if enough() {
			return true
		}
		p.allow(mib / 8)
		return false
	})
	p.allow(0)
}
