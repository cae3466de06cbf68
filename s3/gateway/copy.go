package gateway

import (
	"cmp"
	"io"
	"net/url"
	"strings"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/gateway/internal/store"
	"github.com/headrace/headrace/s3/internal/checksum"
)

var errCopyTooLarge = fault.InvalidRequest.Errorf("One request can copy at most 5 GiB. Copy the object in parts.")

// openSource also reports whether the source is the request's own object.
func (c *call) openSource() (source *store.Object, itself bool, err error) {
	escaped, version, versioned := strings.Cut(c.r.Header.Get("X-Amz-Copy-Source"), "?versionId=")
	path, err := url.QueryUnescape(escaped) // a plus is a space, as s5cmd sends it
	bucketName, key, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	if err != nil || bucketName == "" || key == "" {
		return nil, false, fault.InvalidArgument.Errorf("x-amz-copy-source must be BUCKET/KEY, URL-encoded.")
	} else if err := checkVersion(version); versioned && err != nil {
		return nil, false, err
	}
	bucket, err := c.store.Bucket(bucketName)
	if err != nil {
		return nil, false, err
	}
	defer bucket.Close()
	if source, err = bucket.Open(key); err != nil {
		return nil, false, err
	}
	if modified, _ := checkRead(c.r.Header, "X-Amz-Copy-Source-", &source.Info); !modified {
		source.File.Close()
		return nil, false, errPrecondition
	}
	return source, bucketName == c.bucketName && key == c.key, nil
}

// copySpan hashes what it copies, since a file that was there has no digests.
func (c *call) copySpan(dst io.Writer, source *store.Object, s span, algorithm checksum.Algorithm) (*digests, error) {
	d := new(digests).into(dst, algorithm)
	err := c.pour(d, io.NewSectionReader(source.File, s.start, s.length), s.length)
	return d, cmp.Or(source.Unchanged(), err)
}

func (c *call) copyObject() error {
	condition, errCondition := c.writeCondition()
	algorithm, errAlgorithm := algorithmIn(c.r.Header, "x-amz-checksum-algorithm")
	directive := cmp.Or(c.r.Header.Get("X-Amz-Metadata-Directive"), "COPY")
	if err := cmp.Or(errCondition, errAlgorithm); err != nil {
		return err
	} else if directive != "COPY" && directive != "REPLACE" {
		return fault.InvalidArgument.Errorf("x-amz-metadata-directive must be COPY or REPLACE.")
	}
	source, itself, err := c.openSource()
	if err != nil {
		return err
	}
	defer source.File.Close()
	headers := source.Headers
	switch {
	case source.Size > maxPut:
		return errCopyTooLarge
	case directive == "REPLACE":
		if headers, err = c.objectHeaders(); err != nil {
			return err
		}
	case itself && algorithm == checksum.None && c.r.Header.Get("X-Amz-Storage-Class") == "":
		return fault.InvalidRequest.Errorf("This copy request is illegal because it copies an object to itself and changes nothing.")
	case headers == nil:
		headers = map[string]string{"content-type": guessType(source.Key)}
	}
	draft, err := c.bucket.NewDraft(c.key, source.Size, condition)
	if err != nil {
		return err
	}
	defer draft.Close()
	algorithm = cmp.Or(algorithm, source.Checksum.Algorithm, defaultChecksum)
	d, err := c.copySpan(draft, source, span{length: source.Size}, algorithm)
	if err != nil {
		return err
	}
	info, err := draft.Commit(store.Attributes{MD5: d.md5.Sum(nil), Checksum: d.sum(algorithm), Headers: headers})
	if err != nil {
		return err
	}
	return c.result("CopyObjectResult", copyResult{timestamp(info.Modified), info.ETag, checksumOf(info.Checksum), info.Checksum.Type()})
}

type copyResult struct {
	LastModified, ETag string
	Checksum           *element
	ChecksumType       string `xml:",omitempty"`
}

func (c *call) uploadPartCopy() error {
	upload, number, err := c.openPart()
	if err != nil {
		return err
	}
	defer upload.Close()
	source, _, err := c.openSource()
	if err != nil {
		return err
	}
	defer source.File.Close()
	s := span{length: source.Size}
	if header := c.r.Header.Get("X-Amz-Copy-Source-Range"); header != "" {
		first, last, ok := cutRange(header)
		if !ok || first < 0 || last < first || last >= source.Size {
			return fault.InvalidArgument.Errorf("x-amz-copy-source-range must be bytes=FIRST-LAST, within the source's %d bytes.", source.Size)
		}
		s = span{start: first, length: last - first + 1}
	}
	if s.length > maxPut {
		return errCopyTooLarge
	}
	draft, err := upload.NewPart(number, s.length)
	if err != nil {
		return err
	}
	defer draft.Close()
	d, err := c.copySpan(draft, source, s, objectAlgorithm(upload))
	if err != nil {
		return err
	}
	part, err := commitPart(upload, draft, d)
	if err != nil {
		return err
	}
	return c.result("CopyPartResult", copyResult{LastModified: timestamp(part.Modified), ETag: partETag(part), Checksum: checksumOf(part.Checksum)})
}
