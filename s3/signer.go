package s3

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
)

// maxSkew is below the 15 minutes that S3 allows, and the 5 of stricter servers.
const maxSkew = 4 * time.Minute

// A signer signs every request, the SDK's too, by the server's clock.
type signer struct {
	*v4.Signer
	skew atomic.Int64 // how far that clock is ahead, once a refusal has shown it
}

func newSigner() *signer {
	return &signer{Signer: v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })}
}

// SignHTTP leaves Accept-Encoding unsigned, since proxies rewrite it.
func (s *signer) SignHTTP(ctx context.Context, user aws.Credentials, r *http.Request, payload, service, region string, at time.Time, options ...func(*v4.SignerOptions)) error {
	if accepted, ok := r.Header["Accept-Encoding"]; ok {
		r.Header.Del("Accept-Encoding")
		defer func() { r.Header["Accept-Encoding"] = accepted }()
	}
	return s.Signer.SignHTTP(ctx, user, r, payload, service, region, at.Add(time.Duration(s.skew.Load())), options...)
}

// correct reports whether a request that was signed with that skew had the wrong
// time. It goes by the date, since the answer to a HEAD has no code.
func (s *signer) correct(refused *Error, skew int64) bool {
	ahead := time.Until(refused.date)
	if refused.Status != http.StatusForbidden || refused.date.IsZero() || (ahead-time.Duration(skew)).Abs() <= maxSkew {
		return false
	}
	s.skew.Store(int64(ahead))
	return true
}

func (c *Client) credentials(ctx context.Context) (aws.Credentials, error) {
	ctx, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	user, err := c.options.Credentials.Retrieve(ctx)
	if err != nil {
		// The text alone: the failure of a provider's own request must not pass for that of S3.
		return user, fmt.Errorf("no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "+
			"or for a public bucket AWS_NO_SIGN_REQUEST=true (%s)", err.Error())
	}
	return user, nil
}

// renew reports whether the credentials may have expired, and will be fetched again.
func (c *Client) renew(refused *Error) bool {
	cache, ok := c.options.Credentials.(*aws.CredentialsCache)
	if !ok || !refused.isExpiry() && (refused.Status != http.StatusBadRequest || refused.Code != "") { // as for a HEAD
		return false
	}
	cache.Invalidate()
	return true
}
