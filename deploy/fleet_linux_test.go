package deploy_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// A fleet is the release "llama" of one namespace, as in the examples.
type fleet struct {
	*nodes
	t         *testing.T
	namespace string
	// dir is the release's directory on each node.
	dir string
}

// testVolume follows a model on a shared volume through its life.
func (n *nodes) testVolume(t *testing.T) {
	const values = `
image: headrace:test
model: {volume: {nfs: {server: files.test, path: /export}}}
source: {nodeSelector: {pool: cpu}}
warmer: {nodeSelector: {pool: gpu}, prune: true}
`
	f := fleet{n, t, "models", "/var/lib/headrace/models/llama"}
	n.namespace(t, f.namespace, "privileged")
	n.add(t, "cpu-1", "cpu")
	n.add(t, "gpu-1", "gpu")
	n.add(t, "gpu-2", "gpu")
	first, second := onNFS("/export/v1"), onNFS("/export/v2 $(HEADRACE_KEY_FILE)")
	writeModel(t, first, "first")
	writeModel(t, second, "second")
	// The pods' user may read these, and the examples' user may not.
	check(t, os.Chown(first+"/tuned.bin", 65532, 65532))
	check(t, os.Chmod(first+"/tuned.bin", 0o600))
	cordonSource := func(cordoned bool) { n.cordon(t, "cpu-1", cordoned) }
	deploy := func(origin, revision string, more ...string) string {
		path := "model.path=" + strings.TrimPrefix(origin, onNFS("/export"))
		return helm(t, f.namespace, "llama", values, append(more, "--set-literal", path, "--set-string", "model.revision="+revision)...)
	}

	t.Log("A source alone tells the version id")
	deploy(first, "", "--set", "warmer.enabled=false")
	n.proxy(t, f.namespace, "headrace-llama")
	v1 := f.awaitLog(f.source(), `Hashed .* version ([0-9a-f]{64})`)

	t.Log("The chosen nodes fill, and a pod waits for that")
	apply(t, f.namespace, "warmed-node.yaml", "IMAGE", "headrace:test", "REVISION", v1)
	f.follow(deploy(first, v1))
	f.hold(v1, first, "gpu-1", "gpu-2")
	if _, err := os.Stat(onNode("cpu-1", f.dir)); err == nil {
		t.Error("a node that was not chosen has been filled")
	}
	f.reads("node-copy", first)

	t.Log("A late node and an init container are served by the warmers")
	before := n.sent.Load()
	n.add(t, "gpu-3", "gpu")
	all := []string{"gpu-1", "gpu-2", "gpu-3"}
	f.warmers(v1, len(all), (*pod).isReady)
	f.hold(v1, first, all...)
	apply(t, f.namespace, "init-container.yaml", "IMAGE", "headrace:test", "REVISION", v1)
	f.reads("own-copy", first)
	if sent := n.sent.Load() - before; sent >= anyModel {
		t.Errorf("the source sent %d bytes for two more copies of %d", sent, anyModel)
	}

	t.Log("All nodes wait for a new revision at once, and keep the old one meanwhile")
	var pulled struct{ Version string }
	check(t, json.Unmarshal([]byte(run(t, binary, "pull", second, scratch+"/copy", "--json")), &pulled))
	v2, ancient := pulled.Version, onNode("gpu-1", f.dir+"/"+someVersion)
	run(t, "install", "--directory", "--owner=65532", ancient)
	cordonSource(true)
	notes := deploy(second, v2)
	f.warmers(v2, len(all), func(p *pod) bool { return p.isLive() && p.readiness.Load() == http.StatusServiceUnavailable })
	f.hold(v1, first, all...)

	t.Log("They switch to it, and take what has not changed from the old one")
	before = n.sent.Load()
	cordonSource(false)
	f.follow(notes)
	f.hold(v2, second, all...)
	holds(t, onNode("gpu-1", f.dir), v1, v2, "current")
	// Even without relays, each node would need only the file that changed.
	if sent := n.sent.Load() - before; sent < weights || sent > int64(len(all))*(weights+weights/8) {
		t.Errorf("the source sent %d bytes for a change of %d", sent, weights)
	}

	t.Log("With the source down, they roll back and become ready")
	cordonSource(true)
	run(t, "helm", "rollback", "llama", "--namespace", f.namespace)
	f.warmers(v1, len(all), (*pod).isReady)
	n.await(t, "the source to be gone", 0, func(p *pod) bool { return p.is(f.namespace, "source") })
	f.hold(v1, first, all...)

	t.Log("A node whose copy is damaged is not ready until the source is back")
	damaged := n.await(t, "a warmer", 1, func(p *pod) bool { return p.is(f.namespace, "warmer") && p.Spec.NodeName == "gpu-2" })[0]
	run(t, "dd", "if=/dev/zero", "of="+onNode("gpu-2", f.dir+"/current/base.bin"), "count=1", "conv=notrunc")
	n.must(t, "DELETE", damaged.path(), nil, nil)
	f.warmers(v1, 1, func(p *pod) bool { return p != damaged && p.readiness.Load() == http.StatusServiceUnavailable })
	cordonSource(false)
	f.warmers(v1, len(all), (*pod).isReady)
	f.hold(v1, first, all...)
}

func (f fleet) source() *pod {
	f.t.Helper()
	return f.await(f.t, "the source", 1, func(p *pod) bool { return p.is(f.namespace, "source") && p.isLive() })[0]
}

func (f fleet) warmers(revision string, count int, chosen func(*pod) bool) {
	f.t.Helper()
	f.await(f.t, fmt.Sprintf("%d warmers of %s", count, revision), count, func(p *pod) bool {
		return p.is(f.namespace, "warmer") && slices.Contains(p.Spec.Containers[0].Args, "--expect="+revision) && chosen(p)
	})
}

// follow runs the command that a release's notes give, which waits for the nodes.
func (f fleet) follow(notes string) {
	f.t.Helper()
	_, err := try(f.ctx, "", strings.Fields(regexp.MustCompile(`kubectl .*`).FindString(notes))...)
	check(f.t, err)
}

// awaitLog returns the last group of a pattern, once a pod has logged it.
func (f fleet) awaitLog(p *pod, pattern string) string {
	f.t.Helper()
	var groups []string
	until(f.ctx, f.t, pattern, func() bool {
		log, _ := os.ReadFile(p.log()) // missing until a container starts
		groups = regexp.MustCompile(pattern).FindStringSubmatch(string(log))
		return groups != nil
	})
	return groups[len(groups)-1]
}

// hold checks that a revision is the current one on each node, and equals its origin.
func (f fleet) hold(revision, origin string, nodes ...string) {
	f.t.Helper()
	for _, node := range nodes {
		current := onNode(node, f.dir+"/current")
		if target, err := os.Readlink(current); target != revision {
			f.t.Fatalf("on %s, current is %q (%v), want %s", node, target, err, revision)
		}
		same(f.t, origin, current)
	}
}

// reads checks that an example's reader prints the hash of the origin's last file.
func (f fleet) reads(name, origin string) {
	f.t.Helper()
	p := f.await(f.t, name, 1, func(p *pod) bool { return p.Metadata.Namespace == f.namespace && p.Metadata.Name == name })[0]
	f.awaitLog(p, fmt.Sprintf("%x ", sha256.Sum256([]byte(readFile(f.t, origin+"/tuned.bin")))))
}
