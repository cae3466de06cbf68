package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/semaphore"

	"github.com/headrace/headrace"
)

// One stream carries one cell, in JSON. The client sends a request, and the
// listener replies with a token. When the client has closed its half of the
// stream, the listener replies with the hash of the region.
const (
	streamName = "bench/1"
	maxMessage = 16 << 10
)

type request struct {
	Memory Memory
	Size   int64
}

type reply struct {
	Token string
	Sum   uint64
	Error string
}

// A Listener is the other end of a benchmark.
type Listener struct {
	engine  *headrace.Engine
	streams *headrace.StreamListener
	budget  *semaphore.Weighted // bytes of regions
}

// Listen lets the engine's peers ask for regions, which Serve then gives them.
func Listen(engine *headrace.Engine) (*Listener, error) {
	streams, err := engine.ListenStream(streamName)
	if err != nil {
		return nil, err
	}
	return &Listener{engine: engine, streams: streams, budget: semaphore.NewWeighted(MaxBytes)}, nil
}

// Serve answers clients until ctx ends, which is not an error.
func (l *Listener) Serve(ctx context.Context) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	defer l.streams.Close()
	for {
		stream, err := l.streams.Accept(ctx)
		if err != nil {
			if ctx.Err() != nil {
				return nil
			}
			return err
		}
		clients.Go(func() {
			defer closeWith(ctx, stream)()
			sum, err := l.lend(stream)
			last := reply{Sum: sum}
			if err != nil {
				last.Error = err.Error()
			}
			_ = json.NewEncoder(stream).Encode(last) // it fails only if the client is gone
		})
	}
}

// closeWith closes a stream when ctx ends or the result is called.
func closeWith(ctx context.Context, stream *headrace.Stream) func() {
	stop := context.AfterFunc(ctx, func() { stream.Close() })
	return func() {
		stop()
		stream.Close()
	}
}

// lend exports a region until the client is done. The memory is free again
// before the client hears of it, so that its next cell finds the budget whole.
func (l *Listener) lend(stream *headrace.Stream) (sum uint64, err error) {
	in := io.LimitReader(stream, maxMessage)
	var asked request
	if err := json.NewDecoder(in).Decode(&asked); err != nil {
		return 0, fmt.Errorf("reading the request: %w", err)
	}
	if asked.Size < 1 || !l.budget.TryAcquire(asked.Size) {
		return 0, fmt.Errorf("cannot lend %d bytes: all clients together may have %s", asked.Size, humanize.IBytes(MaxBytes))
	}
	defer l.budget.Release(asked.Size)

	region, err := newBuffer(l.engine, asked.Memory, asked.Size)
	if err != nil {
		return 0, err
	}
	defer region.Close()
	export, err := region.Export(headrace.ExportConfig{Rights: headrace.Read | headrace.Write})
	if err != nil {
		return 0, err
	}
	err = json.NewEncoder(stream).Encode(reply{Token: export.Token()})
	if err == nil {
		_, err = io.Copy(io.Discard, in)
	}
	if err := errors.Join(err, export.Close()); err != nil {
		return 0, err
	}
	return region.sum()
}
