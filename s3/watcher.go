package s3

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"

	"github.com/headrace/headrace"
)

// smallBody goes out in one write with its headers.
const smallBody = 60 << 10

// A watcher sends requests, and ends those that make no progress. It follows no
// redirect, which could lead from https to http.
type watcher struct {
	*http.Transport
	timeout time.Duration
	encrypt headrace.Encryption
	local   sync.Map // the hosts that plain HTTP may go to
}

// newWatcher starts from the SDK's transport, which has the user's proxies and CA bundle.
func newWatcher(from aws.HTTPClient, config Config) *watcher {
	buildable, ok := from.(*awshttp.BuildableClient)
	if !ok {
		buildable = awshttp.NewBuildableClient()
	}
	t := buildable.GetTransport()
	t.MaxIdleConns, t.MaxIdleConnsPerHost = 0, 4*config.Streams
	t.WriteBufferSize, t.ReadBufferSize = 64<<10, 32<<10
	t.DisableCompression = true // an object that is stored compressed stays so
	// HTTP/2 would put all streams on one connection.
	t.ForceAttemptHTTP2, t.TLSNextProto = false, map[string]func(string, *tls.Conn) http.RoundTripper{}
	if t.TLSClientConfig != nil {
		t.TLSClientConfig.NextProtos = nil
	}
	return &watcher{Transport: t, timeout: config.Timeout, encrypt: config.Encrypt}
}

// patienceKey marks a context whose request the server may think about for longer.
type patienceKey struct{}

func (w *watcher) do(r *http.Request) (*http.Response, error) {
	patience, _ := r.Context().Value(patienceKey{}).(time.Duration)
	patience += w.timeout
	ctx, cancel := context.WithCancelCause(r.Context())
	watch := &watch{host: r.URL.Host, ctx: ctx, cancel: cancel, patience: patience}
	watch.timer = time.AfterFunc(patience, func() { cancel(fmt.Errorf("%w: no progress in %v", headrace.ErrTimeout, patience)) })
	defer watch.timer.Stop()
	if err := w.permit(ctx, r); err != nil {
		cancel(nil)
		return nil, err
	}
	if sent, ok := r.Body.(*loan); ok {
		sent.progress = func() { watch.timer.Reset(patience) }
		defer sent.Close()
	}
	response, err := w.RoundTrip(r.WithContext(ctx))
	if err != nil {
		defer cancel(nil)
		return nil, watch.explain(err)
	}
	watch.body, response.Body = response.Body, watch
	return response, nil
}

// A watch is the body of a response. Its timer runs only during a read.
type watch struct {
	body     io.ReadCloser
	host     string
	ctx      context.Context
	cancel   context.CancelCauseFunc
	timer    *time.Timer
	patience time.Duration
}

func (w *watch) Read(p []byte) (int, error) {
	w.timer.Reset(w.patience)
	n, err := w.body.Read(p)
	if w.timer.Stop(); err != nil && !errors.Is(err, io.EOF) {
		err = w.explain(err)
	}
	return n, err
}

func (w *watch) Close() error {
	defer w.cancel(nil)
	return w.body.Close()
}

func (w *watch) explain(err error) error {
	if w.ctx.Err() != nil {
		err = context.Cause(w.ctx)
	}
	return &linkError{w.host, err}
}

// A loan is the body of a request. net/http may go on reading a body after it has
// returned, when the memory could be gone.
type loan struct {
	mu       sync.Mutex
	rest     []byte
	closed   bool
	progress func()
}

func (l *loan) Read(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.rest) == 0 {
		return 0, io.EOF
	} else if l.closed {
		return 0, headrace.ErrClosed
	}
	n := copy(p, l.rest)
	l.rest = l.rest[n:]
	l.progress()
	return n, nil
}

func (l *loan) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	return nil
}

// permit holds a request to the encryption policy.
func (w *watcher) permit(ctx context.Context, r *http.Request) error {
	if r.URL.Scheme == "https" || w.encrypt == headrace.EncryptNever {
		return nil
	}
	if w.encrypt == headrace.EncryptAlways {
		return fmt.Errorf("the endpoint http://%s is not encrypted, which --encrypt always forbids; give an https one in AWS_ENDPOINT_URL", r.URL.Host)
	}
	if _, ok := w.local.Load(r.URL.Host); ok {
		return nil
	}
	hops := []string{r.URL.Hostname()}
	if w.Proxy != nil {
		if proxy, _ := w.Proxy(r); proxy != nil { // the request itself reports a malformed one
			hops = append(hops, proxy.Hostname())
		}
	}
	for _, host := range hops {
		addresses, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return &linkError{host, &net.OpError{Op: "dial", Net: "tcp", Err: err}}
		}
		if slices.ContainsFunc(addresses, isElsewhere) {
			return fmt.Errorf("the endpoint http://%s is not encrypted, and %s is another host; "+
				"give an https one in AWS_ENDPOINT_URL, or on a trusted network use --encrypt never or HEADRACE_ENCRYPT=never", r.URL.Host, host)
		}
	}
	w.local.Store(r.URL.Host, nil)
	return nil
}

func isElsewhere(address netip.Addr) bool {
	assigned, _ := net.InterfaceAddrs() // without them only loopback is known to be here
	address = address.Unmap()
	return !address.IsLoopback() && !address.IsUnspecified() && !slices.ContainsFunc(assigned, func(a net.Addr) bool {
		subnet, ok := a.(*net.IPNet)
		return ok && subnet.IP.Equal(address.AsSlice())
	})
}
