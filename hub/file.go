package hub

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
)

// maxRenewals is how often in a row an address may turn out to have expired.
const maxRenewals = 4

// A File is a file of one commit. It is safe for concurrent use.
type File struct {
	Path string
	Size int64
	// Blob is the SHA-256 of a large file, and git's SHA-1 of any other.
	Blob string

	client *Client
	name   Name
	commit string

	mu sync.Mutex
	// location is where the endpoint sends those who ask for the file. Ranges go
	// straight there, since each request to the Hub counts against a quota.
	location string
}

func (f *File) address() string {
	names := strings.Split(f.Path, "/")
	for i, name := range names {
		names[i] = url.PathEscape(name)
	}
	return f.client.base + "/" + f.name.Repo + "/resolve/" + f.commit + "/" + strings.Join(names, "/")
}

// Open returns length bytes from offset. A read ends with ctx, and has no deadline
// of its own. The bytes are unchecked: see NewCheck.
func (f *File) Open(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	if f.client.config.Offline {
		return nil, fmt.Errorf("download %q: HF_HUB_OFFLINE is set, and the Hub's cache has no sound copy of it", f.Path)
	}
	get := call{method: http.MethodGet}
	if offset != 0 || length != f.Size {
		get.byteRange = fmt.Sprintf("bytes=%d-%d", offset, offset+length-1)
	}
	for renewals := 0; ; renewals++ {
		var err error
		if get.byteRange == "" {
			get.address = f.address()
		} else if get.address, err = f.locate(ctx, get.address); err != nil {
			return nil, err
		}
		response, err := f.client.do(ctx, get)
		if err != nil {
			return nil, fmt.Errorf("download %q: %w", f.Path, err)
		}
		if err = f.accept(response, get.byteRange, length); err == nil {
			return response.Body, nil
		}
		_ = response.Body.Close()
		wasRedirected := get.address != f.address() || response.Request.Response != nil
		if !wasRedirected || !mayHaveExpired(response) || renewals == maxRenewals {
			return nil, err
		}
	}
}

// mayHaveExpired allows for the various ways in which stores refuse a signed address.
func mayHaveExpired(response *http.Response) bool {
	return response.StatusCode >= http.StatusBadRequest && response.StatusCode <= http.StatusGone && response.Header.Get("X-Error-Code") == ""
}

func (f *File) accept(response *http.Response, byteRange string, length int64) error {
	wanted, got := fmt.Sprintf("%s/%d", strings.Replace(byteRange, "=", " ", 1), f.Size), response.Header.Get("Content-Range")
	switch status := response.StatusCode; {
	case status == http.StatusOK && byteRange != "":
		return ErrNoRanges
	case status != http.StatusOK && (status != http.StatusPartialContent || byteRange == ""):
		return f.client.explain(response, f.name, f.Path)
	case status == http.StatusPartialContent && got != wanted:
		return fmt.Errorf("download %q: %q sends the range %.100q, not %q", f.Path, response.Request.URL.Host, got, wanted)
	case response.ContentLength >= 0 && response.ContentLength != length:
		return fmt.Errorf("download %q: %q sends %d bytes, not %d", f.Path, response.Request.URL.Host, response.ContentLength, length)
	}
	return nil
}

// locate asks the endpoint, unless there is a location other than the one that has expired.
func (f *File) locate(ctx context.Context, expired string) (string, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.location != "" && f.location != expired {
		return f.location, nil
	}
	response, err := f.client.do(ctx, call{method: http.MethodHead, address: f.address(), stayHome: true})
	if err != nil {
		return "", fmt.Errorf("download %q: %w", f.Path, err)
	}
	defer response.Body.Close()
	switch elsewhere, err := response.Location(); {
	case response.StatusCode/100 == 3 && err == nil:
		f.location = elsewhere.String()
	case response.StatusCode == http.StatusOK:
		f.location = f.address()
	default:
		return "", f.client.explain(response, f.name, f.Path)
	}
	return f.location, nil
}

// A Check is given a whole file in order, and compares it with the Hub's hash.
type Check struct {
	hash       hash.Hash
	kind, want string
}

// NewCheck returns a check that has been given nothing.
func (f *File) NewCheck() *Check {
	if len(f.Blob) == hex.EncodedLen(sha256.Size) {
		return &Check{sha256.New(), "SHA-256", f.Blob}
	}
	check := &Check{sha1.New(), "git hash", f.Blob}
	fmt.Fprintf(check, "blob %d\x00", f.Size)
	return check
}

// Write never fails.
func (c *Check) Write(p []byte) (int, error) { return c.hash.Write(p) }

// Verify returns nil if what was written is the file.
func (c *Check) Verify() error {
	if got := hex.EncodeToString(c.hash.Sum(nil)); got != c.want {
		return fmt.Errorf("their %s is %s, and the Hub's is %s", c.kind, got, c.want)
	}
	return nil
}
