package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace"
)

// maxSamples bounds the latencies that one worker keeps, however long it runs.
const maxSamples = 1 << 15

// ErrWrongBytes means that the operations succeeded, but did not do what they should.
var ErrWrongBytes = errors.New("the destination does not hold the source's bytes")

// A Result is a measured cell.
type Result struct {
	Transport      string  `json:"transport"` // "mixed" if the path changed
	Op             Op      `json:"op"`
	Block          int64   `json:"block"`
	Batch          int     `json:"batch"`
	InFlight       int     `json:"in_flight"`
	Encrypted      bool    `json:"encrypted"`
	Direct         bool    `json:"direct"`
	Bytes          int64   `json:"bytes"`
	Seconds        float64 `json:"seconds"`
	BytesPerSecond float64 `json:"bytes_per_second"`
	LatencyP50     float64 `json:"latency_p50_us"` // of a whole batch
	LatencyP99     float64 `json:"latency_p99_us"`
}

// Run measures a cell against a peer that has a Listener.
func Run(ctx context.Context, engine *headrace.Engine, peer *headrace.Peer, cell Cell, opts ...headrace.Option) (Result, error) {
	if err := cell.Check(); err != nil {
		return Result{}, err
	}
	stream, err := peer.OpenStream(ctx, streamName)
	if errors.Is(err, headrace.ErrNoListener) {
		return Result{}, fmt.Errorf("%s is not the other end of a benchmark; run there: headrace bench --listen", peer.Addr())
	}
	if err != nil {
		return Result{}, err
	}
	defer closeWith(ctx, stream)()
	if err := json.NewEncoder(stream).Encode(request{cell.Memory, cell.size()}); err != nil {
		return Result{}, err
	}
	replies := json.NewDecoder(io.LimitReader(stream, maxMessage))
	granted, err := receive(replies)
	if err != nil {
		return Result{}, err
	}
	remote, err := peer.Attach(ctx, granted.Token)
	if err != nil {
		return Result{}, err
	}
	defer remote.Close()

	memory := cell.Memory
	if memory == File {
		memory = Host
	}
	local, err := newBuffer(engine, memory, cell.size())
	if err != nil {
		return Result{}, err
	}
	defer local.Close()
	transfer := remote.Read
	if cell.Op == Write {
		transfer = remote.Write
	}
	result, want, err := measure(ctx, cell, local, func(ctx context.Context, spans []headrace.Span) (headrace.Result, error) {
		return transfer(ctx, local.Region, spans, opts...)
	})
	if err != nil {
		return Result{}, err
	}

	if err := stream.CloseWrite(); err != nil {
		return Result{}, err
	}
	theirs, err := receive(replies)
	if err != nil {
		return Result{}, err
	}
	if theirs.Sum != want {
		return Result{}, ErrWrongBytes
	}
	return result, nil
}

func receive(replies *json.Decoder) (r reply, err error) {
	if err := replies.Decode(&r); err != nil {
		return r, fmt.Errorf("the other end did not answer: %w", err)
	}
	if r.Error != "" {
		return r, fmt.Errorf("the other end: %s", r.Error)
	}
	return r, nil
}

type transferFunc func(context.Context, []headrace.Span) (headrace.Result, error)

// measure warms up, makes the ends differ in every byte that is to move, and
// times the cell. It checks the local end, and returns the hash that the other
// end must now have.
func measure(ctx context.Context, cell Cell, local buffer, transfer transferFunc) (result Result, want uint64, err error) {
	batches := make([][]headrace.Span, cell.InFlight)
	for i := range batches {
		batches[i] = cell.spans(i)
	}
	if _, err := repeat(ctx, cell.Duration/4, batches, transfer); err != nil {
		return result, 0, err
	}
	want, err = local.sum()
	if err == nil {
		err = local.invert(slices.Concat(batches...))
	}
	if err == nil && cell.Op == Write {
		want, err = local.sum()
	}
	if err != nil {
		return result, 0, err
	}

	began := time.Now()
	tallies, err := repeat(ctx, cell.Duration, batches, transfer)
	if err != nil {
		return result, 0, err
	}
	elapsed := time.Since(began)
	if got, err := local.sum(); err != nil || got != want {
		return result, 0, cmp.Or(err, ErrWrongBytes)
	}
	return summarize(cell, tallies, elapsed), want, nil
}

// A tally is what one worker saw.
type tally struct {
	ops       int
	bytes     int64
	paths     []headrace.Result // those that differ, with Bytes cleared
	latencies []time.Duration   // a uniform sample
}

func (t *tally) add(r headrace.Result, latency time.Duration) {
	t.ops++
	t.bytes += r.Bytes
	if r.Bytes = 0; !slices.Contains(t.paths, r) {
		t.paths = append(t.paths, r)
	}
	if len(t.latencies) < maxSamples {
		t.latencies = append(t.latencies, latency)
	} else if i := rand.IntN(t.ops); i < maxSamples {
		t.latencies[i] = latency
	}
}

// repeat transfers each batch over and over, all at once, until the time is up.
func repeat(ctx context.Context, duration time.Duration, batches [][]headrace.Span, transfer transferFunc) ([]tally, error) {
	group, ctx := errgroup.WithContext(ctx)
	tallies := make([]tally, len(batches))
	end := time.Now().Add(duration)
	for i, spans := range batches {
		group.Go(func() error {
			var t tally
			for now := time.Now(); t.ops == 0 || now.Before(end); {
				began := now
				result, err := transfer(ctx, spans)
				if err != nil {
					return err
				}
				now = time.Now()
				t.add(result, now.Sub(began))
			}
			tallies[i] = t
			return nil
		})
	}
	return tallies, group.Wait()
}

func summarize(cell Cell, tallies []tally, elapsed time.Duration) Result {
	result := Result{
		Transport: tallies[0].paths[0].Transport.String(), Encrypted: true, Direct: true,
		Op: cell.Op, Block: cell.Block, Batch: cell.Batch, InFlight: cell.InFlight, Seconds: elapsed.Seconds(),
	}
	var latencies []time.Duration
	for _, t := range tallies {
		result.Bytes += t.bytes
		latencies = append(latencies, t.latencies...)
		for _, path := range t.paths {
			if path.Transport.String() != result.Transport {
				result.Transport = "mixed"
			}
			result.Encrypted = result.Encrypted && path.Encrypted
			result.Direct = result.Direct && path.Direct
		}
	}
	slices.Sort(latencies)
	percentile := func(p int) float64 {
		return float64(latencies[(len(latencies)*p-1)/100]) / float64(time.Microsecond)
	}
	result.BytesPerSecond = float64(result.Bytes) / result.Seconds
	result.LatencyP50, result.LatencyP99 = percentile(50), percentile(99)
	return result
}
