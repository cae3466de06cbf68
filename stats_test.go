package headrace_test

import (
	"testing"
	"time"

	"github.com/headrace/headrace"
)

// sum adds up the traffic that chosen accepts.
func sum(engine *headrace.Engine, chosen func(headrace.Traffic) bool) (total headrace.Traffic) {
	for _, t := range engine.Stats().Traffic {
		if chosen(t) {
			total.Requests += t.Requests
			total.Bytes += t.Bytes
			total.Errors += t.Errors
			total.Retries += t.Retries
			total.Fallbacks += t.Fallbacks
		}
	}
	return total
}

func TestStats(t *testing.T) {
	owner := newEngine(t, headrace.Config{Listen: loopback})
	tap, reader := startForward(t, owner.Addr()), newEngine(t, headrace.Config{Transport: headrace.TCP})
	read := secretReader(t, reader, tap.address, exportSecret(t, owner))
	must(read())(t)
	tap.cut(1)
	must(read())(t)
	if _, err := read(headrace.Notify(nil)); err == nil {
		t.Fatal("a wrong call succeeded")
	}

	reads := func(served bool) func(headrace.Traffic) bool {
		return func(t headrace.Traffic) bool {
			return t.Transport == headrace.TCP && t.Op == headrace.Read && t.Served == served
		}
	}
	want := headrace.Traffic{Requests: 2, Bytes: 2 * int64(len(secret)), Retries: 1}
	eventually(t, "the owner's counters", func() bool { return sum(owner, reads(true)) == want })
	if want.Errors = 1; sum(reader, reads(false)) != want {
		t.Errorf("the reader counted %+v", reader.Stats())
	}
	stats := reader.Stats()
	if stats.Peers != 1 || stats.FailedTransfers != 1 {
		t.Errorf("the reader counted %+v", stats)
	}
	var least, most time.Duration
	for i, count := range stats.Traffic[0].Latency {
		least, most = least+time.Duration(count)*headrace.LatencyBound(i)/4, most+time.Duration(count)*headrace.LatencyBound(i)
	}
	if total := stats.Traffic[0].TotalLatency; total <= least || total > most {
		t.Errorf("a total of %v does not fit the buckets %v", total, stats.Traffic[0].Latency)
	}
	check(t, reader.Close())
	eventually(t, "the owner to have no peer", func() bool { return owner.Stats().Peers == 0 })
}
