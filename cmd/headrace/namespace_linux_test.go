package main

import (
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/testhost"
)

func TestFullDisk(t *testing.T) {
	if !testhost.Isolated(t) {
		return
	}
	sh, server := servedTree(t)
	disk := t.TempDir()
	check(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { check(t, unix.Unmount(disk, 0)) })

	p := sh.fails(exitFailure, `no space left on device`, "pull", server.address(), disk+"/dest")
	if strings.Count(p.stderr.String(), "make room") != 1 {
		t.Errorf("want the remedy once in %q", p.stderr)
	}
	sh.lacks(disk + "/dest")
	check(t, unix.Mount("tmpfs", disk, "tmpfs", unix.MS_REMOUNT, "size=16m"))
	sh.succeeds("pull", server.address(), disk+"/dest")
	sh.same("tree", disk+"/dest")
}

func TestAnyUserWithNoHomeAndAReadOnlyRoot(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can become another user")
	}
	if !testhost.Isolated(t) {
		return
	}
	check(t, unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}))
	check(t, unix.Mount("tmpfs", os.TempDir(), "tmpfs", 0, "mode=755")) // only for the test itself to write
	sh := newShell(t).with("HEADRACE_KEY=")
	sh.writeTree()
	check(t, os.Chmod(sh.path("tree/config.json"), 0o644))
	check(t, os.WriteFile(sh.path("secret"), []byte(testKey+"\n"), 0o444))
	source, _ := sh.as(1001)
	puller, volume := sh.as(1002)

	server := source.with("HEADRACE_KEY_FILE=secret").serve("tree", withMetrics)
	server.version()
	server.get("/ready", http.StatusOK)
	const remedy = `set HEADRACE_KEY or HEADRACE_KEY_FILE`
	for _, args := range [][]string{{"serve", "tree", "--listen=127.0.0.1:0"}, {"pull", server.address(), volume + "/dest"}} {
		puller.fails(exitFailure, `no place for the cluster key.*`+remedy, args...)
		puller.with("HOME=/").fails(exitFailure, `read-only file system; `+remedy, args...)
	}
	puller = puller.with("HEADRACE_KEY=" + testKey)
	for _, transport := range []string{"auto", "tcp"} {
		puller.succeeds("pull", server.address(), volume+"/"+transport, "--transport", transport)
		sh.same("tree", volume+"/"+transport)
	}
	puller.fails(exitFailure, `permission denied`, "pull", server.address(), "dest")
	server.signal(syscall.SIGTERM).exits(0)
}

func TestDefaultPortAndALateServer(t *testing.T) {
	if !testhost.Isolated(t) {
		return
	}
	sh := newShell(t)
	sh.writeTree()
	pull := sh.start("pull", "127.0.0.1", "dest", "--wait=5m")
	pull.await(pull.stderr, `^connecting\n`)
	server := sh.start("serve", "tree")
	pull.exits(0)
	sh.same("tree", "dest")
	// It listens on every address, and advertises the best that it has.
	sh.pulls(record{"sources": []record{{"address": "127.0.0.2:7400", "bytes": treeBytes}}}, "127.0.0.2")
	match(t, server.signal(syscall.SIGTERM).exits(0).stdout, `^headrace pull localhost:7400 DEST\n$`)

	sh.start("bench", "--listen").address()
	sh.benches(record{"block": 8}, "127.0.0.1", "--block=8", "--duration=0")
}

func TestDoctorNamesEFAAsTCPOnly(t *testing.T) {
	if !testhost.Isolated(t) {
		return
	}
	check(t, unix.Mount("tmpfs", "/sys/class", "tmpfs", 0, ""))
	check(t, os.MkdirAll("/sys/class/infiniband/efa_0", 0o755))
	check(t, os.WriteFile("/sys/class/infiniband/efa_0/node_type", []byte("7: unspecified\n"), 0o644))
	sh, server := servedTree(t)
	want := map[string]string{"device efa_0": `absent: .*for TCP only$`, "rdma": `absent: .*efa_0: .*for TCP only$`, "memlock": notChecked}
	sh.succeeds("doctor", "--json").finds(want)
	sh.succeeds("doctor", "--json", server.address()).finds(want)
}
