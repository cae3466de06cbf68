package dispatch_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/hubtest"
	"github.com/headrace/headrace/internal/testhost"
	"github.com/headrace/headrace/safetensors"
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
			if t.Logf("the source sent %.2f trees", float64(sent)/float64(size)); sent > 5*size {
				t.Errorf("that is nearly all of the %d", len(pulls))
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
	// This one stays alive and takes chunks on behalf of all, but its disk hangs.
	start(t, job{Source: s.addr, Dest: newDest(t), Listen: "127.0.0.1:0", Hang: []uint32{unix.SYS_PWRITE64}, Options: options{Timeout: patience}})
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

func TestUselessRelaysAreWorthOneWarning(t *testing.T) {
	t.Parallel()
	source, dest := fleetTree().write(t), newDest(t)
	s := serve(t, source).ready(t)
	for port := range 3 { // they are never done, and cannot be reached
		engine := relaying(t, headrace.Config{Transport: headrace.TCP, Advertise: fmt.Sprint("127.0.0.1:", port+1)})
		startPull(t, engine, s.addr, newDest(t), options{Rate: 1})
	}
	eventually(t, "they are in the ring", func() bool { return s.Stats().RingMembers == 3 })
	var log logBuffer
	slow := newProxy(t, mib/2, s.addr)
	pull := startPull(t, overTCP(t), slow.addr, dest, options{Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	eventually(t, "all are given up", func() bool { return strings.Count(log.String(), "without a relay") >= 3 })
	slow.open()
	pull.succeeds(t)
	wantCopy(t, dest, source)
	if warnings := strings.Count(log.String(), "level=WARN"); warnings != 1 {
		t.Errorf("%d warnings in %s", warnings, &log)
	}
}

func TestAFrozenMemberRejoinsAfresh(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits out a member's silence")
	}
	t.Parallel()
	s, relay, kept := serve(t, fleetTree().write(t)).ready(t), relaying(t, headrace.Config{}), newDest(t)
	s.stay(t, relay, s.addr, kept, options{})
	// It refuses the relay, which is of use again by the time that it wakes.
	for _, name := range []string{"a.bin", "z", "small"} {
		removeAll(t, kept+"/"+name)
	}
	sleeper := start(t, job{Source: s.addr, Dest: newDest(t), Listen: "127.0.0.1:0", Transport: headrace.TCP, Options: options{Rate: mib, Timeout: patience}})
	eventually(t, "it has turned to the source", func() bool { return sleeper.report().Progress.DoneBytes > 0 })
	sleeper.freeze(t)
	eventually(t, "it is out of the ring", func() bool { return s.Stats().RingMembers == 1 })
	fleetTree().writeTo(t, kept)
	sleeper.thaw()
	eventually(t, "it fetches from the relay", func() bool { return servedBy(relay) >= mib/2 })
}

func servedBy(engine *headrace.Engine) (bytes int64) {
	for _, traffic := range engine.Stats().Traffic {
		if traffic.Served {
			bytes += traffic.Bytes
		}
	}
	return bytes
}

// startRing returns pulls by their destinations.
func startRing(t *testing.T, source string, opts options) map[string]*running {
	pulls := map[string]*running{}
	for range 3 {
		dest := newDest(t)
		pulls[dest] = startPull(t, relaying(t, headrace.Config{Transport: headrace.TCP}), source, dest, opts)
	}
	return pulls
}

func TestTheRingOutlivesARestartWithAnotherTree(t *testing.T) {
	t.Parallel()
	source, engine := fleetTree().write(t), listening(t)
	first, err := dispatch.Serve(engine, source, dispatch.ServeOptions{CacheDir: tempDir(t)})
	check(t, err)
	t.Cleanup(func() { _ = first.Close() })
	slow := newProxy(t, 6*mib, engine.Addr())
	pulls := startRing(t, slow.addr, options{Wait: patience})
	slow.awaitStop(t)
	check(t, first.Close())
	overwrite(t, source+"/a.bin", 3*mib, "the next revision")
	slow.open()
	second, err := dispatch.Serve(engine, source, dispatch.ServeOptions{CacheDir: tempDir(t)})
	check(t, err)
	t.Cleanup(func() { check(t, second.Close()) })
	for dest, pull := range pulls {
		pull.succeeds(t)
		wantCopy(t, dest, source)
	}
}

func TestARingFollowsADownloadIntoHubCaches(t *testing.T) {
	model := hubModel()
	h := startHub(t, model, hubtest.Options{})
	release := h.holdBack(7 * mib)
	defer release()
	s, opts := serve(t, onHub), options{HubCache: true}
	pulls := startRing(t, s.addr, opts)
	for _, pull := range pulls {
		eventually(t, "what is downloaded has arrived", func() bool { return pull.Snapshot().DoneBytes >= 7*mib })
	}
	eventually(t, "all are in the ring", func() bool { return s.Stats().RingMembers == 3 })
	release()
	for cache, pull := range pulls {
		pull.succeeds(t)
		h.wantCached(t, cache, model)
	}
	want(t, "sent by the Hub", h.Sent.Load(), model.size())

	s.stay(t, relaying(t, headrace.Config{}), s.addr, newDest(t), opts)
	late := newDest(t)
	if result := pull(t, s.starved(t), late, options{}); fromRelays(t, result) < result.Bytes-mib/2 {
		t.Errorf("the cache did not give the bytes: %+v", result)
	}
	wantFiles(t, late, model)
}

func TestTheRateHoldsForSlices(t *testing.T) {
	t.Parallel()
	m := model{newTensor(7, "large", "U8", 2048, 4096)}
	c, err := tryOpen(t, overTCP(t), serve(t, m.sharded().write(t)).addr, dispatch.OpenOptions{Rate: 4 * mib})
	check(t, err)
	region, err := c.engine.Alloc(4 * mib)
	check(t, err)
	began := time.Now()
	_, err = c.Read(t.Context(), []dispatch.TensorRead{{Name: "large", Slice: &safetensors.Slice{Dim: 1, Stop: 2048}, Region: region}})
	check(t, err)
	if took, least := time.Since(began), 700*time.Millisecond; took < least { // the first MiB is not held back
		t.Errorf("it took %v, and the rate allows no less than %v", took, least)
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
		relayed += servedBy(c.engine)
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
