package main

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/headrace/headrace/internal/testhost"
)

// A model is distilbert/distilgpt2 in the Hub's cache, served by the binary that
// users get. scripts/test provides both.
type model struct {
	shell
	server *process
	files  map[string]string
	bytes  int64
}

// weightsSHA256 is the hash that the Hub publishes for model.safetensors.
const weightsSHA256 = "e1ff18884359fe8beb795a5f414feb85a6ce3d929ad019c0d958c039d2b94a1b"

// serveModel finds the host's files under root.
func serveModel(t *testing.T, root string) model {
	snapshot, binary := os.Getenv("HEADRACE_TEST_MODEL"), os.Getenv("HEADRACE_TEST_BINARY")
	testhost.Need(t, snapshot != "" && binary != "", "HEADRACE_TEST_MODEL and HEADRACE_TEST_BINARY, which scripts/test sets")
	snapshot = root + snapshot
	m := model{shell: newShell(t)}
	m.binary = root + binary
	if blob, err := os.Readlink(filepath.Join(snapshot, "model.safetensors")); err != nil || !strings.HasPrefix(blob, "../../blobs/") {
		t.Fatalf("%s is not a snapshot in the Hub's cache: its weights link to %q (%v)", snapshot, blob, err)
	}
	m.server = m.serve(snapshot)
	m.files = m.describe(snapshot)
	if !strings.HasSuffix(m.files["/model.safetensors"], weightsSHA256) {
		t.Fatalf("%s does not hold the weights of distilgpt2", snapshot)
	}
	for name := range m.files {
		info, err := os.Stat(snapshot + name)
		if check(t, err); !info.IsDir() {
			m.bytes += info.Size()
		}
	}
	return m
}

func (m model) arrives(t *testing.T, transport string, encrypted bool, flags ...string) {
	sh, dest := m.in(t), t.TempDir()+"/model"
	args := append([]string{"pull", "--json", m.server.address(), dest}, flags...)
	pull := sh.succeeds(args...)
	pull.reports(record{"transport": transport, "encrypted": encrypted, "bytes": m.bytes, "fetched_bytes": m.bytes, "version": m.server.version()})
	t.Log(strings.TrimSpace(pull.stdout.String()))
	if got := sh.describe(dest); !maps.Equal(got, m.files) {
		t.Fatalf("got\n%q\nwant\n%q", got, m.files)
	}
	if info, err := os.Lstat(dest + "/model.safetensors"); err != nil || !info.Mode().IsRegular() {
		t.Fatalf("the weights are not a regular file (%v)", err)
	}
	sh.succeeds(args...).reports(record{"fetched_bytes": 0})
}

func TestModel(t *testing.T) {
	m := serveModel(t, "")
	t.Run("default", func(t *testing.T) { m.arrives(t, sameHost, false) })
	t.Run("tcp", func(t *testing.T) { m.arrives(t, "tcp", false, "--transport=tcp") })
	t.Run("tls", func(t *testing.T) { m.arrives(t, "tcp", true, "--encrypt=always") })
	m.server.signal(os.Interrupt).exits(0)
}
