package headrace_test

import (
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/headrace/headrace"
)

// A pair is two engines of this process, joined by TCP through a forward.
type pair struct {
	*testing.T
	owner, engine *headrace.Engine
	link          *forward
	peer          *headrace.Peer
}

// newPair's forward takes turns between the owner and the others.
func newPair(t *testing.T, timeout time.Duration, others ...string) *pair {
	config := trustedTCP.config()
	config.Timeout = timeout
	p := &pair{T: t, owner: newEngine(t, config), engine: newEngine(t, config)}
	p.link = startForward(t, append([]string{p.owner.Addr()}, others...)...)
	p.peer = must(p.engine.Connect(t.Context(), p.link.address))(t)
	return p
}

func (p *pair) attach(region *headrace.Region) *headrace.Remote {
	token := must(region.Export(headrace.ExportConfig{Rights: headrace.Read | headrace.Write}))(p).Token()
	return must(p.peer.Attach(p.Context(), token))(p)
}

func TestARetriedWriteNeverLandsLater(t *testing.T) {
	p := newPair(t, patience)
	target, source := must(p.owner.Alloc(100))(t), must(p.engine.Register(pattern(1, 100)))(t)
	remote, held := p.attach(target), make(chan struct{})
	must(remote.Write(t.Context(), source, whole(1)))(t)
	p.link.trap.Store(&held)
	must(remote.Write(t.Context(), source, whole(100)))(t)
	wantBytes(t, "after the retry", target.Bytes(), source.Bytes())

	clear(target.Bytes())
	close(held)
	time.Sleep(quietPeriod)
	wantBytes(t, "once the first try has arrived", target.Bytes(), make([]byte, 100))
}

func TestUntakenNotificationsHoldUpNoOtherExport(t *testing.T) {
	p := newPair(t, patience)
	region, local := must(p.owner.Alloc(1))(t), must(p.engine.Alloc(1))(t)
	full, other := p.attach(region), p.attach(region)
	var ops []*headrace.Op
	for i := range 1024 + 100 {
		if ops = append(ops, full.StartWrite(t.Context(), local, nil, headrace.Notify(nil))); i < 1024 {
			must(ops[i].Wait())(t)
		}
	}
	time.Sleep(quietPeriod)
	must(other.Read(t.Context(), local, whole(1)))(t)
	check(t, region.Close())
	for _, op := range ops[1024:] {
		_, err := op.Wait()
		wantError(t, err, headrace.ErrExportClosed)
	}
}

// A gatedSet is a file that is opened only once its gate is.
type gatedSet struct {
	storeFiles
	gate    chan struct{}
	waiting atomic.Int32
}

func (p *pair) gated(size int64) (*gatedSet, *headrace.Remote) {
	set := &gatedSet{storeFiles: storeFiles{new(store)}, gate: make(chan struct{})}
	check(p, set.createFiles("", []int64{0, size}))
	region := must(p.owner.RegisterFiles(set))(p)
	p.Cleanup(func() {
		check(p, region.Close())
		set.discard()
	})
	return set, p.attach(region)
}

func (s *gatedSet) Acquire(offset int64) (headrace.Extent, error) {
	s.waiting.Add(1)
	<-s.gate
	s.waiting.Add(-1)
	return s.storeFiles.Acquire(offset)
}

func TestWaitingForALaneTimesOutToo(t *testing.T) {
	const lanes = 32
	p := newPair(t, 2*time.Second)
	hung, remote := p.gated(1)
	defer close(hung.gate)
	local := must(p.engine.Alloc(1))(t)
	var ops []*headrace.Op
	for range 10 * lanes {
		ops = append(ops, remote.StartRead(t.Context(), local, whole(1)))
	}
	for _, op := range ops {
		_, err := op.Wait()
		wantError(t, err, headrace.ErrTimeout)
	}
	if tried := hung.waiting.Load(); tried > 3*lanes {
		t.Errorf("%d requests timed out in turn", tried)
	}
}

func TestATransferTakesLanesAsTheyComeFree(t *testing.T) {
	const size = 64 << 20
	p := newPair(t, patience)
	local := must(p.engine.Alloc(size))(t)
	first, firstRemote := p.gated(size)
	second, secondRemote := p.gated(size)
	earlier := firstRemote.StartRead(t.Context(), local, whole(size))
	eventually(t, "the first read", func() bool { return first.waiting.Load() >= 2 })
	later := secondRemote.StartRead(t.Context(), local, whole(size))
	eventually(t, "the second read", func() bool { return second.waiting.Load() == 1 })
	close(first.gate)
	must(earlier.Wait())(t)
	second.gate <- struct{}{}
	defer func() {
		close(second.gate)
		must(later.Wait())(t)
	}()
	eventually(t, "the second read to widen", func() bool { return second.waiting.Load() >= 2 })
}

func TestAReplicaThatNeverAnswers(t *testing.T) {
	frozen := must(net.Listen("tcp", loopback))(t)
	defer frozen.Close()
	p := newPair(t, 4*time.Second, frozen.Addr().String())
	must(p.attach(must(p.owner.Alloc(1))(t)).Read(t.Context(), must(p.engine.Alloc(1))(t), whole(1)))(t)
}
