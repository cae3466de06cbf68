package main

import (
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

// logged checks that each line on standard error of a process that has ended is a
// JSON record, and that one of them has fields that match want's patterns.
func (p *process) logged(want map[string]string) {
	p.t.Helper()
	found := false
	for _, r := range p.parse(p.stderr) {
		if _, err := time.Parse(time.RFC3339, fmt.Sprint(r["time"])); err != nil || r["level"] == nil || r["msg"] == nil {
			p.t.Errorf("%v lacks a time, a level or a message", r)
		}
		matches := true
		for field, pattern := range want {
			matches = matches && regexp.MustCompile(`^(`+pattern+`)$`).MatchString(fmt.Sprint(r[field]))
		}
		found = found || matches
	}
	if !found {
		p.t.Errorf("no record has %q in\n%s", want, p.stderr)
	}
}

func TestLogLevel(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t, "--encrypt=always")
	address := server.address()
	if log := sh.pulls(nil, address).stderr.String(); !strings.Contains(log, `level=INFO msg="falling back`) || strings.Contains(log, "DEBUG") {
		t.Errorf("the default level gives %q", log)
	}
	sh.eitherWay("log-level", "debug", func(sh shell, flag ...string) {
		p := sh.pulls(nil, append([]string{address}, flag...)...)
		if match(sh.t, p.stderr, `(?m)^time=\S+ level=DEBUG msg="opened a lane" peer=\S+ transport=tcp `); strings.Contains(p.stderr.String(), testKey) {
			sh.t.Errorf("the key is in %q", p.stderr)
		}
	})
	sh = sh.with("HEADRACE_LOG_LEVEL=warn")
	match(t, sh.pulls(nil, address).stderr, `^$`)
	quiet := sh.serve("tree")
	sh.with("HEADRACE_KEY="+otherKey).fails(exitFailure, `different cluster keys`, "pull", quiet.address(), "dest", "--log-level=error")
	quiet.await(quiet.stderr, `\n`)
	match(t, quiet.signal(syscall.SIGTERM).exits(0).stderr, `^time=\S+ level=WARN msg="refused a peer.*\n$`)
}

func TestEveryLineOfAJSONLogIsARecord(t *testing.T) {
	t.Parallel()
	sh := newShell(t).with("HEADRACE_LOG_FORMAT=json")
	const name = "a\x1b[2J\u009b\u202e\n"
	sh.write(name, 1)
	server := sh.serve(name, "--log-level=debug")
	server.await(server.stderr, `Hashed`)
	sh.succeeds("pull", server.address(), "dest")
	refused := sh.with("HEADRACE_KEY="+otherKey).start("pull", server.address(), "dest").exits(exitFailure)
	refused.logged(map[string]string{"level": "ERROR", "msg": `connect to .*different cluster keys.*`})
	server.await(server.stderr, `refused a peer`)
	server.signal(syscall.SIGTERM).exits(0)
	server.logged(map[string]string{"level": "INFO", "msg": `Serving ` + regexp.QuoteMeta(name) + `\. .*`})
	server.logged(map[string]string{"level": "DEBUG", "msg": "opened a lane", "transport": sameHost, "served": "true"})
	server.logged(map[string]string{"level": "WARN", "from": `127\.0\.0\.1:\d+`})
	if !isInert(strings.ReplaceAll(server.stderr.String(), "\n", "")) {
		t.Errorf("a terminal would act on %q", server.stderr)
	}
	sh.start("pull", "tree", "dest", "--transport=rdma", "--expect=main").exits(exitUsage).logged(map[string]string{"level": "ERROR"})
}

func TestProgressInAJSONLog(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	args, _ := sh.stalledPull()
	pull := sh.start(append(args, "--log-format=json")...)
	pull.await(pull.stderr, `"done_bytes":[1-9]`)
	pull.signal(syscall.SIGTERM).exits(exitFailure).
		logged(map[string]string{"msg": "progress", "phase": "transferring", "total_bytes": regexp.QuoteMeta(fmt.Sprint(float64(32 << 20)))})
}

func TestDebugLogHasTheSecondProcess(t *testing.T) {
	t.Parallel()
	sh := newShell(t).with("HEADRACE_LOG_FORMAT=json", "HEADRACE_TRANSPORT=tcp", "HEADRACE_BLOCK=8", "HEADRACE_DURATION=0")
	for _, command := range []string{"bench", "doctor"} {
		match(t, sh.succeeds(command).stderr, `^$`)
		p := sh.succeeds(command, "--log-level=debug")
		p.logged(map[string]string{"msg": "opened a lane", "served": "false", "process": "<nil>"})
		p.logged(map[string]string{"msg": "opened a lane", "served": "true", "process": "second"})
	}
}
