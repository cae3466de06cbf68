package headrace_test

import (
	"context"
	"log/slog"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
)

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func TestLoadBalancer(t *testing.T) {
	const size = 9 << 20
	for name, c := range map[string]struct {
		others    int
		tunnelled bool
	}{"three replicas": {2, false}, "too many to meet the first again": {500, true}} {
		t.Run(name, func(t *testing.T) {
			var log syncBuffer
			config := headrace.Config{Listen: loopback, Transport: headrace.TCP, Encrypt: headrace.EncryptNever, Logger: slog.New(slog.NewTextHandler(&log, nil))}
			first, other, client := newEngine(t, config), newEngine(t, config), newEngine(t, config)
			balancer := startForward(t, append([]string{first.Addr()}, slices.Repeat([]string{other.Addr()}, c.others)...)...)
			dialled := must(client.Connect(t.Context(), balancer.address))(t)
			for _, ends := range []struct {
				reader, owner *headrace.Engine
				peer          *headrace.Peer
			}{{client, first, dialled}, {first, client, must(first.Accept(t.Context()))(t)}} {
				source, local := must(ends.owner.Register(pattern(1, size)))(t), must(ends.reader.Alloc(size))(t)
				token := must(source.Export(headrace.ExportConfig{Rights: headrace.Read}))(t).Token()
				result := must(must(ends.peer.Attach(t.Context(), token))(t).Read(t.Context(), local, whole(size)))(t)
				wantBytes(t, "through the balancer", local.Bytes(), source.Bytes())
				if c.tunnelled && !result.Encrypted {
					t.Error("bytes in the control channel are reported as not encrypted")
				}
			}
			if warnings := strings.Count(log.text(), "load balancer"); warnings > 1 || c.tunnelled && warnings == 0 {
				t.Errorf("the log has %d warnings:\n%s", warnings, log.text())
			}
		})
	}
}

func TestStrangersCannotKeepOutPeers(t *testing.T) {
	// The lobby takes a quarter of the descriptors, as the limit stands at New.
	const lobby = 64
	var files unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &files))
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 4 * lobby, Max: files.Max}))
	owner := newEngine(t, headrace.Config{Listen: loopback, Timeout: time.Hour})
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &files))
	token := exportSecret(t, owner)
	before := secretReader(t, newEngine(t, headrace.Config{Transport: headrace.TCP}), owner.Addr(), token)
	must(before())(t)

	for i := range 4 * lobby {
		conn := must(net.Dial("tcp", owner.Addr()))(t)
		defer conn.Close()
		if i%2 == 0 { // as far as a control channel's preamble
			_, _ = conn.Write(append([]byte("HEADRACE"), make([]byte, 16)...))
		}
	}
	eventually(t, "the oldest strangers to be dropped", func() bool { return owner.Stats().RefusedConnections == 3*lobby })
	must(secretReader(t, newEngine(t, headrace.Config{Transport: headrace.TCP}), owner.Addr(), token)())(t)
	must(before())(t)
	if peers := owner.Stats().Peers; peers != 2 {
		t.Errorf("%d peers are left", peers)
	}
}

func TestAwait(t *testing.T) {
	gone := newEngine(t, headrace.Config{Listen: loopback})
	check(t, gone.Close())
	engine := newEngine(t, headrace.Config{})
	_, err := engine.Await(t.Context(), gone.Addr(), quietPeriod)
	wantError(t, err, unix.ECONNREFUSED)
	ctx, cancel := context.WithTimeout(t.Context(), quietPeriod)
	defer cancel()
	_, err = engine.Await(ctx, gone.Addr(), time.Hour)
	wantError(t, err, context.DeadlineExceeded)

	connected := make(chan error)
	go func() {
		_, err := engine.Await(t.Context(), gone.Addr(), patience)
		connected <- err
	}()
	time.Sleep(quietPeriod)
	late := newEngine(t, headrace.Config{Listen: gone.Addr()})
	check(t, <-connected)

	_, err = newEngine(t, headrace.Config{Key: headrace.NewKey()}).Await(t.Context(), late.Addr(), time.Hour)
	wantError(t, err, headrace.ErrKeyMismatch)
}
