package headrace_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
)

const loopback = "127.0.0.1:0"

// syncBuffer collects what several goroutines write.
type syncBuffer struct {
	sync.Mutex
	strings.Builder
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.Builder.Write(p)
}

func (b *syncBuffer) text() string {
	b.Lock()
	defer b.Unlock()
	return b.String()
}

var secret = bytes.Repeat([]byte("weights of an unreleased model "), 100)

func exportSecret(t *testing.T, owner *headrace.Engine) string {
	region := must(owner.Register(bytes.Clone(secret)))(t)
	return must(region.Export(headrace.ExportConfig{Rights: headrace.Read}))(t).Token()
}

// secretReader returns a function that reads the secret, and checks it if that succeeds.
func secretReader(t *testing.T, reader *headrace.Engine, address, token string) func(...headrace.Option) (headrace.Result, error) {
	remote := must(must(reader.Connect(t.Context(), address))(t).Attach(t.Context(), token))(t)
	local := must(reader.Alloc(remote.Size()))(t)
	return func(options ...headrace.Option) (headrace.Result, error) {
		clear(local.Bytes())
		result, err := remote.Read(t.Context(), local, whole(remote.Size()), options...)
		if err == nil {
			wantBytes(t, "the secret", local.Bytes(), secret)
		}
		return result, err
	}
}

func TestEncryptionPolicy(t *testing.T) {
	const auto, always, never = headrace.EncryptAuto, headrace.EncryptAlways, headrace.EncryptNever
	for _, c := range []struct {
		one, other          headrace.Encryption
		onHost, overForward bool
	}{
		{auto, auto, false, true}, {auto, never, false, true}, {never, never, false, false},
		{always, never, true, true}, {always, auto, true, true}, {always, always, true, true},
	} {
		for _, ends := range [][2]headrace.Encryption{{c.one, c.other}, {c.other, c.one}} {
			t.Run(ends[0].String()+" to "+ends[1].String(), func(t *testing.T) {
				owner := newEngine(t, headrace.Config{Listen: loopback, Encrypt: ends[1]})
				token, tap := exportSecret(t, owner), startForward(t, owner.Addr())
				reader := newEngine(t, headrace.Config{Transport: headrace.TCP, Encrypt: ends[0]})
				if got := must(secretReader(t, reader, owner.Addr(), token)())(t).Encrypted; got != c.onHost {
					t.Errorf("within the host, encrypted is %v", got)
				}
				// Both ends see loopback, but the forward could lead anywhere.
				got := must(secretReader(t, reader, tap.address, token)())(t).Encrypted
				if readable := strings.Contains(tap.seen.text(), string(secret[:40])); got != c.overForward || readable == got {
					t.Errorf("through a forward, encrypted is %v and readable is %v", got, readable)
				}
			})
		}
	}
}

func TestFallbackIsLoggedOnceAndARequiredPathFails(t *testing.T) {
	var log syncBuffer
	owner := newEngine(t, headrace.Config{Listen: loopback, Encrypt: headrace.EncryptAlways})
	reader := newEngine(t, headrace.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
	read := secretReader(t, reader, owner.Addr(), exportSecret(t, owner))
	for range 3 {
		if result := must(read())(t); result.Transport != headrace.TCP || !result.Encrypted {
			t.Fatalf("got %+v, want TLS", result)
		}
	}
	for _, required := range []headrace.Transport{headrace.SharedMemory, headrace.RDMA} {
		_, err := read(headrace.Via(required))
		if path, ok := errors.AsType[*headrace.PathError](err); !ok || path.Transport != required || !path.Absent {
			t.Errorf("requiring %v gave %v", required, err)
		}
		if n := strings.Count(log.text(), "falling back from "+required.String()); n != 1 || !strings.Contains(log.text(), "encrypt") {
			t.Errorf("the fallback from %v was logged %d times:\n%s", required, n, log.text())
		}
	}
}

func TestPathsAndTheirOrder(t *testing.T) {
	var log syncBuffer
	owner := newEngine(t, headrace.Config{Listen: loopback, RDMADevices: []string{"no-such-device"}, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	if !strings.Contains(log.text(), "devices that were asked for cannot be used") {
		t.Errorf("the log has %q", log.text())
	}
	reader := newEngine(t, headrace.Config{})
	paths := must(reader.Connect(t.Context(), owner.Addr()))(t).Paths(t.Context())
	_, rdmaIsDown := errors.AsType[*headrace.PathError](paths[1].Err)
	if (paths[0].Err == nil) != (runtime.GOOS == "linux") || !rdmaIsDown || paths[2].Err != nil {
		t.Fatalf("paths: %+v", paths)
	}
	best := paths[2]
	if paths[0].Err == nil {
		best = paths[0]
	}
	if result := must(secretReader(t, reader, owner.Addr(), exportSecret(t, owner))())(t); result.Transport != best.Transport {
		t.Errorf("the read went over %v, not %v", result.Transport, best.Transport)
	}
}

func TestConnectionsAreKeptAndReplacedWhenCut(t *testing.T) {
	owner := newEngine(t, headrace.Config{Listen: loopback})
	tap := startForward(t, owner.Addr())
	read := secretReader(t, newEngine(t, headrace.Config{Transport: headrace.TCP}), tap.address, exportSecret(t, owner))
	for range 50 {
		must(read())(t)
	}
	if cut := tap.cut(1); cut != 1 {
		t.Fatalf("50 reads took %d connections beside the control channel", cut)
	}
	must(read())(t)
}

func TestWrongKey(t *testing.T) {
	owner := newEngine(t, headrace.Config{Listen: loopback})
	stranger := newEngine(t, headrace.Config{Key: headrace.NewKey()})
	_, err := stranger.Connect(t.Context(), owner.Addr())
	wantError(t, err, headrace.ErrKeyMismatch)
	ctx, cancel := context.WithTimeout(t.Context(), quietPeriod)
	defer cancel()
	_, err = owner.Accept(ctx)
	wantError(t, err, context.DeadlineExceeded)
}

func TestConnectingToSomethingElse(t *testing.T) {
	engine := newEngine(t, headrace.Config{})
	listener := must(net.Listen("tcp", loopback))(t)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.WriteString(conn, "HTTP/1.1 400 Bad Request\r\n\r\n")
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	}()
	if _, err := engine.Connect(t.Context(), listener.Addr().String()); err == nil || !strings.Contains(err.Error(), "Headrace engine") {
		t.Errorf("connecting to a web server: %v", err)
	}
	check(t, listener.Close())
	_, err := engine.Connect(t.Context(), listener.Addr().String())
	wantError(t, err, syscall.ECONNREFUSED)
}

func TestSilentConnectionDoesNotHoldUpClose(t *testing.T) {
	engine := newEngine(t, headrace.Config{Listen: loopback, Timeout: patience * 100})
	conn := must(net.Dial("tcp", engine.Addr()))(t)
	defer conn.Close()
	check(t, engine.Close())
	if _, err := conn.Read(make([]byte, 1)); err == nil {
		t.Error("the engine spoke to a connection that had said nothing")
	}
}

func TestIPv6(t *testing.T) {
	if probe, err := net.Listen("tcp", "[::1]:0"); err != nil {
		t.Skip("this host has no IPv6 loopback")
	} else {
		check(t, probe.Close())
	}
	owner := newEngine(t, headrace.Config{Listen: "[::1]:0"})
	read := secretReader(t, newEngine(t, headrace.Config{}), owner.Addr(), exportSecret(t, owner))
	if result := must(read(headrace.Via(headrace.TCP)))(t); result.Encrypted {
		t.Error("IPv6 loopback was taken to leave the host")
	}
}

func TestAddresses(t *testing.T) {
	for text, want := range map[string]string{
		"node-1": "node-1:7400", " node_1.example:81\r\n": "node_1.example:81", "10.0.0.1": "10.0.0.1:7400", ":0": ":0",
		"::1": "[::1]:7400", "[::1]": "[::1]:7400", "[::1]:81": "[::1]:81", "fe80::1%eth0": "[fe80::1%eth0]:7400",
		"": "", "host:": "", "host:http": "", "host:65536": "", "a:b:c": "", "a b": "", "http://host": "", "host\x1b[2J": "", "[::1": "",
	} {
		if got, err := headrace.ParseAddress(text); got != want || (err == nil) != (want != "") {
			t.Errorf("ParseAddress(%q) = %q, %v; want %q", text, got, err, want)
		}
	}
	engine := newEngine(t, headrace.Config{Listen: loopback, Advertise: "models.example"})
	if host, port, _ := net.SplitHostPort(engine.Addr()); host != "models.example" || port == "0" || port == "7400" {
		t.Errorf("the advertised address is %s", engine.Addr())
	}
}

// holdDescriptors keeps a copy of each open socket, as the child of a fork does.
func holdDescriptors() (release func()) {
	var copies []int
	for fd := range 1024 {
		if _, err := unix.Getsockname(fd); err == nil && !slices.Contains(copies, fd) {
			copied, _ := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
			copies = append(copies, copied)
		}
	}
	return func() {
		for _, fd := range copies {
			_ = unix.Close(fd)
		}
	}
}

func TestAForkedChildKeepsNothingOpen(t *testing.T) {
	owner, other := newEngine(t, headrace.Config{Listen: loopback}), newEngine(t, headrace.Config{Timeout: time.Hour})
	peer := must(other.Connect(t.Context(), owner.Addr()))(t)
	defer holdDescriptors()()
	check(t, owner.Close())
	eventually(t, "the peer to be lost", func() bool { return peer.Err() != nil })
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	_, err := other.Connect(ctx, owner.Addr())
	wantError(t, err, syscall.ECONNREFUSED)
}
