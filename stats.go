package headrace

import (
	"cmp"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/internal/wire"
)

// Stats are an engine's counters. All but Peers only grow.
type Stats struct {
	// Peers is how many are connected now.
	Peers int64
	// RefusedConnections never became a peer or a lane: a wrong key, a limit, a
	// port scan or a health check.
	RefusedConnections int64
	// FailedTransfers is how many of this engine's reads and writes returned an error.
	FailedTransfers int64
	// RailFailures is how often a rail that worked went down.
	RailFailures int64
	// Traffic has an entry for each kind of request that there has been a lane for.
	Traffic []Traffic
}

// Traffic counts one kind of request. A transfer is one or more requests. An
// owner does not see those that are direct.
type Traffic struct {
	Transport Transport
	// Rail is this end's RDMA port, such as mlx5_0:1, and empty for other transports.
	Rail string
	// Served is true of peers' requests, and false of this engine's own.
	Served bool
	// Op is Read or Write, as the requester sees it.
	Op Rights

	// Requests and Bytes count those that succeeded, and Errors the others.
	Requests, Bytes, Errors int64
	// Retries repeat a request whose lane broke. Fallbacks are requests that a
	// better transport should have carried, but it is broken.
	Retries, Fallbacks int64
	// Latency[i] counts the requests that succeeded within LatencyBound(i), and
	// not within the bound before it. The last also counts all slower ones.
	Latency      [LatencyBuckets]int64
	TotalLatency time.Duration
}

// LatencyBuckets is the length of Traffic.Latency.
const LatencyBuckets = 14

// LatencyBound returns the upper bound of a bucket: 1 µs, 4 µs, 16 µs and so on.
func LatencyBound(bucket int) time.Duration { return time.Microsecond << (2 * bucket) }

// Stats returns the counters as they are now.
func (e *Engine) Stats() Stats {
	s := &e.stats
	stats := Stats{
		Peers: s.peers.Load(), RefusedConnections: s.refused.Load(),
		FailedTransfers: s.failedTransfers.Load(), RailFailures: s.railFailures.Load(),
	}
	meters := s.meters.values()
	slices.SortFunc(meters, func(a, b *meter) int {
		return cmp.Or(cmp.Compare(a.transport, b.transport), cmp.Compare(a.rail, b.rail), cmp.Compare(a.side(), b.side()))
	})
	for _, m := range meters {
		stats.Traffic = append(stats.Traffic, m.read.traffic(m.meterKey, Read), m.write.traffic(m.meterKey, Write))
	}
	return stats
}

type counters struct {
	peers, refused, failedTransfers, railFailures atomic.Int64

	meters registry[meterKey, *meter]
}

type meterKey struct {
	transport Transport
	rail      string
	served    bool
}

func (k meterKey) side() int {
	if k.served {
		return 1
	}
	return 0
}

// A meter is shared by all lanes of one kind.
type meter struct {
	meterKey
	read, write tally
}

type tally struct {
	bytes, errors, retries, fallbacks, nanoseconds atomic.Int64

	latency [LatencyBuckets]atomic.Int64
}

func (c *counters) meter(key meterKey) *meter {
	c.meters.add(key, &meter{meterKey: key})
	m, _ := c.meters.get(key)
	return m
}

func (m *meter) count(op Rights, history wire.History, bytes int64, began time.Time, err error) {
	t := &m.read
	if op == Write {
		t = &m.write
	}
	if history&wire.Retry != 0 {
		t.retries.Add(1)
	}
	if history&wire.Fallback != 0 {
		t.fallbacks.Add(1)
	}
	if err != nil {
		t.errors.Add(1)
		return
	}
	took := max(time.Since(began), 1)
	t.bytes.Add(bytes)
	t.nanoseconds.Add(int64(took))
	t.latency[min((bits.Len64(uint64((took-1)/time.Microsecond))+1)/2, LatencyBuckets-1)].Add(1)
}

func (t *tally) traffic(key meterKey, op Rights) Traffic {
	traffic := Traffic{
		Transport: key.transport, Rail: key.rail, Served: key.served, Op: op,
		Bytes: t.bytes.Load(), Errors: t.errors.Load(), Retries: t.retries.Load(), Fallbacks: t.fallbacks.Load(),
		TotalLatency: time.Duration(t.nanoseconds.Load()),
	}
	for i := range t.latency {
		traffic.Latency[i] = t.latency[i].Load()
		traffic.Requests += traffic.Latency[i]
	}
	return traffic
}
