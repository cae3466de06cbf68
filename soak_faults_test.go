package headrace_test

import (
	"context"
	"time"

	"github.com/headrace/headrace"
)

// A fault strikes while transfers are in flight.
type fault struct {
	name   string
	strike func(*round)
	// The reader and the writer must end with one of these, or with none if it is nil.
	fails []error
	// endsPeer means that the bystander must too.
	endsPeer bool
	// frees means that regions are closed.
	frees bool
	// mend runs once the transfers have ended.
	mend func(*round)
}

var (
	closed   = []error{headrace.ErrClosed}
	gone     = []error{headrace.ErrExportClosed}
	lost     = []error{headrace.ErrPeerLost}
	timedOut = []error{headrace.ErrTimeout, headrace.ErrPeerLost}
)

var faults = []fault{
	{name: "the caller cancels", fails: []error{context.Canceled}, strike: func(r *round) { r.cancel() }},
	{name: "the local regions are freed", fails: closed, frees: true, strike: func(r *round) {
		check(r, r.into.Close())
		check(r, r.from.Close())
	}},
	{name: "the remotes are closed", fails: closed, strike: func(r *round) {
		check(r, r.source.Close())
		check(r, r.target.Close())
	}},
	{name: "the peer is closed", fails: closed, endsPeer: true, strike: func(r *round) { check(r, r.peer.Close()) }},
	{name: "the exports are closed", fails: gone, strike: func(r *round) { r.withdraw("CloseExport") }},
	{name: "the owner's regions are freed", fails: gone, frees: true, strike: func(r *round) { r.withdraw("CloseRegion") }},
	{name: "the exports are updated", strike: func(r *round) {
		next := map[*far]*far{r.source: r.newFar(r.stores, r.versions[1]), r.target: r.newFar(r.stores, 0)}
		for old, next := range next {
			r.owner.do("Update", Args{Token: old.args.Token, Store: next.args.Store})
			r.withdrawn(old)
		}
		r.written = next[r.target]
	}},
	{name: "the owner pauses", strike: func(r *round) {
		r.owner.freeze()
		r.pause()
		r.owner.thaw()
	}},
	{name: "the owner freezes", fails: timedOut, endsPeer: true, mend: func(r *round) { r.owner.thaw() }, strike: func(r *round) {
		r.owner.freeze()
		<-r.peer.Done()
	}},
	{name: "the owner is killed and restarts", fails: lost, endsPeer: true, strike: (*round).restart},
	{name: "the lanes are cut", strike: func(r *round) { r.link.cut(1) }},
	{name: "the link is cut", fails: lost, endsPeer: true, strike: func(r *round) {
		r.link.cut(0)
		<-r.peer.Done()
	}},
	{name: "the link pauses", strike: func(r *round) {
		r.link.silent.Lock()
		defer r.link.silent.Unlock()
		r.pause()
	}},
	{name: "the link falls silent", fails: timedOut, endsPeer: true, strike: func(r *round) {
		r.link.silent.Lock()
		defer r.link.silent.Unlock()
		<-r.peer.Done()
	}},
	{name: "a requester freezes, and the export is closed", strike: func(r *round) {
		r.closeUnder(r.owner.freeze)
		r.owner.thaw()
		if report := call[LoopReport](r.owner, "WaitLoop", Args{}); report.SawPoison || !report.ExportClosed {
			r.Fatalf("the requester's loop ended with %+v", report)
		}
	}},
	{name: "a requester is killed, and the export is closed", fails: lost, endsPeer: true, strike: func(r *round) { r.closeUnder(r.restart) }},
}

var railFaults = []fault{
	railFault("a rail is cut", "ip link set veth%d down", "ip link set veth%d up"),
	railFault("a rail drops everything", "tc qdisc change dev veth%d root netem loss 100%%", "tc qdisc change dev veth%d root netem loss 0%%"),
}

func railFault(name, kill, mend string) fault {
	var link int
	return fault{
		name: name,
		strike: func(r *round) {
			link = r.random.IntN(4)
			shell(r.T, kill, link)
		},
		mend: func(r *round) {
			shell(r.T, mend, link)
			awaitPorts(r.T)
			r.disconnect() // a rail that fails this often would rightly be left alone for long
		},
	}
}

func (r *round) pause() { time.Sleep(time.Duration(r.random.Int64N(int64(quietPeriod)))) }

func (r *round) withdraw(how string) {
	for _, s := range []*far{r.source, r.target} {
		r.owner.do(how, s.args)
		r.withdrawn(s)
	}
}

func (r *round) restart() {
	r.owner.kill()
	old := r.peer
	<-old.Done()
	r.child = startChild(r.T, r.profile, r.owner.address)
	r.connect()
	if _, err := r.peer.Attach(r.ctx, r.source.args.Token); r.peer.ID() == old.ID() || err == nil {
		r.Fatal("the restarted owner passes for the old one")
	}
}

// closeUnder has the child read or write memory here, and closes its export once
// the child has been stopped.
func (r *round) closeUnder(stop func()) {
	s, rights := r.newLocal(r.stores), headrace.Read<<r.random.IntN(2)
	export := must(s.Export(headrace.ExportConfig{Rights: rights}))(r)
	r.owner.do("StartLoop", Args{Address: r.engine.Addr(), Token: export.Token(), Rights: rights})
	stop()
	check(r, export.Close())
	s.fill(poison)
	r.audits = append(r.audits, func() {
		if !s.holdsOnly(poison) {
			r.Fatal("a requester wrote after Close had returned")
		}
	})
}
