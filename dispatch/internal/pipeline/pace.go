package pipeline

import (
	"context"
	"time"

	"golang.org/x/time/rate"
)

// NewLimit returns a Plan's Limit, which is nil for a rate of 0.
func NewLimit(bytesPerSecond int64) *rate.Limiter {
	if bytesPerSecond == 0 {
		return nil
	}
	return rate.NewLimiter(rate.Limit(bytesPerSecond), BatchBytes)
}

// Pace waits until limit allows chunks, which hold at most BatchBytes. Unlike WaitN,
// it fails only when ctx has ended.
func Pace(ctx context.Context, limit *rate.Limiter, chunks ...Chunk) error {
	if limit == nil {
		return nil
	}
	size := 0
	for _, chunk := range chunks {
		size += int(chunk.Length)
	}
	select {
	case <-time.After(limit.ReserveN(time.Now(), size).Delay()):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
