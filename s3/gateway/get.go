package gateway

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"mime"
	"net/http"
	"path"
	"strconv"
	"strings"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/gateway/internal/store"
	"github.com/headrace/headrace/s3/rdma"
)

// maxCopied is the most that is quicker read and sent with the header than left to sendfile.
const maxCopied = 32 << 10

// A span is the bytes of an object that a request selects.
type span struct {
	start, length int64
	// partial means that the answer is 206.
	partial bool
}

// overrides returns the parameters that replace the headers which an object keeps.
func overrides() (parameters []string) {
	for _, header := range keptHeaders {
		parameters = append(parameters, "response-"+header)
	}
	return parameters
}

// getObject is HeadObject too.
func (c *call) getObject() error {
	if err := checkVersion(c.query["versionId"]...); err != nil {
		return err
	}
	object, err := c.bucket.Open(c.key)
	if err != nil {
		return err
	}
	defer object.File.Close()
	if modified, err := checkRead(c.r.Header, "", &object.Info); err != nil {
		return err
	} else if !modified {
		c.describe(&object.Info, "cache-control", "expires")
		return c.reply(http.StatusNotModified, nil)
	}
	s, err := c.selection(&object.Info)
	if err != nil {
		return err
	}
	if c.r.Method == http.MethodHead {
		return c.reply(c.announce(&object.Info, s), nil)
	}
	if sent, err := c.sendByRDMA(object, s); err != nil {
		return err
	} else if sent {
		status := c.announce(&object.Info, s)
		rdma.ReplyGet(c.w.Header(), status, s.length)
		return c.reply(status, nil)
	}
	return c.send(object, s)
}

// send keeps back the end until it knows that nobody changed the file meanwhile.
func (c *call) send(object *store.Object, s span) error {
	buffer, release := borrow(maxCopied)
	defer release()
	end := buffer[:1]
	if s.length <= maxCopied {
		end = buffer[:s.length]
	}
	bulk := s.length - int64(len(end))
	if bulk > 0 {
		if _, err := object.File.Seek(s.start, io.SeekStart); err != nil {
			return err
		}
		c.begin(c.announce(&object.Info, s))
		_ = c.controller.Flush() // or net/http would copy the first bytes to guess their type
	}
	var err error
	for left := bulk; left > 0 && err == nil; left -= bufferSize {
		c.extendWrite()
		_, err = io.CopyN(c.w, object.File, min(left, bufferSize))
	}
	if err == nil {
		_, err = object.File.ReadAt(end, s.start+bulk)
	}
	if err = cmp.Or(object.Unchanged(), err); err != nil {
		return err
	} else if bulk == 0 {
		return c.reply(c.announce(&object.Info, s), end)
	}
	if _, err := c.w.Write(end); err != nil {
		return err
	}
	_ = c.controller.Flush()
	return nil
}

// describe sets the validators, and those of some headers that the object or the query has.
func (c *call) describe(info *store.Info, headers ...string) {
	c.set("ETag", info.ETag)
	c.set("Last-Modified", info.Modified.UTC().Format(http.TimeFormat))
	for _, header := range headers {
		if value := cmp.Or(c.query.Get("response-"+header), info.Headers[header]); value != "" {
			c.w.Header().Set(header, value)
		}
	}
}

// announce sets the headers of an answer that cannot fail any more, and returns its status.
func (c *call) announce(info *store.Info, s span) int {
	c.describe(info, keptHeaders...)
	if c.w.Header()["Content-Type"] == nil {
		c.set("Content-Type", guessType(info.Key))
	}
	for header, value := range info.Headers {
		if strings.HasPrefix(header, metaPrefix) {
			c.set(header, value)
		}
	}
	c.set("Accept-Ranges", "bytes")
	c.set("Content-Length", strconv.FormatInt(s.length, 10))
	if s.length == info.Size && strings.EqualFold(c.r.Header.Get("X-Amz-Checksum-Mode"), "ENABLED") {
		c.setChecksum(info.Checksum)
	}
	if c.query.Has("partNumber") && len(info.Parts) > 0 {
		c.set("x-amz-mp-parts-count", strconv.Itoa(info.PartCount()))
	}
	if !s.partial {
		return http.StatusOK
	}
	c.set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", s.start, s.start+s.length-1, info.Size))
	return http.StatusPartialContent
}

// guessType is for a file that no upload gave a type.
func guessType(key string) string {
	return cmp.Or(mime.TypeByExtension(path.Ext(key)), "application/octet-stream")
}

func (c *call) selection(info *store.Info) (span, error) {
	header := c.r.Header.Get("Range")
	if c.query.Has("partNumber") {
		if header != "" {
			return span{}, fault.InvalidRequest.Errorf("Cannot specify both Range header and partNumber query parameter.")
		}
		number, err := c.partNumber()
		if err != nil {
			return span{}, err
		}
		return partSpan(info, int64(number))
	}
	if validator := c.r.Header.Get("If-Range"); validator != "" && validator != info.ETag && validator != info.Modified.UTC().Format(http.TimeFormat) {
		header = ""
	}
	s, err := parseRange(header, info.Size)
	if err != nil {
		c.set("Content-Range", fmt.Sprintf("bytes */%d", info.Size))
	}
	return s, err
}

func partSpan(info *store.Info, number int64) (span, error) {
	runs := info.Parts
	if runs == nil {
		runs = []store.Run{{Count: 1, Size: info.Size}}
	}
	var start int64
	for _, run := range runs {
		if number <= run.Count {
			return span{start + (number-1)*run.Size, run.Size, run.Size > 0}, nil
		}
		start, number = start+run.Count*run.Size, number-run.Count
	}
	return span{}, fault.InvalidPartNumber.Errorf("The object has no such part.")
}

// parseRange gives the whole object for a header that is not one valid range, as S3 does.
func parseRange(header string, size int64) (span, error) {
	first, last, ok := cutRange(header)
	switch {
	case !ok || first > last && last >= 0 || first < 0 && last < 0 || first < 0 && last > 0 && size == 0:
		return span{length: size}, nil
	case first < 0:
		first, last = max(size-last, 0), size-1
	case last < 0 || last >= size:
		last = size - 1
	}
	if first >= size {
		return span{}, fault.InvalidRange.Errorf("The range is not satisfiable: the object has %d bytes.", size)
	}
	return span{first, last - first + 1, true}, nil
}

// cutRange gives -1 for a bound that is left out.
func cutRange(header string) (first, last int64, ok bool) {
	bounds, ok := strings.CutPrefix(header, "bytes=")
	from, to, found := strings.Cut(bounds, "-")
	ok = ok && found
	bound := func(text string) int64 {
		if text = strings.TrimSpace(text); text == "" {
			return -1
		}
		n, err := strconv.ParseUint(text, 10, 63)
		if errors.Is(err, strconv.ErrRange) && strings.Trim(text, "0123456789") == "" {
			return math.MaxInt64
		}
		ok = ok && err == nil
		return int64(n)
	}
	first, last = bound(from), bound(to)
	return first, last, ok
}

// getObjectTagging is there because the AWS CLI asks before it copies a large object. No object has tags.
func (c *call) getObjectTagging() error {
	if err := checkVersion(c.query["versionId"]...); err != nil {
		return err
	}
	object, err := c.bucket.Open(c.key)
	if err != nil {
		return err
	}
	object.File.Close()
	return c.result("Tagging", struct{ TagSet struct{} }{})
}
