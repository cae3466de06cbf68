package rdma

import (
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/headrace/headrace/internal/transport"
)

// limited runs the test again under a memlock limit, and reports whether this is
// that run. With CAP_IPC_LOCK the limit is set but does not bind.
func limited(t *testing.T, limit int, privileged bool) bool {
	needLab(t)
	const marker = "HEADRACE_TEST_LIMITED"
	if os.Getenv(marker) != "" {
		return true
	}
	t.Setenv(marker, "1")
	command := []string{"prlimit", "--memlock=" + strconv.Itoa(limit)}
	if !privileged {
		command = append(command, "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock")
	}
	if output := run(t, append(command, os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")...); !strings.Contains(output, "--- PASS") {
		t.Fatal(output)
	}
	return false
}

func TestEightMiBOfLockableMemory(t *testing.T) {
	if !limited(t, 8<<20, false) {
		return
	}
	requester, owner := on(t, "rxe0"), on(t, "rxe1")
	l := open(t, requester, owner)

	large, local := noise(t, 9<<20), zeros(t, 9<<20)
	_, err := l.tryOffer(t, large, transport.Read)
	wantError(t, err, transport.ErrNotDirect)
	wantText(t, err, "8192 KiB", "ulimit -l")
	wantError(t, l.copyAll(transport.Read, local, l.offer(t, zeros(t, 1), transport.Read)), transport.ErrNotDirect)
	l.stage(t, large, local, whole(local))
	same(t, local.Bytes(), large.Bytes())

	// Offers stop short of the limit, and go on once there is room again.
	first, last := zeros(t, 1<<20), zeros(t, 512<<10)
	l.offer(t, first, transport.Read)
	for range 16 {
		if _, err = l.tryOffer(t, last, transport.Read); err != nil {
			break
		}
		last = zeros(t, 512<<10)
	}
	wantError(t, err, transport.ErrNotDirect)
	must(t, first.Close())
	l.offer(t, last, transport.Read)

	var late link
	for range 16 {
		late = open(t, requester, owner)
	}
	small, got := noise(t, 300<<10), zeros(t, 5<<20)
	late.stage(t, small, got, whole(small))
	same(t, got.Bytes()[:small.Size()], small.Bytes())
}

func TestNoLockableMemory(t *testing.T) {
	if limited(t, 4096, false) {
		for _, err := range refused(t, on(t, "rxe0"), on(t, "rxe1"), false) {
			wantText(t, err, "4 KiB", "ulimit -l")
		}
	}
}

func TestPrivilegeLiftsTheLimit(t *testing.T) {
	if limited(t, 4096, true) {
		open(t, on(t, "rxe0"), on(t, "rxe1")).offer(t, zeros(t, 1<<20), transport.Read)
	}
}
