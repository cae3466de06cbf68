package main

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// A relay is a port forward that can hold a pull still, however fast the machine is.
// With several servers it is a load balancer, which takes them in turn.
type relay struct {
	address string
	left    atomic.Int64 // bytes that may yet come from the server
	release func()       // lifts the limit
	lifted  chan struct{}
}

func newRelay(t *testing.T, limit int64, servers ...string) *relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	r := &relay{address: listener.Addr().String(), lifted: make(chan struct{})}
	r.left.Store(limit)
	r.release = sync.OnceFunc(func() { close(r.lifted) })
	var running sync.WaitGroup
	t.Cleanup(func() {
		listener.Close()
		r.release()
		running.Wait()
	})
	running.Go(func() {
		for turn := 0; ; turn++ {
			down, err := listener.Accept()
			if err != nil {
				return
			}
			up, err := net.Dial("tcp", servers[turn%len(servers)])
			if err != nil {
				down.Close()
				continue
			}
			pass := func(to io.Writer, from io.Reader) {
				_, _ = io.Copy(to, from) // either end may be killed
				up.Close()
				down.Close()
			}
			running.Go(func() { pass(up, down) })
			running.Go(func() { pass(down, io.TeeReader(up, r)) })
		}
	})
	return r
}

// Write counts bytes on their way, and blocks those past the limit.
func (r *relay) Write(p []byte) (int, error) {
	if r.left.Add(-int64(len(p))) < 0 {
		<-r.lifted
	}
	return len(p), nil
}

// stalledPull serves "big", and returns a pull into "dest" that stalls after
// three quarters of it.
func (s shell) stalledPull() (args []string, r *relay) {
	return s.stallingPullFrom(s.serveBig())
}

func (s shell) serveBig(args ...string) *process {
	s.write("big/weights.bin", 32<<20)
	return s.serve(append(args, "big")...)
}

func (s shell) stallingPullFrom(server *process) (args []string, r *relay) {
	r = newRelay(s.t, 24<<20, server.address())
	return []string{"pull", r.address, "dest", "--transport=tcp", "--encrypt=never", "--timeout=5m"}, r
}

// partway matches the progress of that pull.
const partway = `[1-7]\d%, [\d.]+ MiB of 32 MiB, [\d.]+ [kMG]?B/s`

// closedPort returns an address that refuses connections until the test ends:
// that of the dialling end of a connection, whose port nothing else can take.
func closedPort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}
	conn, err := dialer.Dial("tcp", listener.Addr().String())
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn.LocalAddr().String()
}

// silentPort returns an address that takes connections and never answers.
func silentPort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener.Addr().String()
}
