package tree

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// blockSize is how much of a file is hashed, and remembered, as one.
const blockSize = 16 * manifest.ChunkSize

// A block is part of a file of a tree.
type block struct {
	entry  int32
	offset int64
}

// A blockKey names the same bytes in any tree.
type blockKey struct {
	stamp
	offset int64
}

func (t *Tree) key(b block) blockKey { return blockKey{t.stamp(b.entry), b.offset} }

func (t *Tree) length(b block) int64 { return min(blockSize, t.Listing.Entries[b.entry].Size-b.offset) }

// A Hasher hashes files on a fixed number of threads, however many ask.
type Hasher struct {
	// Activity rises as hashing goes on.
	Activity atomic.Int64

	buffers chan []byte // one for each thread, made on first use

	mu      sync.Mutex
	known   map[blockKey][]manifest.Hash // nil if nothing is remembered
	pending map[blockKey]chan struct{}
	unsaved bool
	// retained is when the tree was listed that known was last cut down to.
	retained time.Time
}

// NewHasher returns a hasher. One that remembers reads no block twice, and keeps
// 16 bytes and a little more for each chunk.
func NewHasher(remember bool) *Hasher {
	h := &Hasher{buffers: make(chan []byte, min(max(runtime.GOMAXPROCS(0), 2), 16))}
	for range cap(h.buffers) {
		h.buffers <- nil
	}
	if remember {
		h.known, h.pending = map[blockKey][]manifest.Hash{}, map[blockKey]chan struct{}{}
	}
	return h
}

// recall returns the hashes of all blocks, if all are known.
func (h *Hasher) recall(t *Tree, blocks []block) (hashes []manifest.Hash, ok bool) {
	hashes = make([]manifest.Hash, 0, len(blocks))
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, b := range blocks {
		known, ok := h.known[t.key(b)]
		if !ok {
			return nil, false
		}
		hashes = append(hashes, known...)
	}
	return hashes, true
}

// hashes returns what is known of a block, or waits for whoever is reading it,
// or reads it.
func (h *Hasher) hashes(ctx context.Context, files Files, b block) ([]manifest.Hash, error) {
	if h.pending == nil {
		return h.read(ctx, files, b)
	}
	key := files.tree.key(b)
	h.mu.Lock()
	for h.pending[key] != nil {
		done := h.pending[key]
		h.mu.Unlock()
		select {
		case <-done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		h.mu.Lock()
	}
	if hashes, ok := h.known[key]; ok {
		h.mu.Unlock()
		return hashes, nil
	}
	done := make(chan struct{})
	h.pending[key] = done
	h.mu.Unlock()

	hashes, err := h.read(ctx, files, b)

	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.pending, key)
	close(done)
	if err == nil {
		h.known[key], h.unsaved = hashes, true
	}
	return hashes, err
}

// read hashes a block, and fails unless the file is still as it was listed.
func (h *Hasher) read(ctx context.Context, files Files, b block) ([]manifest.Hash, error) {
	t := files.tree
	if err := settle(ctx, t.origins[b.entry].changed, t.listedAt); err != nil {
		return nil, err
	}
	var buffer []byte
	select {
	case buffer = <-h.buffers:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	defer func() { h.buffers <- buffer }()
	if buffer == nil {
		buffer = make([]byte, manifest.ChunkSize)
	}
	extent, err := files.acquire(b.entry)
	if err != nil {
		return nil, err
	}
	defer files.Release(extent)
	length := t.length(b)
	hashes := make([]manifest.Hash, manifest.Chunks(length))
	for i := range hashes {
		start := int64(i) * manifest.ChunkSize
		chunk := buffer[:min(manifest.ChunkSize, length-start)]
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if err := t.readAt(b.entry, extent.FD, chunk, b.offset+start); err != nil {
			return nil, err
		}
		hashes[i] = manifest.Sum(chunk)
		h.Activity.Add(1)
	}
	if err := t.checkStamp(b.entry, extent.FD); err != nil {
		return nil, err
	}
	return hashes, nil
}

func (t *Tree) checkStamp(index int32, fd int) error {
	info, err := fsys.Stat(fd)
	if err == nil && stampOf(&info) != t.stamp(index) {
		return t.changed(index, "modified")
	}
	return t.readError(index, err)
}

// Check fails unless the file at index is still as it was listed. Bytes that are
// read between two calls that succeed are those of the listed file.
func (f Files) Check(ctx context.Context, index int32) error {
	if err := settle(ctx, f.tree.origins[index].changed, f.tree.listedAt); err != nil {
		return err
	}
	extent, err := f.acquire(index)
	if err != nil {
		return err
	}
	defer f.Release(extent)
	return f.tree.checkStamp(index, extent.FD)
}

// settle waits until the file system's clock has moved on from a change time.
// Before that, a write could follow the hashing and leave the stamp as it is.
func settle(ctx context.Context, changed manifest.Time, listedAt time.Time) error {
	tick := fsys.Tick(changed)
	wait := min(time.Until(time.Unix(changed.Sec, changed.Nsec).Add(tick)), time.Until(listedAt.Add(tick)))
	if wait <= 0 {
		return nil
	}
	select {
	case <-time.After(wait):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Recheck hashes the block at an offset of the tree again. If it differs though
// its stamp does not, as after a write through a mapping, no stamp can be
// trusted: the hasher forgets everything, and returns the file's path.
func (h *Hasher) Recheck(ctx context.Context, t *Tree, offset int64) (path string, forgot bool) {
	index, ok := t.Listing.Find(offset)
	if !ok {
		return "", false
	}
	b := block{index, (offset - t.Listing.Entries[index].Offset) / blockSize * blockSize}
	files := t.Open()
	defer files.Close()
	fresh, err := h.read(ctx, files, b)
	h.mu.Lock()
	defer h.mu.Unlock()
	if known, ok := h.known[t.key(b)]; err != nil || !ok || slices.Equal(known, fresh) {
		return "", false
	}
	clear(h.known)
	h.unsaved = true
	return t.Listing.Path(index), true
}

// Retain forgets the blocks that t does not have, unless it has been given a
// later tree: a slow pull of the old version must not cost the new one its hashes.
func (h *Hasher) Retain(t *Tree) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !t.listedAt.After(h.retained) {
		return
	}
	h.retained = t.listedAt
	kept := make(map[blockKey][]manifest.Hash, len(h.known))
	for b, ok := t.firstBlock(0); ok; b, ok = t.nextBlock(b) {
		if hashes, ok := h.known[t.key(b)]; ok {
			kept[t.key(b)] = hashes
		}
	}
	h.known, h.unsaved = kept, h.unsaved || len(kept) != len(h.known)
}

// firstBlock returns the first block of the entries from index on.
func (t *Tree) firstBlock(index int32) (block, bool) {
	for ; int(index) < len(t.Listing.Entries); index++ {
		if t.Listing.Entries[index].Size > 0 {
			return block{entry: index}, true
		}
	}
	return block{}, false
}

func (t *Tree) nextBlock(b block) (block, bool) {
	if b.offset += blockSize; b.offset < t.Listing.Entries[b.entry].Size {
		return b, true
	}
	return t.firstBlock(b.entry + 1)
}
