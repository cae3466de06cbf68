package gateway

import (
	"cmp"
	"encoding/base64"
	"strings"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/gateway/internal/sigv4"
	"github.com/headrace/headrace/s3/gateway/internal/store"
)

const (
	maxPage      = 1000
	storageClass = "STANDARD"
	// tokenVersion begins a continuation token, which is otherwise the last key in base64.
	tokenVersion = "1"
)

func continuationToken(after string) string {
	if after == "" {
		return ""
	}
	return tokenVersion + base64.RawURLEncoding.EncodeToString([]byte(after))
}

// continuation returns the key that the request's token stands for, or else initial.
func (c *call) continuation(initial string) (string, error) {
	token := c.query.Get("continuation-token")
	if token == "" {
		return initial, nil
	}
	encoded, ok := strings.CutPrefix(token, tokenVersion)
	after, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ok || err != nil {
		return "", fault.InvalidArgument.Errorf("The continuation token provided is incorrect.")
	}
	return string(after), nil
}

// A pageHead is what all listings of keys answer with.
type pageHead struct {
	Prefix         name
	Delimiter      name   `xml:",omitempty"`
	EncodingType   string `xml:",omitempty"`
	IsTruncated    bool
	CommonPrefixes []struct{ Prefix name }
}

func (h *pageHead) encode(key string) name {
	if h.EncodingType != "" {
		return name(sigv4.Escape(key, "/"))
	}
	return name(key)
}

func (h *pageHead) addPrefix(prefix string) {
	h.CommonPrefixes = append(h.CommonPrefixes, struct{ Prefix name }{h.encode(prefix)})
}

func (c *call) pageQuery(limit, after string) (q store.Query, head pageHead, err error) {
	q = store.Query{Prefix: c.query.Get("prefix"), Delimiter: c.query.Get("delimiter"), After: after}
	if head.EncodingType = c.query.Get("encoding-type"); head.EncodingType != "" && head.EncodingType != "url" {
		return q, head, fault.InvalidArgument.Errorf("Invalid Encoding Method specified in Request: encoding-type can only be url.")
	}
	head.Prefix, head.Delimiter = head.encode(q.Prefix), head.encode(q.Delimiter)
	q.Limit, err = c.number(limit, maxPage)
	q.Limit = min(q.Limit, maxPage)
	return q, head, err
}

type objectPage struct {
	Name name
	pageHead
	MaxKeys int

	objects []listedObject
	next    string
}

type listedObject struct {
	Key                             name
	VersionID                       string `xml:"VersionId,omitempty"`
	IsLatest                        bool   `xml:",omitempty"`
	LastModified, ETag              string
	ChecksumAlgorithm, ChecksumType string `xml:",omitempty"`
	Size                            int64
	Owner                           *owner
	StorageClass                    string
}

// objectPage makes each entry of template.
func (c *call) objectPage(after string, template listedObject) (p objectPage, err error) {
	q, head, err := c.pageQuery("max-keys", after)
	if err != nil {
		return p, err
	}
	page, err := c.bucket.List(c.r.Context(), q)
	p = objectPage{Name: name(c.bucketName), pageHead: head, MaxKeys: q.Limit, next: page.Next}
	p.IsTruncated = page.Next != ""
	for _, prefix := range page.Prefixes {
		p.addPrefix(prefix)
	}
	for _, info := range page.Objects {
		o := template
		o.Key, o.LastModified, o.ETag, o.Size, o.StorageClass = p.encode(info.Key), timestamp(info.Modified), info.ETag, info.Size, storageClass
		o.ChecksumAlgorithm, o.ChecksumType = info.Checksum.Algorithm.String(), info.Checksum.Type()
		p.objects = append(p.objects, o)
	}
	return p, err
}

func (c *call) listObjects() error {
	marker := c.query.Get("marker")
	p, err := c.objectPage(marker, listedObject{Owner: theOwner})
	if err != nil {
		return err
	}
	if p.Delimiter == "" {
		p.next = "" // the client takes the last key
	}
	return c.result("ListBucketResult", struct {
		objectPage
		Marker     name
		NextMarker name `xml:",omitempty"`
		Contents   []listedObject
	}{p, p.encode(marker), p.encode(p.next), p.objects})
}

func (c *call) listObjectsV2() error {
	if c.query.Get("list-type") != "2" {
		return fault.InvalidArgument.Errorf("list-type can only be 2.")
	}
	after, err := c.continuation(c.query.Get("start-after"))
	if err != nil {
		return err
	}
	var template listedObject
	if strings.EqualFold(c.query.Get("fetch-owner"), "true") {
		template.Owner = theOwner
	}
	p, err := c.objectPage(after, template)
	if err != nil {
		return err
	}
	return c.result("ListBucketResult", struct {
		objectPage
		KeyCount                                 int
		StartAfter                               name   `xml:",omitempty"`
		ContinuationToken, NextContinuationToken string `xml:",omitempty"`
		Contents                                 []listedObject
	}{p, len(p.objects) + len(p.CommonPrefixes), p.encode(c.query.Get("start-after")), c.query.Get("continuation-token"), continuationToken(p.next), p.objects})
}

func (c *call) listVersions() error {
	marker, version := c.query.Get("key-marker"), c.query.Get("version-id-marker")
	if err := checkVersion(cmp.Or(version, "null")); err != nil {
		return err
	} else if version != "" && marker == "" {
		return fault.InvalidArgument.Errorf("A version-id marker cannot be specified without a key marker.")
	}
	p, err := c.objectPage(marker, listedObject{VersionID: "null", IsLatest: true, Owner: theOwner})
	if err != nil {
		return err
	}
	var nextVersion string
	if p.IsTruncated {
		nextVersion = "null"
	}
	return c.result("ListVersionsResult", struct {
		objectPage
		KeyMarker     name
		Marker        string `xml:"VersionIdMarker"`
		NextKeyMarker name   `xml:",omitempty"`
		NextMarker    string `xml:"NextVersionIdMarker,omitempty"`
		Version       []listedObject
	}{p, p.encode(marker), version, p.encode(p.next), nextVersion, p.objects})
}

type listedUpload struct {
	Key                             name
	UploadID                        string `xml:"UploadId"`
	Initiator, Owner                *owner
	StorageClass                    string
	Initiated                       string `xml:",omitempty"`
	ChecksumAlgorithm, ChecksumType string `xml:",omitempty"`
}

func describeUpload(key name, info store.UploadInfo) listedUpload {
	return listedUpload{key, info.ID, theOwner, theOwner, storageClass, timestamp(info.Initiated), info.Algorithm.String(), checksumType(info)}
}

func (c *call) listUploads() error {
	q, head, err := c.pageQuery("max-uploads", c.query.Get("key-marker"))
	if err != nil {
		return err
	}
	uploads, err := c.bucket.Uploads()
	if err != nil {
		return err
	}
	result := struct {
		Bucket name
		pageHead
		MaxUploads               int
		KeyMarker, NextKeyMarker name
		Marker                   string `xml:"UploadIdMarker"`
		NextMarker               string `xml:"NextUploadIdMarker"`
		Upload                   []listedUpload
	}{Bucket: name(c.bucketName), pageHead: head, MaxUploads: q.Limit, KeyMarker: head.encode(q.After), Marker: c.query.Get("upload-id-marker")}
	given := q.CommonPrefix(q.After)
	for _, info := range uploads {
		prefix := q.CommonPrefix(info.Key)
		follows := info.Key > q.After || info.Key == q.After && result.Marker != "" && info.ID > result.Marker
		if !follows || !strings.HasPrefix(info.Key, q.Prefix) || prefix != "" && prefix == given {
			continue
		} else if len(result.Upload)+len(result.CommonPrefixes) == q.Limit {
			result.IsTruncated = q.Limit > 0
			break
		}
		if given = prefix; prefix != "" {
			result.addPrefix(prefix)
			result.NextKeyMarker, result.NextMarker = head.encode(prefix), ""
		} else {
			result.Upload = append(result.Upload, describeUpload(head.encode(info.Key), info))
			result.NextKeyMarker, result.NextMarker = head.encode(info.Key), info.ID
		}
	}
	return c.result("ListMultipartUploadsResult", result)
}

func (c *call) listParts() error {
	limit, errLimit := c.number("max-parts", maxPage)
	marker, errMarker := c.number("part-number-marker", 0)
	if err := cmp.Or(errLimit, errMarker); err != nil {
		return err
	}
	upload, err := c.openUpload()
	if err != nil {
		return err
	}
	defer upload.Close()
	type listedPart struct {
		PartNumber         int
		LastModified, ETag string
		Size               int64
		Checksum           *element
	}
	result := struct {
		Bucket name
		listedUpload
		PartNumberMarker, NextPartNumberMarker, MaxParts int
		IsTruncated                                      bool
		Part                                             []listedPart
	}{Bucket: name(c.bucketName), listedUpload: describeUpload(name(c.key), upload.UploadInfo), PartNumberMarker: marker, MaxParts: min(limit, maxPage)}
	result.Initiated = ""
	for _, part := range upload.Parts() {
		if part.Number <= marker {
			continue
		} else if len(result.Part) == result.MaxParts {
			result.IsTruncated = limit > 0
			break
		}
		result.Part = append(result.Part, listedPart{part.Number, timestamp(part.Modified), partETag(part), part.Size, checksumOf(part.Checksum)})
		result.NextPartNumberMarker = part.Number
	}
	return c.result("ListPartsResult", result)
}
