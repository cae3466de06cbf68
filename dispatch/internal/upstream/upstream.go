// Package upstream reads sources that have no chunk hashes, such as the Hub and
// S3. An adapter gives a listing with sizes, pinned ranged reads, and a check of
// each whole file if it has one. This package does the rest: it selects, splits,
// resumes, hashes and checks.
package upstream

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

var (
	// ErrCorrupt means that a file does not pass its check.
	ErrCorrupt = errors.New("the bytes that arrived are wrong")
	// ErrNoRanges from Content.Open makes a download ask only for whole files.
	ErrNoRanges = errors.New("the source does not serve ranges of a file")
)

// Options are what an adapter is opened with.
type Options struct {
	// Engine may be nil for a pull.
	Engine *headrace.Engine
	// Wait is for a source that is not up yet, and Timeout for one that makes no progress.
	Wait, Timeout time.Duration
	// TLSOnly forbids any path that is not encrypted.
	TLSOnly bool
	Logger  *slog.Logger
	// StateDir is a server's. An adapter may keep there what a restart needs if the source is down.
	StateDir string
	// Used is to be told, at least once, of each path that carries bytes.
	Used func(transport string, encrypted bool)
}

// A Source is an adapter. Its calls, and those of its files, repeat their own
// requests, and end by themselves if the other side is silent.
type Source interface {
	// List pins the source as it is now.
	List(ctx context.Context) (*Snapshot, error)
	// Close comes after all other calls.
	Close()
}

// A Snapshot is a source at one moment. It does not change.
type Snapshot struct {
	// Name tells this source from all others. A server keeps the snapshots of one
	// name in one directory, each in place of the last.
	Name string
	// Files are in any order. Their directories need not be listed.
	Files []File
	// Single means that the source is its one file, and not a directory.
	Single bool
	// Partial means that the source may have files that are not listed.
	Partial bool
	// Hub is for the Hub alone. Its blobs are taken from the files' pins.
	Hub *manifest.HubCommit
	// Streams is how many ranges to read at once.
	Streams int
}

// A File is an entry of a snapshot.
type File struct {
	// Path has slashes. With one at its end it is a directory, and needs no more.
	Path    string
	Size    int64
	ModTime time.Time
	// Pin differs whenever the bytes at this path may, among all sources: a hash of
	// the content, or an ETag with the address of its bucket.
	Pin string
	// Local may name a file on this machine. It is used if it passes the check.
	Local string
	Content
}

// Content is the bytes of a file. It is safe for concurrent use.
type Content interface {
	// Open gives length bytes, at least one, of the file as it was listed. If the
	// source no longer has those, it or a read fails with manifest.ErrChanged, and
	// the source is listed again. The end of ctx must end a read. After any other
	// failure of a read, or a stall, the rest is opened again.
	Open(ctx context.Context, offset, length int64) (io.ReadCloser, error)
	// NewCheck returns nil, nil if the source has no checksum. For a file that is
	// downloaded it follows an Open, whose answer may have had the checksum.
	NewCheck(ctx context.Context) (Check, error)
}

// A Check is given a whole file in order.
type Check interface {
	io.Writer
	// Verify says how the sum differs from the source's, or returns nil.
	Verify() error
}

// A Joiner is a Check that can be given the sum of a chunk in place of its bytes,
// as a CRC can. That spares reading the file back.
type Joiner interface {
	// SumOf may be called by many goroutines at once.
	SumOf(chunk []byte) []byte
	Join(sum []byte, length int64)
}

// A Pulse shows that work goes on. A wait that has its own deadline counts as
// work, and one for a hung disk does not. The zero value is ready for use.
type Pulse struct{ beats, waits atomic.Int64 }

// Wait starts a wait, which done ends.
func (p *Pulse) Wait() (done func()) {
	p.waits.Add(1)
	return func() { p.waits.Add(-1) }
}

// Count differs from call to call while work goes on.
func (p *Pulse) Count() int64 {
	return p.beats.Add(min(p.waits.Load(), 1))
}
