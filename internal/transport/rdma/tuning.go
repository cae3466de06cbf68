package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/headrace/headrace/internal/verbs"
)

// Tuning is headrace.RDMATuning, which explains its fields.
type Tuning struct {
	Channels         int
	CQDepth          int
	DCKey            uint64
	ServiceLevel     int
	AckTimeout       int
	HopLimit         int
	PKeyIndex        int
	PollDelay        time.Duration
	PollMode         verbs.PollMode
	RetryCount       int
	ResetOnFailure   bool
	TrafficClass     int
	OutstandingReads int
	GIDIndex         int
	Near             string
}

// DefaultTuning has the values that operators of NVIDIA's cuObjServer know, but
// for a hop limit that crosses a routed fabric.
var DefaultTuning = Tuning{
	Channels: 128, CQDepth: 640, DCKey: 0xffeeddcc, AckTimeout: 16, HopLimit: 64, PollDelay: 5 * time.Microsecond,
	PollMode: verbs.PollBatch, RetryCount: 7, ResetOnFailure: true, TrafficClass: 96, GIDIndex: -1,
}

const maxPollDelay = 100 * time.Millisecond

// errTuning marks a setting that a device or port cannot take.
var errTuning = errors.New("the RDMA tuning does not fit")

func inRange[T int | time.Duration](name string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("%s must be from %v to %v, not %v", name, least, most, value)
	}
	return nil
}

// Check returns the first setting that no device could take.
func (t Tuning) Check() error {
	err := cmp.Or(
		inRange("the number of channels", t.Channels, 1, 1<<24), // a queue pair's number has 24 bits
		inRange("the CQ depth", t.CQDepth, 1, math.MaxInt32),
		inRange("the service level", t.ServiceLevel, 0, 15),
		inRange("the ACK timeout", t.AckTimeout, 0, 31),
		inRange("the hop limit", t.HopLimit, 1, 255),
		inRange("the P_Key index", t.PKeyIndex, 0, math.MaxUint16),
		inRange("the poll delay", t.PollDelay, 0, maxPollDelay),
		inRange("the poll mode", int(t.PollMode), 0, int(verbs.PollAdaptive)),
		inRange("the retry count", t.RetryCount, 0, 7),
		inRange("the traffic class", t.TrafficClass, 0, 255),
		inRange("the number of outstanding reads", t.OutstandingReads, 0, 255),
		inRange("the GID index", t.GIDIndex, -1, 255),
	)
	if err != nil {
		return fmt.Errorf("RDMA tuning: %w", err)
	}
	return nil
}

// fits checks the settings against a port. A default is never at fault: the
// device's own limit stands in for it.
func (t Tuning) fits(d *verbs.Device, p verbs.Port) error {
	err := cmp.Or(
		inRange("the number of channels", t.Channels, 1, max(d.MaxQueuePairs, DefaultTuning.Channels)),
		inRange("the CQ depth", t.CQDepth, 1, max(d.MaxDepth, DefaultTuning.CQDepth)),
		inRange("the P_Key index", t.PKeyIndex, 0, max(p.PKeys-1, 0)),
		inRange("the number of outstanding reads", t.OutstandingReads, 0, int(d.ReadsIssued)),
	)
	if err != nil {
		return fmt.Errorf("%w port %d, where %w", errTuning, p.Number, err)
	}
	return nil
}

func (t Tuning) connection() verbs.Tuning {
	return verbs.Tuning{
		ServiceLevel: uint8(t.ServiceLevel), TrafficClass: uint8(t.TrafficClass), HopLimit: uint8(t.HopLimit),
		PKeyIndex: uint16(t.PKeyIndex), AckTimeout: uint8(t.AckTimeout), RetryCount: uint8(t.RetryCount),
	}
}

// warnIfIgnored looks at the first connection for the two settings that RoCE can
// drop without an error.
func (s *settings) warnIfIgnored(qp *verbs.QP) {
	s.checked.Do(func() {
		state, err := qp.Query()
		if err != nil {
			return
		}
		if s.HopLimit != DefaultTuning.HopLimit && s.HopLimit != int(state.HopLimit) {
			s.logger.Warn("the RDMA hop limit has no effect; on RoCEv2 the kernel takes the route's, so set hoplimit with `ip route`",
				"asked", s.HopLimit, "used", state.HopLimit)
		}
		if s.ServiceLevel != DefaultTuning.ServiceLevel && s.ServiceLevel != int(state.ServiceLevel) {
			s.logger.Warn("the RDMA service level has no effect on this device; on RoCE set the traffic class", "asked", s.ServiceLevel, "used", state.ServiceLevel)
		}
	})
}
