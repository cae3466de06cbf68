package deploy_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"
)

// testHub fills nodes with a private model of the Hub, under the restricted Pod Security level.
func (n *nodes) testHub(t *testing.T) {
	f := fleet{n, t, "locked", "/var/lib/headrace/llama"}
	origin := scratch + "/hub"
	writeModel(t, origin, "from the Hub")
	var downloaded atomic.Int64
	proceed := make(chan struct{})
	endpoint, stopHub := startHub(t, origin, "hf_secret", proceed, &downloaded)
	check(t, os.Remove(origin+"/base.bin")) // which the release leaves out

	n.namespace(t, f.namespace, "restricted")
	n.must(t, "POST", in(f.namespace, "secrets"), object{"metadata": object{"name": "hub"}, "stringData": object{"token": "hf_secret\n"}}, nil)
	apply(t, f.namespace, "node-volume.yaml")
	run(t, "kubectl", "wait", "--namespace", f.namespace, "--for=jsonpath={.status.phase}=Bound", "--timeout="+patience.String(), "pvc/llama-on-nodes")
	all := []string{"locked-1", "locked-2"}
	for node, pool := range map[string]string{all[0]: "locked", all[1]: "locked", "locked-source": "locked-source"} {
		n.add(t, node, pool)
		run(t, "install", "--directory", "--owner=65532", onNode(node, f.dir))
	}
	notes := helm(t, f.namespace, "llama", `
image: headrace:test
model: {hub: org/name, revision: "`+someCommit+`", exclude: [base.*]}
hub: {tokenSecret: hub, endpoint: "`+endpoint+`"}
source: {nodeSelector: {pool: locked-source}, cache: {persistentVolumeClaim: {claimName: llama-on-nodes}}}
warmer: {nodeSelector: {pool: locked}, volume: {persistentVolumeClaim: {claimName: llama-on-nodes}}}
`)
	n.proxy(t, f.namespace, "headrace-llama")

	t.Log("The Service leads to a source that is still downloading")
	source := f.source()
	until(n.ctx, t, "the Service's endpoint", func() bool {
		address, err := n.endpoint(f.namespace, "headrace-llama")
		check(t, err)
		return address != ""
	})
	if source.isReady() {
		t.Error("the source is ready without its model")
	}

	t.Log("The nodes and an init container fill, and the Hub is read once")
	apply(t, f.namespace, "init-container.yaml", "IMAGE", "headrace:test", "REVISION", someCommit)
	close(proceed)
	f.follow(notes)
	revision := source.Metadata.Labels["headrace/revision"]
	f.hold(revision, origin, all...)
	f.reads("own-copy", origin)
	until(n.ctx, t, "the source to be ready", source.isReady)
	if got := downloaded.Load(); got < weights || got >= 2*weights {
		t.Errorf("the Hub sent %d bytes of a model of %d", got, weights)
	}

	t.Log("With the Hub and the source down, warmers that restart become ready")
	stopHub()
	n.cordon(t, "locked-source", true)
	n.must(t, "DELETE", source.path(), nil, nil)
	n.await(t, "the source to be gone", 0, func(p *pod) bool { return p.is(f.namespace, "source") })
	before := n.await(t, "the warmers", len(all), func(p *pod) bool { return p.is(f.namespace, "warmer") })
	for _, p := range before {
		n.must(t, "DELETE", p.path(), nil, nil)
	}
	f.warmers(someCommit, len(all), func(p *pod) bool { return !slices.Contains(before, p) && p.isReady() })
	f.hold(revision, origin, all...)

	t.Log("The source comes back from its cache, with the Hub still down")
	n.cordon(t, "locked-source", false)
	until(n.ctx, t, "the next source to be ready", f.source().isReady)
}

// startHub offers the files of dir as someCommit of org/name. Downloads wait for proceed.
func startHub(t *testing.T, dir, token string, proceed <-chan struct{}, downloaded *atomic.Int64) (endpoint string, stop func()) {
	entries, err := os.ReadDir(dir)
	check(t, err)
	routes := http.NewServeMux()
	var listing []object
	for _, entry := range entries {
		content := []byte(readFile(t, dir+"/"+entry.Name()))
		listing = append(listing, object{
			"type": "file", "path": entry.Name(), "size": len(content), "lfs": object{"oid": fmt.Sprintf("%x", sha256.Sum256(content))},
		})
		routes.HandleFunc("/org/name/resolve/"+someCommit+"/"+entry.Name(), func(w http.ResponseWriter, r *http.Request) {
			select {
			case <-proceed:
				http.ServeContent(countedResponse{w, downloaded}, r, "", time.Time{}, bytes.NewReader(content))
			case <-r.Context().Done():
			}
		})
	}
	for path, answer := range map[string]any{"revision/": object{"sha": someCommit}, "tree/": listing} {
		routes.HandleFunc("/api/models/org/name/"+path+someCommit, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, toJSON(answer)) })
	}

	listener, err := net.Listen("tcp", gateway+":0")
	check(t, err)
	server := httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+token {
			http.Error(w, "the model is private", http.StatusUnauthorized)
			return
		}
		routes.ServeHTTP(w, r)
	})}}
	server.Start()
	stop = func() {
		server.CloseClientConnections() // the pods outlive it
		server.Close()
	}
	t.Cleanup(stop)
	return server.URL, stop
}

type countedResponse struct {
	http.ResponseWriter
	total *atomic.Int64
}

func (c countedResponse) Write(p []byte) (int, error) {
	return counting{c.ResponseWriter, c.total}.Write(p)
}
