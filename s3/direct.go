package s3

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/s3/rdma"
)

const (
	// directAttempts allows for a session that the server has forgotten, and one mishap.
	directAttempts = 3
	// directPause is how long RDMA is left alone after it has failed.
	directPause = 30 * time.Second
	minWindow   = 64 << 10
)

var errIgnored = fmt.Errorf("%w: the server ignores the token", rdma.ErrDeclined)

// directPath is a client's RDMA.
type directPath struct {
	*rdma.Client       // nil if RDMA is ruled out,
	ruledOut     error // for this reason
	lockable     int64
	loans        *semaphore.Weighted // of lockable bytes
	logged       [2]sync.Once        // for a path that is broken, and one that is absent
	// proven means that the server has taken an object by RDMA, or has checked a part that came so.
	proven atomic.Bool

	mu      sync.Mutex
	failure error
	failed  time.Time
}

func absent(reason string) error {
	return &headrace.PathError{Transport: headrace.RDMA, Absent: true, Err: errors.New(reason)}
}

func (c *Client) openDirectPath() (err error) {
	d := &c.direct
	switch {
	case c.config.Transport == headrace.TCP || c.config.Encrypt == headrace.EncryptAlways:
		d.ruledOut = absent("the settings rule it out")
	case c.options.BaseEndpoint == nil:
		d.ruledOut = absent("AWS does not offer it; name another server in AWS_ENDPOINT_URL")
	case c.options.Credentials == nil:
		d.ruledOut = absent("it needs signed requests")
	}
	if d.ruledOut != nil {
		return nil
	}
	base, err := url.Parse(*c.options.BaseEndpoint)
	if err != nil {
		return fmt.Errorf("%w; see AWS_ENDPOINT_URL", err)
	}
	d.lockable = rdma.Lockable()
	d.loans = semaphore.NewWeighted(d.lockable)
	config := rdma.Config{Devices: c.config.RDMADevices, Tuning: c.config.RDMA, Timeout: c.config.Timeout, Logger: c.config.Logger}
	d.Client, err = rdma.NewClient(config, func(ctx context.Context, path string, header http.Header) (*http.Response, error) {
		root := &bucket{url: *base, service: "s3", region: c.options.Region}
		return c.sendRaw(ctx, root, request{method: http.MethodPost, key: strings.TrimPrefix(path, "/"), header: header})
	})
	return err
}

// whyNotDirect returns nil if RDMA is worth an attempt.
func (c *Client) whyNotDirect(ctx context.Context) error {
	d := &c.direct
	if d.Client == nil {
		return d.ruledOut
	}
	d.mu.Lock()
	failure, failed := d.failure, d.failed
	d.mu.Unlock()
	if failure != nil && (time.Since(failed) < directPause || c.config.RDMA != nil && !c.config.RDMA.ResetOnFailure) {
		return failure
	}
	return d.Ready(ctx)
}

// windowSize is the most bytes for one GET by RDMA. Several fit under the memlock limit.
func (c *Client) windowSize() int64 {
	return min(c.config.PartSize, max(c.direct.lockable/4, minWindow))
}

// A span is host memory, or GPU memory if it has a pointer.
type span struct {
	host    []byte
	pointer uintptr
	size    int64
}

func hostSpan(buf []byte) span { return span{host: buf, size: int64(len(buf))} }

// lend makes a request by RDMA. If that path is to blame, the error is a *headrace.PathError.
func (c *Client) lend(ctx context.Context, s span, rights headrace.Rights, request rdma.Request) (err error) {
	if err := c.whyNotDirect(ctx); err != nil {
		return err
	}
	d := &c.direct
	weight := min(s.size, d.lockable)
	if err := d.loans.Acquire(ctx, weight); err != nil {
		return err
	}
	defer d.loans.Release(weight)
	for range directAttempts {
		if s.pointer != 0 {
			err = d.LendGPU(ctx, s.pointer, s.size, rights, request)
		} else {
			err = d.Lend(ctx, s.host, rights, request)
		}
		if isPathError(err) || !errors.Is(err, rdma.ErrInvalidToken) && !errors.Is(err, rdma.ErrTransferFailed) {
			break
		}
	}
	if isPathError(err) || !blamesRDMA(err) {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	// The text alone, so that nobody takes it for a request to repeat.
	d.failure, d.failed = &headrace.PathError{Transport: headrace.RDMA, Err: errors.New(err.Error())}, time.Now()
	return d.failure
}

// blamesRDMA reports whether a request with a token may fare better without. If
// the token is not the reason, HTTP will say so too.
func blamesRDMA(err error) bool {
	if refused, ok := errors.AsType[*Error](err); ok && slices.Contains([]int{http.StatusBadRequest, http.StatusLengthRequired, http.StatusNotImplemented}, refused.Status) {
		return !refused.isExpiry()
	}
	status, _ := rdma.Status(err)
	return status != 0 || errors.Is(err, headrace.ErrTimeout)
}

func isPathError(err error) bool {
	_, ok := errors.AsType[*headrace.PathError](err)
	return ok
}

// fallsBack reports whether a request that ended with err should now go over HTTP.
func (c *Client) fallsBack(err error) bool {
	broken, ok := errors.AsType[*headrace.PathError](err)
	switch {
	case !ok || c.config.Transport == headrace.RDMA:
		return false
	case broken.Absent:
		c.direct.logged[1].Do(func() { c.config.Logger.Debug("S3 travels over HTTP, not RDMA", "reason", broken.Err.Error()) })
	default:
		c.direct.logged[0].Do(func() { c.config.Logger.Warn("S3 falls back from RDMA to HTTP", "reason", broken.Err.Error()) })
	}
	return true
}
