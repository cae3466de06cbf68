package gateway

import (
	"bytes"
	"crypto/md5"
	"crypto/sha256"
	"encoding/hex"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"go.uber.org/goleak"
)

const (
	testAccessKey, testSecret   = "tester", "a secret/with+odd=signs"
	otherAccessKey, otherSecret = "other", "another secret"
)

var testBucket = aws.String("bucket")

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fixture is a gateway with one bucket, and clients of it.
type fixture struct {
	*Gateway
	t    *testing.T
	dir  string
	http *http.Client
	sdk  *s3.Client
	// signer and signedAt sign the requests of send.
	signer   aws.Credentials
	signedAt time.Time
}

func start(t *testing.T, adjust ...func(*Config)) *fixture {
	t.Helper()
	dir := t.TempDir()
	check(t, os.Mkdir(filepath.Join(dir, *testBucket), 0o755))
	return startIn(t, dir, adjust...)
}

func startIn(t *testing.T, dir string, adjust ...func(*Config)) *fixture {
	t.Helper()
	config := Config{
		Listen: "127.0.0.1:0", Credentials: map[string]string{testAccessKey: testSecret, otherAccessKey: otherSecret},
		Timeout: 2 * time.Minute, Logger: slog.New(slog.NewTextHandler(t.Output(), nil)),
	}
	for _, change := range adjust {
		change(&config)
	}
	g, err := Serve(dir, config)
	check(t, err)
	transport := &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 64}
	f := &fixture{Gateway: g, t: t, dir: dir, http: &http.Client{Transport: transport, Timeout: 3 * time.Minute}}
	f.signer = aws.Credentials{AccessKeyID: testAccessKey, SecretAccessKey: testSecret}
	f.sdk = s3.New(s3.Options{
		BaseEndpoint: aws.String(g.URL()), UsePathStyle: true, Region: "eu-west-3", HTTPClient: f.http, Retryer: aws.NopRetryer{},
		Credentials:                credentials.StaticCredentialsProvider{Value: f.signer},
		RequestChecksumCalculation: aws.RequestChecksumCalculationWhenSupported,
		ResponseChecksumValidation: aws.ResponseChecksumValidationWhenSupported,
	})
	t.Cleanup(func() {
		transport.CloseIdleConnections()
		check(t, g.Close())
	})
	return f
}

func (f *fixture) restart() *fixture {
	f.t.Helper()
	check(f.t, f.Close())
	return startIn(f.t, f.dir)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

func refused(t *testing.T, err error, code string) {
	t.Helper()
	if answer, ok := errors.AsType[smithy.APIError](err); !ok || answer.ErrorCode() != code {
		t.Errorf("got %v, want %s", err, code)
	}
}

func noise(seed byte, size int) string {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return string(data)
}

func etagOf(data string) string { return fmt.Sprintf(`"%x"`, md5.Sum([]byte(data))) }

// request takes a line such as "GET /bucket/key?query", and headers as "Name: value".
func (f *fixture) request(line, body string, headers ...string) *http.Request {
	f.t.Helper()
	method, target, _ := strings.Cut(line, " ")
	r, err := http.NewRequestWithContext(f.t.Context(), method, f.URL()+target, strings.NewReader(body))
	check(f.t, err)
	sum := sha256.Sum256([]byte(body))
	r.Header.Set("X-Amz-Content-Sha256", hex.EncodeToString(sum[:]))
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		if r.Header.Set(name, value); name == "Host" {
			r.Host = value
		}
	}
	return r
}

func (f *fixture) sign(r *http.Request) *http.Request {
	f.t.Helper()
	at := f.signedAt
	if at.IsZero() {
		at = time.Now()
	}
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })
	check(f.t, signer.SignHTTP(f.t.Context(), f.signer, r, r.Header.Get("X-Amz-Content-Sha256"), "s3", "us-east-1", at))
	return r
}

type answer struct {
	*http.Response
	t    *testing.T
	body string
}

func (f *fixture) do(r *http.Request) answer {
	f.t.Helper()
	response, err := f.http.Do(r)
	check(f.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check(f.t, err)
	return answer{response, f.t, string(body)}
}

func (f *fixture) send(line, body string, headers ...string) answer {
	f.t.Helper()
	return f.do(f.sign(f.request(line, body, headers...)))
}

// is takes a status, or a status and an error code: "404 NoSuchKey".
func (a answer) is(want string) answer {
	a.t.Helper()
	if got := strings.TrimSpace(fmt.Sprint(a.StatusCode, " ", a.field("Code"))); got != want {
		a.t.Errorf("%s %.100s %v: %s, want %s\n%.500s", a.Request.Method, a.Request.URL.RequestURI(), a.Request.Header, got, want, a.body)
	}
	return a
}

// field returns an element of the document's top level.
func (a answer) field(name string) string {
	var document struct {
		Fields []element `xml:",any"`
	}
	_ = xml.Unmarshal([]byte(a.body), &document)
	if i := slices.IndexFunc(document.Fields, func(e element) bool { return e.XMLName.Local == name }); i >= 0 {
		return document.Fields[i].Value
	}
	return ""
}

func (a answer) has(headers ...string) answer {
	a.t.Helper()
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		equal(a.t, a.Request.URL.RequestURI()+": "+name, a.Header.Get(name), value)
	}
	return a
}

func (a answer) holds(want string) answer {
	a.t.Helper()
	if a.body != want {
		a.t.Errorf("%s holds %d bytes, %.40q; want %d, %.40q", a.Request.URL.RequestURI(), len(a.body), a.body, len(want), want)
	}
	return a
}

func (f *fixture) put(key, data string) {
	f.t.Helper()
	_, err := f.sdk.PutObject(f.t.Context(), &s3.PutObjectInput{Bucket: testBucket, Key: &key, Body: strings.NewReader(data)})
	check(f.t, err)
}

// get has the SDK verify the checksum.
func (f *fixture) get(key, want string) *s3.GetObjectOutput {
	f.t.Helper()
	out, err := f.sdk.GetObject(f.t.Context(), &s3.GetObjectInput{Bucket: testBucket, Key: &key})
	check(f.t, err)
	defer out.Body.Close()
	got, err := io.ReadAll(out.Body)
	if check(f.t, err); !bytes.Equal(got, []byte(want)) {
		f.t.Errorf("%q holds %d bytes, %.40q; want %d, %.40q", key, len(got), got, len(want), want)
	}
	return out
}

func (f *fixture) lists(want ...string) {
	f.t.Helper()
	out, err := f.sdk.ListObjectsV2(f.t.Context(), &s3.ListObjectsV2Input{Bucket: testBucket})
	check(f.t, err)
	var got []string
	for _, object := range out.Contents {
		got = append(got, *object.Key)
	}
	if !slices.Equal(got, want) {
		f.t.Errorf("the bucket lists %q, want %q", got, want)
	}
}

func (f *fixture) path(key string) string { return filepath.Join(f.dir, *testBucket, key) }

func (f *fixture) write(key, data string) {
	f.t.Helper()
	check(f.t, os.MkdirAll(filepath.Dir(f.path(key)), 0o755))
	check(f.t, os.WriteFile(f.path(key), []byte(data), 0o644))
}

// leftovers returns the files of the gateway's state, other than its version.
func (f *fixture) leftovers() (files []string) {
	_ = filepath.WalkDir(f.path(".headrace"), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && entry.Name() != "format" {
			files = append(files, path)
		}
		return nil
	})
	return files
}

// isTidy waits, since a request clears up after it has answered.
func (f *fixture) isTidy() {
	f.t.Helper()
	until(f.t, "the gateway's state to be empty", func() bool { return f.leftovers() == nil })
}

func until(t *testing.T, what string, done func() bool) {
	t.Helper()
	for began := time.Now(); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
