package gateway

import (
	"bytes"
	"encoding/xml"
	"net/http"
	"strings"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
)

const (
	// region is what the gateway says when it is asked. It takes signatures for any.
	region     = "us-east-1"
	maxBuckets = 10000
)

func (c *call) listBuckets() error {
	limit, err := c.number("max-buckets", maxBuckets)
	if err != nil || limit < 1 || limit > maxBuckets {
		return fault.InvalidArgument.Errorf("max-buckets must be from 1 to %d.", maxBuckets)
	}
	after, err := c.continuation("")
	if err != nil {
		return err
	}
	buckets, err := c.store.Buckets()
	if err != nil {
		return err
	}
	type entry struct {
		Name                       name
		CreationDate, BucketRegion string
	}
	var result struct {
		Owner             *owner
		Buckets           struct{ Bucket []entry }
		ContinuationToken string `xml:",omitempty"`
		Prefix            name   `xml:",omitempty"`
	}
	result.Owner, result.Prefix = theOwner, name(c.query.Get("prefix"))
	if asked := c.query.Get("bucket-region"); asked != "" && asked != region {
		buckets = nil
	}
	for _, b := range buckets {
		if b.Name <= after || !strings.HasPrefix(b.Name, string(result.Prefix)) {
			continue
		} else if len(result.Buckets.Bucket) == limit {
			result.ContinuationToken = continuationToken(after)
			break
		}
		result.Buckets.Bucket, after = append(result.Buckets.Bucket, entry{name(b.Name), timestamp(b.Created), region}), b.Name
	}
	return c.result("ListAllMyBucketsResult", result)
}

func (c *call) createBucket() error {
	d, err := newDigests(c.r.Header)
	if err != nil {
		return err
	}
	document, err := c.readDocument(d)
	if err != nil {
		return err
	}
	if len(bytes.TrimSpace(document)) > 0 {
		var request struct {
			XMLName            xml.Name `xml:"CreateBucketConfiguration"`
			LocationConstraint string
			Others             []struct {
				XMLName xml.Name
				Content string `xml:",innerxml"`
			} `xml:",any"`
		}
		if err := parseDocument(document, &request); err != nil {
			return err
		}
		for _, other := range request.Others {
			if strings.TrimSpace(other.Content) != "" {
				return fault.NotImplemented.Errorf("The gateway does not implement a bucket with %s.", other.XMLName.Local)
			}
		}
	}
	if err := c.store.CreateBucket(c.bucketName); err != nil {
		return err
	}
	c.set("Location", "/"+c.bucketName)
	return c.reply(http.StatusOK, nil)
}

func (c *call) headBucket() error {
	c.set("x-amz-bucket-region", region)
	return c.reply(http.StatusOK, nil)
}

func (c *call) deleteBucket() error {
	if err := c.bucket.Remove(); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

// An empty location is us-east-1, and an empty configuration means that versioning was never on.
func (c *call) getBucketLocation() error   { return c.result("LocationConstraint", struct{}{}) }
func (c *call) getBucketVersioning() error { return c.result("VersioningConfiguration", struct{}{}) }
