package main

import (
	"errors"
	"io"
	"io/fs"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/headrace/headrace/internal/s3test"
	"github.com/headrace/headrace/s3"
	"github.com/headrace/headrace/s3/rdma"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Under scripts/rdma-lab the bytes go by RDMA.
func TestOurClientIsServed(t *testing.T) {
	server, err := rdma.NewServer(rdma.Config{Timeout: s3test.Patience})
	check(t, err)
	defer server.Close()
	handler := &store{rdma: server}
	web := httptest.NewServer(handler)
	defer web.Close()
	settings, object := s3test.Settings(web.URL), s3.Location{Bucket: "bucket", Key: "a b"}
	client, err := s3.New(t.Context(), s3.Config{AWS: settings, Timeout: s3test.Patience})
	check(t, err)
	defer client.Close()
	handler.user, err = settings.Credentials.Retrieve(t.Context())
	check(t, err)

	stored, err := client.Upload(t.Context(), object, strings.NewReader("content"), 7, s3.UploadOptions{})
	check(t, err)
	found, err := client.Stat(t.Context(), object)
	check(t, err)
	reader, err := found.Open(t.Context(), 0, found.Size)
	check(t, err)
	defer reader.Close()
	got, err := io.ReadAll(reader)
	if check(t, err); string(got) != "content" || reader.Path() != stored.Path || server.Connected() != (stored.Path == s3.RDMA) {
		t.Errorf("got %q over %v, which was put over %v", got, reader.Path(), stored.Path)
	}

	other := handler.user
	other.SecretAccessKey += "x"
	stranger := httptest.NewServer(&store{rdma: server, user: other})
	defer stranger.Close()
	refused, err := s3.New(t.Context(), s3.Config{AWS: s3test.Settings(stranger.URL), Timeout: s3test.Patience})
	check(t, err)
	defer refused.Close()
	if _, err := refused.Stat(t.Context(), object); !errors.Is(err, fs.ErrPermission) {
		t.Errorf("a wrong secret got %v", err)
	}
}
