// Package doctor finds out what works on this host, and towards another, by
// moving real bytes.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/headrace/headrace"
)

// A Status is the result of a check.
type Status string

// The results. Only Failed means that something is broken.
const (
	OK      Status = "ok"
	Warning Status = "warning"
	Absent  Status = "absent"
	Failed  Status = "failed"
)

// A Check is one finding.
type Check struct {
	Name   string `json:"check"`
	Status Status `json:"status"`
	Detail string `json:"detail"` // ends with the remedy, where one is known
}

// Host checks the key, the RDMA devices, the GPUs and each transport that config allows,
// between this process and a second. It reports each finding as it is made.
func Host(ctx context.Context, config headrace.Config, report func(Check)) error {
	report(checkKey())
	config.Key = headrace.NewKey() // the self-test needs no cluster key
	engine, err := headrace.New(config)
	if err != nil {
		return err
	}
	checkDevices(config, engine, report)
	if err := engine.Close(); err != nil {
		return err
	}
	checkGPUs(report)
	return selfTest(ctx, config, report)
}

// Peer reports which paths and rails reach the engine at address, whatever it
// serves. It gives that engine as long as wait to come up.
func Peer(ctx context.Context, config headrace.Config, address string, wait time.Duration, report func(Check)) error {
	engine, err := headrace.New(config)
	if err != nil {
		return err
	}
	defer engine.Close()
	peer, err := engine.Await(ctx, address, wait)
	if err != nil {
		return err
	}
	report(Check{"connection", OK, fmt.Sprintf("%s has the same key and speaks protocol %v", peer.Addr(), peer.Version())})
	checkDevices(config, engine, report)
	paths := peer.Paths(ctx)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	for _, path := range paths {
		if !allows(config, path.Transport) {
			continue
		}
		report(checkPath(config, path))
		for _, rail := range path.Rails {
			report(checkRail(rail))
		}
	}
	return nil
}

func checkPath(config headrace.Config, path headrace.Path) Check {
	switch {
	case path.Err != nil:
		return unusable(config, path)
	case path.Encrypted:
		return Check{path.Transport.String(), OK, "a probe crossed, encrypted"}
	}
	return Check{path.Transport.String(), OK, "a probe crossed, not encrypted"}
}

// checkRail only warns, since the path's own check fails if no rail works.
func checkRail(rail headrace.Rail) Check {
	name := fmt.Sprintf("rail %s to %s", cmp.Or(rail.Local, "?"), cmp.Or(rail.Remote, "?"))
	switch {
	case rail.Err != nil:
		return Check{name, Warning, reason(rail.Err)}
	case rail.Standby:
		return Check{name, OK, "a probe crossed; it stands by while a nearer rail works"}
	}
	return Check{name, OK, "a probe crossed"}
}

func allows(config headrace.Config, t headrace.Transport) bool {
	return config.Transport == headrace.Auto || config.Transport == t
}

// unusable describes a path that does not work. One that the hardware or the
// placement rules out is a failure only if the user asked for it.
func unusable(config headrace.Config, path headrace.Path) Check {
	check := Check{path.Transport.String(), Failed, reason(path.Err)}
	required := config.Transport == path.Transport || path.Transport == headrace.RDMA && len(config.RDMADevices) > 0
	if cause, ok := errors.AsType[*headrace.PathError](path.Err); ok && cause.Absent && !required {
		check.Status = Absent
	}
	return check
}

// reason leaves out the transport, which a check's name gives.
func reason(err error) string {
	if cause, ok := errors.AsType[*headrace.PathError](err); ok {
		err = cause.Err
	}
	return err.Error()
}

func checkKey() Check {
	if _, err := headrace.LoadKey(); err != nil {
		return Check{"key", Failed, err.Error()}
	}
	if os.Getenv("HEADRACE_KEY") != "" {
		return Check{"key", OK, "from HEADRACE_KEY"}
	}
	path, err := headrace.KeyPath()
	info, statErr := os.Stat(path)
	if err := cmp.Or(err, statErr); err != nil {
		return Check{"key", Failed, err.Error()}
	}
	if mode := info.Mode().Perm(); mode&0o077 != 0 {
		return Check{"key", Warning, fmt.Sprintf("%s has mode %04o, which lets other users in; give it mode 600 with chmod", path, mode)}
	}
	return Check{"key", OK, "from " + path}
}
