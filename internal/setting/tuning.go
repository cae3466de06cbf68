package setting

import (
	"fmt"
	"strconv"

	"github.com/headrace/headrace"
)

// Tuning returns a setting for each field of t, whose value is its default.
func Tuning(t *headrace.RDMATuning) []Setting {
	number := func(field *int, name, usage string) Setting {
		return New(field, inRange(t, field, parseInteger), name, "N", strconv.Itoa(*field), usage)
	}
	return []Setting{
		number(&t.Channels, "rdma-channels", "the most requests under way to one peer"),
		number(&t.CQDepth, "rdma-cq-depth", "the length of each send and completion queue"),
		number(&t.ServiceLevel, "rdma-service-level", "the service level"),
		number(&t.AckTimeout, "rdma-ack-timeout", "wait 4.096 µs × 2^N for an ACK, or for ever if N is 0"),
		number(&t.HopLimit, "rdma-hop-limit", "the hop limit; on RoCEv2, Linux takes the route's instead"),
		number(&t.PKeyIndex, "rdma-pkey-index", "the index of the InfiniBand partition's key"),
		number(&t.RetryCount, "rdma-retry-count", "how often an adapter sends a packet again"),
		number(&t.TrafficClass, "rdma-traffic-class", "the traffic class, or on RoCEv2 the DSCP times 4"),
		number(&t.OutstandingReads, "rdma-outstanding-reads", "a queue pair's concurrent READs; 0 takes the most that the adapters allow"),
		number(&t.GIDIndex, "rdma-gid-index", "the address of each port; -1 has it found by probe"),
		New(&t.DCKey, parseDCKey, "rdma-dc-key", "KEY", fmt.Sprintf("%#x", t.DCKey), "the access key of dynamically connected transport"),
		New(&t.PollDelay, inRange(t, &t.PollDelay, Duration), "rdma-poll-delay", "TIME", t.PollDelay.String(), "the pause between polls of a completion queue"),
		Choice(&t.PollMode, "rdma-poll-mode", "none|batch|entry|adaptive", t.PollMode.String(), "after which polls that pause comes"),
		// As a switch that is on, it would take the "false" after a space for an argument.
		New(&t.ResetOnFailure, Switch, "rdma-reset-on-failure", "true|false", strconv.FormatBool(t.ResetOnFailure), "let a rail that has failed come back"),
		New(&t.Near, parsePlace, "rdma-near", "PLACE", "", "prefer the devices nearest to a NUMA node (numa:1) or a GPU (0000:1b:00.0)"),
	}
}

// inRange has the engine check a field as soon as it is parsed, so that a failure names its option.
func inRange[T any](t *headrace.RDMATuning, field *T, parse func(string) (T, error)) func(string) (T, error) {
	return func(text string) (_ T, err error) {
		if *field, err = parse(text); err == nil {
			err = t.Validate()
		}
		return *field, err
	}
}
