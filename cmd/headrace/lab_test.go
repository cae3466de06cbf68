package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/headrace/headrace/internal/testhost"
)

// labMTU is the most that one of the lab's RDMA packets carries.
const labMTU = 4096

func needLab(t *testing.T) {
	t.Helper()
	testhost.Need(t, os.Getenv("RDMA_LAB") == "1", "Soft-RoCE: run it with go test -exec $PWD/scripts/rdma-lab")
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

func (s shell) runs(program string, args ...string) {
	s.t.Helper()
	s.binary, s.through = program, nil
	s.succeeds(args...)
}

// cut takes down a device's link, and so its rail, until the test ends.
func (s shell) cut(device int) {
	s.t.Helper()
	set := func(state, portState string) {
		check(s.t, exec.Command("ip", "link", "set", fmt.Sprint("veth", device), state).Run())
		for _, end := range []int{device, device ^ 1} {
			until(s.t, "the port to go "+state, func() bool {
				now, err := os.ReadFile(fmt.Sprintf("/sys/class/infiniband/rxe%d/ports/1/state", end))
				check(s.t, err)
				return strings.Contains(string(now), portState)
			})
		}
	}
	set("down", "DOWN")
	s.t.Cleanup(func() { set("up", "ACTIVE") })
}

// The two ends of both rails.
const sourceDevices, pullerDevices = "--rdma-devices=rxe0,rxe2", "--rdma-devices=rxe1,rxe3"

func TestUnprivilegedRDMAPullOutlivesARailInLab(t *testing.T) {
	needLab(t)
	// The share is far more than probes, and little enough for a rail that load makes look slow.
	const size, share = 384 << 20, 4 << 20
	sh := newShell(t)
	sh.write("weights.bin", size)
	sh.through = []string{"prlimit", "--memlock=8388608"}
	source, _ := sh.as(1001)
	puller, volume := sh.as(1002)
	server := source.serve("weights.bin", sourceDevices, withMetrics)

	start1, start3 := packets(t, "rxe1"), packets(t, "rxe3")
	received := func() (rxe1, rxe3 int64) { // at most
		return (packets(t, "rxe1") - start1) * labMTU, (packets(t, "rxe3") - start3) * labMTU
	}
	pull := puller.start("pull", server.address(), volume+"/", "--json", "--transport=rdma", pullerDevices)
	until(t, "work on both rails", func() bool {
		rxe1, rxe3 := received()
		return min(rxe1, rxe3) > share && rxe1+rxe3 > size/8 || pull.hasEnded()
	})
	sh.cut(3)
	before1, before3 := received()
	pull.exits(0).reports(record{"transport": "rdma", "fetched_bytes": size})
	after1, _ := received()
	t.Logf("rxe1 and rxe3 received %d and %d MiB before the cut, and rxe1 %d MiB after it\n%s%s",
		before1>>20, before3>>20, (after1-before1)>>20, pull.stdout, pull.stderr)
	if min(before1, before3) <= share || before1+before3 >= size || after1+before3 < size {
		t.Error("the pull did not use both rails, and then the one that was left")
	}
	match(t, pull.stderr, `level=WARN msg="a rail is down" .* local=rxe3:1 remote=rxe2:1 `)
	sh.runs("cmp", "weights.bin", volume+"/weights.bin")
	for _, rail := range []string{"rxe0:1", "rxe2:1"} {
		server.awaitMetric(`served_bytes_total{rail="`+rail+`",transport="rdma"}`, 1, 2*size)
	}
	t.Logf("the server counted %d errors and %d retries", server.metric("request_errors_total"), server.metric("request_retries_total"))
	server.signal(syscall.SIGTERM).exits(0)
}

func TestDoctorOfRDMARailsInLab(t *testing.T) {
	needLab(t)
	sh, server := servedTree(t, sourceDevices)
	doctor := []string{"doctor", server.address(), "--json", pullerDevices}
	const crossed = `ok: a probe crossed`
	sh.succeeds(doctor...).finds(map[string]string{"rdma": crossed, "rail rxe1:1 to rxe0:1": crossed, "rail rxe3:1 to rxe2:1": crossed})
	sh.cut(3)
	sh.succeeds(doctor...).finds(map[string]string{
		"rdma": crossed, "rail rxe1:1 to rxe0:1": crossed, "rail rxe3:1 to ?": `warning: rxe3:1 is down here`,
		"device rxe3": `warning: port 1 is down; check its cable`,
	})
}

func TestRDMATuningReachesTheQueuePairsInLab(t *testing.T) {
	needLab(t)
	sh := newShell(t).with("HEADRACE_TRANSPORT=rdma", "HEADRACE_RDMA_DEVICES=rxe0", "HEADRACE_LOG_LEVEL=debug", "HEADRACE_LOG_FORMAT=json",
		"HEADRACE_BLOCK=8", "HEADRACE_DURATION=0", "HEADRACE_RDMA_RETRY_COUNT=5")
	// Soft-RoCE rounds the reads and the depth, has no service level, and gets its hop limit from the route.
	tuning := strings.Fields(`--rdma-traffic-class=0x68 --rdma-ack-timeout=18 --rdma-outstanding-reads=4
		--rdma-cq-depth=31 --rdma-gid-index=0 --rdma-near=numa:0`)
	const queried = `.*TrafficClass:104 .*AckTimeout:18 RetryCount:5.* GIDIndex:0 ReadsIssued:4 .*Depth:31\b.*`
	for _, command := range []string{"bench", "doctor"} {
		p := sh.succeeds(append([]string{command}, tuning...)...)
		for _, process := range []string{"<nil>", "second"} {
			p.logged(map[string]string{"msg": "opened a lane", "transport": "rdma", "process": process, "settings": queried})
		}
	}
	sh.with("HEADRACE_LOG_FORMAT=").fails(exitFailure, `rxe0: .* has no GID with index 200`, "bench", "--rdma-gid-index=200")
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

	sh.cut(3)
	sh.start("doctor", "--transport=rdma", "--rdma-devices=rxe3").exits(exitFailure).finds(map[string]string{
		"device rxe0": notChecked, "device rxe3": `warning: port 1 is down; check its cable`, "rdma": `failed: .*is down`,
	})
}
