// Package s3 is a client of S3 that moves objects by RDMA where the server offers
// it, and by parallel ranged HTTP elsewhere. It takes its endpoint, region,
// credentials and CA bundle from the usual AWS_* settings. docs/s3-client.md
// describes it.
//
// Every type but Reader and Check is safe for concurrent use.
package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsconfig "github.com/aws/aws-sdk-go-v2/config"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	"golang.org/x/sync/semaphore"

	"github.com/headrace/headrace"
)

// The defaults of a Config.
const (
	DefaultPartSize = 8 << 20
	DefaultStreams  = 16
)

// S3's limits.
const (
	minPartSize = 5 << 20
	maxPartSize = 5 << 30
	maxParts    = 10_000
	maxKey      = 1024
)

// Config sets up a Client. The zero value is ready for use.
type Config struct {
	// AWS, if not nil, takes the place of the AWS_* variables and shared files. Its
	// HTTPClient is used only if it is the SDK's buildable one.
	AWS *aws.Config
	// Transport may require RDMA, or TCP, which here means HTTP or HTTPS.
	Transport headrace.Transport
	// Encrypt says when the endpoint must be https: under auto if it is another
	// host, and under always in any case. Always also rules out RDMA.
	Encrypt headrace.Encryption
	// RDMADevices and RDMA are as in headrace.Config.
	RDMADevices []string
	RDMA        *headrace.RDMATuning
	// Timeout is how long a request may go without progress, and for how long one
	// that fails is repeated; headrace.DefaultTimeout if 0.
	Timeout time.Duration
	// Wait is how long to go on trying a server that is not up yet.
	Wait time.Duration
	// PartSize is the most bytes of one request, from 5 MiB to 1 GiB. An upload of
	// more than 10,000 parts gets larger ones.
	PartSize int64
	// Streams is the most parts that Get, Put and Upload have under way, all together.
	Streams int
	// Logger is told of fallbacks; slog.Default if nil.
	Logger *slog.Logger
}

// A Client talks to one S3 service.
type Client struct {
	config  Config
	web     *watcher
	api     *sdk.Client
	options sdk.Options
	signer  *signer
	// maxAttempts is 0 unless the user has set it.
	maxAttempts int

	buckets sync.Map    // from a name to its *bucket
	reached atomic.Bool // the server has answered
	streams *semaphore.Weighted
	buffers sync.Pool // of *[]byte, each of PartSize
	direct  directPath

	unverifiable sync.Once
}

// New reads the settings, and sends nothing yet.
func New(ctx context.Context, config Config) (*Client, error) {
	if err := config.complete(); err != nil {
		return nil, err
	}
	settings, err := config.load(ctx)
	if err != nil {
		return nil, fmt.Errorf("the AWS settings: %w", err)
	}
	c := &Client{config: config, maxAttempts: settings.RetryMaxAttempts, streams: semaphore.NewWeighted(int64(config.Streams))}
	c.web = newWatcher(settings.HTTPClient, config)
	c.signer = newSigner()
	c.api = sdk.NewFromConfig(settings, func(o *sdk.Options) {
		o.Region = cmp.Or(strings.TrimSpace(o.Region), "us-east-1") // a bucket elsewhere says so
		if o.BaseEndpoint != nil {
			o.BaseEndpoint = new(strings.TrimRight(strings.TrimSpace(*o.BaseEndpoint), "/"))
			o.UsePathStyle = !strings.EqualFold(strings.TrimSpace(os.Getenv("AWS_S3_ADDRESSING_STYLE")), "virtual")
		}
		o.HTTPClient, o.Logger, o.DisableS3ExpressSessionAuth = apiDoer{c}, logging.Nop{}, new(true)
		o.HTTPSignerV4, o.DisableClockSkewCorrection = c.signer, true
		o.Retryer, o.RetryMaxAttempts = aws.NopRetryer{}, 0 // persist repeats every kind of request
	})
	c.options = c.api.Options()
	if base := c.options.BaseEndpoint; base != nil && !strings.HasPrefix(*base, "http://") && !strings.HasPrefix(*base, "https://") {
		return nil, fmt.Errorf("the S3 endpoint %q must start with https:// or http://; see AWS_ENDPOINT_URL", *base)
	}
	return c, c.openDirectPath()
}

func (c *Config) complete() error {
	c.PartSize, c.Streams = cmp.Or(c.PartSize, DefaultPartSize), cmp.Or(c.Streams, DefaultStreams)
	c.Timeout, c.Logger = cmp.Or(c.Timeout, headrace.DefaultTimeout), cmp.Or(c.Logger, slog.Default())
	switch {
	case c.Transport != headrace.Auto && c.Transport != headrace.RDMA && c.Transport != headrace.TCP:
		return fmt.Errorf("S3 travels over rdma or tcp, not %v", c.Transport)
	case c.Encrypt > headrace.EncryptNever:
		return fmt.Errorf("the encryption policy is %v", c.Encrypt)
	case c.Encrypt == headrace.EncryptAlways && c.Transport == headrace.RDMA:
		return errors.New("RDMA is not encrypted, so it cannot go with the encryption policy always")
	case c.PartSize < minPartSize || c.PartSize > 1<<30:
		return fmt.Errorf("the size of a part must be from 5 MiB to 1 GiB, not %d bytes", c.PartSize)
	case c.Timeout < 0 || c.Wait < 0 || c.Streams < 0:
		return errors.New("the timeout, the wait or the number of streams is negative")
	}
	return nil
}

func (c *Config) load(ctx context.Context) (aws.Config, error) {
	if c.AWS != nil {
		return *c.AWS, nil
	}
	settings, err := awsconfig.LoadDefaultConfig(ctx, awsconfig.WithLogger(logging.Nop{}))
	unsigned := strings.TrimSpace(os.Getenv("AWS_NO_SIGN_REQUEST"))
	if yes, _ := strconv.ParseBool(unsigned); yes || strings.EqualFold(unsigned, "yes") {
		settings.Credentials = nil
	}
	return settings, err
}

// Streams returns how many requests are worth having under way.
func (c *Client) Streams() int { return c.config.Streams }

// IsLocal reports whether the endpoint is on loopback, where there is no latency to hide.
func (c *Client) IsLocal() bool {
	endpoint, err := url.Parse(aws.ToString(c.options.BaseEndpoint))
	return err == nil && (endpoint.Hostname() == "localhost" || net.ParseIP(endpoint.Hostname()).IsLoopback())
}

// Close ends the client's connections. It must come after all other calls.
func (c *Client) Close() (err error) {
	if c.direct.Client != nil {
		err = c.direct.Close()
	}
	c.web.CloseIdleConnections()
	return err
}

// borrow returns size bytes with arbitrary content.
func (c *Client) borrow(size int64) (buf []byte, giveBack func()) {
	if size <= smallBody || size > c.config.PartSize {
		return make([]byte, size), func() {}
	}
	pooled, ok := c.buffers.Get().(*[]byte)
	if !ok {
		pooled = new(make([]byte, c.config.PartSize))
	}
	return (*pooled)[:size], func() { c.buffers.Put(pooled) }
}

// A Path says how bytes travelled. Several can be joined with |.
type Path uint8

// The paths.
const (
	RDMA Path = 1 << iota
	HTTP
	HTTPS
)

// String returns rdma, http, https, mixed or none.
func (p Path) String() string {
	return cmp.Or(map[Path]string{0: "none", RDMA: "rdma", HTTP: "http", HTTPS: "https"}[p], "mixed")
}

// Encrypted reports whether TLS carried every byte.
func (p Path) Encrypted() bool { return p == HTTPS }

func pathOf(r *http.Response) Path {
	if r.TLS != nil {
		return HTTPS
	}
	return HTTP
}

// A Result describes a transfer that succeeded.
type Result struct {
	Bytes int64
	ETag  string
	Path  Path
	// Checksum names the algorithm by which a Get was checked. It is empty for a
	// range, and for an object that has no checksum.
	Checksum string
}
