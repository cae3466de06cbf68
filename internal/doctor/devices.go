package doctor

import (
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/headrace/headrace/internal/transport/rdma"
	"github.com/headrace/headrace/internal/verbs"
)

// checkDevices describes the ports, or those of the named devices. Whether RDMA
// as a whole is absent or broken is for the self-test to say.
func checkDevices(names []string, report func(Check)) {
	fabric, _ := rdma.New(rdma.Config{Tuning: rdma.DefaultTuning}) // the defaults are never refused
	defer fabric.Close()
	ports := fabric.Devices()
	if len(ports) == 0 {
		return
	}
	for _, p := range ports {
		switch name := "device " + p.Name; {
		case len(names) > 0 && !slices.Contains(names, p.Name):
		case p.Err != nil:
			report(Check{name, Warning, p.Err.Error()})
		default:
			report(Check{name, OK, fmt.Sprintf("port %d is %s: %s, MTU %d, GID %s", p.Port, p.State, p.LinkLayer, p.MTU, p.GID)})
		}
	}
	report(checkMemlock(verbs.LockLimit()))
}

func checkMemlock(limit int64) Check {
	if limit == verbs.NoLimit {
		return Check{"memlock", OK, "no limit"}
	}
	return Check{"memlock", Warning, fmt.Sprintf("%s, and RDMA copies any memory past that; lift the limit with "+
		"`ulimit -l unlimited`, LimitMEMLOCK=infinity or the IPC_LOCK capability", humanize.IBytes(uint64(limit)))}
}
