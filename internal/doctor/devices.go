package doctor

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/verbs"
)

// checkDevices describes the ports that config allows. Whether RDMA as a whole is
// absent or broken is for a probe to say.
func checkDevices(config headrace.Config, engine *headrace.Engine, report func(Check)) {
	if config.Encrypt == headrace.EncryptAlways || !allows(config, headrace.RDMA) {
		return
	}
	ports := engine.RDMAPorts()
	for _, port := range ports {
		report(checkPort(port))
	}
	if slices.ContainsFunc(ports, func(p headrace.RDMAPort) bool { return !errors.Is(p.Err, verbs.ErrNoRC) }) {
		report(checkMemlock(verbs.LockLimit()))
	}
}

func checkPort(p headrace.RDMAPort) Check {
	name := "device " + p.Name
	switch {
	case errors.Is(p.Err, verbs.ErrNoRC): // there is nothing to mend
		return Check{name, Absent, p.Err.Error()}
	case p.Err != nil:
		return Check{name, Warning, p.Err.Error()}
	}
	detail := fmt.Sprintf("port %d is %s: %s, MTU %d, GID %s", p.Port, p.State, p.LinkLayer, p.MTU, p.GID)
	if p.Standby {
		detail += "; it stands by, since others are nearer"
	}
	return Check{name, OK, detail}
}

func checkMemlock(limit int64) Check {
	if limit == verbs.NoLimit {
		return Check{"memlock", OK, "no limit"}
	}
	return Check{"memlock", Warning, fmt.Sprintf("%s, and RDMA copies any memory past that; lift the limit with "+
		"`ulimit -l unlimited`, LimitMEMLOCK=infinity or the IPC_LOCK capability", humanize.IBytes(uint64(limit)))}
}

func checkGPUs(report func(Check)) {
	gpus, err := headrace.GPUs()
	if errors.Is(err, headrace.ErrNoGPU) {
		report(Check{"gpu", Absent, err.Error()})
	} else if err != nil {
		report(Check{"gpu", Failed, err.Error()})
	}
	for _, gpu := range gpus {
		report(Check{fmt.Sprint("gpu ", gpu.Ordinal), OK, gpu.Name + " at " + gpu.PCIAddress})
	}
}
