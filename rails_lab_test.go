package headrace_test

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/headrace/headrace"
)

// The lab has two rails that cannot reach each other: rxe0 with rxe1, on veth0 and
// veth1, and rxe2 with rxe3.
var nearDevices, farDevices = []string{"rxe0", "rxe2"}, []string{"rxe1", "rxe3"}

const railA, railB = "rxe0:1", "rxe2:1"

func needLab(t *testing.T) {
	if os.Getenv("RDMA_LAB") == "" {
		t.Skip("needs RDMA devices: run it with go test -exec scripts/rdma-lab")
	}
}

func shell(t *testing.T, format string, args ...any) string {
	t.Helper()
	output, err := exec.Command("sh", "-ec", fmt.Sprintf(format, args...)).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", fmt.Sprintf(format, args...), err, output)
	}
	return string(output)
}

// A fabric is two engines with both rails between them, and a store at each end.
type fabric struct {
	*testing.T
	engine, owner *headrace.Engine
	peer          *headrace.Peer
	remote        *headrace.Remote
	local, far    *store
	log           syncBuffer
	rounds        uint64
}

const fabricSize = 4 << 20

// shapeRails lets a test break the rails, and mends them after it.
func shapeRails(t *testing.T) {
	needLab(t)
	// A qdisc must be there before the rails carry anything, to be changed later.
	shell(t, `printf 'qdisc replace dev veth%%d root netem limit 100000\n' 0 1 2 3 | tc -batch -`)
	t.Cleanup(func() {
		shell(t, `printf 'qdisc del dev veth%%d root\n' 0 1 2 3 | tc -batch -; printf 'link set veth%%d up\n' 0 1 2 3 | ip -batch -`)
		awaitPorts(t)
	})
}

func awaitPorts(t *testing.T) {
	engine := must(headrace.New(headrace.Config{Key: testKey}))(t)
	defer engine.Close()
	eventually(t, "the ports", func() bool {
		return !slices.ContainsFunc(engine.RDMAPorts(), func(p headrace.RDMAPort) bool { return p.Err != nil || !strings.HasPrefix(p.GID, "10.") })
	})
}

func newFabric(t *testing.T, k kind, change func(*headrace.RDMATuning)) *fabric {
	shapeRails(t)
	f, tuning := &fabric{T: t}, headrace.DefaultRDMATuning()
	if change != nil {
		change(&tuning)
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(f.log.text())
		}
	})
	f.owner = newEngine(t, headrace.Config{Listen: loopback, RDMADevices: farDevices, Timeout: patience})
	headrace.HideSharedMemory(f.owner)
	f.engine = newEngine(t, headrace.Config{
		RDMADevices: nearDevices, RDMA: &tuning, Timeout: patience,
		Logger: slog.New(slog.NewTextHandler(&f.log, &slog.HandlerOptions{Level: slog.LevelDebug})),
	})
	f.local, f.far = must(newStore(f.engine, allocated, fabricSize, ""))(t), must(newStore(f.owner, k, fabricSize, t.TempDir()))(t)
	t.Cleanup(f.far.discard)
	f.peer = must(f.engine.Connect(t.Context(), f.owner.Addr()))(t)
	token := must(f.far.Export(headrace.ExportConfig{Rights: headrace.Read | headrace.Write}))(t).Token()
	f.remote = must(f.peer.Attach(t.Context(), token))(t)
	eventually(t, "both rails", func() bool { return f.working() == 2 })
	return f
}

func (f *fabric) working() (count int) {
	for _, rail := range f.peer.Paths(f.Context())[1].Rails {
		if rail.Err == nil {
			count++
		}
	}
	return count
}

func (f *fabric) carried(rail string) int64 {
	return sum(f.engine, func(t headrace.Traffic) bool { return t.Rail == rail }).Bytes
}

// move reads or writes new bytes, and checks them.
func (f *fabric) move(access headrace.Rights, options ...headrace.Option) (headrace.Result, error) {
	f.rounds++
	from, to, move := f.far, f.local, f.remote.Read
	if access == headrace.Write {
		from, to, move = f.local, f.far, f.remote.Write
	}
	from.put(0, pattern(f.rounds, fabricSize))
	result, err := move(f.Context(), f.local.Region, whole(fabricSize), options...)
	if err == nil && !bytes.Equal(from.all(), to.all()) {
		err = errors.New("the bytes differ")
	}
	return result, err
}

func (f *fabric) moveOver(want headrace.Transport, access headrace.Rights) {
	f.Helper()
	if result := must(f.move(access))(f); result.Transport != want {
		f.Fatalf("a transfer went over %v, not %v", result.Transport, want)
	}
}

func (f *fabric) awaitWorkOn(rail string) {
	f.Helper()
	before := f.carried(rail)
	eventually(f, "work on "+rail, func() bool {
		must(f.move(headrace.Read))(f)
		return f.carried(rail) > before
	})
}

func (f *fabric) shape(link int, how string) {
	shell(f.T, "tc qdisc change dev veth%d root netem limit 100000 %s", link, how)
}

func TestRDMAFindsAndUsesBothRails(t *testing.T) {
	f := newFabric(t, allocated, nil)
	want := "[{rxe0:1 rxe1:1 false <nil>} {rxe2:1 rxe3:1 false <nil>}]"
	if got := fmt.Sprint(f.peer.Paths(t.Context())[1].Rails); got != want {
		t.Errorf("the rails are %s", got)
	}
	if result := must(f.move(headrace.Read))(t); !result.Direct || f.carried(railA) == 0 || f.carried(railB) == 0 {
		t.Errorf("one read gave %+v, with %d and %d bytes on the rails", result, f.carried(railA), f.carried(railB))
	}
}

func TestRDMASlowRailGetsLess(t *testing.T) {
	f := newFabric(t, allocated, nil)
	f.shape(1, "rate 16mbit")
	for range 12 {
		f.moveOver(headrace.RDMA, headrace.Read)
	}
	if slow, fast := f.carried(railA), f.carried(railB); slow == 0 || 2*slow > fast {
		t.Errorf("the slow rail carried %d bytes, and the other %d", slow, fast)
	}
}

func TestRDMAOutlivesARail(t *testing.T) {
	for name, c := range map[string]struct {
		kind       kind
		access     headrace.Rights
		kill, mend string
	}{
		"a direct read, loudly":          {allocated, headrace.Read, "ip link set veth1 down", "ip link set veth1 up"},
		"an owner-driven write, loudly":  {oneFile, headrace.Write, "ip link set veth0 down", "ip link set veth0 up"},
		"a direct write, silently":       {allocated, headrace.Write, "tc qdisc change dev veth0 root netem loss 100%", "tc qdisc change dev veth0 root netem loss 0%"},
		"an owner-driven read, silently": {oneFile, headrace.Read, "tc qdisc change dev veth1 root netem loss 100%", "tc qdisc change dev veth1 root netem loss 0%"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, c.kind, nil)
			var stop atomic.Bool
			ended := make(chan error)
			go func() {
				var err error
				for err == nil && !stop.Load() {
					_, err = f.move(c.access, headrace.Via(headrace.RDMA))
				}
				ended <- err
			}()
			eventually(t, "work on the rail", func() bool { return f.carried(railA) > 0 })
			shell(t, "%s", c.kill)
			eventually(t, "the rail to be found dead", func() bool { return f.engine.Stats().RailFailures > 0 })
			stop.Store(true)
			check(t, <-ended)
			f.moveOver(headrace.RDMA, c.access)
			if sum(f.engine, func(headrace.Traffic) bool { return true }).Retries == 0 {
				t.Error("no request was under way on the rail")
			}

			shell(t, "%s", c.mend)
			f.awaitWorkOn(railA)
			if log := f.log.text(); strings.Count(log, "a rail is down") != 1 || strings.Count(log, "a rail works again") != 1 {
				t.Error("the failure and the mending were not logged once each")
			}
		})
	}
}

func TestRDMAFallsBackToTCPAndReturns(t *testing.T) {
	f := newFabric(t, allocated, nil)
	f.moveOver(headrace.RDMA, headrace.Write)
	shell(t, "ip link set veth1 down")
	f.shape(3, "loss 100%")
	f.moveOver(headrace.TCP, headrace.Write)
	if _, err := f.move(headrace.Read, headrace.Via(headrace.RDMA)); !errors.As(err, new(*headrace.PathError)) {
		t.Errorf("requiring RDMA gave %v", err)
	}

	// However much work there is, the probes stay few.
	began, before := time.Now(), strings.Count(f.log.text(), "a probe failed")
	for time.Since(began) < 2*time.Second {
		must(f.remote.Read(t.Context(), f.local.Region, whole(1)))(t)
	}
	if probes := strings.Count(f.log.text(), "a probe failed") - before; before == 0 || probes > 12 {
		t.Errorf("%d probes failed in %v, after %d", probes, time.Since(began), before)
	}
	if n := strings.Count(f.log.text(), "falling back from rdma"); n != 1 || sum(f.owner, func(t headrace.Traffic) bool { return t.Served }).Fallbacks == 0 {
		t.Errorf("the fallback was logged %d times, and the owner counted %+v", n, f.owner.Stats())
	}

	shell(t, "ip link set veth1 up")
	f.awaitWorkOn(railA)
}

// The first rail holds a write's packets until its retry and a later write have
// both gone over the second.
func TestRDMARetriedWriteNeverLandsLater(t *testing.T) {
	const held = 9 * time.Second
	f := newFabric(t, allocated, nil)
	f.moveOver(headrace.RDMA, headrace.Write)
	f.shape(0, fmt.Sprint("delay ", held))
	began := time.Now()
	eventually(t, "a write to be caught", func() bool {
		began = time.Now()
		f.moveOver(headrace.RDMA, headrace.Write)
		return f.engine.Stats().RailFailures > 0
	})
	f.moveOver(headrace.RDMA, headrace.Write)
	time.Sleep(time.Until(began.Add(held + time.Second)))
	wantBytes(t, "once the held packets have arrived", f.far.all(), f.local.all())
}

func TestRDMAWithoutResetOnFailure(t *testing.T) {
	f := newFabric(t, allocated, func(t *headrace.RDMATuning) { t.ResetOnFailure = false })
	shell(t, "ip link set veth1 down")
	eventually(t, "the rail to be found dead", func() bool {
		f.moveOver(headrace.RDMA, headrace.Read)
		return f.engine.Stats().RailFailures > 0
	})
	shell(t, "ip link set veth1 up")
	awaitPorts(t)
	time.Sleep(time.Second) // past the first backoffs
	if f.working() != 1 {
		t.Error("the rail came back")
	}
}

func TestRDMAChannels(t *testing.T) {
	queuePairs := func(channels int) (count int) {
		t.Run(fmt.Sprint(channels), func(t *testing.T) {
			f := newFabric(t, oneFile, func(t *headrace.RDMATuning) { t.Channels = channels })
			f.shape(1, "delay 20ms")
			f.shape(3, "delay 20ms")
			var ops []*headrace.Op
			for i := range int64(40) {
				ops = append(ops, f.remote.StartRead(t.Context(), f.local.Region, []headrace.Span{{Local: i, Length: 1}}))
			}
			for _, op := range ops {
				must(op.Wait())(t)
			}
			count = strings.Count(shell(t, "rdma resource show qp link rxe0/1; rdma resource show qp link rxe2/1"), "type RC")
		})
		return count
	}
	needLab(t)
	if one, many := queuePairs(1), queuePairs(128); one != 2 || many <= 2 {
		t.Errorf("the two rails had %d queue pairs with one channel, and %d with many", one, many)
	}
}
