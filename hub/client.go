package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"golang.org/x/time/rate"
)

// Connections is how many ranges are worth reading at once. A client keeps that
// many connections to each host.
const Connections = 32

const (
	maxRedirects = 10
	maxDrained   = 16 << 10 // of an answer that is no success, to keep its connection
	firstPause   = 250 * time.Millisecond
	maxPause     = 8 * time.Second
	// firstContact is the least that an endpoint which has never answered is tried for.
	firstContact = time.Second
	// maxLimited is how long one request waits for rate limits: three of the Hub's periods.
	maxLimited = 15 * time.Minute
)

// A Client talks to one endpoint. It is safe for concurrent use.
type Client struct {
	config    Config
	endpoint  *url.URL
	base      string // endpoint, with no slash at its end
	transport *http.Transport
	answered  atomic.Bool
	warning   rate.Sometimes
}

// NewClient checks config, and does not connect.
func NewClient(config Config) (*Client, error) {
	base := strings.TrimRight(cmp.Or(config.Endpoint, DefaultEndpoint), "/")
	endpoint, err := url.Parse(base)
	if err != nil || endpoint.Scheme != "https" && endpoint.Scheme != "http" || endpoint.Hostname() == "" || strings.ContainsAny(base, "?#") {
		// It is not shown, since it may hold a password.
		return nil, errors.New("HF_ENDPOINT is not a URL such as " + DefaultEndpoint)
	}
	if len(config.Token) > maxToken || strings.ContainsFunc(config.Token, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return nil, errors.New("the token for the Hub is not one word of plain characters; check HF_TOKEN and the token file")
	}
	config.Timeout = cmp.Or(config.Timeout, defaultTimeout)
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	// HTTP/2 would put all ranges on one connection, and under one connection's limits.
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	return &Client{config: config, endpoint: endpoint, base: base, warning: rate.Sometimes{Interval: 10 * time.Second}, transport: &http.Transport{
		Proxy: http.ProxyFromEnvironment, Protocols: &protocols, DisableCompression: true, MaxIdleConnsPerHost: Connections,
		DialContext: (&net.Dialer{Timeout: config.Timeout}).DialContext, TLSHandshakeTimeout: config.Timeout,
		ResponseHeaderTimeout: config.Timeout, IdleConnTimeout: time.Minute,
	}}, nil
}

// Close closes the idle connections.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Scheme returns https or http. With https, no redirect leads to anything less.
func (c *Client) Scheme() string { return c.endpoint.Scheme }

func (c *Client) isEndpoint(u *url.URL) bool {
	port := func(u *url.URL) string {
		return cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])
	}
	return u.Scheme == c.endpoint.Scheme && strings.EqualFold(u.Hostname(), c.endpoint.Hostname()) && port(u) == port(c.endpoint)
}

var errMisled = errors.New("the request was led astray")

// A gate is what every request passes, whatever redirect or link led to it. It
// alone adds the token, which so can never be copied to another host.
type gate struct{ *Client }

func (g gate) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.URL.Scheme != "https" && request.URL.Scheme != g.endpoint.Scheme {
		return nil, fmt.Errorf("%w, from %s to %.20q", errMisled, g.endpoint.Scheme, request.URL.Scheme)
	}
	request = request.Clone(request.Context())
	request.Header.Del("Referer") // which could be a signed address
	if g.config.Token != "" && g.isEndpoint(request.URL) && request.URL.User == nil {
		request.Header.Set("Authorization", "Bearer "+g.config.Token)
	}
	response, err := g.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	if g.answered.Store(true); response.StatusCode/100 == 2 {
		return response, nil
	}
	// The libraries above would drain this body with no deadline, and quote the address.
	_, _ = g.readBody(response, maxDrained)
	response.Body = http.NoBody
	if _, err := url.Parse(response.Header.Get("Location")); err != nil {
		return nil, fmt.Errorf("%w, to an address that is malformed", errMisled)
	}
	return response, nil
}

// readBody returns up to limit bytes of a body within the timeout, and closes it.
func (c *Client) readBody(response *http.Response, limit int64) ([]byte, error) {
	body := response.Body
	defer body.Close()
	watchdog := time.AfterFunc(c.config.Timeout, func() { _ = body.Close() })
	text, err := io.ReadAll(io.LimitReader(body, limit))
	if !watchdog.Stop() && err != nil {
		return nil, fmt.Errorf("the answer took more than %v", c.config.Timeout)
	}
	return text, err
}

// A call is one request, however often it is repeated.
type call struct {
	method, address string
	byteRange       string
	// stayHome returns a redirect that leads away from the endpoint.
	stayHome bool
	// read, if not nil, takes a successful answer's body. If it fails, the request is repeated.
	read func(*http.Response) error
}

// do returns the last answer, whatever its status.
func (c *Client) do(ctx context.Context, call call) (*http.Response, error) {
	request, err := retryablehttp.NewRequestWithContext(ctx, call.method, call.address, nil)
	if err != nil {
		return nil, withoutQuery(err)
	}
	request.Header.Set("User-Agent", "headrace")
	request.Header.Set("Accept-Encoding", "identity")
	if call.byteRange != "" {
		request.Header.Set("Range", call.byteRange)
	}
	request.SetResponseHandler(func(response *http.Response) error {
		if call.read == nil || response.StatusCode != http.StatusOK {
			return nil
		}
		return call.read(response)
	})
	policy := &retryPolicy{Client: c}
	retrier := retryablehttp.Client{
		RetryMax: math.MaxInt, CheckRetry: policy.check, ErrorHandler: retryablehttp.PassthroughErrorHandler,
		Backoff: func(time.Duration, time.Duration, int, *http.Response) time.Duration { return policy.pause },
		HTTPClient: &http.Client{Transport: gate{c}, CheckRedirect: func(next *http.Request, before []*http.Request) error {
			if len(before) > maxRedirects {
				return fmt.Errorf("%w, through more than %d redirects", errMisled, maxRedirects)
			} else if call.stayHome && !c.isEndpoint(next.URL) {
				return http.ErrUseLastResponse
			}
			return nil
		}},
	}
	response, err := retrier.Do(request)
	if err != nil && response != nil {
		_ = response.Body.Close()
	}
	return response, withoutQuery(err)
}

// withoutQuery leaves only the host of an error's URL, which may be signed.
func withoutQuery(err error) error {
	failure, ok := errors.AsType[*url.Error](err)
	if !ok {
		return err
	}
	if address, errParse := url.Parse(failure.URL); errParse == nil {
		return fmt.Errorf("ask %q: %w", address.Host, failure.Err)
	}
	return failure.Err
}

// A retryPolicy belongs to one call.
type retryPolicy struct {
	*Client
	backoff, pause time.Duration
	limited        time.Duration
	failingSince   time.Time
}

func (p *retryPolicy) check(ctx context.Context, response *http.Response, err error) (bool, error) {
	again, errContext := retryablehttp.DefaultRetryPolicy(ctx, response, err)
	again = again || errContext == nil && err == nil && response.StatusCode == http.StatusRequestTimeout
	if !again || errors.Is(err, errMisled) {
		return false, errContext
	}
	p.backoff = min(max(2*p.backoff, firstPause), maxPause)
	if p.pause = p.backoff; err == nil && response.StatusCode == http.StatusTooManyRequests {
		p.pause, p.failingSince = max(p.backoff, resetAfter(response.Header)), time.Time{}
		if p.limited += p.pause; p.limited > maxLimited {
			return false, nil
		}
		p.warning.Do(func() { p.config.Logger.Warn("waiting for the Hub's rate limit", "for", p.pause) })
		return true, nil
	}
	patience := max(p.config.Wait, p.config.Timeout)
	if !p.answered.Load() {
		patience = max(p.config.Wait, firstContact)
	}
	if p.failingSince.IsZero() {
		p.failingSince = time.Now()
	}
	left := patience - time.Since(p.failingSince)
	if err == nil {
		p.pause = max(p.pause, resetAfter(response.Header))
	}
	p.pause = min(p.pause, left)
	return left > 0, nil
}

var resetPattern = regexp.MustCompile(`;\s*r=0\s*;\s*t=(\d+)`)

// resetAfter returns how long an answer asks to be left alone, or 0.
func resetAfter(header http.Header) time.Duration {
	seconds := func(text string) time.Duration {
		n, _ := strconv.ParseUint(text, 10, 32) // too many digits give the greatest
		return time.Duration(n) * time.Second
	}
	if used := resetPattern.FindStringSubmatch(strings.Join(header.Values("RateLimit"), ",")); used != nil {
		return seconds(used[1]) + time.Second // the count is rounded down
	}
	if date, err := http.ParseTime(header.Get("Retry-After")); err == nil {
		return max(time.Until(date), 0)
	}
	return seconds(header.Get("Retry-After"))
}
