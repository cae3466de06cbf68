// Package s3test starts S3 servers for the tests of our client: the gateway behind
// a proxy that stages faults, and MinIO.
package s3test

import (
	"context"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/headrace/headrace/s3/gateway"
)

// Bucket exists on every server.
const Bucket = "models"

// Patience is for what must happen; never a speed target.
const Patience = 5 * time.Minute

const (
	accessKey = "headrace-test"
	secretKey = "headrace-test-secret"
)

// A Server runs until its test ends.
type Server struct {
	URL string
	// Dir holds the files of Bucket, on a gateway.
	Dir string
	// SDK is another client, for the server itself: no fault applies to it.
	SDK *sdk.Client

	fault atomic.Pointer[Fault]
}

// A Fault stands between a client and the gateway, which is next.
type Fault func(w http.ResponseWriter, r *http.Request, next http.Handler)

// Stage makes every later request go through fault, or through none if it is nil.
func (s *Server) Stage(fault Fault) { s.fault.Store(&fault) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Gateway starts one, which uses the named RDMA devices or all.
func Gateway(t testing.TB, devices ...string) *Server {
	root := t.TempDir()
	s := &Server{Dir: filepath.Join(root, Bucket)}
	check(t, os.Mkdir(s.Dir, 0o755))
	g, err := gateway.Serve(root, gateway.Config{
		Credentials: map[string]string{accessKey: secretKey}, Listen: "127.0.0.1:0", RDMADevices: devices,
		Timeout: Patience, Logger: slog.New(slog.DiscardHandler),
	})
	check(t, err)
	t.Cleanup(func() { check(t, g.Close()) })
	target, err := url.Parse(g.URL())
	check(t, err)

	behind := &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 64}
	t.Cleanup(behind.CloseIdleConnections)
	next := &httputil.ReverseProxy{Transport: behind, ErrorLog: log.New(io.Discard, "", 0), Rewrite: func(r *httputil.ProxyRequest) {
		r.Out.URL.Scheme, r.Out.URL.Host = target.Scheme, target.Host // the Host header is signed, and stays
	}}
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if fault := s.fault.Load(); fault != nil && *fault != nil {
			(*fault)(w, r, next)
		} else {
			next.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(proxy.Close)
	s.URL, s.SDK = proxy.URL, newSDK(g.URL(), behind)
	return s
}

// MinIO starts the one in $HEADRACE_TEST_S3_TOOLS, and skips the test if that is not set.
func MinIO(t testing.TB) *Server {
	tools := os.Getenv("HEADRACE_TEST_S3_TOOLS")
	if tools == "" {
		t.Skip("needs MinIO: run scripts/test-s3")
	}
	free, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	check(t, free.Close())
	home := t.TempDir()
	ctx, stop := context.WithCancel(context.Background())
	cmd := exec.CommandContext(ctx, filepath.Join(tools, "minio"), "server", "--quiet", "--address", free.Addr().String(), filepath.Join(home, "data"))
	cmd.Env = []string{"HOME=" + home, "MINIO_ROOT_USER=" + accessKey, "MINIO_ROOT_PASSWORD=" + secretKey, "MINIO_BROWSER=off", "MINIO_UPDATE=off", "MINIO_CI_CD=on"}
	cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
	ended := make(chan struct{})
	t.Cleanup(stop)
	check(t, cmd.Start())
	go func() {
		defer close(ended)
		_ = cmd.Wait()
	}()
	transport := new(http.Transport)
	t.Cleanup(func() {
		transport.CloseIdleConnections()
		stop()
		<-ended
	})

	s := &Server{URL: "http://" + free.Addr().String()}
	s.SDK = newSDK(s.URL, transport)
	for deadline := time.After(Patience); ; {
		if _, err = s.SDK.CreateBucket(ctx, &sdk.CreateBucketInput{Bucket: new(Bucket)}); err == nil {
			return s
		}
		select {
		case <-time.After(50 * time.Millisecond):
		case <-ended:
			t.Fatalf("MinIO has ended: %v", cmd.ProcessState)
		case <-deadline:
			t.Fatalf("MinIO does not come up: %v", err)
		}
	}
}

// Settings returns those of a client of the endpoint.
func Settings(endpoint string) *aws.Config {
	return &aws.Config{Region: "us-east-1", BaseEndpoint: &endpoint, Credentials: credentials.NewStaticCredentialsProvider(accessKey, secretKey, "")}
}

func newSDK(endpoint string, transport *http.Transport) *sdk.Client {
	return sdk.NewFromConfig(*Settings(endpoint), func(o *sdk.Options) {
		o.UsePathStyle, o.HTTPClient, o.Retryer = true, &http.Client{Transport: transport}, aws.NopRetryer{}
		o.RequestChecksumCalculation, o.ResponseChecksumValidation = aws.RequestChecksumCalculationWhenRequired, aws.ResponseChecksumValidationWhenRequired
	})
}

// Environment returns the variables for a client of the endpoint, as NAME=VALUE.
func Environment(endpoint string) []string {
	return []string{
		"AWS_ENDPOINT_URL=" + endpoint, "AWS_ACCESS_KEY_ID=" + accessKey, "AWS_SECRET_ACCESS_KEY=" + secretKey,
		"AWS_CONFIG_FILE=" + os.DevNull, "AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull, "AWS_EC2_METADATA_DISABLED=true",
	}
}

// Setenv puts Environment in place of the user's own settings, until the test ends.
func Setenv(t testing.TB, endpoint string) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	for _, variable := range Environment(endpoint) {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

// Put stores an object without a checksum. It may be called from any goroutine.
func (s *Server) Put(t testing.TB, key, content string) {
	if _, err := s.SDK.PutObject(t.Context(), &sdk.PutObjectInput{Bucket: new(Bucket), Key: &key, Body: strings.NewReader(content)}); err != nil {
		t.Error(err)
	}
}

// Objects returns the content of each key in Bucket. It fails the test if an
// upload is unfinished.
func (s *Server) Objects(t testing.TB) map[string]string {
	t.Helper()
	uploads, err := s.SDK.ListMultipartUploads(t.Context(), &sdk.ListMultipartUploadsInput{Bucket: new(Bucket)})
	if check(t, err); len(uploads.Uploads) > 0 {
		t.Fatalf("the upload of %q is unfinished", *uploads.Uploads[0].Key)
	}
	listing, err := s.SDK.ListObjectsV2(t.Context(), &sdk.ListObjectsV2Input{Bucket: new(Bucket)})
	check(t, err)
	objects := map[string]string{}
	for _, listed := range listing.Contents {
		object, err := s.SDK.GetObject(t.Context(), &sdk.GetObjectInput{Bucket: new(Bucket), Key: listed.Key})
		check(t, err)
		content, err := io.ReadAll(object.Body)
		check(t, err)
		check(t, object.Body.Close())
		objects[*listed.Key] = string(content)
	}
	return objects
}

// Edited answers as next does, after edit has changed that answer.
func Edited(w http.ResponseWriter, r *http.Request, next http.Handler, edit func(header http.Header, body []byte) []byte) {
	recorder := httptest.NewRecorder()
	next.ServeHTTP(recorder, r)
	for name, values := range recorder.Header() {
		w.Header()[name] = values
	}
	body := edit(w.Header(), recorder.Body.Bytes())
	w.WriteHeader(recorder.Code)
	_, _ = w.Write(body)
}
