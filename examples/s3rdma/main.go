// S3rdma is a plain net/http handler that keeps objects in memory and moves them
// by RDMA when a request carries a token. It has GET, HEAD and PUT, on loopback,
// for the one user in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
package main

import (
	"bytes"
	"crypto/hmac"
	"crypto/rand"
	"errors"
	"io"
	"log"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/headrace/headrace/s3/rdma"
)

const maxObject = 64 << 20

type object struct {
	data []byte
	etag string
}

type store struct {
	rdma    *rdma.Server
	user    aws.Credentials
	objects sync.Map
}

func main() {
	user := aws.Credentials{AccessKeyID: os.Getenv("AWS_ACCESS_KEY_ID"), SecretAccessKey: os.Getenv("AWS_SECRET_ACCESS_KEY")}
	if !user.HasKeys() {
		log.Fatal("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	server, err := rdma.NewServer(rdma.Config{})
	if err != nil {
		log.Fatal(err)
	}
	if !server.Connected() {
		log.Print("declining RDMA: ", server.Err())
	}
	web := &http.Server{Addr: "localhost:9000", Handler: &store{rdma: server, user: user}, ReadTimeout: time.Minute, WriteTimeout: time.Minute}
	log.Fatal(errors.Join(web.ListenAndServe(), server.Close()))
}

func (s *store) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case !s.signed(r):
		http.Error(w, "bad signature", http.StatusForbidden)
	case rdma.IsControl(r):
		s.rdma.ServeControl(w, r, s.user.AccessKeyID)
	case r.Method == http.MethodGet, r.Method == http.MethodHead:
		s.get(w, r)
	case r.Method == http.MethodPut:
		s.put(w, r)
	default:
		http.Error(w, "not implemented", http.StatusNotImplemented)
	}
}

func (s *store) get(w http.ResponseWriter, r *http.Request) {
	found, ok := s.objects.Load(r.URL.Path)
	if !ok {
		http.NotFound(w, r)
		return
	}
	o := found.(object)
	w.Header().Set("ETag", o.etag)
	window, err := s.rdma.Window(r, s.user.AccessKeyID)
	if match := r.Header.Get("If-Match"); window != nil && (r.Header.Get("Range") != "" || match != "" && match != o.etag) {
		err = rdma.ErrDeclined // ServeContent knows ranges and conditions
	}
	if window != nil && err == nil {
		var n int64
		if n, err = window.Send(r.Context(), bytes.NewReader(o.data), 0, int64(len(o.data))); err == nil {
			rdma.ReplyGet(w.Header(), http.StatusOK, n)
			return
		}
	}
	if errors.Is(err, rdma.ErrDeclined) {
		rdma.Decline(w.Header())
	} else if err != nil {
		rdma.WriteError(w, err)
		return
	}
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(o.data))
}

func (s *store) put(w http.ResponseWriter, r *http.Request) {
	var data bytes.Buffer
	window, err := s.rdma.Window(r, s.user.AccessKeyID)
	switch {
	case err != nil:
	case window == nil:
		_, err = io.Copy(&data, http.MaxBytesReader(w, r.Body, maxObject))
	case window.Size() > maxObject:
		err = rdma.ErrDeclined
	default:
		_, err = window.Receive(r.Context(), &data)
	}
	if err != nil {
		rdma.WriteError(w, err)
		return
	}
	o := object{data.Bytes(), `"` + rand.Text() + `"`}
	s.objects.Store(r.URL.Path, o)
	if w.Header().Set("ETag", o.etag); window != nil {
		rdma.ReplyPut(w.Header())
	}
}

var authorization = regexp.MustCompile(`Credential=[^/]+/\d+/([^/]+)/.*SignedHeaders=([^,]+),.*(Signature=\w+)$`)

// signed stands in for a real server's SigV4, which also checks the body. It
// signs the request again, and drops the headers that the client did not sign.
func (s *store) signed(r *http.Request) bool {
	claim := authorization.FindStringSubmatch(r.Header.Get("Authorization"))
	at, err := time.Parse("20060102T150405Z", r.Header.Get("X-Amz-Date"))
	if claim == nil || err != nil || time.Since(at).Abs() > 15*time.Minute {
		return false
	}
	for name := range r.Header {
		if !slices.Contains(strings.Split(claim[2], ";"), strings.ToLower(name)) {
			r.Header.Del(name)
		}
	}
	again := r.Clone(r.Context())
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })
	err = signer.SignHTTP(r.Context(), s.user, again, r.Header.Get("X-Amz-Content-Sha256"), "s3", claim[1], at)
	truth := authorization.FindStringSubmatch(again.Header.Get("Authorization"))
	return err == nil && truth != nil && hmac.Equal([]byte(truth[3]), []byte(claim[3]))
}
