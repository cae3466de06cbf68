package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
)

// A sample is one scrape's metrics. They are read from counters that are kept
// anyway, so transfers cost the same whether or not anyone scrapes.
type sample chan<- prometheus.Metric

func describe(name, help string, labels prometheus.Labels) *prometheus.Desc {
	return prometheus.NewDesc("headrace_"+name, help, nil, labels)
}

func (s sample) gauge(name, help string, value int64) {
	s <- prometheus.MustNewConstMetric(describe(name, help, nil), prometheus.GaugeValue, float64(value))
}

func (s sample) counter(name, help string, value int64, labels prometheus.Labels) {
	s <- prometheus.MustNewConstMetric(describe(name+"_total", help, labels), prometheus.CounterValue, float64(value))
}

// Server is a Subject that is ready once its tree has been hashed.
type Server struct{ *dispatch.Server }

// Pull is a Subject that is ready once its destination is whole.
type Pull struct{ *dispatch.Progress }

func (server Server) isReady() bool { return server.IsReady() }
func (pull Pull) isReady() bool     { return pull.Snapshot().Phase == dispatch.PhaseDone }

func (pull Pull) addTo(s sample) {
	now := pull.Snapshot()
	s.gauge("pull_bytes", "Bytes in the tree, once it is listed.", now.TotalBytes)
	s.gauge("pull_done_bytes", "Bytes that are verified, whether they were fetched or found.", now.DoneBytes)
	s.counter("pull_fetched_bytes", "Bytes that came from sources and relays.", now.FetchedBytes, nil)
}

func (server Server) addTo(s sample) {
	tree := server.Progress()
	s.gauge("tree_files", "Files in the tree when it was first listed.", tree.Files)
	s.gauge("tree_bytes", "Bytes in the tree when it was first listed.", tree.Bytes)
	s.gauge("tree_hashed_bytes", "How many of the tree's bytes have been hashed.", tree.HashedBytes)

	pulls := server.Stats()
	const ended = "Pulls that have ended."
	s.gauge("pulls_active", "Pulls under way.", pulls.ActivePulls)
	s.gauge("ring_members", "Pullers that are relaying to each other.", pulls.RingMembers)
	s.counter("pulls", ended, pulls.FinishedPulls, prometheus.Labels{"result": "finished"})
	s.counter("pulls", ended, pulls.FailedPulls, prometheus.Labels{"result": "failed"})
}

func (s sample) addEngine(stats headrace.Stats) {
	s.gauge("peers", "Peers that are connected.", stats.Peers)
	s.counter("refused_connections", "Connections that never proved the key or a ticket.", stats.RefusedConnections, nil)
	s.counter("rail_failures", "Times that a rail that worked went down.", stats.RailFailures, nil)
	for _, t := range stats.Traffic {
		if t.Served && t.Op == headrace.Read { // all that a server or a relay does for others
			s.addTraffic(t)
		}
	}
}

func (s sample) addTraffic(t headrace.Traffic) {
	path := prometheus.Labels{"transport": t.Transport.String(), "rail": t.Rail}
	s.counter("served_bytes", "Bytes that pullers have read.", t.Bytes, path)
	s.counter("request_errors", "Requests that failed.", t.Errors, path)
	s.counter("request_retries", "Requests that repeat one whose lane broke.", t.Retries, path)
	s.counter("request_fallbacks", "Requests that came this way because a better transport is broken.", t.Fallbacks, path)

	buckets, sum := map[float64]uint64{}, uint64(0)
	for i, count := range t.Latency[:headrace.LatencyBuckets-1] { // the last has no bound
		sum += uint64(count)
		buckets[headrace.LatencyBound(i).Seconds()] = sum
	}
	s <- prometheus.MustNewConstHistogram(describe("request_duration_seconds", "Time to serve a request that succeeded.", path),
		uint64(t.Requests), t.TotalLatency.Seconds(), buckets)
}

type collector struct {
	engine  *headrace.Engine
	subject Subject
}

// Describe names nothing in advance, since rails appear as they are used.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	var ready int64
	if c.subject.isReady() {
		ready = 1
	}
	sample(metrics).gauge("ready", "1 once a server's tree has been hashed, or a pull's destination is whole.", ready)
	if c.subject.addTo(metrics); c.engine != nil {
		sample(metrics).addEngine(c.engine.Stats())
	}
}
