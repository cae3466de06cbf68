package s3

import (
	"bytes"
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/s3test"
	"github.com/headrace/headrace/internal/testhost"
	"github.com/headrace/headrace/s3/internal/lab"
	"github.com/headrace/headrace/s3/rdma"
)

// The gateway is on rxe1, and the client on rxe0.
func inLab(t *testing.T, config Config) rig {
	lab.Need(t)
	config.RDMADevices = []string{"rxe0"}
	return newRig(t, s3test.Gateway(t, "rxe1"), config)
}

// crosses wants the sender's device to have sent enough packets for size bytes, in
// so many requests, and none of those to have had a body.
func (r rig) crosses(sender string, size, requests int, transfer func() Result) {
	r.t.Helper()
	var tokens atomic.Int64
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		s3test.Edited(w, request, next, func(h http.Header, body []byte) []byte {
			if _, served := rdma.Served(h); served && rdma.HasToken(request) && len(body) == 0 && request.ContentLength == 0 {
				tokens.Add(1)
			}
			return body
		})
	})
	before := lab.PacketsSent(r.t, sender)
	result := transfer()
	sent := lab.PacketsSent(r.t, sender) - before
	r.t.Logf("%s sent %d packets for %d bytes in %d requests", sender, sent, size, tokens.Load())
	if sent < int64(max(size/lab.Packet, 1)) || tokens.Load() != int64(requests) || result.Path != RDMA {
		r.t.Errorf("that is wrong, or the result is: %+v", result)
	}
}

func TestRDMACarriesEveryKindOfTransfer(t *testing.T) {
	r := inLab(t, Config{Transport: headrace.RDMA})
	check(t, r.whyNotDirect(t.Context())) // so that no probe is counted for the empty object
	// The gateway's operations have at most 1 MiB, and the client's windows here 5 MiB.
	for key, c := range map[string]struct{ size, requests int }{"empty": {0, 1}, "operations": {3<<20 + 1, 1}, "multipart": {minPartSize + 1, 2}} {
		content := noise(1, c.size)
		r.crosses("rxe0", c.size, c.requests, func() Result { return r.put(key, content) })
		r.crosses("rxe1", c.size, c.requests, func() Result { return r.wantGet(key, GetOptions{}, content) })
		if stored, err := os.ReadFile(filepath.Join(r.server.Dir, key)); err != nil || !bytes.Equal(stored, content) {
			t.Errorf("the file of %q differs (%v)", key, err)
		}
	}
	const offset, length = minPartSize - 99_999, 100_000
	r.crosses("rxe1", length, 1, func() Result {
		return r.wantGet("multipart", GetOptions{Offset: offset, Length: length}, noise(1, minPartSize+1)[offset:])
	})
	r.crosses("rxe1", minPartSize, 2, func() Result {
		object, err := r.Stat(t.Context(), at("multipart"))
		check(t, err)
		reader, err := object.Open(t.Context(), 0, object.Size)
		check(t, err)
		defer reader.Close()
		if got, err := io.ReadAll(reader); err != nil || !bytes.Equal(got, noise(1, minPartSize+1)) {
			t.Errorf("the reader's bytes differ (%v)", err)
		}
		return Result{Path: reader.Path()}
	})
}

func TestRDMAWithGPURegions(t *testing.T) {
	r := inLab(t, Config{Transport: headrace.RDMA})
	testhost.NeedGPU(t)
	r.movesGPUMemory(RDMA)
}

func TestRDMAUnderTheUsualMemlockLimit(t *testing.T) {
	const marker = "HEADRACE_TEST_LIMITED"
	if lab.Need(t); os.Getenv(marker) == "" {
		cmd := exec.CommandContext(t.Context(), "prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock",
			os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), marker+"=1")
		if output, err := cmd.CombinedOutput(); err != nil || !bytes.Contains(output, []byte("--- PASS")) {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	var said strings.Builder
	r, content := inLab(t, Config{Logger: slog.New(slog.NewTextHandler(&said, nil))}), noise(1, minPartSize)
	stored := r.put("a", content)
	if got := r.wantGet("a", GetOptions{}, content); got.Path != RDMA || stored.Path != HTTP || !strings.Contains(said.String(), "memlock") {
		t.Errorf("put %+v, got %+v, and logged %s", stored, got, &said)
	}
}

func TestRDMAIsNotUsedWhereItIsNotOffered(t *testing.T) {
	r := inLab(t, Config{})
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if rdma.IsControl(request) {
			return // as a server does that answers 200 to everything
		} else if rdma.HasToken(request) {
			t.Error("a token was sent without a session")
		}
		next.ServeHTTP(w, request)
	})
	if stored := r.put("a", []byte("content")); stored.Path != HTTP || r.wantGet("a", GetOptions{}, []byte("content")).Path != HTTP {
		t.Error("the path is not HTTP")
	}
}

// ignoreTokens stages a server that makes sessions, and then takes a PUT with a token for an empty one.
func ignoreTokens(t *testing.T, server *s3test.Server, checksums bool, afterwards func()) {
	server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		key, query := path.Base(request.URL.Path), request.URL.Query()
		switch {
		case !rdma.HasToken(request):
			next.ServeHTTP(w, request)
		case request.Method == http.MethodGet:
			_, _ = io.WriteString(w, "content")
		case checksums && request.Header.Get("X-Amz-Checksum-Crc32c") != "":
			w.WriteHeader(http.StatusBadRequest)
		case query.Has("uploadId"):
			w.Header().Set("ETag", `"d41d8cd98f00b204e9800998ecf8427e"`)
		default:
			stored, err := server.SDK.PutObject(t.Context(), &sdk.PutObjectInput{Bucket: new(s3test.Bucket), Key: &key})
			if afterwards(); err != nil || key != "new" {
				t.Errorf("%q has been emptied (%v)", key, err)
				return
			}
			w.Header().Set("ETag", *stored.ETag)
		}
	})
}

func TestRDMATokensThatAreIgnoredLeaveNoEmptyObject(t *testing.T) {
	server, content := inLab(t, Config{}).server, []byte("content")
	client := func(transport headrace.Transport) rig {
		return newRig(t, server, Config{Transport: transport, RDMADevices: []string{"rxe0"}})
	}
	for _, checksums := range []bool{true, false} {
		server.Put(t, "a", "old")
		ignoreTokens(t, server, checksums, func() {})
		for _, key := range []string{"a", "new"} {
			r := client(headrace.RDMA)
			if _, err := r.tryPut(key, content); !isPathError(err) {
				t.Fatalf("got %v", err)
			}
			r.wantObjects(map[string]string{"a": "old"})
		}
		r := client(headrace.Auto)
		if r.put("a", content).Path != HTTP || client(headrace.Auto).wantGet("a", GetOptions{}, content).Path != HTTP {
			t.Error("the path is not HTTP")
		}
		r.wantObjects(map[string]string{"a": "content"})
	}

	ctx, cancel := context.WithCancel(t.Context())
	ignoreTokens(t, server, false, cancel)
	r := client(headrace.Auto)
	_, err := r.Put(ctx, at("new"), r.region(content), PutOptions{})
	wantError(t, err, context.Canceled)
	r.wantObjects(map[string]string{"a": "content"})

	if client(headrace.Auto).put("a", noise(1, minPartSize+1)).Path != HTTP {
		t.Error("the path is not HTTP")
	}
	r.wantObjects(map[string]string{"a": string(noise(1, minPartSize+1))})
}

func TestRDMAReplacesAnObjectInPartsOnlyAtFirst(t *testing.T) {
	r := inLab(t, Config{})
	r.server.Put(t, "a", "old")
	var uploads atomic.Int32
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if request.URL.Query().Has("uploads") && uploads.Add(1) == 1 {
			w.WriteHeader(http.StatusNotImplemented)
			return
		}
		next.ServeHTTP(w, request)
	})
	for i, path := range []Path{HTTP, RDMA, RDMA} {
		if stored := r.put("a", noise(byte(i), 9)); stored.Path != path || uploads.Load() != int32(min(i+1, 2)) {
			t.Errorf("put %+v after %d multipart uploads", stored, uploads.Load())
		}
		r.wantObjects(map[string]string{"a": string(noise(byte(i), 9))})
	}
}

func TestRDMAWritesNothingAfterAFailedCall(t *testing.T) {
	r := inLab(t, Config{Transport: headrace.RDMA})
	r.put("a", noise(1, 100_000))
	ctx, cancel := context.WithCancel(t.Context())
	returned, answered := make(chan struct{}), make(chan int)
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if rdma.IsControl(request) {
			return // the gateway does not learn that the session is over
		} else if !rdma.HasToken(request) {
			next.ServeHTTP(w, request)
			return
		}
		cancel()
		<-returned
		// The adapter gives up on a queue pair that is gone, or else this deadline does.
		late, stop := context.WithTimeout(context.Background(), 3*time.Second)
		defer stop()
		recorder := httptest.NewRecorder()
		next.ServeHTTP(recorder, request.WithContext(late))
		answered <- recorder.Code
	})
	buf := make([]byte, 100_000)
	_, err := r.Get(ctx, at("a"), r.region(buf), GetOptions{})
	wantError(t, err, context.Canceled)
	before := lab.PacketsSent(t, "rxe1")
	close(returned)
	if status := <-answered; status == http.StatusOK || !bytes.Equal(buf, make([]byte, len(buf))) {
		t.Errorf("the late request got %d, or wrote", status)
	}
	t.Logf("the gateway sent %d late packets", lab.PacketsSent(t, "rxe1")-before)
}

func TestRDMAOutlivesItsSessionsAndThenFallsBack(t *testing.T) {
	var said strings.Builder
	r := inLab(t, Config{Logger: slog.New(slog.NewTextHandler(&said, nil))})
	r.put("a", []byte("content"))
	var once sync.Once
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		forgotten := false
		if rdma.HasToken(request) {
			once.Do(func() { forgotten = true })
		}
		if forgotten {
			rdma.WriteError(w, rdma.ErrInvalidToken)
			return
		}
		next.ServeHTTP(w, request)
	})
	if got := r.wantGet("a", GetOptions{}, []byte("content")); got.Path != RDMA || said.Len() > 0 {
		t.Errorf("got %+v, and logged %s", got, &said)
	}
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if rdma.HasToken(request) {
			rdma.WriteError(w, rdma.ErrTransferFailed)
			return
		}
		next.ServeHTTP(w, request)
	})
	if r.put("b", []byte("more")).Path != HTTP || r.wantGet("b", GetOptions{}, []byte("more")).Path != HTTP || strings.Count(said.String(), "falls back") != 1 {
		t.Errorf("the path is not HTTP, or the log is %s", &said)
	}
}
