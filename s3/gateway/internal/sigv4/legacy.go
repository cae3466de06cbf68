package sigv4

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha1"
	"encoding/base64"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
)

// verifyLegacy checks a presigned URL of version 2, which is what boto3 makes unless told otherwise.
func (v *Verifier) verifyLegacy(r *http.Request, query url.Values, bucket string, now time.Time) (*Signature, error) {
	s := &Signature{AccessKey: query.Get("AWSAccessKeyId"), payload: unsignedPayload}
	claimed, expires := query.Get("Signature"), query.Get("Expires")
	a, err := v.account(s.AccessKey)
	if err != nil {
		return nil, err
	}
	switch end, err := strconv.ParseInt(expires, 10, 64); {
	case err != nil || end > now.Add(maxExpiry+maxSkew).Unix():
		return nil, fault.AccessDenied.Errorf("Expires must be in seconds since 1970, and at most a week away.")
	case end < now.Unix():
		return nil, errExpired
	case r.Header.Get("X-Rdma-Info") != "":
		return nil, fault.AccessDenied.Errorf("A signature of version 2 does not cover x-rdma-info.")
	}
	// boto3 repeats in the query the headers that the URL's user must send.
	for _, name := range []string{"AWSAccessKeyId", "Signature", "Expires", "content-type", "content-md5"} {
		query.Del(name)
	}
	hoist(query, r.Header)

	var amazon []string
	for name := range r.Header {
		if isAmazon(name) {
			amazon = append(amazon, strings.ToLower(name))
		}
	}
	slices.Sort(amazon)
	lines := []string{r.Method, r.Header.Get("Content-Md5"), r.Header.Get("Content-Type"), expires}
	for _, name := range amazon {
		value := strings.Join(r.Header.Values(name), ",")
		if strings.Contains(name, ":") || strings.Contains(name+value, "\n") { // it could pass for other headers
			return nil, errMismatch
		}
		lines = append(lines, name+":"+value)
	}
	// Signers leave out the parameters that the version does not know. Here such a URL fails, so none goes unsigned.
	var parameters []string
	for _, name := range slices.Sorted(maps.Keys(query)) {
		value := query.Get(name)
		// Two parameters must not pass for one, lest a URL for a part overwrite the object.
		if strings.ContainsAny(name, "&=") || len(query[name]) > 1 || strings.Contains(value, "&") && !strings.HasPrefix(name, "response-") {
			return nil, errMismatch
		} else if value != "" {
			name += "=" + value
		}
		parameters = append(parameters, name)
	}
	resource := cmp.Or(r.URL.EscapedPath(), "/")
	if bucket != "" {
		resource = "/" + bucket + resource
	}
	if parameters != nil {
		resource += "?" + strings.Join(parameters, "&")
	}
	h := hmac.New(sha1.New, []byte(a.secret))
	h.Write([]byte(strings.Join(append(lines, resource), "\n")))
	if !hmac.Equal([]byte(claimed), base64.StdEncoding.AppendEncode(nil, h.Sum(nil))) {
		return nil, errMismatch
	}
	return s, nil
}
