package tree

import (
	"context"
	"io"
	"sync"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

const jobBlocks = 512

// A Catalog gives a tree's hashes in order, while it works a little ahead in
// parallel. One goroutine uses it at a time.
type Catalog struct {
	hasher  *Hasher
	files   Files
	digest  *manifest.Digest
	next    block
	hasNext bool
	jobs    []*job
	hashed  int64

	ctx     context.Context //nolint:containedctx // jobs outlive the call that starts them
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// A job is a block of a large file, or a run of small files.
type job struct {
	bytes  int64
	done   chan struct{}
	hashes []manifest.Hash
	err    error
}

// Catalog returns a catalog of t, which the caller must close.
func (h *Hasher) Catalog(t *Tree) *Catalog {
	c := &Catalog{hasher: h, files: t.Open(), digest: manifest.NewDigest(t.Listing)}
	c.next, c.hasNext = t.firstBlock(0)
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// Close stops the work and waits for it.
func (c *Catalog) Close() {
	c.cancel()
	c.running.Wait()
	c.files.Close()
}

// Listing returns the tree's listing.
func (c *Catalog) Listing() *manifest.Listing { return c.files.tree.Listing }

// Hashes returns the next hashes, or io.EOF after the last.
func (c *Catalog) Hashes(ctx context.Context) ([]manifest.Hash, error) {
	for c.hasNext && len(c.jobs) < 2*cap(c.hasher.buffers) {
		c.jobs = append(c.jobs, c.start())
	}
	if len(c.jobs) == 0 {
		return nil, io.EOF
	}
	first := c.jobs[0]
	select {
	case <-first.done:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if first.err != nil {
		return nil, first.err
	}
	c.jobs = c.jobs[1:]
	c.hashed += first.bytes
	c.digest.Add(first.hashes)
	return first.hashes, nil
}

// IsReady reports whether the next call of Hashes will return at once.
func (c *Catalog) IsReady() bool {
	if len(c.jobs) == 0 {
		return !c.hasNext
	}
	select {
	case <-c.jobs[0].done:
		return true
	default:
		return false
	}
}

// HashedBytes returns how much of the tree the hashes so far cover.
func (c *Catalog) HashedBytes() int64 { return c.hashed }

// Version returns the tree's id, once Hashes has returned io.EOF.
func (c *Catalog) Version() string { return c.digest.Version() }

// Each calls visit with all hashes that are left, in order.
func (c *Catalog) Each(ctx context.Context, visit func([]manifest.Hash) error) error {
	for ctx.Err() == nil {
		hashes, err := c.Hashes(ctx)
		if err == io.EOF { //nolint:errorlint // Hashes returns it bare
			return nil
		}
		if err == nil {
			err = visit(hashes)
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (c *Catalog) start() *job {
	t, j := c.files.tree, &job{done: make(chan struct{})}
	var blocks []block
	for c.hasNext && j.bytes < blockSize && len(blocks) < jobBlocks {
		blocks = append(blocks, c.next)
		j.bytes += t.length(c.next)
		c.next, c.hasNext = t.nextBlock(c.next)
	}
	var ok bool
	if j.hashes, ok = c.hasher.recall(t, blocks); ok {
		close(j.done)
		return j
	}
	c.running.Go(func() {
		defer close(j.done)
		for _, b := range blocks {
			var hashes []manifest.Hash
			if hashes, j.err = c.hasher.hashes(c.ctx, c.files, b); j.err != nil {
				return
			}
			j.hashes = append(j.hashes, hashes...)
		}
	})
	return j
}

// CheckVersion hashes t, and returns its id if that starts with expect. It does
// nothing if expect is empty.
func (h *Hasher) CheckVersion(ctx context.Context, t *Tree, expect string) (string, error) {
	if expect == "" {
		return "", nil
	}
	catalog := h.Catalog(t)
	defer catalog.Close()
	if err := catalog.Each(ctx, func([]manifest.Hash) error { return nil }); err != nil {
		return "", err
	}
	return catalog.Version(), manifest.CheckVersion(catalog.Version(), expect)
}
