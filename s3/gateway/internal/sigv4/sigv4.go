// Package sigv4 checks the signatures of S3 requests and of their bodies.
package sigv4

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
)

const (
	algorithm  = "AWS4-HMAC-SHA256"
	timeLayout = "20060102T150405Z"
	maxSkew    = 15 * time.Minute
	maxExpiry  = 7 * 24 * time.Hour

	unsignedPayload = "UNSIGNED-PAYLOAD"
	emptyHash       = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
)

// A Verifier knows the secrets of some access keys.
type Verifier struct{ accounts map[string]*account }

type account struct {
	secret string
	// last saves deriving the key again, which takes four MACs and changes once a day.
	last atomic.Pointer[signingKey]
}

type signingKey struct {
	scope string
	key   []byte
}

// NewVerifier takes the secret of each access key.
func NewVerifier(secrets map[string]string) *Verifier {
	v := &Verifier{map[string]*account{}}
	for accessKey, secret := range secrets {
		v.accounts[accessKey] = &account{secret: secret}
	}
	return v
}

func (v *Verifier) account(accessKey string) (*account, error) {
	if a := v.accounts[accessKey]; a != nil {
		return a, nil
	}
	return nil, fault.InvalidAccessKeyID.Errorf("The gateway does not know this access key.")
}

func (a *account) key(scope string) *signingKey {
	if last := a.last.Load(); last != nil && last.scope == scope {
		return last
	}
	key := []byte("AWS4" + a.secret)
	for field := range strings.SplitSeq(scope, "/") {
		key = mac(key, field)
	}
	derived := &signingKey{scope, key}
	a.last.Store(derived)
	return derived
}

func mac(key []byte, text string) []byte {
	h := hmac.New(sha256.New, key)
	h.Write([]byte(text))
	return h.Sum(nil)
}

func hashOf(text []byte) string {
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:])
}

// A Signature is that of a request which Verify has accepted.
type Signature struct {
	AccessKey string

	key               *signingKey
	date, value       string
	headers           []string
	payload           string
	presigned         bool
	malformed         fault.Code
	credential, names string
}

// signs reports whether claimed is the signature of some lines.
func (s *Signature) signs(claimed, kind string, lines ...string) bool {
	text := kind + "\n" + s.date + "\n" + s.key.scope + "\n" + strings.Join(lines, "\n")
	return hmac.Equal([]byte(claimed), hex.AppendEncode(nil, mac(s.key.key, text)))
}

var errMismatch = fault.SignatureDoesNotMatch.Errorf("The signature is not that of this request and the access key's secret.")

// Verify checks a request, whose parsed query it is given. It takes the signature
// out of the query, and moves to the header what a presigned URL carries for it.
// bucket is the one that the host's name stands for, if any.
func (v *Verifier) Verify(r *http.Request, query url.Values, bucket string, now time.Time) (s *Signature, err error) {
	authorization := r.Header.Get("Authorization")
	presigned, legacy := query.Has("X-Amz-Algorithm") || query.Has("X-Amz-Signature"), query.Has("AWSAccessKeyId")
	switch {
	case authorization != "" && (presigned || legacy):
		return nil, fault.InvalidArgument.Errorf("A request is signed in its header or in its query, not in both.")
	case authorization != "":
		s, err = fromHeader(r.Header, authorization, now)
	case presigned:
		s, err = fromQuery(r.Header, query, now)
	case legacy:
		return v.verifyLegacy(r, query, bucket, now)
	default:
		return nil, fault.AccessDenied.Errorf("The request is not signed, and the gateway allows nothing to anonymous clients.")
	}
	if err != nil {
		return nil, err
	}
	scope, err := s.parseCredential()
	if err != nil {
		return nil, err
	}
	a, err := v.account(s.AccessKey)
	if err != nil {
		return nil, err
	}
	s.key, s.headers = a.key(scope), strings.Split(s.names, ";")
	if err := s.checkCoverage(r.Header); err != nil {
		return nil, err
	}
	// Some signers, such as curl, take the path as they send it.
	path := Escape(cmp.Or(r.URL.Path, "/"), "/")
	if !s.signs(s.value, algorithm, s.canonical(r, path, query)) && !s.signs(s.value, algorithm, s.canonical(r, r.URL.EscapedPath(), query)) {
		return nil, errMismatch
	}
	if s.presigned {
		for _, name := range []string{"Algorithm", "Credential", "Date", "Expires", "SignedHeaders"} {
			query.Del("X-Amz-" + name)
		}
		hoist(query, r.Header)
	}
	return s, nil
}

func hoist(query url.Values, header http.Header) {
	for name, values := range query {
		if isAmazon(name) {
			header[http.CanonicalHeaderKey(name)] = values
			delete(query, name)
		}
	}
}

func isAmazon(name string) bool { return len(name) > 6 && strings.EqualFold(name[:6], "x-amz-") }

func fromHeader(header http.Header, authorization string, now time.Time) (*Signature, error) {
	fields, ok := strings.CutPrefix(authorization, algorithm+" ")
	if !ok {
		return nil, fault.InvalidRequest.Errorf("The authorization mechanism you have provided is not supported. Please use AWS4-HMAC-SHA256.")
	}
	s := &Signature{malformed: fault.AuthorizationHeaderMalformed, date: header.Get("X-Amz-Date"), payload: header.Get("X-Amz-Content-Sha256")}
	for field := range strings.SplitSeq(fields, ",") {
		switch name, value, _ := strings.Cut(strings.TrimSpace(field), "="); name {
		case "Credential":
			s.credential = value
		case "SignedHeaders":
			s.names = value
		case "Signature":
			s.value = value
		}
	}
	signed, err := time.Parse(timeLayout, s.date)
	if s.date == "" {
		if signed, err = http.ParseTime(header.Get("Date")); err != nil {
			signed, err = time.Parse(time.RFC1123Z, header.Get("Date"))
		}
		s.date = signed.UTC().Format(timeLayout)
	}
	switch {
	case s.credential == "" || s.names == "" || s.value == "":
		return nil, s.malformed.Errorf("The Authorization header needs Credential, SignedHeaders and Signature.")
	case err != nil:
		return nil, fault.AccessDenied.Errorf("A signed request needs a valid x-amz-date or Date header.")
	case s.payload == "":
		return nil, fault.InvalidRequest.Errorf("Missing required header for this request: x-amz-content-sha256.")
	case now.Sub(signed).Abs() > maxSkew:
		return nil, fault.RequestTimeTooSkewed.Errorf("The request was signed at %s, and the gateway's time is %s.", s.date, now.UTC().Format(timeLayout))
	}
	return s, nil
}

func fromQuery(header http.Header, query url.Values, now time.Time) (*Signature, error) {
	s := &Signature{
		malformed: fault.AuthorizationQueryParametersError, presigned: true,
		credential: query.Get("X-Amz-Credential"), names: query.Get("X-Amz-SignedHeaders"),
		value: query.Get("X-Amz-Signature"), date: query.Get("X-Amz-Date"),
		payload: cmp.Or(query.Get("X-Amz-Content-Sha256"), unsignedPayload),
	}
	if slices.Contains(strings.Split(s.names, ";"), "x-amz-content-sha256") {
		s.payload = header.Get("X-Amz-Content-Sha256")
	}
	query.Del("X-Amz-Signature")
	signed, errDate := time.Parse(timeLayout, s.date)
	seconds, errExpires := strconv.ParseInt(query.Get("X-Amz-Expires"), 10, 32)
	lifetime := time.Duration(seconds) * time.Second
	switch {
	case query.Get("X-Amz-Algorithm") != algorithm || s.credential == "" || s.names == "" || s.value == "" || errDate != nil:
		return nil, s.malformed.Errorf("A presigned URL needs X-Amz-Algorithm=%s, X-Amz-Credential, X-Amz-Date, X-Amz-SignedHeaders and X-Amz-Signature.", algorithm)
	case errExpires != nil || lifetime < 0 || lifetime > maxExpiry:
		return nil, s.malformed.Errorf("X-Amz-Expires must be a number of seconds, and at most a week.")
	case signed.Sub(now) > maxSkew:
		return nil, fault.AccessDenied.Errorf("Request is not valid yet.")
	case now.After(signed.Add(lifetime)):
		return nil, errExpired
	}
	return s, nil
}

var errExpired = fault.AccessDenied.Errorf("Request has expired.")

// parseCredential takes any region, since the gateway is in none.
func (s *Signature) parseCredential() (scope string, err error) {
	fields := strings.Split(s.credential, "/")
	n := len(fields) - 4
	if n < 1 || fields[n] != s.date[:8] || fields[n+2] != "s3" || fields[n+3] != "aws4_request" {
		return "", s.malformed.Errorf("The credential must be ACCESS-KEY/%s/REGION/s3/aws4_request.", s.date[:8])
	}
	s.AccessKey = strings.Join(fields[:n], "/")
	return strings.Join(fields[n:], "/"), nil
}

// checkCoverage keeps the holder of a presigned URL from adding a copy source or an RDMA token.
func (s *Signature) checkCoverage(header http.Header) error {
	signed := make(map[string]bool, len(s.headers))
	for _, name := range s.headers {
		if signed[strings.ToLower(name)] {
			return s.malformed.Errorf("SignedHeaders names %q twice.", name)
		}
		signed[strings.ToLower(name)] = true
	}
	if !signed["host"] {
		return fault.AccessDenied.Errorf("The Host header must be signed.")
	}
	for name := range header {
		if name = strings.ToLower(name); !signed[name] && name != "x-amz-content-sha256" && (isAmazon(name) || name == "x-rdma-info") {
			return fault.AccessDenied.Errorf("There were headers present in the request which were not signed: %s.", name)
		}
	}
	return nil
}

// canonical returns the hash of the canonical request.
func (s *Signature) canonical(r *http.Request, path string, query url.Values) string {
	var pairs [][2]string
	for name, values := range query {
		for _, value := range values {
			pairs = append(pairs, [2]string{Escape(name, ""), Escape(value, "")})
		}
	}
	slices.SortFunc(pairs, func(a, b [2]string) int { return slices.Compare(a[:], b[:]) })

	text := append(make([]byte, 0, 1024), r.Method+"\n"+path+"\n"...)
	for i, pair := range pairs {
		if i > 0 {
			text = append(text, '&')
		}
		text = append(text, pair[0]+"="+pair[1]...)
	}
	text = append(text, '\n')
	for _, name := range s.headers {
		text = append(text, name+":"...)
		for i, value := range headerValues(r, name) {
			if i > 0 {
				text = append(text, ',')
			}
			text = append(text, strings.Join(strings.FieldsFunc(value, func(r rune) bool { return r == ' ' || r == '\t' }), " ")...)
		}
		text = append(text, '\n')
	}
	return hashOf(append(text, "\n"+s.names+"\n"+s.payload...))
}

// headerValues finds the headers that net/http takes out, too.
func headerValues(r *http.Request, name string) []string {
	switch values := r.Header.Values(name); {
	case name == "host":
		return []string{r.Host}
	case name == "transfer-encoding":
		return r.TransferEncoding
	case name == "content-length" && values == nil:
		return []string{strconv.FormatInt(r.ContentLength, 10)}
	default:
		return values
	}
}

// Escape percent-encodes all bytes but the unreserved ones and those in keep.
func Escape(text, keep string) string {
	out := make([]byte, 0, len(text))
	for _, c := range []byte(text) {
		if 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || strings.IndexByte("-._~", c) >= 0 || strings.IndexByte(keep, c) >= 0 {
			out = append(out, c)
		} else {
			out = append(out, '%', "0123456789ABCDEF"[c>>4], "0123456789ABCDEF"[c&15])
		}
	}
	return string(out)
}
