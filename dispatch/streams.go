package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// listeners are those of a server or a publisher. Both take requests for files,
// and each has one kind of stream of its own.
type listeners [2]*headrace.StreamListener

func listen(engine *headrace.Engine, own string) (l listeners, err error) {
	if l[0], err = engine.ListenStream(streamName); err != nil {
		return l, err
	}
	if l[1], err = engine.ListenStream(own); err != nil {
		return l, errors.Join(err, l[0].Close())
	}
	return l, nil
}

// accept hands each stream to its listener's function, and closes it when that
// returns or ctx ends.
func (l listeners) accept(ctx context.Context, running *sync.WaitGroup, files, own func(context.Context, *headrace.Stream)) {
	for i, answer := range []func(context.Context, *headrace.Stream){files, own} {
		running.Go(func() {
			for {
				stream, err := l[i].Accept(ctx)
				if err != nil {
					return
				}
				running.Go(func() {
					defer stream.Close()
					defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
					answer(ctx, stream)
				})
			}
		})
	}
}

func (l listeners) close() error { return errors.Join(l[0].Close(), l[1].Close()) }

// errServerStopped is how a conversation ends when its source is closed.
var errServerStopped = fmt.Errorf("%w: the server has stopped", headrace.ErrPeerLost)

// A conversation is a stream to a source, on which each read and write has the
// whole timeout.
type conversation struct {
	stream  *headrace.Stream
	timeout time.Duration
	subject string
}

func (o *remoteOrigin) converse(ctx context.Context, name string) (*conversation, error) {
	stream, err := o.peer.OpenStream(ctx, name)
	if errors.Is(err, headrace.ErrNoListener) {
		return nil, fmt.Errorf("%s is a Headrace engine, but it serves no files or tensors: %w", o.source.address, headrace.ErrNoListener)
	} else if err != nil {
		return nil, err
	}
	return &conversation{stream, o.Timeout, o.verb + " from " + o.source.address}, nil
}

func (c *conversation) Read(p []byte) (int, error) {
	_ = c.stream.SetReadDeadline(time.Now().Add(c.timeout))
	n, err := c.stream.Read(p)
	return n, c.explain(err)
}

func (c *conversation) Write(p []byte) (int, error) {
	_ = c.stream.SetWriteDeadline(time.Now().Add(c.timeout))
	n, err := c.stream.Write(p)
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, headrace.ErrPeerLost) && !errors.Is(err, headrace.ErrClosed) {
		return n, errServerStopped // which is why a stream of a live connection is reset
	}
	return n, c.explain(err)
}

func (c *conversation) Close() error { return c.stream.Close() }

func (c *conversation) explain(err error) error {
	switch {
	case errors.Is(err, io.EOF):
		return errServerStopped
	case errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, headrace.ErrTimeout):
		return fmt.Errorf("%w: no progress in %v", headrace.ErrTimeout, c.timeout)
	}
	return err
}

// await runs steps on the stream, and closes it if ctx ends first.
func (c *conversation) await(ctx context.Context, steps func() error) error {
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	err := steps()
	if err == nil || err == io.EOF { //nolint:errorlint // only a bare EOF is the seal
		return err
	}
	return fmt.Errorf("%s: %w", c.subject, err)
}

// A dialogue is a conversation of questions and replies.
type dialogue struct {
	*conversation
	out codec.Encoder
	in  *codec.Decoder
	// window, once it is attached, is memory that the source fills on request.
	window *headrace.Remote
}

func (o *remoteOrigin) startDialogue(ctx context.Context, name string) (*dialogue, error) {
	c, err := o.converse(ctx, name)
	if err != nil {
		return nil, err
	}
	return &dialogue{conversation: c, out: codec.NewEncoder(c), in: codec.NewDecoder(c)}, nil
}

// ask sends what question writes, and has answer read a reply that is no failure.
// After an error the dialogue can only be closed.
func (d *dialogue) ask(ctx context.Context, question, answer func()) error {
	err := d.await(ctx, func() error {
		question()
		if err := d.out.Flush(); err != nil {
			return err
		}
		if err := manifest.ReadReply(d.in); err != nil {
			return err
		}
		answer()
		return d.in.Err()
	})
	return cmp.Or(err, ctx.Err()) // the end of ctx may have closed the stream
}

func (d *dialogue) close() {
	if d.window != nil {
		_ = d.window.Close()
	}
	_ = d.Close()
}
