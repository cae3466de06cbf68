package rdma

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

// A Poster sends the server a signed POST that has these headers and no body.
type Poster func(ctx context.Context, path string, header http.Header) (*http.Response, error)

// A Client lends windows of memory to one server, over sessions that it makes as
// they are needed. Package s3 is built on it; it suits any other S3 client too.
type Client struct {
	adapters
	post     Poster
	life     *lifetime
	channels chan struct{}
	rails    rails
	close    func() error
}

var errClientClosed = fmt.Errorf("the client is %w", headrace.ErrClosed)

// NewClient fails only if config is wrong. It sends nothing yet.
func NewClient(config Config, post Poster) (*Client, error) {
	a, err := openAdapters(config)
	if err != nil {
		return nil, err
	}
	c := &Client{adapters: a, post: post, life: newLifetime(), channels: make(chan struct{}, a.tuning.Channels)}
	c.close = sync.OnceValue(func() error {
		c.life.end(errClientClosed)
		c.hangUp(c.rails.takeIdle()...)
		return c.transport.Close()
	})
	return c, nil
}

// Close waits for the loans under way, whose contexts it ends, and disconnects.
func (c *Client) Close() error { return c.close() }

// Ready returns nil once a probe has crossed from the server. Otherwise its error
// is a *headrace.PathError, unless ctx has ended or the client is closed.
func (c *Client) Ready(ctx context.Context) error {
	if !c.life.enter() {
		return errClientClosed
	}
	defer c.life.leave()
	return c.ready(ctx)
}

// Lockable returns how many bytes a process may have on loan at once, under its
// memlock limit.
func Lockable() int64 { return verbs.LockLimit() / 4 }

// A Request makes one GET or PUT, with token as its HeaderToken, and does not
// repeat it. Where the server answers with an error code that ErrorOf knows, it
// should return an error that matches.
type Request func(ctx context.Context, token string) error

// Lend lets the server write buf (for a GET) or read it (for a PUT) while request
// runs, and returns request's error. Once Lend has returned, for whatever
// reason, the server cannot reach buf. If the loan cannot be made, request is not
// called and the error is as for Ready.
func (c *Client) Lend(ctx context.Context, buf []byte, rights headrace.Rights, request Request) error {
	return c.lend(ctx, memory.Wrap(buf), rights, request)
}

// LendGPU is Lend for GPU memory. It needs GPUDirect RDMA, which is tested first.
func (c *Client) LendGPU(ctx context.Context, pointer uintptr, size int64, rights headrace.Rights, request Request) error {
	region, err := memory.WrapGPU(pointer, size, nil)
	if err != nil {
		return err
	}
	return c.lend(ctx, region, rights, request)
}

func (c *Client) lend(ctx context.Context, region *memory.Region, rights headrace.Rights, request Request) error {
	switch {
	case region.Size() > MaxWindow:
		return unavailable(fmt.Errorf("a token cannot name %d bytes", region.Size()))
	case rights == 0 || rights > headrace.Read|headrace.Write:
		return fmt.Errorf("lend memory: the rights are %v", rights)
	case !c.life.enter():
		return errClientClosed
	}
	defer c.life.leave()
	ctx, stop := either(ctx, c.life.ctx)
	defer stop()
	select {
	case c.channels <- struct{}{}: // each holder's request has a deadline
		defer func() { <-c.channels }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	l, err := c.borrowLink(ctx)
	if err != nil {
		return err
	}
	asked, err := l.lend(ctx, region, transport.Access(rights), request)
	if err == nil || !asked {
		c.rails.giveBack(l)
		return err
	}
	// The server may have ended the session. If it has restarted or lost the route, it has ended them all.
	broken := []*link{l}
	if errors.Is(err, ErrInvalidToken) || errors.Is(err, ErrTransferFailed) {
		broken = append(broken, c.rails.takeIdle()...)
	}
	c.cut(broken) // now, since a later loan may get the same key, and a late write must not meet it
	c.life.spawn(func() { c.disconnect(broken) })
	return err
}

func unavailable(reason error) error {
	return &headrace.PathError{Transport: headrace.RDMA, Absent: isAbsence(reason), Err: reason}
}
