package main

import (
	"fmt"
	"os"
	"regexp"
	"testing"

	"github.com/headrace/headrace/internal/testhost"
)

// finds checks a doctor's JSON: each named check has a "STATUS: DETAIL" that starts as its pattern says.
func (p *process) finds(want map[string]string) {
	p.t.Helper()
	found := map[any]string{}
	for _, r := range p.records() {
		found[r["check"]] = fmt.Sprintf("%s: %s", r["status"], r["detail"])
	}
	for name, pattern := range want {
		if !regexp.MustCompile(`^` + pattern).MatchString(found[name]) {
			p.t.Errorf("%q: check %q is %q, want %#q", p.cmd.Args[1:], name, found[name], pattern)
		}
	}
}

const (
	rightBytes = `ok: read and wrote the right bytes`
	notChecked = `$`
)

func TestDoctor(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	want := map[string]string{"key": `ok: from HEADRACE_KEY$`, "tcp, memory": rightBytes, "tcp, files": rightBytes, "tls": rightBytes}
	if sameHost == "shm" {
		want["shm, engine's memory"], want["shm, files"] = rightBytes, rightBytes
		want["shm, caller's memory"] = `(ok|warning): read and wrote the right bytes.*process_vm_readv`
	}
	sh.succeeds("doctor", "--json").finds(want)
	match(t, sh.succeeds("doctor", "--encrypt=always").stdout, `^ok +key +from HEADRACE_KEY\n(\w+ +gpu.*\n)+ok +tls +read and wrote the right bytes\n$`)
}

func TestDoctorSaysHowToMend(t *testing.T) {
	t.Parallel()
	sh := newShell(t).with("HEADRACE_JSON=true", "HEADRACE_ENCRYPT=never")
	sh.eitherWay("rdma-devices", "no_such_device", func(sh shell, flag ...string) {
		p := sh.start(append([]string{"doctor"}, flag...)...).exits(exitFailure)
		p.finds(map[string]string{"rdma": `failed: .`, "tcp, memory": rightBytes, "tls": notChecked})
		match(sh.t, p.stderr, `^headrace: these checks failed: rdma\n$`)
	})

	sh = sh.with("HEADRACE_TRANSPORT=tcp")
	sh.with("TMPDIR=" + sh.path("missing")).start("doctor").exits(exitFailure).
		finds(map[string]string{"tcp, memory": rightBytes, "tcp, files": `failed: .*set TMPDIR`, "shm, files": notChecked})

	sh = sh.with("HEADRACE_KEY=", "HEADRACE_KEY_FILE=key")
	sh.start("doctor").exits(exitFailure).finds(map[string]string{"key": `failed: .*no such file`, "tcp, files": rightBytes})
	sh.reading(testKey).succeeds("key", "--set")
	sh.succeeds("doctor").finds(map[string]string{"key": `ok: from key$`})
	check(t, os.Chmod(sh.path("key"), 0o644))
	sh.succeeds("doctor").finds(map[string]string{"key": `warning: .*mode 0644.*chmod`})
}

func TestDoctorOfAPeer(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	sh.succeeds("doctor", server.address(), "--json").
		finds(map[string]string{"connection": `ok: .* has the same key`, sameHost: `ok: a probe crossed`, "tcp": `ok: a probe crossed, not encrypted`})
	strict := sh.serve("tree", "--encrypt=always").address()
	sh.succeeds("doctor", strict, "--json").finds(map[string]string{"shm": `absent: `, "rdma": `absent: `, "tcp": `ok: a probe crossed, encrypted`})
	sh.start("doctor", strict, "--json", "--transport=shm").exits(exitFailure).finds(map[string]string{"shm": `failed: `, "tcp": notChecked})
	sh.with("HEADRACE_KEY="+otherKey).fails(exitFailure, `different cluster keys`, "doctor", strict)
	sh.fails(exitFailure, `connection refused`, "doctor", closedPort(t))
}

func TestGPUDoctorAndBench(t *testing.T) {
	testhost.NeedGPU(t)
	t.Parallel()
	sh := newShell(t).with("LD_LIBRARY_PATH=" + os.Getenv("LD_LIBRARY_PATH"))
	sh.succeeds("doctor", "--json").finds(map[string]string{"gpu 0": `ok: .+ at \w+:`, "shm, GPU": rightBytes + `$`, "tcp, GPU": rightBytes})
	sh.with("CUDA_VISIBLE_DEVICES=").succeeds("doctor", "--json").finds(map[string]string{"gpu": `absent: .*CUDA_VISIBLE_DEVICES`, "shm, GPU": notChecked})
	sh.benches(record{"transport": "shm", "direct": true}, "--memory=cuda", "--block=64KiB", "--batch=64", "--duration=0")
	sh.benches(record{"transport": "tcp"}, "--memory=cuda", "--transport=tcp", "--op=write", "--block=9MiB", "--duration=0")
}
