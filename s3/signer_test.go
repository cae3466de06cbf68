package s3

import (
	"context"
	"io"
	"io/fs"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/s3test"
)

// eachKindOfRequest has one whose refusal has no body, one built here, and one of the SDK.
var eachKindOfRequest = []func(rig) error{
	func(r rig) error { return r.tryGet("a", 3) },
	func(r rig) error {
		_, err := r.tryPut("a", []byte("new"))
		return err
	},
	func(r rig) (err error) {
		for _, err = range r.List(r.t.Context(), at("")) {
		}
		return err
	},
}

func TestAWrongClockIsCorrected(t *testing.T) {
	r := overHTTP(t)
	r.server.Put(t, "a", "old")
	for _, request := range eachKindOfRequest {
		r.signer.skew.Store(int64(-time.Hour))
		check(t, request(r))
		if skew := time.Duration(r.signer.skew.Load()); skew.Abs() > maxSkew {
			t.Errorf("the skew is %v", skew)
		}
	}
	var dates atomic.Int64
	r.server.Stage(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.Header().Set("Date", time.Now().Add(time.Duration(dates.Add(1))*time.Hour).UTC().Format(http.TimeFormat))
		w.WriteHeader(http.StatusForbidden)
	})
	if wantError(t, r.tryGet("a", 3), fs.ErrPermission); dates.Load() != 2 {
		t.Errorf("it asked %d times", dates.Load())
	}
}

func TestExpiredCredentialsAreRenewed(t *testing.T) {
	server := s3test.Gateway(t)
	server.Put(t, "a", "old")
	var issued, expired atomic.Int64
	settings := s3test.Settings(server.URL)
	static := settings.Credentials
	settings.Credentials = aws.NewCredentialsCache(aws.CredentialsProviderFunc(func(ctx context.Context) (aws.Credentials, error) {
		user, err := static.Retrieve(ctx)
		user.SessionToken = strconv.FormatInt(issued.Add(1), 10)
		return user, err
	}))
	server.Stage(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		if token, _ := strconv.ParseInt(r.Header.Get("X-Amz-Security-Token"), 10, 64); token <= expired.Load() {
			w.WriteHeader(http.StatusBadRequest)
			_, _ = io.WriteString(w, "<Error><Code>ExpiredToken</Code></Error>")
		} else if r.URL.Query().Has("list-type") {
			_, _ = io.WriteString(w, "<ListBucketResult><Name>models</Name></ListBucketResult>")
		} else {
			w.Header().Set("Content-Length", "0")
		}
	})
	r := newRig(t, server, Config{AWS: settings, Transport: headrace.TCP})
	for _, request := range eachKindOfRequest {
		expired.Add(1)
		check(t, request(r))
	}
	expired.Store(1000)
	_, err := r.tryPut("a", nil)
	wantError(t, err, nil, "ExpiredToken")
}

func TestAProxyMayRewriteAcceptEncoding(t *testing.T) {
	r := overHTTP(t)
	r.server.Put(t, "a", "old")
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if accepted := request.Header.Get("Accept-Encoding"); request.Method == http.MethodGet && accepted != "identity" {
			t.Errorf("%s accepts %q", request.URL, accepted)
		}
		request.Header.Set("Accept-Encoding", "gzip")
		next.ServeHTTP(w, request)
	})
	for _, request := range eachKindOfRequest {
		check(t, request(r))
	}
}

func TestARefusalByPolicyIsSaidPlainly(t *testing.T) {
	r := newRig(t, s3test.Gateway(t), Config{Encrypt: headrace.EncryptAlways})
	for _, request := range eachKindOfRequest {
		if err := request(r); err == nil || !strings.Contains(err.Error(), `": the endpoint http://`) {
			t.Errorf("got %v", err)
		}
	}
}
