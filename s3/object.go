package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/headrace/headrace/s3/internal/checksum"
)

// An Object is one version of an object. Its reads give that version's bytes, or
// fail with ErrChanged.
type Object struct {
	Location
	Size int64
	// ETag has no quotes. Where a server gives none, Size and ModTime stand in for it.
	ETag    string
	ModTime time.Time

	client *Client
	sum    atomic.Pointer[checksum.Sum] // nil until an answer for the whole object has been seen
}

func unquoted(etag string) string { return strings.Trim(strings.TrimPrefix(etag, "W/"), `"`) }

// Stat returns an object as it is now.
func (c *Client) Stat(ctx context.Context, l Location) (*Object, error) {
	o, err := c.stat(ctx, l)
	return o, describe(ctx, "find", l, err)
}

func (c *Client) stat(ctx context.Context, l Location) (o *Object, _ error) {
	if err := l.validateObject(); err != nil {
		return nil, err
	}
	err := c.persist(ctx, l.Bucket, func(b *bucket) error {
		response, err := c.send(ctx, b, request{method: http.MethodHead, key: l.Key, header: http.Header{headerChecksumMode: {"ENABLED"}}})
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if response.ContentLength < 0 {
			return errors.New("the server does not give the object's size")
		}
		o = &Object{Location: l, Size: response.ContentLength, ETag: unquoted(response.Header.Get("Etag")), client: c}
		o.ModTime, _ = http.ParseTime(response.Header.Get("Last-Modified")) // the zero time if there is none
		o.noteChecksum(response.Header)
		return nil
	})
	return o, err
}

// maxEmptyPages in a row are more than deleted keys explain.
const maxEmptyPages = 10_000

// List yields the objects whose keys start with l's, or one error as its last value.
func (c *Client) List(ctx context.Context, l Location) iter.Seq2[*Object, error] {
	return func(yield func(*Object, error) bool) {
		if err := c.list(ctx, l, func(o *Object) bool { return yield(o, nil) }); err != nil {
			yield(nil, describe(ctx, "list", l, err))
		}
	}
}

func (c *Client) list(ctx context.Context, l Location, yield func(*Object) bool) error {
	if err := l.Validate(); err != nil {
		return err
	}
	input := &sdk.ListObjectsV2Input{Bucket: &l.Bucket, Prefix: &l.Key, EncodingType: types.EncodingTypeUrl} // XML cannot hold every key
	for empty := 0; ; empty++ {
		var page *sdk.ListObjectsV2Output
		err := c.call(ctx, l.Bucket, func(inRegion func(*sdk.Options)) (err error) {
			page, err = c.api.ListObjectsV2(ctx, input, inRegion)
			return err
		})
		if err != nil {
			return err
		}
		for _, listed := range page.Contents {
			key := aws.ToString(listed.Key)
			if page.EncodingType == types.EncodingTypeUrl {
				key, err = url.QueryUnescape(key)
			}
			if err != nil || !strings.HasPrefix(key, l.Key) || listed.Size == nil || *listed.Size < 0 {
				return fmt.Errorf("the server lists %q, which is malformed or lacks the prefix", aws.ToString(listed.Key))
			}
			o := &Object{Location: Location{l.Bucket, key}, Size: *listed.Size, ETag: unquoted(aws.ToString(listed.ETag)), ModTime: aws.ToTime(listed.LastModified), client: c}
			if empty = 0; !yield(o) {
				return nil
			}
		}
		switch next := aws.ToString(page.NextContinuationToken); {
		case !aws.ToBool(page.IsTruncated):
			if page.Name == nil && len(page.Contents) == 0 && input.ContinuationToken == nil {
				return errors.New("the server's answer is not a listing; see AWS_ENDPOINT_URL")
			}
			return nil
		case next == "" || next == aws.ToString(input.ContinuationToken) || empty == maxEmptyPages:
			return errors.New("the server's listing does not advance")
		}
		input.ContinuationToken = page.NextContinuationToken
	}
}

// Address tells a bucket from those of the same name on other servers.
func (c *Client) Address(bucket string) string {
	return cmp.Or(aws.ToString(c.options.BaseEndpoint), "aws") + "/" + bucket
}

// conditions returns the headers that pin a request to this version.
func (o *Object) conditions() http.Header {
	switch {
	case o.ETag != "":
		return http.Header{"If-Match": {`"` + o.ETag + `"`}}
	case !o.ModTime.IsZero(): // a second later, as a server may compare with a finer time than it shows
		return http.Header{"If-Unmodified-Since": {o.ModTime.Add(time.Second).UTC().Format(http.TimeFormat)}}
	}
	return http.Header{}
}

// sendPinned also checks the answer, since some servers ignore conditions.
func (o *Object) sendPinned(ctx context.Context, b *bucket, r request) (*http.Response, error) {
	r.key = o.Key
	response, err := o.client.send(ctx, b, r)
	if refused, ok := errors.AsType[*Error](err); ok && r.query == "" && (refused.Status == http.StatusNotFound || refused.Status == http.StatusRequestedRangeNotSatisfiable) {
		return nil, fmt.Errorf("%w: it has been deleted or cut short", ErrChanged)
	} else if err != nil {
		return nil, err
	}
	etag := unquoted(response.Header.Get("Etag"))
	modified, noTime := http.ParseTime(response.Header.Get("Last-Modified"))
	changed := etag != o.ETag
	if etag == "" || o.ETag == "" {
		changed = noTime == nil && !o.ModTime.IsZero() && modified.Unix() != o.ModTime.Unix()
	}
	if changed {
		return nil, errors.Join(ErrChanged, response.Body.Close())
	}
	return response, nil
}
