package main

import (
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"

	"github.com/headrace/headrace"
)

var connectingCommands = []string{"serve", "pull", "bench", "doctor"}

func TestEachTuningOptionSetsItsField(t *testing.T) {
	settings := map[string]string{
		"channels": "2", "cq-depth": "3", "dc-key": "0xFFFFFFFF00000004", "service-level": "5", "ack-timeout": "010", "hop-limit": "7",
		"pkey-index": "8", "poll-delay": "9us", "poll-mode": "Adaptive", "retry-count": "0", "reset-on-failure": "false",
		"traffic-class": "0x68", "outstanding-reads": "11", "gid-index": "12",
	}
	want := headrace.RDMATuning{
		Channels: 2, CQDepth: 3, DCKey: 0xffffffff00000004, ServiceLevel: 5, AckTimeout: 10, HopLimit: 7,
		PKeyIndex: 8, PollDelay: 9 * time.Microsecond, PollMode: headrace.PollAdaptive, RetryCount: 0, ResetOnFailure: false,
		TrafficClass: 104, OutstandingReads: 11, GIDIndex: 12,
	}
	// Near must exist on the host, so the lab tests it.
	if fields := reflect.TypeOf(want).NumField(); fields != len(settings)+1 {
		t.Fatalf("RDMATuning has %d fields, and each needs an option", fields)
	}
	parse := func(args ...string) headrace.RDMATuning {
		var config headrace.Config
		cmd := new(cobra.Command)
		engineOptions(cmd, &config)
		check(t, cmd.ParseFlags(args))
		check(t, readEnvironment(cmd.Flags()))
		return *config.RDMA
	}
	if got := parse(); got != headrace.DefaultRDMATuning() {
		t.Errorf("the defaults are %+v", got)
	}
	var args []string
	for name, value := range settings {
		args = append(args, "--rdma-"+name, value)
	}
	if got := parse(args...); got != want {
		t.Errorf("the options give %+v", got)
	}
	for name, value := range settings {
		t.Setenv(variableOf("rdma-"+name), value)
	}
	if got := parse(); got != want {
		t.Errorf("the variables give %+v", got)
	}
}

func TestWrongTuningNamesItsOption(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	for setting, pattern := range map[string]string{
		"channels=0": `from 1 to`, "cq-depth=0": `from 1 to`, "dc-key=ffeeddcc": `such as 0xffeeddcc`, "service-level=16": `from 0 to 15`,
		"ack-timeout=268ms": `whole number`, "hop-limit=256": `from 1 to 255`, "pkey-index=-1": `from 0 to`, "poll-delay=5000": `to 100ms`,
		"poll-mode=busy": `none, batch, entry, adaptive`, "retry-count=8": `from 0 to 7`, "reset-on-failure=maybe": `true or false`,
		"traffic-class=256": `from 0 to 255`, "outstanding-reads=256": `from 0 to 255`, "gid-index=-2": `from -1 to 255`,
		"near=gpu0": `neither a NUMA node`, "near=numa:9999": `no NUMA node 9999`,
	} {
		name, _, _ := strings.Cut(setting, "=")
		sh.fails(exitUsage, `"--rdma-`+name+`".*`+pattern, "pull", "./a", "b", "--rdma-"+setting)
	}
	sh.with("HEADRACE_RDMA_HOP_LIMIT=0").fails(exitUsage, `"0" in HEADRACE_RDMA_HOP_LIMIT: .*from 1 to 255`, "serve", "./a")
}

func TestHelpListsTuningApart(t *testing.T) {
	t.Parallel()
	for _, command := range connectingCommands {
		common, tuning, _ := strings.Cut(newShell(t).succeeds(command, "--help").stdout.String(), "\nRDMA tuning")
		if strings.Count(common, "  --rdma-") != 1 || !strings.Contains(common, "  --timeout") ||
			strings.Count(tuning, "  --") != reflect.TypeFor[headrace.RDMATuning]().NumField() {
			t.Errorf("the help of %s is\n%s\nand then\n%s", command, common, tuning)
		}
	}
}
