package dispatch_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/testhost"
)

// ringRate makes a pull of fleetTree last long enough for others to meet it.
const ringRate = 10 * mib

// fleetTree has large, small and empty files, and is large enough for a ring.
var fleetTree = sync.OnceValue(func() files {
	tree := files{"a.bin": random(1, 9*mib+7), "z/b.bin": random(2, 5*mib), "void": "", "z/none/": ""}
	for i := range 40 {
		tree[fmt.Sprintf("small/%d/%d", i%3, i)] = random(uint64(i+3), i*i*50)
	}
	return tree
})

func relaying(t testing.TB, config headrace.Config) *headrace.Engine {
	if config.Listen == "" {
		config.Listen = "127.0.0.1:0"
	}
	return newEngine(t, config)
}

// fromRelays also wants the shares to add up.
func fromRelays(t testing.TB, result dispatch.Result) (bytes int64) {
	t.Helper()
	for _, relay := range result.Sources[1:] {
		bytes += relay.Bytes
	}
	want(t, "the sum of the shares", bytes+result.Sources[0].Bytes, result.FetchedBytes)
	return bytes
}

// stay pulls, and then relays until the test ends.
func (s server) stay(t testing.TB, engine *headrace.Engine, text, dest string, opts options) {
	t.Helper()
	result, err := pullWith(t.Context(), engine, text, dest, opts)
	check(t, err)
	eventually(t, "the pull has left the ring", func() bool { return s.Stats().RingMembers == 0 })
	source, err := dispatch.ParseSource(text)
	check(t, err)
	var relay sync.WaitGroup
	t.Cleanup(relay.Wait)
	opts.Expect = result.Version
	relay.Go(func() {
		if err := dispatch.Relay(t.Context(), engine, []dispatch.Source{source}, dest, opts); err != nil {
			t.Error(err)
		}
	})
	eventually(t, "the relay is in the ring", func() bool { return s.Stats().RingMembers == 1 })
}

// starved leads to a server that can send a manifest, but no chunk of a large file.
func (s server) starved(t testing.TB) string { return newProxy(t, mib/2, s.addr).addr }

func TestPullersRelayToEachOther(t *testing.T) {
	for _, transport := range []headrace.Transport{headrace.SharedMemory, headrace.TCP} {
		t.Run(transport.String(), func(t *testing.T) {
			t.Parallel()
			source := fleetTree().write(t)
			s := serve(t, source).ready(t)
			// The last two only receive: one does not listen, and the other names a port where nothing does.
			configs := slices.Repeat([]headrace.Config{{Listen: "127.0.0.1:0"}}, 4)
			configs = append(configs, headrace.Config{}, headrace.Config{Listen: "127.0.0.1:0", Advertise: "127.0.0.1:1"})
			pulls := map[string]*running{}
			for i, config := range configs {
				config.Transport = transport
				dest := newDest(t)
				if i == 0 { // its chunks lie in DEST and in the stage, and one unit is only partly missing
					files{"a.bin": fleetTree()["a.bin"][:8*mib] + random(9, mib+7), "small/1/7": fleetTree()["small/1/7"]}.writeTo(t, dest)
				}
				pulls[dest] = startPull(t, newEngine(t, config), s.addr, dest, options{Rate: ringRate})
			}
			var sent, size int64
			for dest, pull := range pulls {
				result := pull.succeeds(t)
				wantSame(t, describe(t, dest), describe(t, source))
				want(t, "transport", result.Transport, transport.String())
				sent, size = sent+result.FetchedBytes-fromRelays(t, result), result.Bytes
			}
			if t.Logf("the source sent %.2f trees", float64(sent)/float64(size)); sent > 4*size {
				t.Errorf("that is most of the %d", len(pulls))
			}
			eventually(t, "all have left", func() bool { return s.Stats().RingMembers == 0 })
		})
	}
}

func TestALateJoinerIsServedByThoseWhoStay(t *testing.T) {
	t.Parallel()
	source := fleetTree().write(t)
	for _, part := range []string{"", "/a.bin"} {
		s, dest := serve(t, source), newDest(t)
		s.stay(t, relaying(t, headrace.Config{}), s.addr+part, newDest(t), options{})
		result := pull(t, s.starved(t)+part, dest, options{})
		if fromRelays(t, result) < result.Bytes-mib/2 {
			t.Errorf("the relay did not give the bytes: %+v", result)
		}
		if part == "" {
			wantCopy(t, dest, source)
		}
		direct := pull(t, s.addr+part, newDest(t), options{Direct: true})
		want(t, "relayed in spite of Direct", fromRelays(t, direct), 0)
	}
}

func TestRelaysKeepToTheirSourcesEncryption(t *testing.T) {
	t.Parallel()
	engine := relaying(t, headrace.Config{Encrypt: headrace.EncryptAlways})
	strict, err := dispatch.Serve(engine, fleetTree().write(t), dispatch.ServeOptions{CacheDir: tempDir(t)})
	check(t, err)
	t.Cleanup(func() { check(t, strict.Close()) })
	s, lax := server{strict, engine.Addr()}, headrace.Config{Encrypt: headrace.EncryptNever}
	s.stay(t, relaying(t, lax), s.addr, newDest(t), options{})
	result, err := pullWith(t.Context(), newEngine(t, lax), s.starved(t), newDest(t), options{})
	check(t, err)
	if fromRelays(t, result) == 0 || !result.Encrypted {
		t.Errorf("want relayed bytes, all under TLS: %+v", result)
	}
}

func TestBadBytesOfARelayAreFetchedElsewhere(t *testing.T) {
	for reason, spoil := range map[string]func(relay *proxy, dest string){
		`a.bin\" do not match their hash`: func(relay *proxy, _ string) { relay.damage(fleetTree()["a.bin"][5*mib+99:][:8]) },
		"something else changed it":       func(_ *proxy, dest string) { overwrite(t, dest+"/a.bin", 5*mib, "private") },
	} {
		source, plain := fleetTree().write(t), headrace.Config{Encrypt: headrace.EncryptNever, Transport: headrace.TCP}
		engine := relaying(t, plain)
		served, err := dispatch.Serve(engine, source, dispatch.ServeOptions{CacheDir: tempDir(t)})
		check(t, err)
		t.Cleanup(func() { check(t, served.Close()) })
		s, kept, dest, config := server{served, engine.Addr()}, newDest(t), newDest(t), plain
		// The relay must advertise its proxy before it can tell the proxy its own port.
		placeholder, err := net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		t.Cleanup(func() { check(t, placeholder.Close()) })
		config.Listen = fmt.Sprint("127.0.0.74:", placeholder.Addr().(*net.TCPAddr).Port)
		relay := newProxy(t, math.MaxInt64, config.Listen)
		config.Advertise = relay.addr
		s.stay(t, relaying(t, config), s.addr, kept, options{})
		spoil(relay, kept)

		var log logBuffer
		slow := newProxy(t, mib/2, s.addr)
		pull := startPull(t, newEngine(t, plain), slow.addr, dest, options{Logger: log.logger()})
		eventually(t, "the relay is given up", func() bool { return log.has("without a relay") || pull.Snapshot().Phase == dispatch.PhaseDone })
		if !log.has(reason) {
			t.Errorf("want %s in %s", reason, &log)
		}
		slow.open()
		pull.succeeds(t)
		wantCopy(t, dest, source)
	}
}

func TestTheRingOutlivesDeadAndFrozenMembers(t *testing.T) {
	t.Parallel()
	source := fleetTree().write(t)
	s := serve(t, source).ready(t)
	// They are far ahead and slow to relay, so the others have reads under way when they fail.
	var doomed [2]*child
	for i := range doomed {
		doomed[i] = start(t, job{Source: s.addr, Dest: newDest(t), Listen: "127.0.0.1:0", Transport: headrace.TCP, Options: options{Rate: mib, Timeout: patience}})
	}
	eventually(t, "both have chunks", func() bool {
		return min(doomed[0].report().Progress.DoneBytes, doomed[1].report().Progress.DoneBytes) >= mib
	})
	pulls := map[string]*running{}
	for range 3 {
		dest := newDest(t)
		pulls[dest] = startPull(t, relaying(t, headrace.Config{}), s.addr, dest, options{Rate: ringRate})
	}
	for _, pull := range pulls {
		eventually(t, "a pull is under way", func() bool { return pull.Snapshot().DoneBytes > 0 })
	}
	doomed[0].freeze(t)
	doomed[1].kill()
	defer func(failed time.Time) {
		if waited := time.Since(failed); waited > patience/2 {
			t.Errorf("the others waited %v, as if for a timeout", waited)
		}
	}(time.Now())
	for dest, pull := range pulls {
		pull.succeeds(t)
		wantCopy(t, dest, source)
	}
}

func loadTogether(t *testing.T, alloc func(*headrace.Engine, int64) (*headrace.Region, error)) {
	m := append(newModel(1), newTensor(7, "large", "U8", 10, mib+3))
	s := serve(t, m.sharded().write(t)).ready(t)
	var loaders []opened
	var requests []request
	for range 3 {
		c, err := tryOpen(t, relaying(t, headrace.Config{Transport: headrace.TCP}), s.addr, dispatch.OpenOptions{Rate: ringRate})
		check(t, err)
		c.alloc = alloc
		loaders, requests = append(loaders, c), append(requests, c.request(t, m))
	}
	failures := make([]error, len(loaders))
	var loading sync.WaitGroup
	for i, c := range loaders {
		loading.Go(func() { _, failures[i] = c.Read(context.Background(), requests[i].reads) })
	}
	loading.Wait()
	check(t, errors.Join(failures...))
	var relayed int64
	for i, c := range loaders {
		requests[i].wantFilled(t)
		for _, traffic := range c.engine.Stats().Traffic {
			if traffic.Served {
				relayed += traffic.Bytes
			}
		}
	}
	if relayed < 5*mib {
		t.Errorf("only %d bytes were relayed", relayed)
	}
}

func TestLoadsRelayToEachOther(t *testing.T) {
	t.Parallel()
	loadTogether(t, onHost)
}

func TestLoadsIntoGPUsRelayToEachOther(t *testing.T) {
	testhost.NeedGPU(t)
	loadTogether(t, onGPU)
}
