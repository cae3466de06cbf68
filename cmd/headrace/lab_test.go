package main

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// labMTU is the most that one of the lab's RDMA packets carries.
const labMTU = 4096

func needLab(t *testing.T) {
	t.Helper()
	need(t, os.Getenv("RDMA_LAB") == "1", "Soft-RoCE: run it with go test -exec $PWD/scripts/rdma-lab")
}

// packets sums what the devices that match a glob have received.
func packets(t *testing.T, devices string) (total int64) {
	counters, err := filepath.Glob("/sys/class/infiniband/" + devices + "/ports/1/hw_counters/rcvd_pkts")
	if err != nil || len(counters) == 0 {
		t.Fatalf("%s has no counters (%v)", devices, err)
	}
	for _, counter := range counters {
		text, err := os.ReadFile(counter)
		check(t, err)
		count, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
		check(t, err)
		total += count
	}
	return total
}

// crosses checks that the devices received enough packets for the bytes that move reports.
func crosses(t *testing.T, devices string, move func() (bytes int64)) {
	t.Helper()
	before := packets(t, devices)
	bytes := move()
	received := packets(t, devices) - before
	t.Logf("%s received %d packets for %d bytes", devices, received, bytes)
	if received*labMTU < bytes {
		t.Errorf("that is too few, at %d bytes each", labMTU)
	}
}

func TestModelRDMA(t *testing.T) {
	needLab(t)
	m := serveModel(t, "/run/host")
	m.server.version()
	m.shell = m.with("HEADRACE_RDMA_DEVICES=rxe1")
	crosses(t, "rxe1", func() int64 {
		m.arrives(t, "rdma", false, "--transport=rdma")
		return m.bytes
	})
	m.server.signal(os.Interrupt).exits(0)
}

func TestRDMADevicesInLab(t *testing.T) {
	needLab(t)
	sh, server := servedTree(t, "--rdma-devices=rxe2")
	unused := packets(t, "rxe[01]")
	crosses(t, "rxe3", func() int64 {
		sh.pulls(record{"transport": "rdma"}, server.address(), "--transport=rdma", "--rdma-devices=rxe3")
		return treeBytes
	})
	if packets(t, "rxe[01]") != unused {
		t.Error("devices that were not named have been used")
	}
	sh.fails(exitFailure, `rdma is unavailable: .*mlx5_0`, "pull", server.address(), "dest", "--transport=rdma", "--rdma-devices=mlx5_0")
	sh.succeeds("doctor", server.address(), "--json", "--rdma-devices=rxe3").finds(map[string]string{"rdma": `ok: a probe crossed, not encrypted`})
}

func TestBenchRDMAInLab(t *testing.T) {
	needLab(t)
	for _, op := range []string{"read", "write"} {
		crosses(t, "rxe*", func() int64 {
			want := record{"transport": "rdma", "op": op, "direct": true, "encrypted": false}
			bytes, _ := newShell(t).benches(want, "--transport=rdma", "--op", op, "--block=64KiB", "--batch=16", "--duration=200ms")["bytes"].(float64)
			return int64(bytes)
		})
	}
}

func TestDoctorRDMAInLab(t *testing.T) {
	needLab(t)
	sh := newShell(t).with("HEADRACE_JSON=true")
	const active = `ok: port 1 is active: Ethernet, MTU 4096, GID 10\.77\.`
	sh.succeeds("doctor").finds(map[string]string{
		"device rxe0": active, "device rxe3": active, "memlock": `ok: no limit`, "rdma, direct": rightBytes, "rdma, owner-driven": rightBytes,
	})

	ip := sh
	ip.binary = "/bin/ip"
	ip.succeeds("link", "set", "veth3", "down")
	defer ip.succeeds("link", "set", "veth3", "up")
	sh.start("doctor", "--transport=rdma", "--rdma-devices=rxe3").exits(exitFailure).finds(map[string]string{
		"device rxe0": notChecked, "device rxe3": `warning: port 1 is down; check its cable`, "rdma": `failed: .*is down`,
	})
}
