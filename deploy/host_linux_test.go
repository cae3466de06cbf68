package deploy_test

import (
	"context"
	"crypto/rand"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// No engine builds the image here, so this checks what the Dockerfile takes for granted.
func TestImageAssumptions(t *testing.T) {
	program, err := elf.Open(setting(t, "HEADRACE_TEST_BINARY"))
	check(t, err)
	defer program.Close()
	libraries, err := program.ImportedLibraries()
	check(t, err)
	if slices.Sort(libraries); !slices.Equal(libraries, []string{"libc.so.6", "libdl.so.2", "libpthread.so.0"}) {
		t.Errorf("the binary needs %q, where the image provides for glibc alone", libraries)
	}
	release := regexp.MustCompile(`(?m)^go (\d+\.\d+)`).FindStringSubmatch(readFile(t, "../go.mod"))[1]
	if !strings.Contains(readFile(t, "Dockerfile"), " golang:"+release+"-") {
		t.Errorf("the Dockerfile does not build with Go %s", release)
	}
	const others = `{{if and .Module .Module.Main}}{{join .EmbedFiles " "}} {{join .HFiles " "}} {{join .SysoFiles " "}}{{end}}`
	if files := strings.Fields(run(t, "go", "list", "-deps", "-f", others, "../cmd/headrace")); len(files) > 0 {
		t.Errorf("the build needs %q, which .dockerignore leaves out", files)
	}
}

// systemd checks the unit, and the test then does by hand what the unit asks for.
func TestUnit(t *testing.T) {
	if !isolate(t) {
		return
	}
	const unit, model, key = scratch + "/units/headrace@.service", scratch + "/my model", scratch + "/credentials/key"
	text := readFile(t, "systemd/headrace@.service")
	check(t, writeFile(unit, []byte(text), 0o644))
	check(t, bind(filepath.Dir(binary), "/usr/local/bin", true))
	// It only warns of a setting that it does not know.
	if said := run(t, "sh", "-c", `systemd-analyze verify "$0" 2>&1`, strings.Replace(unit, "@", "@llama", 1)); strings.Contains(said, "headrace") {
		t.Error(said)
	}

	writeModel(t, model, "first")
	check(t, writeFile(key, []byte(rand.Text()+rand.Text()), 0o600))
	specifiers := strings.NewReplacer("%i", "llama", "%d", filepath.Dir(key), "%C", scratch+"/cache", "${SOURCE}", model)
	values := func(name string) (words []string) {
		for _, match := range regexp.MustCompile(`(?m)^`+name+`=(.*)`).FindAllStringSubmatch(text, -1) {
			for _, word := range strings.Fields(match[1]) {
				words = append(words, specifiers.Replace(word))
			}
		}
		return words
	}
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	server, err := start(ctx, scratch+"/log", values("Environment"), values("ExecStart")...)
	check(t, err)
	t.Setenv("HEADRACE_KEY", readFile(t, key))
	run(t, binary, "pull", "127.0.0.1", scratch+"/copy", "--wait=1m")
	same(t, model, scratch+"/copy")
	stop()
	if _ = server.Wait(); !server.ProcessState.Success() {
		t.Errorf("%s\n%s", server.ProcessState, tail(scratch+"/log"))
	}
	holds(t, scratch+"/cache", values("CacheDirectory")...)
}

// Each node is a slurmd with a network and a local disk of its own.
func TestSlurm(t *testing.T) {
	unpacked := setting(t, "HEADRACE_TEST_SLURM")
	if !isolate(t) {
		return
	}
	needRoot(t)
	const dir, local, nodes = scratch + "/slurm", scratch + "/local", 3
	check(t, unix.Mount("overlay", "/usr", "overlay", unix.MS_RDONLY, "lowerdir="+unpacked+"/usr:/usr"))
	hostname, err := os.Hostname()
	check(t, err)
	config := strings.NewReplacer("DIR", dir, "HOST", strings.Split(hostname, ".")[0], "GATEWAY", gateway).Replace(`
ClusterName=test
SlurmctldHost=HOST(GATEWAY)
AuthInfo=socket=DIR/munge
StateSaveLocation=DIR/state
SlurmdSpoolDir=/run/local/spool
SlurmdPidFile=/run/local/pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
PartitionName=all Nodes=ALL Default=YES
`)
	var addresses [nodes]string
	for i := range addresses {
		addresses[i], err = newHost()
		check(t, err)
		config += fmt.Sprintf("NodeName=node%d NodeAddr=%s CPUs=2\n", i, addresses[i])
	}
	check(t, writeFile(dir+"/slurm.conf", []byte(config), 0o644))
	check(t, writeFile(dir+"/key", []byte(rand.Text()+rand.Text()), 0o600))
	check(t, os.Mkdir(local, 0o755))
	t.Setenv("SLURM_CONF", dir+"/slurm.conf")
	t.Setenv("PATH", filepath.Dir(binary)+":/usr/sbin:/usr/bin:/sbin:/bin")
	daemon(t, "munged", "munged", "--foreground", "--force", "--socket="+dir+"/munge", "--key-file="+dir+"/key",
		"--pid-file="+dir+"/munge.pid", "--seed-file="+dir+"/munge.seed")
	until(t.Context(), t, "munged", func() bool { _, err := os.Stat(dir + "/munge"); return err == nil })
	daemon(t, "slurmctld", "slurmctld", "-D")
	for i, address := range addresses {
		node := fmt.Sprint("node", i)
		check(t, os.MkdirAll(onNode(node, "/spool"), 0o755))
		daemon(t, node, "nsenter", "--net=/run/netns/"+address, "unshare", "--mount",
			"sh", "-c", `mount --bind "$1" "$2" && exec slurmd -D -N "$0"`, node, onNode(node, ""), local)
	}

	model := scratch + "/my model"
	writeModel(t, model, "first")
	job := func(args ...string) (string, error) {
		line := []string{"sbatch", "--wait", fmt.Sprint("--nodes=", nodes), "--ntasks-per-node=2", "--output=" + dir + "/job", "slurm/fill.sbatch"}
		_, err := try(t.Context(), "", append(line, args...)...)
		return string(tail(dir + "/job")), err
	}
	if log, err := job(model, local+"/llama", "cat", local+"/llama/config.json"); err != nil || strings.Count(log, "first") != 2*nodes {
		t.Fatalf("want each task to print the model's name, got %v\n%s", err, log)
	}
	for i := range nodes {
		same(t, model, onNode(fmt.Sprint("node", i), "/llama"))
	}
	if log, err := job(scratch+"/missing", local+"/other", "echo", "went on"); err == nil || strings.Contains(log, "went on") {
		t.Fatalf("a job without its model did not fail:\n%s", log)
	}
}
