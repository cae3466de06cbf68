package gateway

import (
	"cmp"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/gateway/internal/store"
	"github.com/headrace/headrace/s3/internal/checksum"
	"github.com/headrace/headrace/s3/rdma"
)

// S3's limits.
const (
	maxPut      = 5 << 30
	maxMetadata = 2 << 10
	maxHeaders  = 8 << 10
)

const metaPrefix = "x-amz-meta-"

// keptHeaders are stored with an object, as its metadata is.
var keptHeaders = []string{"content-type", "content-encoding", "content-language", "content-disposition", "cache-control", "expires"}

func (c *call) objectHeaders() (map[string]string, error) {
	kept := map[string]string{}
	var metadata, all int
	for header, values := range c.r.Header {
		header = strings.ToLower(header)
		value := strings.Join(values, ",")
		if key, ok := strings.CutPrefix(header, metaPrefix); ok {
			metadata += len(key) + len(value)
		} else if !slices.Contains(keptHeaders, header) {
			continue
		} else if header == "content-encoding" {
			codings := slices.DeleteFunc(strings.Split(value, ","), func(coding string) bool { return strings.TrimSpace(coding) == "aws-chunked" })
			if value = strings.TrimSpace(strings.Join(codings, ",")); value == "" {
				continue
			}
		}
		// What a presigned URL carries has not been through net/http's checks.
		if !utf8.ValidString(value) || strings.ContainsFunc(value, isControl) || strings.ContainsFunc(header, notInToken) {
			return nil, fault.InvalidArgument.Errorf("%q is not a header's name, or its value is not a line of UTF-8.", header)
		}
		kept[header], all = value, all+len(header)+len(value)
	}
	switch {
	case metadata > maxMetadata:
		return nil, fault.MetadataTooLarge.Errorf("The metadata has %d bytes, and the most is %d.", metadata, maxMetadata)
	case all > maxHeaders:
		return nil, fault.RequestHeaderSectionTooLarge.Errorf("The object's headers have %d bytes, and the most is %d.", all, maxHeaders)
	}
	kept["content-type"] = cmp.Or(kept["content-type"], "binary/octet-stream")
	return kept, nil
}

func isControl(r rune) bool { return r < ' ' && r != '\t' || r == 0x7f }
func notInToken(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}

// A payload is the bytes of a PUT, in its body or in the client's memory.
type payload struct {
	*digests
	size   int64
	window *rdma.Window
}

func (c *call) payload() (p payload, err error) {
	if p.digests, err = newDigests(c.r.Header); err != nil {
		return p, err
	}
	if p.window, err = c.window(); err != nil {
		return p, err
	} else if p.size = c.body.Size; p.window != nil {
		// The body is empty, and a hash that was signed for it must say so.
		if _, err := io.Copy(io.Discard, c.body); err != nil {
			return p, err
		}
		p.size = p.window.Size()
	}
	if p.size < 0 {
		return p, fault.MissingContentLength.Errorf("You must provide the Content-Length HTTP header.")
	} else if p.size > maxPut {
		return p, fault.EntityTooLarge.Errorf("One request can carry at most 5 GiB. Use a multipart upload.")
	}
	return p, nil
}

// receive succeeds only if dst has got exactly the bytes that the client signed and summed.
func (c *call) receive(p payload, dst io.Writer, also checksum.Algorithm) (err error) {
	if p.window != nil {
		_, err = p.window.Receive(c.r.Context(), p.into(dst, also))
	} else {
		err = c.pour(p.into(dst, also), c.body, p.size)
	}
	if err != nil {
		return err
	}
	return p.verify(c.body.Trailer)
}

// pour fills a buffer before it writes, since a socket gives little at a time.
func (c *call) pour(dst io.Writer, src io.Reader, size int64) error {
	buffer, release := borrow(size)
	defer release()
	for {
		n, err := io.ReadFull(src, buffer)
		last := errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
		if err != nil && !last {
			return err
		}
		if _, err := dst.Write(buffer[:n]); err != nil || last {
			return err
		} else if err := c.r.Context().Err(); err != nil {
			return err
		}
	}
}

// stored answers a PUT that is on disk.
func (c *call) stored(p payload, etag string) error {
	if p.window != nil {
		rdma.ReplyPut(c.w.Header())
	}
	c.set("ETag", etag)
	return c.reply(http.StatusOK, nil)
}

func (c *call) putObject() error {
	headers, errHeaders := c.objectHeaders()
	condition, errCondition := c.writeCondition()
	asked, errAsked := algorithmIn(c.r.Header, "x-amz-checksum-algorithm")
	if err := cmp.Or(errHeaders, errCondition, errAsked); err != nil {
		return err
	}
	p, err := c.payload()
	if err != nil {
		return err
	}
	draft, err := c.bucket.NewDraft(c.key, p.size, condition)
	if err != nil {
		return err
	}
	defer draft.Close()
	algorithm := cmp.Or(p.claimed.Algorithm, asked, defaultChecksum)
	if err := c.receive(p, draft, algorithm); err != nil {
		return err
	}
	info, err := draft.Commit(store.Attributes{MD5: p.md5.Sum(nil), Checksum: p.sum(algorithm), Headers: headers})
	if err != nil {
		return err
	}
	c.setChecksum(info.Checksum)
	return c.stored(p, info.ETag)
}
