package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/topology"
)

// tuningOptions adds an option for each field of t, whose value is its default.
func tuningOptions(cmd *cobra.Command, t *headrace.RDMATuning) {
	number := func(field *int, name, usage string) {
		option(cmd, field, inRange(t, field, parseInteger), name, "N", strconv.Itoa(*field), usage)
	}
	number(&t.Channels, "rdma-channels", "the most requests under way to one peer")
	number(&t.CQDepth, "rdma-cq-depth", "the length of each send and completion queue")
	number(&t.ServiceLevel, "rdma-service-level", "the service level")
	number(&t.AckTimeout, "rdma-ack-timeout", "wait 4.096 µs × 2^N for an ACK, or for ever if N is 0")
	number(&t.HopLimit, "rdma-hop-limit", "the hop limit; on RoCEv2, Linux takes the route's instead")
	number(&t.PKeyIndex, "rdma-pkey-index", "the index of the InfiniBand partition's key")
	number(&t.RetryCount, "rdma-retry-count", "how often an adapter sends a packet again")
	number(&t.TrafficClass, "rdma-traffic-class", "the traffic class, or on RoCEv2 the DSCP times 4")
	number(&t.OutstandingReads, "rdma-outstanding-reads", "a queue pair's concurrent READs; 0 takes the most that the adapters allow")
	number(&t.GIDIndex, "rdma-gid-index", "the address of each port; -1 has it found by probe")
	option(cmd, &t.DCKey, parseDCKey, "rdma-dc-key", "KEY", fmt.Sprintf("%#x", t.DCKey), "the access key of dynamically connected transport")
	option(cmd, &t.PollDelay, inRange(t, &t.PollDelay, parseDuration), "rdma-poll-delay", "TIME", t.PollDelay.String(), "the pause between polls of a completion queue")
	choice(cmd, &t.PollMode, "rdma-poll-mode", "none|batch|entry|adaptive", t.PollMode.String(), "after which polls that pause comes")
	// As a switch that is on, it would take the "false" after a space for an argument.
	option(cmd, &t.ResetOnFailure, parseSwitch, "rdma-reset-on-failure", "true|false", strconv.FormatBool(t.ResetOnFailure), "let a rail that has failed come back")
	option(cmd, &t.Near, parsePlace, "rdma-near", "PLACE", "", "prefer the devices nearest to a NUMA node (numa:1) or a GPU (0000:1b:00.0)")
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

// digitsAndBase knows 0x, but does not take a leading 0 for octal as strconv would.
func digitsAndBase(text string) (string, int) {
	if digits, ok := strings.CutPrefix(strings.ToLower(text), "0x"); ok {
		return digits, 16
	}
	return text, 10
}

func parseInteger(text string) (int, error) {
	digits, base := digitsAndBase(text)
	number, err := strconv.ParseInt(digits, base, 0)
	if err != nil {
		return 0, errors.New("use a whole number, such as 96 or 0x60")
	}
	return int(number), nil
}

func parseDCKey(text string) (uint64, error) {
	digits, base := digitsAndBase(text)
	key, err := strconv.ParseUint(digits, base, 64)
	if err != nil {
		return 0, errors.New("use a number of up to 64 bits, such as 0xffeeddcc")
	}
	return key, nil
}

func parsePlace(text string) (string, error) {
	_, err := topology.Host{FS: os.DirFS("/sys")}.Find(text)
	return text, err
}
