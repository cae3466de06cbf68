package group

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	addressVariable = "HEADRACE_GROUP_ADDRESS"
	jobVariable     = "HEADRACE_GROUP_JOB"
)

// FromEnv returns the place that a launcher has given this process: torchrun, Open MPI,
// MPICH, Slurm or a Kubernetes indexed Job, the first that it finds. Rank 0's host is the
// launcher's, unless MASTER_ADDR names one. HEADRACE_GROUP_ADDRESS and HEADRACE_GROUP_JOB
// replace Address and Job. Unless the former names a port, Address has none.
func FromEnv() (Place, error) {
	return environment{
		get:      func(name string) string { return strings.TrimSpace(os.Getenv(name)) },
		hostname: os.Hostname,
		hosts:    "/etc/hosts",
	}.place()
}

type environment struct {
	get      func(name string) string
	hostname func() (string, error)
	hosts    string
}

// A launch is what a launcher says: the names of two variables, and two values that
// are empty if it does not.
type launch struct {
	rank, size string
	host, job  string
}

func (env environment) launch() (l launch, found bool) {
	get := env.get
	// An MPI launcher names no host, but its ranks may all be here, or fill an allocation of Slurm.
	mpi := func(rank, size, localSize, job string) launch {
		if get(localSize) == get(size) {
			return launch{rank, size, "127.0.0.1", job}
		}
		return launch{rank, size, firstHost(get("SLURM_JOB_NODELIST")), job}
	}
	switch {
	case get("RANK") != "":
		return launch{"RANK", "WORLD_SIZE", "", env.name("torch", "TORCHELASTIC_RUN_ID", "MASTER_PORT")}, true
	case get("OMPI_COMM_WORLD_RANK") != "":
		job := env.name("ompi", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
		return mpi("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", job), true
	case get("PMI_RANK") != "" && (get("MPI_LOCALNRANKS") != "" || get("SLURM_STEP_ID") == ""):
		// Hydra has no name for a job, but one proxy on each host, which all report to one address.
		job, proxy := env.name("mpich", "SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "MASTER_PORT"), proxyOf(get("PMI_FD"))
		if get("MPI_LOCALNRANKS") == get("PMI_SIZE") {
			job = fmt.Sprint("mpich/", proxy)
		} else if address := optionOf(proxy, "--control-port"); address != "" {
			job = "mpich/" + address
		}
		return mpi("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", job), true
	case get("SLURM_STEP_ID") != "": // a batch script has SLURM_PROCID too, but is no rank
		host := firstHost(get("SLURM_STEP_NODELIST"))
		// The list is sorted, even where the tasks are placed in another order.
		if host != get("SLURM_STEP_NODELIST") && (get("SLURM_DISTRIBUTION") == "arbitrary" || get("SLURM_HET_SIZE") != "") {
			host = ""
		}
		return launch{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", host, env.name("slurm", "SLURM_JOB_ID", "SLURM_STEP_ID")}, true
	case get("JOB_COMPLETION_INDEX") != "":
		job, host := env.firstPod()
		return launch{"JOB_COMPLETION_INDEX", "WORLD_SIZE", host, "kubernetes/" + job}, true
	}
	return l, false
}

// optionOf returns what follows an option on a process's command line, if that can be read.
func optionOf(process int, option string) string {
	line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", process))
	_, rest, _ := strings.Cut(string(line), "\x00"+option+"\x00")
	value, _, _ := strings.Cut(rest, "\x00")
	return value
}

// name is empty if none of the variables is set.
func (env environment) name(launcher string, variables ...string) string {
	var values []string
	for _, variable := range variables {
		values = append(values, env.get(variable))
	}
	if cmp.Or(values...) == "" {
		return ""
	}
	return launcher + "/" + strings.Join(values, "/")
}

func (env environment) place() (p Place, err error) {
	l, found := env.launch()
	if !found {
		return p, invalidf("no launcher has started this process; use torchrun, mpirun, srun or an indexed Job, or set RANK, WORLD_SIZE and %s", addressVariable)
	}
	if p.Rank, err = env.number(l.rank); err != nil {
		return p, err
	}
	if p.Size, err = env.number(l.size); err != nil {
		return p, err
	}
	p.Address, p.Job = cmp.Or(env.get(addressVariable), env.get("MASTER_ADDR"), l.host), cmp.Or(env.get(jobVariable), l.job)
	if p.Address == "" && p.Size == 1 {
		p.Address = "127.0.0.1"
	}
	switch _, _, noPort := net.SplitHostPort(p.Address); {
	case p.Address == "":
		return p, invalidf("the launcher does not say where rank 0 is; set MASTER_ADDR or %s to its host", addressVariable)
	case p.Job == "" && noPort != nil && p.Size > 1:
		return p, invalidf("nothing tells this job from others on %s; set MASTER_PORT or %s to a value of its own", p.Address, jobVariable)
	}
	for strconv.Itoa(portOf(p.Job)) == env.get("MASTER_PORT") { // that one is torch's
		p.Job += "+"
	}
	checked := p
	return p, checked.complete()
}

func (env environment) number(variable string) (int, error) {
	number, err := strconv.Atoi(env.get(variable))
	if err != nil {
		return 0, invalidf("%s must be a number, and is %q", variable, env.get(variable))
	}
	return number, nil
}

// firstPod takes the pod's host name, JOB-INDEX, and the full name that a subdomain gives
// it in the hosts file.
func (env environment) firstPod() (job, host string) {
	own, _ := env.hostname()
	own, _, _ = strings.Cut(own, ".")
	job, indexed := strings.CutSuffix(own, "-"+env.get("JOB_COMPLETION_INDEX"))
	if !indexed { // it has its node's name
		return env.get("MASTER_PORT"), ""
	}
	hosts, _ := os.ReadFile(env.hosts)
	names := strings.Fields(string(hosts))
	if i := slices.IndexFunc(names, func(name string) bool { return strings.HasPrefix(name, own+".") }); i >= 0 {
		host = job + "-0" + strings.TrimPrefix(names[i], own)
	}
	return job, host
}

var hostRange = regexp.MustCompile(`\[(\d+)[-,\d]*\]`)

// firstHost takes a list of Slurm's, such as gpu[08-11,15],login1.
func firstHost(list string) string {
	first, _, _ := strings.Cut(hostRange.ReplaceAllString(list, "$1"), ",")
	return first
}
