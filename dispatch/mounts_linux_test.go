package dispatch_test

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/testhost"
)

func TestFullDisk(t *testing.T) {
	if !testhost.Isolated(t) {
		return
	}
	disk := mountTmpfs(t, tempDir(t)+"/disk", "size=32m,nr_inodes=64")
	source, dest := files{"a": random(1, 20*mib)}.write(t), disk+"/dest"
	addr := serve(t, source).addr
	fill := func() {
		wantError(t, os.WriteFile(disk+"/filler", make([]byte, 33*mib), 0o600), unix.ENOSPC)
	}

	// Space is checked before anything moves.
	fill()
	r := startPull(t, overTCP(t), addr, dest, options{})
	_, err := r.wait()
	wantError(t, err, unix.ENOSPC, "20 MiB more is needed")
	want(t, "fetched", r.Snapshot().FetchedBytes, 0)
	check(t, os.Remove(disk+"/filler"))
	wantFiles(t, disk, files{})

	// The disk fills midway. What was staged is used, and counts as room.
	gate := newProxy(t, 0, addr)
	r = startPull(t, overTCP(t), gate.addr, dest, options{})
	gate.passUntil(t, func() bool { return r.Snapshot().DoneBytes >= 13*mib })
	fill()
	gate.open()
	_, err = r.wait()
	wantError(t, err, unix.ENOSPC, "dest/a")
	want(t, "DEST exists", exists(dest), false)
	check(t, os.Truncate(disk+"/filler", 4*mib))
	want(t, "fetched no more than was lacking", pull(t, addr, dest, options{}).FetchedBytes <= 7*mib, true)
	wantCopy(t, dest, source)

	// With no room for a new version the old one stays, and pulling that needs none.
	fill()
	for name := "x"; os.Mkdir(disk+"/"+name, 0o700) == nil; {
		name += "x"
	}
	wantError(t, tryPull(t, files{"a": random(2, 20*mib)}.write(t), dest, options{}), unix.ENOSPC)
	want(t, "fetched", pull(t, addr, dest, options{}).FetchedBytes, 0)
	wantCopy(t, dest, source)
}

func TestMountInsideDestIsRefusedBeforeTheCommit(t *testing.T) {
	if !testhost.Isolated(t) {
		return
	}
	old, source := files{"a": "old", "d/b": "old", "z": "old"}, files{"a": "new", "d/b": "new", "z": "new"}.write(t)
	// A bind mount has the device of its surroundings, and yet no rename crosses it.
	for _, name := range []string{"d", "z"} {
		dest := old.write(t)
		check(t, unix.Mount(dest+"/"+name, dest+"/"+name, "", unix.MS_BIND, ""))
		t.Cleanup(func() { check(t, unix.Unmount(dest+"/"+name, unix.MNT_DETACH)) })
		wantError(t, tryPull(t, source, dest, options{}), nil, dest+"/"+name, "another mount")
		wantFiles(t, dest, old)
		pull(t, source, dest, options{Filter: dispatch.Filter{Exclude: []string{name}}})
	}
	dest := files{"a": "old"}.write(t)
	mountTmpfs(t, dest+"/d", "size=1m")
	wantError(t, tryPull(t, source, dest, options{}), nil, "another mount")
	wantFiles(t, dest, files{"a": "old", "d/": ""})
}

// Both ends run as nobody, with no HOME, a read-only root and a small /dev/shm,
// between volumes that root owns.
func TestInAContainer(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can become another user")
	}
	if !testhost.Isolated(t) {
		return
	}
	volumes := tempDir(t)
	source, dest := mountTmpfs(t, volumes+"/source", "mode=755"), mountTmpfs(t, volumes+"/dest", "mode=2775,gid=65534")
	for _, volume := range []string{source, dest} {
		check(t, os.Mkdir(volume+"/lost+found", 0o700))
	}
	tree := files{"d/weights": random(1, 80*mib), "config": "c"}
	tree.writeTo(t, source)
	mountTmpfs(t, "/dev/shm", "size=64m")
	check(t, unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}))
	defer func() {
		check(t, unix.MountSetattr(unix.AT_FDCWD, "/", 0, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}))
		_ = unix.MountSetattr(unix.AT_FDCWD, os.TempDir(), 0, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}) // if it is a mount
	}()
	for _, writable := range []string{dest, "/dev/shm"} {
		check(t, unix.MountSetattr(unix.AT_FDCWD, writable, 0, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}))
	}

	_, addr := startServer(t, job{Serve: source, Unprivileged: true})
	tree["lost+found/"] = ""
	for _, fetched := range []int64{80*mib + 1, 0} {
		j := job{Source: addr, Dest: dest, Unprivileged: true, Transport: headrace.SharedMemory}
		want(t, "fetched", start(t, j).succeeds(t).FetchedBytes, fetched)
		wantFiles(t, dest, tree)
	}
	// Root serves its lost+found. The volume's own outlasts a source without one.
	for _, from := range []string{serveWith(t, source, dispatch.ServeOptions{CacheDir: "/dev/shm"}).addr, addr} {
		start(t, job{Source: from, Dest: dest, Unprivileged: true}).succeeds(t)
		wantFiles(t, dest, tree)
	}
	want(t, "the volume's mode", modeOf(t, dest), 0o775|os.ModeSetgid)
}
