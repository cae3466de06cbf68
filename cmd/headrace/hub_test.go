package main

import (
	"context"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/headrace/headrace/internal/hubtest"
)

const onHub = "hf://" + hubtest.Repo

// hubShell has a stand-in for the Hub, whose model is the directory "model".
func hubShell(t *testing.T, opts hubtest.Options) (_ shell, _ *hubtest.Hub, commit string) {
	sh, h := newShell(t), hubtest.Start(opts)
	t.Cleanup(h.Close)
	sh.write("model/weights", 8<<20)
	return sh.with("HF_ENDPOINT=" + h.URL), h, h.Push("main", map[string]string{"weights": sh.content("model/weights")})
}

func (s shell) content(name string) string {
	s.t.Helper()
	content, err := os.ReadFile(s.path(name))
	check(s.t, err)
	return string(content)
}

func TestKilledHubPullResumes(t *testing.T) {
	t.Parallel()
	sh, h, commit := hubShell(t, hubtest.Options{})
	h.Tamper(func(ctx context.Context, _ string, offset int64, _ []byte) error {
		if offset >= 5<<20 {
			<-ctx.Done()
		}
		return ctx.Err()
	})
	sh = sh.with("HEADRACE_KEY=")
	first := sh.start("pull", onHub, "dest", "--timeout=5m")
	first.await(first.stderr, `5(\.0)? MiB of 8`)
	first.signal(os.Kill).exits(-1)
	sh.lacks("dest")
	h.Tamper(nil)
	sh.succeeds("pull", "--json", onHub, "dest").reports(record{"commit": commit, "fetched_bytes": 3 << 20, "transport": "http", "encrypted": false})
	if sh.content("dest/weights") != sh.content("model/weights") {
		t.Error("the weights differ")
	}
	sh.with("HOME="+sh.path("home")).succeeds("pull", onHub, "dest")
	sh.lacks("home") // and so any key
}

func TestServedHubFillsTheHubsCache(t *testing.T) {
	t.Parallel()
	sh, _, commit := hubShell(t, hubtest.Options{Gated: true, Token: "right"})
	sh.fails(exitFailure, `org/name is gated, and no token is set: .*HF_TOKEN`, "pull", onHub, "dest")
	sh.lacks(".headrace-partial.dest")
	refused := sh.serve(onHub, "--cache-dir=served").exits(exitFailure)
	match(t, refused.stderr, `is gated`)

	server := sh.with("HF_TOKEN=right").serve(onHub, "--cache-dir=served")
	pulled := sh.with("HF_HOME=hf", "HF_ENDPOINT=").succeeds("pull", server.address(), "--hub-cache", "--expect", commit)
	match(t, pulled.stdout, `; commit `+commit+`, version [0-9a-f]{64}\n`)
	dir := server.await(server.stderr, `Verified 1 file, .* in (\S+); commit `+commit)
	for _, copied := range []string{dir, "hf/hub/models--org--name/snapshots/" + commit} {
		if sh.content(copied+"/weights") != sh.content("model/weights") || !strings.HasPrefix(dir, sh.path("served/sources/")) {
			t.Errorf("%s has other weights, or %s is not in the cache directory", copied, dir)
		}
	}
	server.signal(os.Interrupt).exits(0)
}

func TestEncryptAlwaysRefusesAPlainHub(t *testing.T) {
	t.Parallel()
	sh, h, _ := hubShell(t, hubtest.Options{})
	h.Intercept(func(http.ResponseWriter, *http.Request) bool { t.Error("a request was made"); return false })
	sh.fails(exitFailure, `HF_ENDPOINT is not https`, "pull", onHub, "dest", "--encrypt=always")
	match(t, sh.serve(onHub, "--encrypt=always").exits(exitFailure).stderr, `HF_ENDPOINT is not https`)
}
