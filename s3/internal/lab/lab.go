// Package lab is for tests that run in scripts/rdma-lab.
package lab

import (
	"os"
	"strconv"
	"strings"
	"testing"
)

// Need skips a test that does not run in scripts/rdma-lab.
func Need(t testing.TB) {
	t.Helper()
	if os.Getenv("RDMA_LAB") != "1" {
		t.Skip("needs Soft-RoCE: run with go test -exec $PWD/scripts/rdma-lab")
	}
}

// Packet is the most bytes of payload in one of the lab's RDMA packets.
const Packet = 4096

// PacketsSent returns the counter of one of the lab's devices.
func PacketsSent(t testing.TB, device string) int64 {
	t.Helper()
	directory := "/sys/class/infiniband/" + device + "/ports/1/hw_counters/"
	// Otherwise the kernel repeats its last answer for some milliseconds.
	if err := os.WriteFile(directory+"lifespan", []byte("0"), 0); err != nil {
		t.Fatal(err)
	}
	text, err := os.ReadFile(directory + "sent_pkts")
	if err != nil {
		t.Fatal(err)
	}
	count, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		t.Fatal(err)
	}
	return count
}
