// Package doctor finds out what works on this host, and towards another, by
// moving real bytes.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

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

// Host checks the key, the RDMA devices, and each transport that config allows,
// between this process and a second. It reports each finding as it is made.
func Host(ctx context.Context, config headrace.Config, report func(Check)) error {
	report(checkKey())
	if config.Encrypt != headrace.EncryptAlways && (config.Transport == headrace.Auto || config.Transport == headrace.RDMA) {
		checkDevices(config.RDMADevices, report)
	}
	return selfTest(ctx, config, report)
}

// Peer reports which paths reach an engine, whatever it serves.
func Peer(ctx context.Context, config headrace.Config, peer *headrace.Peer, report func(Check)) {
	report(Check{"connection", OK, fmt.Sprintf("%s has the same key and speaks protocol %v", peer.Addr(), peer.Version())})
	for _, path := range peer.Paths(ctx) {
		switch {
		case !allows(config, path.Transport):
		case path.Err != nil:
			report(unusable(config, path))
		case path.Encrypted:
			report(Check{path.Transport.String(), OK, "a probe crossed, encrypted"})
		default:
			report(Check{path.Transport.String(), OK, "a probe crossed, not encrypted"})
		}
	}
}

func allows(config headrace.Config, t headrace.Transport) bool {
	return config.Transport == headrace.Auto || config.Transport == t
}

// unusable describes a path that does not work. One that the hardware or the
// placement rules out is a failure only if the user asked for it.
func unusable(config headrace.Config, path headrace.Path) Check {
	check := Check{path.Transport.String(), Failed, path.Err.Error()}
	required := config.Transport == path.Transport || path.Transport == headrace.RDMA && len(config.RDMADevices) > 0
	if cause, ok := errors.AsType[*headrace.PathError](path.Err); ok {
		check.Detail = cause.Err.Error()
		if cause.Absent && !required {
			check.Status = Absent
		}
	}
	return check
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
