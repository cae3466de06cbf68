package main

import (
	"net"
	"os"
	"regexp"
	"runtime"
	"syscall"
	"testing"

	"github.com/headrace/headrace/internal/testhost"
)

// sameHost is the path that two processes of one host choose.
var sameHost = map[bool]string{true: "shm", false: "tcp"}[runtime.GOOS == "linux"]

// servedTree returns a shell with "tree", and its server.
func servedTree(t *testing.T, args ...string) (shell, *process) {
	sh := newShell(t)
	sh.writeTree()
	return sh, sh.serve(append(args, "tree")...)
}

// pulls checks that a pull into a new directory copies "tree" and reports want.
func (s shell) pulls(want record, args ...string) *process {
	s.t.Helper()
	dest := s.t.TempDir() + "/dest"
	p := s.succeeds(append([]string{"pull", "--json", args[0], dest}, args[1:]...)...)
	p.reports(want)
	s.same("tree", dest)
	return p
}

func TestPullTree(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	address, version := server.address(), server.version()
	match(t, server.stdout, `^headrace pull 127\.0\.0\.1:[1-9]\d* DEST\n$`)
	match(t, server.stderr, `^Serving tree\. .*\n`+progressLines+`Hashed 3 files, 3 MiB; `)

	first := sh.succeeds("pull", address, "dest")
	match(t, first.stdout, `^Pulled 3 files, 3 MiB in [\d.]+ s at [\d.]+ [kMG]B/s over `+sameHost+`, not encrypted; version `+version+`\n$`)
	sh.same("tree", "dest")
	match(t, sh.succeeds("pull", address, "dest").stdout, `^Up to date: 3 files, 3 MiB, nothing to move; version `+version+`\n$`)
	check(t, os.Remove(sh.path("dest/config.json")))
	match(t, sh.succeeds("pull", "headrace://"+address, "dest").stdout, `^Pulled 3 files, 3 MiB \(100 B moved\) in `)
	sh.same("tree", "dest")

	sh.succeeds("pull", address+"/tokenizer", "part")
	sh.same("tree/tokenizer", "part")
}

func TestPullOfOnlyEmptyFiles(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.write("tree/a", 0)
	sh.write("tree/b", 0)
	match(t, sh.succeeds("pull", sh.serve("tree").address(), "dest").stdout, `^Pulled 2 files, 0 B; version \w{64}\n$`)
	sh.same("tree", "dest")
}

func TestPullJSON(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	address := server.address()
	sh.eitherWay("json", "true", func(sh shell, flag ...string) {
		pull := append([]string{"pull", address, sh.t.TempDir()}, flag...)
		got := sh.succeeds(pull...).reports(record{
			"version": server.version(), "files": treeFiles, "bytes": treeBytes, "fetched_bytes": treeBytes,
			"transport": sameHost, "encrypted": false, "sources": []record{{"address": address, "bytes": treeBytes}},
		})
		if seconds, _ := got["seconds"].(float64); seconds <= 0 || seconds > patience.Seconds() {
			sh.t.Errorf("seconds is %v", got["seconds"])
		}
		sh.succeeds(pull...).reports(record{"bytes": treeBytes, "fetched_bytes": 0, "transport": "none"})
	})
}

func TestPullFile(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.write("weights.bin", 1<<20+1)
	address := sh.serve("weights.bin").address()
	match(t, sh.succeeds("pull", address, "renamed").stdout, `^Pulled 1 file, 1 MiB in `)
	sh.same("weights.bin", "renamed")
	sh.succeeds("pull", address, "dir/")
	sh.same("weights.bin", "dir/weights.bin")
	sh.succeeds("pull", "weights.bin", "local")
	sh.same("weights.bin", "local")
}

func TestPullLocalDirectoryNeedsNoKeyOrHome(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	sh = sh.with("HEADRACE_KEY=", "HOME=")
	sh.pulls(record{"transport": "local", "version": server.version(), "sources": []record{{"address": "tree", "bytes": treeBytes}}}, "tree")
	p := sh.succeeds("pull", "tree", "dest", "--transport=rdma")
	match(t, p.stdout, ` by local copy; `)
	match(t, p.stderr, `^tree is a local path, so --transport and --encrypt do not apply\n`)
}

func TestPullOverIPv6(t *testing.T) {
	t.Parallel()
	probe, err := net.Listen("tcp", "[::1]:0")
	testhost.Need(t, err == nil, "IPv6 on loopback")
	probe.Close()
	sh, server := servedTree(t, "--listen=[::1]:0")
	address := server.address()
	match(t, server.stdout, `^headrace pull '\[::1\]:\d+' DEST\n$`)
	sh.pulls(record{"transport": "tcp", "encrypted": false}, address, "--transport=tcp")
	sh.succeeds("pull", "headrace://"+address+"/tokenizer", "part")
	sh.same("tree/tokenizer", "part")
}

func TestTransportAndEncrypt(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	address := server.address()
	for _, c := range []struct {
		option, value, transport string
		encrypted                bool
	}{
		{"transport", "tcp", "tcp", false},
		{"transport", "Auto", sameHost, false},
		{"encrypt", "always", "tcp", true},
	} {
		sh.eitherWay(c.option, c.value, func(sh shell, flag ...string) {
			p := sh.pulls(record{"transport": c.transport, "encrypted": c.encrypted}, append([]string{address}, flag...)...)
			if c.value != "Auto" { // a path that was asked for is no fallback to log
				match(sh.t, p.stderr, `^`+progressLines+`$`)
			}
		})
	}
	// The command line wins, even over a variable that is wrong.
	sh.with("HEADRACE_TRANSPORT=pigeon").pulls(record{"transport": "tcp"}, address, "--transport=tcp")
	sh.fails(exitFailure, `rdma is unavailable: `, "pull", address, "dest", "--transport=rdma", "--rdma-devices=no_such_device")
	sh.lacks("dest")

	sh.eitherWay("encrypt", "always", func(sh shell, flag ...string) {
		strict := sh.serve(append(flag, "tree")...).address()
		p := sh.pulls(record{"transport": "tcp", "encrypted": true}, strict, "--encrypt=never")
		match(sh.t, p.stderr, `msg="falling back from shm" .*reason=`)
	})
}

func TestIncludeAndExclude(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	for option, want := range map[string][]string{"include": {"tokenizer/vocab.txt"}, "exclude": {"config.json", "weights.bin"}} {
		sh.eitherWay(option, "*.txt", func(sh shell, flag ...string) {
			atPull, atServe := sh.t.TempDir(), sh.t.TempDir()
			sh.succeeds(append([]string{"pull", server.address(), atPull}, flag...)...)
			sh.holds(atPull, want...)
			filtered := sh.serve(append(flag, "tree")...).address()
			sh.with("HEADRACE_INCLUDE=", "HEADRACE_EXCLUDE=").succeeds("pull", filtered, atServe)
			sh.holds(atServe, want...)
		})
	}
	sh.succeeds("pull", "tree", "repeated", "--include", "*.txt", "--include", "*.json")
	sh.holds("repeated", "config.json", "tokenizer/vocab.txt")
	sh.with("HEADRACE_INCLUDE=*.txt, *.json").succeeds("pull", "tree", "listed")
	sh.holds("listed", "config.json", "tokenizer/vocab.txt")
}

func TestExpect(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	address, version := server.address(), server.version()
	sh.pulls(record{"version": version}, address, "--expect", version[:12])
	sh.eitherWay("expect", "0123456789abcdef", func(sh shell, flag ...string) {
		sh.fails(exitFailure, version+`.*0123456789abcdef`, append([]string{"pull", address, "dest"}, flag...)...)
		sh.lacks("dest")
	})
}

func TestStale(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.write("old/a", 1)
	sh.write("new/b", 1)
	for choice, want := range map[string][]string{"delete": {"b"}, "keep": {"a", "b"}} {
		sh.eitherWay("stale", choice, func(sh shell, flag ...string) {
			dest := sh.t.TempDir()
			sh.succeeds("pull", "old", dest)
			sh.with("HEADRACE_STALE=").fails(exitFailure, `--stale delete or --stale keep`, "pull", "new", dest)
			sh.holds(dest, "a")
			sh.succeeds(append([]string{"pull", "new", dest}, flag...)...)
			sh.holds(dest, want...)
		})
	}
}

func TestFollowLinks(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.writeTree()
	sh.write("outside", 10)
	check(t, os.Symlink("../outside", sh.path("tree/link")))
	sh.fails(exitFailure, `link.*--follow-links`, "pull", "tree", "dest")
	match(t, sh.serve("tree").exits(exitFailure).stderr, `\nheadrace: .*link.*--follow-links\n$`)
	sh.eitherWay("follow-links", "true", func(sh shell, flag ...string) {
		sh.pulls(record{"files": treeFiles + 1}, append([]string{"tree"}, flag...)...)
		sh.pulls(record{"files": treeFiles + 1}, sh.serve(append(flag, "tree")...).address(), "--direct")
	})
}

func TestListenAndAdvertise(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.writeTree()
	sh.eitherWay("listen", "127.0.0.1:0", func(sh shell, flag ...string) {
		server := sh.start(append([]string{"serve", "tree"}, flag...)...)
		address := server.address()
		match(sh.t, server.stdout, ` 127\.0\.0\.1:\d{5} `)
		sh.fails(exitFailure, `address already in use; .*--listen`, "serve", "tree", "--listen", address)
	})
	for advertised, want := range map[string]string{"gpu-01": ` gpu-01:\d{5} `, "[fd00::1]:9000": ` '\[fd00::1\]:9000' `} {
		sh.eitherWay("advertise", advertised, func(sh shell, flag ...string) {
			server := sh.serve(append(flag, "tree")...)
			server.await(server.stdout, want)
		})
	}
}

func TestWait(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.writeTree()
	sh.eitherWay("wait", "5m", func(sh shell, flag ...string) {
		sh.t.Parallel()
		address := closedPort(sh.t)
		pull := sh.start(append([]string{"pull", address, "dest"}, flag...)...)
		pull.await(pull.stderr, `^connecting\n`)
		match(sh.t, pull.signal(syscall.SIGTERM).exits(exitFailure).stderr, `\nheadrace: interrupted`)
	})
	sh.fails(exitFailure, `connection refused`, "pull", closedPort(t), "dest", "--wait=0.1")
}

func TestTimeout(t *testing.T) {
	t.Parallel()
	newShell(t).eitherWay("timeout", "150ms", func(sh shell, flag ...string) {
		sh.fails(exitFailure, `timed out: no progress in 150ms`, append([]string{"pull", silentPort(sh.t), "dest"}, flag...)...)
	})
}

func TestFailuresGetOneLine(t *testing.T) {
	t.Parallel()
	sh, server := servedTree(t)
	address, closed := server.address(), closedPort(t)

	sh.with("HEADRACE_KEY="+otherKey).fails(exitFailure, "different cluster keys; run `headrace key` .* set HEADRACE_KEY", "pull", address, "dest")
	sh.with("HEADRACE_KEY=").fails(exitFailure, `different cluster keys; .*headrace key \| headrace key --set`, "pull", address, "dest", "--wait=5m", "--json")
	server.await(server.stderr, `refused a peer that has another cluster key`)
	sh.with("HEADRACE_KEY=short").fails(exitFailure, `HEADRACE_KEY: .*32 or more`, "pull", address, "dest")

	sh.fails(exitFailure, regexp.QuoteMeta(closed)+`.*connection refused; .*--wait`, "pull", closed, "dest")

	sh.fails(exitFailure, `"./missing": no such file`, "pull", "./missing", "dest")
	sh.fails(exitFailure, `"missing" is not in the served tree`, "pull", address+"/missing", "dest")
	sh.fails(exitFailure, `"missing": no such file`, "serve", "missing", "--listen=127.0.0.1:0")
	sh.fails(exitFailure, `not a directory`, "pull", address, "tree/config.json")
	sh.lacks("dest")
}

func TestProgressLinesOffATerminal(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	args, relay := sh.stalledPull()
	pull := sh.start(append(args, "--json")...)
	pull.await(pull.stderr, `(?m)^transferring `+partway+`\n`)
	relay.release()
	pull.exits(0).reports(record{"fetched_bytes": 32 << 20})
	match(t, pull.stderr, `^[ -~\n]*$`)
	sh.same("big", "dest")
}

func TestSIGTERMStopsAPullThatThenResumes(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	args, relay := sh.stalledPull()
	pull := sh.start(args...)
	pull.await(pull.stderr, partway)
	match(t, pull.signal(syscall.SIGTERM).exits(exitFailure).stderr, `\nheadrace: interrupted; the same command resumes the pull\n$`)
	sh.lacks("dest")
	relay.release()
	match(t, sh.succeeds(args...).stdout, `^Pulled 1 file, 32 MiB \([\d.]+ MiB moved\)`)
	sh.same("big", "dest")
}

func TestSignalsEndAServerCleanly(t *testing.T) {
	t.Parallel()
	for _, signal := range []os.Signal{os.Interrupt, syscall.SIGTERM} {
		_, server := servedTree(t)
		server.version()
		match(t, server.signal(signal).exits(0).stderr, `Hashed .*\n$`)
	}
}
