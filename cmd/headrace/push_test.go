package main

import (
	"bytes"
	"errors"
	"net/http"
	"os"
	"sync"
	"testing"

	"github.com/headrace/headrace/internal/s3test"
)

func withGateway(t *testing.T, devices ...string) (shell, *s3test.Server) {
	server := s3test.Gateway(t, devices...)
	return newShell(t).with(s3test.Environment(server.URL)...).with("HEADRACE_TIMEOUT=5m"), server
}

func TestPushAndPullBack(t *testing.T) {
	t.Parallel()
	s, server := withGateway(t)
	s = s.with("HEADRACE_KEY=", "HEADRACE_KEY_FILE=absent") // S3 needs no cluster key
	s.write("model/weights", 1000)
	s.write("model/sub/config", 10)
	s.write("model/left.out", 1)
	s.succeeds("push", "model", "s3://models/llama", "--exclude", "*.out", "--transport", "tcp", "--json").
		reports(record{"target": "s3://models/llama/", "files": 2.0, "bytes": 1010.0, "transport": "http", "encrypted": false})
	match(t, s.succeeds("push", "model/sub/", "s3://models/llama/sub/", "--transport", "tcp").stdout, `^Pushed 1 file, 10 B to s3://models/llama/sub/ in .* over http, not encrypted\n$`)
	s.succeeds("pull", "s3://models/llama", "copy", "--json").reports(record{"files": 2.0, "bytes": 1010.0})
	if objects := server.Objects(t); len(objects) != 2 || len(objects["llama/weights"]) != 1000 {
		t.Errorf("the bucket has %.20q", objects)
	}
}

func TestMinIOPushAndPull(t *testing.T) {
	t.Parallel()
	s := newShell(t).with(s3test.Environment(s3test.MinIO(t).URL)...).with("HEADRACE_TIMEOUT=5m")
	s.write("model/weights", 17<<20)
	s.write("model/empty", 0)
	s.write("model/a b/é+%2F&?#", 10)
	s.succeeds("push", "model", "s3://models/llama", "--json").reports(record{"files": 3.0, "transport": "http"})
	s.succeeds("push", "model/empty", "s3://models/llama-2")
	version := s.succeeds("pull", "model", "local", "--json").reports(record{})["version"]
	s.succeeds("pull", "s3://models/llama", "copy", "--json").reports(record{"version": version, "transport": "http"})
	s.succeeds("pull", "s3://models/llama/", "copy", "--json").reports(record{"version": version, "fetched_bytes": 0.0})
	s.succeeds("pull", "s3://models/llama/weights", "one", "--json").reports(record{"files": 1.0, "bytes": float64(17 << 20)})
	s.fails(1, `no key has this prefix`, "pull", "s3://models/llam", "none")
}

func TestWrongPushes(t *testing.T) {
	t.Parallel()
	s, _ := withGateway(t)
	s.write("model/weights", 1)
	s.fails(2, `push takes DIR and s3://`, "push", "model")
	s.fails(2, `not of the form s3://`, "push", "s3://models/llama", "model")
	s.fails(2, `rdma or tcp`, "push", "model", "s3://models", "--transport", "shm")
	s.succeeds("push", "model", "s3://models")
	for _, call := range [][]string{{"push", "model", "s3://models"}, {"pull", "s3://models", "copy"}} {
		s.fails(1, `not encrypted`, append(call, "--encrypt", "always")...)
		s.fails(1, `rdma`, append(call, "--transport", "rdma", "--rdma-devices", "absent", "--log-level", "error")...)
	}
	s.with("AWS_SECRET_ACCESS_KEY=wrong").fails(1, `SignatureDoesNotMatch`, "push", "model", "s3://models")
}

func TestAnInterruptedPushAbortsItsUpload(t *testing.T) {
	t.Parallel()
	s, server := withGateway(t)
	s.write("model/weights", 9<<20)
	sending, interrupted := make(chan struct{}), make(chan struct{})
	announce := sync.OnceFunc(func() { close(sending) })
	server.Stage(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Method == http.MethodPut {
			announce()
			<-interrupted
			return
		}
		next.ServeHTTP(w, r)
	})
	defer close(interrupted)
	p := s.start("push", "model", "s3://models", "--transport", "tcp")
	until(t, "a part is sent", func() bool {
		select {
		case <-sending:
			return true
		default:
			return p.hasEnded()
		}
	})
	p.signal(os.Interrupt).exits(1)
	if objects := server.Objects(t); len(objects) > 0 {
		t.Errorf("the bucket has %.20q", objects)
	}
}

func TestPushAndPullByRDMAInLab(t *testing.T) {
	needLab(t)
	s, _ := withGateway(t, "rxe1")
	const size = 3 << 20
	s.write("model/weights", size)
	crosses(t, "rxe1", func() int64 {
		s.succeeds("push", "model", "s3://models/llama", "--rdma-devices", "rxe0", "--json").reports(record{"transport": "rdma", "encrypted": false})
		return size
	})
	crosses(t, "rxe0", func() int64 {
		s.succeeds("pull", "s3://models/llama", "copy", "--rdma-devices", "rxe0", "--json").reports(record{"transport": "rdma", "encrypted": false})
		return size
	})
	sent, errSent := os.ReadFile(s.path("model/weights"))
	got, errGot := os.ReadFile(s.path("copy/weights"))
	if check(t, errors.Join(errSent, errGot)); !bytes.Equal(sent, got) {
		t.Error("the bytes differ")
	}
}
