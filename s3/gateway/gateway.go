// Package gateway serves a directory as S3: each of its folders is a bucket, and
// objects are ordinary files. docs/s3.md says how it behaves.
package gateway

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/s3/gateway/internal/sigv4"
	"github.com/headrace/headrace/s3/gateway/internal/store"
	"github.com/headrace/headrace/s3/rdma"
)

// DefaultListen is where a gateway listens unless it is told otherwise.
const DefaultListen = "127.0.0.1:9000"

const (
	maxHeaderBytes = 64 << 10
	// idleTimeout is longer than clients keep a connection, so that they are the ones to close it.
	idleTimeout = 2 * time.Minute
	// grace is how long Close lets requests go on.
	grace = 5 * time.Second
)

// ErrNeedsCertificate means that Config.Encrypt asks for TLS, and there is no certificate.
var ErrNeedsCertificate = errors.New("a TLS certificate is needed")

// Config sets up a Gateway. Only Credentials is required.
type Config struct {
	// Credentials has the secret of each access key. Each may do everything.
	Credentials map[string]string
	// Listen is DefaultListen if empty. Port 0 takes a free one.
	Listen string
	// Certificate makes the gateway speak HTTPS.
	Certificate *tls.Certificate
	// Encrypt says where a Certificate is required: off loopback, always or never.
	// EncryptAlways also declines RDMA.
	Encrypt headrace.Encryption
	// Domain makes the host BUCKET.Domain stand for a bucket. It is localhost if empty.
	Domain string
	// Timeout is how long a request may go without progress; headrace.DefaultTimeout if 0.
	Timeout time.Duration
	// RDMADevices and RDMA are as in headrace.Config.
	RDMADevices []string
	RDMA        *headrace.RDMATuning
	// Logger is slog.Default if nil. Each request is logged at the debug level.
	Logger *slog.Logger
}

// A Gateway is a running S3 server.
type Gateway struct {
	config   Config
	url      string
	store    *store.Store
	verifier *sigv4.Verifier
	rdma     *rdma.Server // nil if every token is declined
	server   *http.Server

	// requests is shared by those under way, and taken for good by Close.
	requests sync.RWMutex
	stopped  chan struct{}
	err      error // of the listener, once stopped is closed
	close    func() error
}

// Serve starts a gateway on a directory, which no other gateway may be serving.
func Serve(dir string, config Config) (_ *Gateway, err error) {
	if err := config.settle(); err != nil {
		return nil, err
	}
	g := &Gateway{config: config, verifier: sigv4.NewVerifier(config.Credentials), stopped: make(chan struct{})}
	listener, err := g.listen()
	if err != nil {
		return nil, err
	}
	if g.store, err = store.Open(dir); err != nil {
		listener.Close()
		return nil, err
	}
	if config.Encrypt != headrace.EncryptAlways {
		g.rdma, err = rdma.NewServer(rdma.Config{Devices: config.RDMADevices, Tuning: config.RDMA, Timeout: config.Timeout, Logger: config.Logger})
		if err != nil {
			listener.Close()
			g.store.Close()
			return nil, err
		}
	}
	g.server = &http.Server{
		Handler: g, ReadHeaderTimeout: config.Timeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog: slog.NewLogLogger(config.Logger.Handler(), slog.LevelWarn), DisableGeneralOptionsHandler: true,
	}
	limitStrangers(g.server)
	g.close = sync.OnceValue(g.shut)
	go func() {
		defer close(g.stopped)
		if err := g.server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			g.err = err
		}
	}()
	return g, nil
}

func (c *Config) settle() error {
	c.Listen, c.Domain = cmp.Or(c.Listen, DefaultListen), strings.ToLower(strings.Trim(cmp.Or(c.Domain, "localhost"), "."))
	c.Timeout, c.Logger = cmp.Or(c.Timeout, headrace.DefaultTimeout), cmp.Or(c.Logger, slog.Default())
	if len(c.Credentials) == 0 {
		return errors.New("a gateway is never anonymous, so it needs credentials")
	} else if c.Timeout < 0 {
		return errors.New("the timeout is negative")
	}
	for accessKey, secret := range c.Credentials {
		if accessKey == "" || strings.ContainsFunc(accessKey, func(r rune) bool { return r <= ' ' || r > '~' || r == ',' }) {
			return fmt.Errorf("the access key %q must be printable ASCII, without spaces or commas", accessKey)
		} else if secret == "" {
			return fmt.Errorf("the access key %q has no secret", accessKey)
		}
	}
	return nil
}

func (g *Gateway) listen() (net.Listener, error) {
	c := g.config
	address, err := net.ResolveTCPAddr("tcp", c.Listen)
	switch {
	case err != nil:
		return nil, err
	case c.Certificate != nil:
	case c.Encrypt == headrace.EncryptAlways:
		return nil, fmt.Errorf("%w to encrypt always", ErrNeedsCertificate)
	case c.Encrypt == headrace.EncryptAuto && !address.IP.IsLoopback():
		return nil, fmt.Errorf("%w to listen on %s, which other hosts can reach", ErrNeedsCertificate, c.Listen)
	}
	var socket net.ListenConfig
	socket.SetMultipathTCP(false) // which Go turns on, and whose sockets take fewer options
	if address.IP.IsLoopback() {
		socket.Control = unpace
	}
	listener, err := socket.Listen(context.Background(), "tcp", address.String())
	if err != nil {
		return nil, err
	}
	if c.Certificate == nil {
		g.url = "http://" + listener.Addr().String()
		return listener, nil
	}
	g.url = "https://" + listener.Addr().String()
	// HTTP/2 would put a client's parallel requests on one connection and one core.
	return tls.NewListener(listener, &tls.Config{
		Certificates: []tls.Certificate{*c.Certificate}, MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"},
	}), nil
}

// URL returns the endpoint, with the address that the gateway listens on.
func (g *Gateway) URL() string { return g.url }

// Done is closed once the gateway accepts no more connections. Close says why.
func (g *Gateway) Done() <-chan struct{} { return g.stopped }

// Close gives the requests under way a few seconds, breaks off the rest, and waits for them all.
func (g *Gateway) Close() error { return g.close() }

func (g *Gateway) shut() (err error) {
	now, cancel := context.WithCancel(context.Background())
	cancel()
	_ = g.server.Shutdown(now) // it would also wait for connections that have sent nothing
	overdue := time.AfterFunc(grace, func() { _ = g.server.Close() })
	g.requests.Lock()
	overdue.Stop()
	_ = g.server.Close()
	<-g.stopped
	if g.rdma != nil {
		err = g.rdma.Close()
	}
	g.store.Close()
	return errors.Join(g.err, err)
}
