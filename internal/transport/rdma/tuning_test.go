package rdma

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

func changed(change func(*Tuning)) Tuning {
	tuning := DefaultTuning
	change(&tuning)
	return tuning
}

func wantRefused(t *testing.T, cases map[string]func(*Tuning)) {
	for want, change := range cases {
		_, err := New(Config{Tuning: changed(change), Timeout: time.Minute})
		wantText(t, err, want)
	}
}

func TestTuningOutOfRange(t *testing.T) {
	wantRefused(t, map[string]func(*Tuning){
		"channels must be from 1":              func(t *Tuning) { t.Channels = 0 },
		"CQ depth must be from 1":              func(t *Tuning) { t.CQDepth = -1 },
		"service level must be from 0 to 15":   func(t *Tuning) { t.ServiceLevel = 16 },
		"ACK timeout must be from 0 to 31":     func(t *Tuning) { t.AckTimeout = 32 },
		"hop limit must be from 1 to 255":      func(t *Tuning) { t.HopLimit = 0 },
		"P_Key index must be from 0":           func(t *Tuning) { t.PKeyIndex = -1 },
		"poll delay must be from 0s to 100ms":  func(t *Tuning) { t.PollDelay = time.Second },
		"poll mode":                            func(t *Tuning) { t.PollMode = 4 },
		"retry count must be from 0 to 7":      func(t *Tuning) { t.RetryCount = 8 },
		"traffic class must be from 0 to 255":  func(t *Tuning) { t.TrafficClass = 256 },
		"outstanding reads must be from 0 to ": func(t *Tuning) { t.OutstandingReads = 256 },
		"GID index must be from -1":            func(t *Tuning) { t.GIDIndex = -2 },
	})
}

func TestTuningPastTheDevicesLimits(t *testing.T) {
	needLab(t)
	wantRefused(t, map[string]func(*Tuning){
		"channels must be from 1 to 1048560":      func(t *Tuning) { t.Channels = 1 << 21 },
		"CQ depth must be from 1 to 32767":        func(t *Tuning) { t.CQDepth = 32768 },
		"P_Key index must be from 0 to 0":         func(t *Tuning) { t.PKeyIndex = 1 },
		"outstanding reads must be from 0 to 128": func(t *Tuning) { t.OutstandingReads = 129 },
		"no GID with index 7":                     func(t *Tuning) { t.GIDIndex = 7 },
	})
}

func TestTheDeviceReportsTheTuning(t *testing.T) {
	needLab(t)
	for _, c := range []struct {
		tuning Tuning
		want   verbs.State
	}{
		{DefaultTuning, verbs.State{
			Tuning: verbs.Tuning{TrafficClass: 96, HopLimit: 64, AckTimeout: 16, RetryCount: 7}, GIDIndex: 1, ReadsIssued: 128, MTU: 4096, Depth: 640,
		}},
		{changed(func(t *Tuning) {
			t.TrafficClass, t.AckTimeout, t.RetryCount = 104, 18, 3
			t.GIDIndex, t.OutstandingReads, t.CQDepth = 0, 4, 1
		}), verbs.State{
			Tuning: verbs.Tuning{TrafficClass: 104, HopLimit: 64, AckTimeout: 18, RetryCount: 3}, ReadsIssued: 4, MTU: 4096, Depth: 1,
		}},
	} {
		l := open(t, tuned(t, c.tuning, "rxe0"), on(t, "rxe1"))
		got, err := l.requester.qp.Query()
		must(t, err)
		if got.Depth >= c.want.Depth && got.Depth <= 2*c.want.Depth { // devices round it up
			got.Depth = c.want.Depth
		}
		if got != c.want {
			t.Errorf("got %+v, want %+v", got, c.want)
		}
		source, target := noise(t, 3<<20), zeros(t, 3<<20)
		must(t, l.copyAll(transport.Write, source, l.offer(t, target, transport.Write)))
		same(t, target.Bytes(), source.Bytes())
	}
}

func TestSettingsThatRoCEIgnoresAreNamedAndTheRemedyWorks(t *testing.T) {
	needLab(t)
	warnings := func() string {
		var log strings.Builder
		requester := tuned(t, changed(func(t *Tuning) { t.ServiceLevel, t.HopLimit = 5, 9 }), "rxe0")
		requester.settings.logger = slog.New(slog.NewTextHandler(&log, nil))
		open(t, requester, on(t, "rxe1"))
		return log.String()
	}
	wantText(t, errors.New(warnings()), "hop limit has no effect", "asked=9 used=64", "service level has no effect")
	run(t, "ip", "route", "add", "10.77.0.2", "dev", "veth0", "hoplimit", "9")
	defer run(t, "ip", "route", "del", "10.77.0.2", "dev", "veth0")
	if log := warnings(); strings.Contains(log, "hop limit") {
		t.Errorf("with the limit on the route: %s", log)
	}
}

// Soft-RoCE has one P_Key, so only its refusal of another shows that the index reaches it.
func TestThePKeyIndexReachesTheDevice(t *testing.T) {
	requester := on(t, "rxe0")
	mine, local, _ := requester.inventory()
	self, _ := choice{}.in(mine.Ports)
	for index, accepted := range []bool{true, false} {
		qp, err := local[0].device.NewQP(1)
		must(t, err)
		err = qp.Connect(qp.Endpoint(), route(self, self), changed(func(t *Tuning) { t.PKeyIndex = index }).connection())
		state, _ := qp.Query()
		if (err == nil) != accepted && int(state.PKeyIndex) != index {
			t.Errorf("index %d gave %v and %+v", index, err, state)
		}
		must(t, qp.Close())
	}
}

func TestPollDelayAndMode(t *testing.T) {
	needLab(t)
	// The quickest of a few, since a busy machine can only make one slower.
	quickest := func(mode verbs.PollMode) time.Duration {
		l := open(t, tuned(t, changed(func(t *Tuning) { t.PollMode, t.PollDelay = mode, maxPollDelay }), "rxe0"), on(t, "rxe1"))
		h, local, least := l.offer(t, noise(t, 8), transport.Read), zeros(t, 8), time.Hour
		for i := 0; i < 3 || mode == verbs.PollNone && least >= maxPollDelay && i < 100; i++ {
			began := time.Now()
			must(t, l.copyAll(transport.Read, local, h))
			least = min(least, time.Since(began))
		}
		return least
	}
	if entry, none := quickest(verbs.PollEntry), quickest(verbs.PollNone); entry < maxPollDelay || none >= maxPollDelay {
		t.Errorf("a read took %v with a pause after each poll, and %v with none", entry, none)
	}
}
