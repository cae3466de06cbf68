package deploy_test

import (
	"bytes"
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const (
	someCommit  = "0123456789abcdef0123456789abcdef01234567"
	someVersion = someCommit + "89abcdef0123456789abcdef"

	fromHub = `
image: headrace:test
model: {hub: org/name, revision: "` + someCommit + `"}
warmer: {nodeSelector: {pool: gpu}}
`
	fromVolume = `
image: headrace:test
model: {volume: {persistentVolumeClaim: {claimName: models}}, revision: "` + someVersion + `"}
warmer: {nodeSelector: {pool: gpu}}
`
	everyOption = `
image: registry.test:5000/headrace@sha256:` + someVersion + `
imagePullPolicy: Always
imagePullSecrets: [{name: registry}]
model: {hub: org/name-3.1, revision: "` + someCommit + `", include: ["*.json", "*.safetensors"], exclude: ["a: b #$(HF_TOKEN)"]}
hub: {tokenSecret: hub, endpoint: "https://mirror.test"}
keySecret: shared
source:
  port: 8400
  cache: {persistentVolumeClaim: {claimName: cache}}
  extraArgs: [--timeout=1m]
  affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]}}}
warmer:
  port: 8401
  volume: {persistentVolumeClaim: {claimName: nodes}}
  prune: true
  extraArgs: [--rate=200MB]
  resources: {limits: {memory: 8Gi}}
  nodeSelector: {nvidia.com/gpu.present: "true"}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
rdma: {resources: {rdma/hca: 1}, devices: [mlx5_0, mlx5_1]}
networkPolicy: {enabled: true, from: [{namespaceSelector: {}}], metricsFrom: [{ipBlock: {cidr: 10.0.0.0/8}}]}
extraArgs: [--log-level=debug]
env: [{name: HEADRACE_ENCRYPT, value: never}]
podAnnotations: {k8s.v1.cni.cncf.io/networks: roce}
podLabels: {team: inference}
priorityClassName: system-node-critical
`
)

// One control plane serves all the chart's tests, since it takes seconds to start.
func TestChart(t *testing.T) {
	tools := setting(t, "HEADRACE_TEST_KUBERNETES")
	if !isolate(t) {
		return
	}
	c := startCluster(t, tools)
	t.Run("BadValues", testBadValues)
	t.Run("Configurations", c.testConfigurations)
	t.Run("Pods", func(t *testing.T) {
		needRoot(t)
		c.startControllers(t)
		n := startNodes(t, c)
		t.Run("Volume", n.testVolume)
		t.Run("Hub", n.testHub)
	})
}

func testBadValues(t *testing.T) {
	for _, bad := range []struct{ values, set, want string }{
		{fromHub, "image=", `set image`},
		{fromHub, "model.hub=", `either model.hub or model.volume`},
		{fromVolume, "model.hub=org/name", `either model.hub or model.volume`},
		{fromHub, "model.hub=hf://org/name@main", `write ORG/NAME`},
		{fromHub, "model.revision=main", `git ls-remote`},
		{fromVolume, "model.revision=../../etc", `all 64 digits`},
		{fromVolume, "model.path=a/../..", `inside model.volume`},
		{fromHub, "warmer.nodeSelector=null", `choose the nodes`},
		{fromHub, "warmer.port=7400", `must all differ`},
		{fromHub, "warmer.hostPath=models", `hostPath`},
		{fromHub, "warmers.enabled=false", `warmers`},
	} {
		_, err := try(t.Context(), bad.values, "helm", "template", "chart", "--values", "-", "--set", bad.set)
		if _, message, _ := strings.Cut(errorText(err), "Error:"); !strings.Contains(message, bad.want) {
			t.Errorf("%s: want an error with %q, got %v", bad.set, bad.want, err)
		}
	}
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

// checked is a namespace at the restricted level, in which nothing runs.
const checked = "checked"

// testConfigurations upgrades one release through several, before any controller runs.
func (c *cluster) testConfigurations(t *testing.T) {
	const name = "headrace-3-1-llama"
	c.namespace(t, checked, "restricted")
	var key []byte
	for _, config := range []struct {
		values, set string
		// What Pod Security holds against each pod, or "-" if there is to be none.
		source, warmer string
	}{
		{fromHub, "networkPolicy.enabled=true", "", "hostPath"},
		{fromVolume, "warmer.enabled=false", "", "-"},
		{fromHub, "hostNetwork=true", "hostNetwork", "hostNetwork"},
		{everyOption, "", "", ""},
	} {
		helm(t, checked, "3.1-llama", config.values, "--set", config.set)
		c.checkPod(t, "deployments/"+name+"-source", config.source)
		c.checkPod(t, "daemonsets/"+name+"-warmer", config.warmer)

		now, err := c.secret(t.Context(), checked, name+"-key", "key")
		if config.values == everyOption {
			if err == nil {
				t.Error("the chart keeps a key of its own beside keySecret")
			}
		} else if check(t, err); key == nil {
			key = now
		} else if !bytes.Equal(now, key) {
			t.Error("an upgrade changed the key")
		}
	}

	source := c.checkPod(t, "deployments/"+name+"-source", "")
	warmer := c.checkPod(t, "daemonsets/"+name+"-warmer", "")
	if pattern := "--exclude=a: b #$(HF_TOKEN)"; !slices.ContainsFunc(source.Args, func(arg string) bool {
		return expand(arg, map[string]string{"HF_TOKEN": "secret"}) == pattern
	}) {
		t.Errorf("%q would not give %q", source.Args, pattern)
	}
	if !regexp.MustCompile("^/models/" + someCommit + "-[0-9a-f]{8}$").MatchString(warmer.Args[1]) {
		t.Errorf("%s does not tell a filtered commit from the whole one", warmer.Args[1])
	}
	if got := toJSON([]any{source.Resources.Limits, warmer.Resources.Limits}); got != `[{"rdma/hca":"1"},{"memory":"8Gi","rdma/hca":"1"}]` {
		t.Errorf("the limits are %s", got)
	}
	var policy struct {
		Spec struct {
			Ingress []struct{ Ports []struct{ Port int } }
		}
	}
	c.must(t, "GET", "/apis/networking.k8s.io/v1/namespaces/"+checked+"/networkpolicies/"+name, nil, &policy)
	for rule, ingress := range policy.Spec.Ingress {
		if ingress.Ports[0].Port != source.Ports[rule].ContainerPort || ingress.Ports[1].Port != warmer.Ports[rule].ContainerPort {
			t.Errorf("the policy opens %v, and the pods have %v and %v", ingress.Ports, source.Ports, warmer.Ports)
		}
	}
	if len(policy.Spec.Ingress) != 2 {
		t.Errorf("want a rule for pulls and one for metrics, got %v", policy.Spec.Ingress)
	}
	run(t, "helm", "uninstall", "3.1-llama", "--namespace", checked)
}

// checkPod offers a workload's pod for admission, and its arguments to the command.
func (c *cluster) checkPod(t *testing.T, workload, objection string) container {
	t.Helper()
	var found struct {
		Spec struct {
			Template struct{ Spec json.RawMessage }
		}
	}
	err := c.call(t.Context(), "GET", "/apis/apps/v1/namespaces/"+checked+"/"+workload, nil, &found)
	if objection == "-" && strings.Contains(errorText(err), "404") {
		return container{}
	}
	check(t, err)
	template := found.Spec.Template.Spec
	err = c.call(t.Context(), "POST", in(checked, "pods?dryRun=All"), object{"metadata": object{"name": "trial"}, "spec": template}, nil)
	if objection == "" {
		check(t, err)
	} else if !regexp.MustCompile("violates PodSecurity.*" + objection).MatchString(errorText(err)) {
		t.Errorf("%s: want an objection to %s, got %v", workload, objection, err)
	}

	var spec podSpec
	check(t, json.Unmarshal(template, &spec))
	main := spec.Containers[0]
	line := slices.Concat([]string{binary}, main.Command[1:])
	for _, arg := range main.Args {
		line = append(line, expand(arg, map[string]string{"POD_IP": "fd00::1"}))
	}
	run(t, append(line, "--help")...) // which first parses the rest
	return main
}

func TestPrune(t *testing.T) {
	hash := strings.Repeat
	current, wanted := hash("a", 64), hash("b", 40)+"-01234567"
	kept := []string{".headrace-partial." + wanted, ".headrace-partial.mine", current, "cafe", "mine", "mine\n" + hash("c", 40)}
	old := []string{".pruned", hash("c", 40), hash("b", 40), hash("d", 40) + "-01234567", hash("e", 64), ".headrace-partial." + hash("f", 64)}
	dir := t.TempDir()
	for _, name := range slices.Concat(kept, old) {
		check(t, writeFile(dir+"/"+name+"/weights", nil, 0o644))
	}
	check(t, os.Symlink(current, dir+"/current"))
	kept = append(kept, "current")

	run(t, "sh", "chart/files/prune.sh", dir, current)
	holds(t, dir, slices.Concat(kept, old)...)
	run(t, "sh", "chart/files/prune.sh", dir, wanted)
	holds(t, dir, kept...)
}

func holds(t *testing.T, dir string, want ...string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	check(t, err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		t.Fatalf("%s holds %q, want %q", dir, got, want)
	}
}
