package s3

import (
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/s3test"
)

func TestURLs(t *testing.T) {
	for text, want := range map[string]Location{
		"s3://b": {"b", ""}, "S3://b/": {"b", ""}, "\ts3://b/a b/%41?x/\r\n": {"b", "a b/%41?x/"}, "s3://Old_Name//a": {"Old_Name", "/a"},
	} {
		if got, err := ParseURL(text); got != want || err != nil {
			t.Errorf("%q: got %q and %v", text, got, err)
		}
	}
	for text, want := range map[string]string{
		"b/a": "not of the form", "http://b/a": "not of the form", "s3://": "not the name", "s3://../a": "not the name", "s3://a@b": "not the name",
		"s3://host:9000/b": "AWS_ENDPOINT_URL", "s3://b/\xff": "not UTF-8", "s3://b/" + strings.Repeat("a", maxKey+1): "limit",
	} {
		_, err := ParseURL(text)
		wantError(t, err, nil, want)
	}
}

func FuzzURL(f *testing.F) {
	f.Add("s3://bucket/a/b")
	f.Fuzz(func(t *testing.T, text string) {
		if l, err := ParseURL(text); err == nil {
			if again, err := ParseURL(l.String()); again != l || err != nil || url.PathEscape(l.Bucket) != l.Bucket {
				t.Errorf("%q came back as %q and %v", l, again, err)
			}
		}
	})
}

func TestWrongSettings(t *testing.T) {
	for want, config := range map[string]Config{
		"rdma or tcp":   {Transport: headrace.SharedMemory},
		"not encrypted": {Transport: headrace.RDMA, Encrypt: headrace.EncryptAlways},
		"5 MiB":         {PartSize: 1},
		"negative":      {Wait: -1},
		"https://":      {AWS: s3test.Settings("127.0.0.1:9000")},
	} {
		_, err := New(t.Context(), config)
		wantError(t, err, nil, want)
	}
}

// This and the next two tests only decide, and send nothing.
func TestAWSBucketsHaveTheirOwnHosts(t *testing.T) {
	c, err := New(t.Context(), Config{AWS: &aws.Config{Region: "eu-north-1"}})
	check(t, err)
	defer c.Close()
	for name, want := range map[string]string{"models": "https://models.s3.eu-north-1.amazonaws.com", "a.b.c": "https://s3.eu-north-1.amazonaws.com/a.b.c"} {
		if b, err := c.bucket(t.Context(), name); err != nil || b.url.String() != want || b.service != "s3" {
			t.Errorf("got %+v and %v", b, err)
		}
	}
}

func TestAnEndpointHasItsBucketsInThePathOrTheHost(t *testing.T) {
	for style, want := range map[string]string{"": "https://localhost:9000/base/models", "Virtual": "https://models.localhost:9000/base"} {
		t.Setenv("AWS_S3_ADDRESSING_STYLE", style+"\n")
		c, err := New(t.Context(), Config{AWS: s3test.Settings("https://localhost:9000/base/"), Transport: headrace.TCP})
		check(t, err)
		if b, err := c.bucket(t.Context(), "models"); err != nil || b.url.String() != want {
			t.Errorf("got %+v and %v", b, err)
		}
		check(t, c.Close())
	}
}

func TestPlainHTTPStaysOnTheHost(t *testing.T) {
	const here, elsewhere = "127.0.0.1", "192.0.2.1"
	for _, c := range []struct {
		encrypt             headrace.Encryption
		scheme, host, proxy string
		permitted           bool
	}{
		{headrace.EncryptAuto, "http", here, "", true},
		{headrace.EncryptAuto, "http", elsewhere, "", false},
		{headrace.EncryptAuto, "http", here, elsewhere, false},
		{headrace.EncryptAuto, "https", elsewhere, "", true},
		{headrace.EncryptNever, "http", elsewhere, "", true},
		{headrace.EncryptAlways, "http", here, "", false},
	} {
		w := &watcher{Transport: new(http.Transport), encrypt: c.encrypt}
		if c.proxy != "" {
			w.Proxy = http.ProxyURL(&url.URL{Host: c.proxy})
		}
		if err := w.permit(t.Context(), &http.Request{URL: &url.URL{Scheme: c.scheme, Host: c.host}}); (err == nil) != c.permitted {
			t.Errorf("%+v: got %v", c, err)
		} else if err != nil && c.encrypt == headrace.EncryptAuto {
			wantError(t, err, nil, "an https one in AWS_ENDPOINT_URL", "--encrypt never", "HEADRACE_ENCRYPT=never")
		}
	}
}

func uploadWith(t *testing.T, config Config) (Result, error) {
	config.Transport, config.Timeout = headrace.TCP, s3test.Patience
	c, err := New(t.Context(), config)
	check(t, err)
	defer c.Close()
	return c.Upload(t.Context(), at("a"), strings.NewReader("content"), 7, UploadOptions{})
}

func TestTheUsualVariables(t *testing.T) {
	headers := make(chan http.Header, 1)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { headers <- r.Header }))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	s3test.Setenv(t, " "+server.URL+"/\n")
	_, err := uploadWith(t, Config{})
	wantError(t, err, nil, "certificate")

	bundle := filepath.Join(t.TempDir(), "ca.pem")
	check(t, os.WriteFile(bundle, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	t.Setenv("AWS_CA_BUNDLE", bundle)
	t.Setenv("AWS_SESSION_TOKEN", "session")
	result, err := uploadWith(t, Config{Encrypt: headrace.EncryptAlways})
	check(t, err)
	if h := <-headers; !result.Path.Encrypted() || h.Get("X-Amz-Security-Token") != "session" || h.Get("X-Amz-Checksum-Crc32c") == "" {
		t.Errorf("got %+v with %v", result, h)
	}

	t.Setenv("AWS_ACCESS_KEY_ID", "")
	_, err = uploadWith(t, Config{})
	wantError(t, err, nil, "no AWS credentials")
	t.Setenv("AWS_NO_SIGN_REQUEST", "true")
	t.Setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
	_, err = uploadWith(t, Config{})
	check(t, err)
	if h := <-headers; h.Get("Authorization")+h.Get("X-Amz-Checksum-Crc32c") != "" {
		t.Errorf("got %v", h)
	}
}

func TestAServerThatIsNotUpIsWaitedFor(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	dials := 0
	settings := s3test.Settings(server.URL)
	settings.HTTPClient = awshttp.NewBuildableClient().WithDialerOptions(func(d *net.Dialer) {
		d.Control = func(string, string, syscall.RawConn) error {
			if dials++; dials < 4 {
				return syscall.ECONNREFUSED
			}
			return nil
		}
	})
	_, err := uploadWith(t, Config{AWS: settings})
	if wantError(t, err, syscall.ECONNREFUSED); dials != 1 {
		t.Errorf("it dialled %d times", dials)
	}
	_, err = uploadWith(t, Config{AWS: settings, Wait: time.Hour})
	check(t, err)
}
