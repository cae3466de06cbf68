package dispatch

import (
	"context"
	"errors"
	"time"

	"github.com/headrace/headrace"
)

// A Result describes a pull that succeeded.
type Result struct {
	Version      string
	Files, Bytes int64
	FetchedBytes int64 // moved in this run
	Duration     time.Duration
	Transport    string // shm, rdma, tcp, local, mixed, or none if nothing moved
	Encrypted    bool   // bytes moved, and all of them under TLS
	Sources      []SourceResult
}

// A SourceResult is one source's share of a pull.
type SourceResult struct {
	Address string
	Bytes   int64
}

// Pull makes dest a verified copy of the source.
func Pull(ctx context.Context, engine *headrace.Engine, sources []Source, dest string, opts PullOptions) (Result, error) {
	return Result{}, errors.ErrUnsupported
}
