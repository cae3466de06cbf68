package headrace

import (
	"time"

	"github.com/headrace/headrace/internal/transport/rdma"
	"github.com/headrace/headrace/internal/verbs"
)

// RDMATuning holds the settings of RDMA connections. Start from
// DefaultRDMATuning, since 0 is a value of its own for most. New checks each
// against its range and against the devices. docs/rdma.md explains them.
type RDMATuning struct {
	// Channels is the most requests under way to one peer. Each has a queue pair.
	Channels int
	// CQDepth is the length of each queue pair's send and completion queues.
	CQDepth int
	// DCKey is the access key of dynamically connected transport, which transfers
	// between engines do not use.
	DCKey uint64
	// ServiceLevel is 0 to 15.
	ServiceLevel int
	// AckTimeout is n in 4.096 µs × 2ⁿ, from 1 to 31, or 0 to wait for ever.
	AckTimeout int
	// HopLimit is 1 to 255. On RoCEv2 the kernel uses the IP route's instead.
	HopLimit int
	// PKeyIndex chooses the InfiniBand partition.
	PKeyIndex int
	// PollDelay is the pause between polls of a completion queue, at most 100 ms.
	PollDelay time.Duration
	// PollMode says after which polls that pause comes.
	PollMode PollMode
	// RetryCount is how often an adapter sends a packet again, from 0 to 7.
	RetryCount int
	// ResetOnFailure lets a rail that has failed come back, with new queue pairs.
	ResetOnFailure bool
	// TrafficClass is 0 to 255: the DSCP times 4, on RoCEv2.
	TrafficClass int
	// OutstandingReads bounds a queue pair's concurrent READs. 0 takes the most
	// that both adapters allow.
	OutstandingReads int

	// GIDIndex chooses each port's address, or is -1 to have it found by probe.
	GIDIndex int
	// Near is a NUMA node, as numa:1, or the PCI address of a GPU, as
	// 0000:1b:00.0. The devices nearest to it are used, and the others stand by.
	Near string
}

// DefaultRDMATuning returns the settings of a Config that has none.
func DefaultRDMATuning() RDMATuning { return RDMATuning(rdma.DefaultTuning) }

// Validate reports the first setting that is out of its range, whatever the devices.
func (t RDMATuning) Validate() error { return rdma.Tuning(t).Check() }

// An RDMAPort describes one port of an RDMA device. Its Err says why it cannot be
// used. If the device cannot be opened, only Name and Err are set.
type RDMAPort = rdma.Device

// RDMAPorts looks at the ports of this host that Config.RDMADevices allows.
func (e *Engine) RDMAPorts() []RDMAPort { return e.transports[RDMA].(*rdma.Transport).Devices() }

// A PollMode says when a transfer that waits for its adapter pauses between
// polls. As text it is none, batch, entry or adaptive.
type PollMode = verbs.PollMode

// The modes.
const (
	PollNone     = verbs.PollNone     // never
	PollBatch    = verbs.PollBatch    // after each poll that finds nothing
	PollEntry    = verbs.PollEntry    // after each poll, which takes one completion
	PollAdaptive = verbs.PollAdaptive // as PollBatch, but the pause grows from nothing
)
