package s3

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/auth"
	"github.com/aws/smithy-go/encoding/httpbinding"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/headrace/headrace"
)

// Requests that carry XML are the SDK's operations. Those that carry an object's
// bytes are built here, with its endpoint rules, credentials and signer: an
// operation costs more processor time than a small object does.

const (
	firstPause = 50 * time.Millisecond
	maxPause   = 2 * time.Second
	// minAttempts are made even where no time is allowed for more.
	minAttempts = 3
	// maxAnswer is far above a page of the longest keys.
	maxAnswer = 64 << 20
)

// A bucket is where requests for one go, and how they are signed.
type bucket struct {
	name            string
	url             url.URL
	service, region string
}

func (c *Client) bucket(ctx context.Context, name string) (*bucket, error) {
	if known, ok := c.buckets.Load(name); ok {
		return known.(*bucket), nil
	}
	b, err := c.locate(ctx, name, c.options.Region)
	if err != nil {
		return nil, err
	}
	known, _ := c.buckets.LoadOrStore(name, b)
	return known.(*bucket), nil
}

func (c *Client) locate(ctx context.Context, name, region string) (*bucket, error) {
	o := &c.options
	endpoint, err := o.EndpointResolverV2.ResolveEndpoint(ctx, sdk.EndpointParameters{
		Bucket: &name, Region: &region, Endpoint: o.BaseEndpoint, ForcePathStyle: &o.UsePathStyle,
		UseFIPS:                     new(o.EndpointOptions.UseFIPSEndpoint == aws.FIPSEndpointStateEnabled),
		UseDualStack:                new(o.EndpointOptions.UseDualStackEndpoint == aws.DualStackEndpointStateEnabled),
		DisableS3ExpressSessionAuth: o.DisableS3ExpressSessionAuth,
	})
	if err != nil {
		return nil, fmt.Errorf("%w; see AWS_ENDPOINT_URL and AWS_REGION", err)
	}
	b := &bucket{name: name, url: endpoint.URI, service: "s3", region: region}
	b.url.Path = strings.TrimSuffix(b.url.Path, "/")
	if schemes, _ := auth.GetAuthOptions(&endpoint.Properties); len(schemes) > 0 {
		service, _ := smithyhttp.GetSigV4SigningName(&schemes[0].SignerProperties)
		b.service = cmp.Or(service, b.service)
	}
	return b, nil
}

func (b *bucket) inRegion(o *sdk.Options) { o.Region = b.region }

// persist makes attempts until one succeeds, for as long as another could.
func (c *Client) persist(ctx context.Context, name string, attempt func(*bucket) error) error {
	began, pause := time.Now(), firstPause
	var moved, corrected, renewed bool // each remedy is tried once
	for attempts := 1; ; attempts++ {
		b, err := c.bucket(ctx, name)
		if err != nil {
			return err
		}
		skew := c.signer.skew.Load()
		if err = plain(attempt(b)); err == nil || ctx.Err() != nil {
			return err
		}
		switch refused, ok := errors.AsType[*Error](err); {
		case !ok:
		case !moved && refused.region != "" && refused.region != b.region && refused.Status <= http.StatusBadRequest:
			if b, err = c.locate(ctx, name, refused.region); err != nil {
				return refused
			}
			c.buckets.Store(name, b)
			moved = true
			continue
		case !corrected && c.signer.correct(refused, skew):
			corrected = true
			continue
		case !renewed && c.renew(refused):
			renewed = true
			continue
		}
		patience, least := c.config.Wait, minAttempts
		if c.reached.Load() {
			patience = max(patience, c.config.Timeout)
		}
		if isAbsent(err) || errors.Is(err, headrace.ErrTimeout) {
			least = 1
		}
		if !isTransient(err) || c.maxAttempts > 0 && attempts >= c.maxAttempts || attempts >= least && time.Since(began) >= patience {
			return err
		}
		c.config.Logger.Debug("repeating an S3 request", "reason", err.Error())
		select {
		case <-time.After(pause/2 + rand.N(pause/2)):
			pause = min(2*pause, maxPause)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

type request struct {
	method, key, query string
	header             http.Header
	body               []byte
}

// send makes one attempt. Its error is an *Error for any status but success.
func (c *Client) send(ctx context.Context, b *bucket, r request) (*http.Response, error) {
	return c.sift(c.sendRaw(ctx, b, r))
}

func (c *Client) sift(response *http.Response, err error) (*http.Response, error) {
	if err != nil {
		return nil, err
	}
	if c.reached.Store(true); response.StatusCode/100 != 2 {
		return nil, refusal(response)
	}
	return response, nil
}

func (c *Client) sendRaw(ctx context.Context, b *bucket, r request) (*http.Response, error) {
	target := b.url
	if r.key != "" {
		target.Path += "/" + r.key
	}
	target.RawPath, target.RawQuery = httpbinding.EscapePath(target.Path, false), r.query
	out := (&http.Request{Method: r.method, URL: &target, Header: r.header, ContentLength: int64(len(r.body))}).WithContext(ctx)
	if len(r.body) > smallBody {
		out.Body = &loan{rest: r.body}
	} else if len(r.body) > 0 { // net/http sends the headers apart for any reader that it does not know
		out.Body = io.NopCloser(bytes.NewReader(bytes.Clone(r.body)))
	}
	// A checksum, which is signed, covers the body at a fraction of the cost of SHA-256.
	const payload = "UNSIGNED-PAYLOAD"
	if c.options.Credentials != nil {
		user, err := c.credentials(ctx)
		if err != nil {
			return nil, err
		}
		out.Header.Set("X-Amz-Content-Sha256", payload)
		if err := c.signer.SignHTTP(ctx, user, out, payload, b.service, b.region, time.Now()); err != nil {
			return nil, err
		}
	}
	out.Header.Set("User-Agent", "headrace")
	return c.web.do(out)
}

// call is persist for an operation of the SDK.
func (c *Client) call(ctx context.Context, name string, operation func(inRegion func(*sdk.Options)) error) error {
	if c.options.Credentials != nil {
		if _, err := c.credentials(ctx); err != nil {
			return err
		}
	}
	return c.persist(ctx, name, func(b *bucket) error { return operation(b.inRegion) })
}

// apiDoer gives the SDK's operations the same connections, deadlines and errors.
type apiDoer struct{ *Client }

func (d apiDoer) Do(r *http.Request) (*http.Response, error) {
	response, err := d.sift(d.web.do(r))
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxAnswer)
	}
	return response, err
}
