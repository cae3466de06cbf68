package dirsink

import (
	"context"
	"errors"
	"math/big"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
)

// A largeFile is a file of several chunks, from its first chunk to its last.
//
// A file in DEST that may be right is not copied until a chunk proves that it is
// not. The chunks that matched before then are owed to the staged file.
type largeFile struct {
	index  int32
	opened sync.Once
	err    error // of opening
	old    int
	// resumed is the staged file, if an earlier run left one.
	resumed int

	backlog backlog
	pages   hugePages

	mu     sync.Mutex
	staged int
	left   int64
	owed   big.Int // a bit for each chunk
	// owedSum stands for the hashes of the owed chunks, which are not kept.
	owedSum xxh3.Uint128
}

func (f *largeFile) close() {
	fsys.Close(f.old)
	fsys.Close(f.staged)
}

// account adds a chunk to owedSum, or takes it out again.
func (f *largeFile) account(offset int64, hash manifest.Hash) {
	term := xxh3.Hash128Seed(hash[:], uint64(offset))
	f.owedSum.Hi ^= term.Hi
	f.owedSum.Lo ^= term.Lo
}

func (w *writer) largeFile(index int32) (*largeFile, error) {
	w.large.Lock()
	f := w.large.files[index]
	if f == nil {
		f = &largeFile{index: index, old: fsys.None, resumed: fsys.None, staged: fsys.None, left: manifest.Chunks(w.table.listed[index].Size)}
		w.large.files[index] = f
	}
	w.large.Unlock()
	f.opened.Do(func() {
		f.old = w.openOld(index)
		if w.found[index]&inStage != 0 {
			f.staged, f.err = w.openStaged(index, unix.O_RDWR, 0)
			f.resumed = f.staged
		} else if w.found[index]&keepable == 0 {
			_, f.err = w.stageLarge(f)
		}
	})
	return f, f.err
}

// stageLarge returns the staged file, which it creates on the first call.
func (w *writer) stageLarge(f *largeFile) (_ int, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.staged != fsys.None {
		return f.staged, nil
	}
	size := w.table.listed[f.index].Size
	if w.found[f.index]&keepable != 0 { // the check at the start left it out
		if err := w.checkSpace(size); err != nil {
			return fsys.None, err
		}
	}
	if f.staged, err = w.openStaged(f.index, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, 0o600); err != nil {
		return fsys.None, err
	}
	return f.staged, fsys.Preallocate(f.staged, size)
}

func (w *writer) reuseLarge(ctx context.Context, chunk pipeline.Chunk) (bool, error) {
	f, err := w.largeFile(chunk.Entry)
	if err != nil {
		return false, err
	}
	if _, ok := w.verified(f.resumed, chunk); ok {
		return true, w.countDone(ctx, f)
	}
	data, ok := w.verified(f.old, chunk)
	if !ok {
		return false, nil
	}
	f.mu.Lock()
	isStaged := f.staged != fsys.None
	if !isStaged {
		f.owed.SetBit(&f.owed, int(chunk.Offset/manifest.ChunkSize), 1)
		f.account(chunk.Offset, chunk.Hash)
	}
	f.mu.Unlock()
	if isStaged {
		return true, w.writeLarge(ctx, chunk, data)
	}
	return true, w.countDone(ctx, f)
}

func (w *writer) writeLarge(ctx context.Context, chunk pipeline.Chunk, data []byte) error {
	f, err := w.largeFile(chunk.Entry)
	if err != nil {
		return err
	}
	fd, err := w.stageLarge(f)
	if err != nil {
		return err
	}
	f.pages.prepare(fd, chunk.Offset, w.table.listed[f.index].Size, &w.huge)
	if err := w.syncer.write(&f.backlog, fd, data, chunk.Offset); err != nil {
		return err
	}
	return w.countDone(ctx, f)
}

// countDone counts a chunk, and finishes the file after its last.
func (w *writer) countDone(ctx context.Context, f *largeFile) error {
	f.mu.Lock()
	f.left--
	last := f.left == 0
	f.mu.Unlock()
	if !last {
		return nil
	}
	w.large.Lock()
	delete(w.large.files, f.index)
	w.large.Unlock()
	defer fsys.Close(f.old)
	if f.staged == fsys.None {
		return nil
	}
	defer w.syncer.forget(&f.backlog)
	err := w.copyOwed(ctx, f)
	if err == nil {
		err = w.conform(f.index, f.staged)
	}
	return w.finish(f.index, f.staged, err)
}

// copyOwed verifies what it copies, since the old file may have changed since
// those chunks were first read.
func (w *writer) copyOwed(ctx context.Context, f *largeFile) error {
	size := w.table.listed[f.index].Size
	for number := range f.owed.BitLen() {
		if f.owed.Bit(number) == 0 {
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		offset := int64(number) * manifest.ChunkSize
		data := w.read(f.old, offset, int32(min(size-offset, manifest.ChunkSize)))
		if data == nil {
			return errOldChanged
		}
		f.account(offset, manifest.Sum(data))
		if err := w.syncer.write(&f.backlog, f.staged, data, offset); err != nil {
			return err
		}
	}
	if f.owedSum != (xxh3.Uint128{}) {
		return errOldChanged
	}
	return nil
}

var errOldChanged = errors.New("something else wrote to it during the pull; pull again")
