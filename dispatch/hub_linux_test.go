package dispatch_test

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/hubtest"
	"github.com/headrace/headrace/internal/testhost"
)

func TestLoadFromHubWithAReadOnlyCache(t *testing.T) {
	if !testhost.Isolated(t) {
		return
	}
	m, cache := newModel(1), mountTmpfs(t, tempDir(t)+"/cache", "size=32m")
	startHub(t, m.sharded(), hubtest.Options{})
	t.Setenv("HF_HUB_CACHE", cache)
	pull(t, onHub, cache, options{HubCache: true, Filter: dispatch.Filter{Include: []string{"*-00001-of-*"}}})
	check(t, unix.Mount("", cache, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	c := open(t, overTCP(t), onHub)
	want(t, "path of the shard that is there", c.wantRead(t, m[:2]).Transport, "local")
	want(t, "path of the other", c.wantRead(t, m[3:]).Transport, "http")
}
