package upstream

import (
	"context"
	"fmt"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/tree"
)

// maxHeld is how many hashes a follower gathers before it passes them on.
const maxHeld = 4096

// readable returns how many chunks from the start of a file can be read from what
// Sink.OpenFile opens. The caller has the lock.
func (d *Download) readable(f *fileState) int {
	if f.frontier < len(f.done) && d.Sink.MayKeep(f.entry) {
		return 0
	}
	return f.frontier
}

// Tree returns the files as they arrive. Once the download is closed, afterwards opens them.
func (d *Download) Tree(afterwards func(entry int32) (int, error)) *tree.Tree {
	return tree.Virtual(d.Listing, func(entry int32) (int, error) {
		d.closing.RLock()
		defer d.closing.RUnlock()
		if d.closing.isClosed {
			return afterwards(entry)
		}
		d.mu.Lock()
		readable := d.readable(d.byEntry[entry])
		d.mu.Unlock()
		if readable == 0 {
			return fsys.None, fmt.Errorf("%q has not been downloaded yet", d.byEntry[entry].Path)
		}
		return d.Sink.OpenFile(entry)
	})
}

// Follow gives visit the hashes of a part of Tree in order, each as soon as its
// chunk can be read. It returns the part's version id once all its files have
// passed their checks.
func (d *Download) Follow(ctx context.Context, part *tree.Tree, visit func([]manifest.Hash) error) (version string, _ error) {
	var files []*fileState
	for i := range part.Listing.Entries {
		if f := d.byEntry[part.InWhole(int32(i))]; f != nil {
			files = append(files, f)
		}
	}
	digest := manifest.NewDigest(part.Listing)
	var held []manifest.Hash
	for left, number := files, 0; len(left) > 0; held = held[:0] {
		err := d.await(ctx, func() bool {
			for len(left) > 0 && len(held) < maxHeld {
				f := left[0]
				if end := min(d.readable(f), number+maxHeld); end > number {
					held, number = append(held, f.hashes[number:end]...), end
				}
				if number < len(f.done) {
					break
				}
				left, number = left[1:], 0
			}
			return len(held) > 0 || len(left) == 0
		})
		if digest.Add(held); err == nil {
			err = visit(held)
		}
		if err != nil {
			return "", err
		}
	}
	err := d.await(ctx, func() bool {
		for len(files) > 0 && files[0].checked {
			files = files[1:]
		}
		return len(files) == 0
	})
	return digest.Version(), err
}

// IsIntact reports whether the chunk at an offset of a part of Tree is still on
// the disk as it arrived, or has yet to arrive.
func (d *Download) IsIntact(part *tree.Tree, offset int64) bool {
	index, ok := part.Listing.Find(offset)
	if !ok {
		return true
	}
	f, number := d.byEntry[part.InWhole(index)], int((offset-part.Listing.Entries[index].Offset)/manifest.ChunkSize)
	d.mu.Lock()
	readable := d.readable(f)
	d.mu.Unlock()
	if number >= readable {
		return true
	}
	files := part.Open()
	defer files.Close()
	chunk := f.chunk(number)
	data := make([]byte, chunk.Length)
	return files.ReadAt(index, data, chunk.Offset) == nil && manifest.Sum(data) == chunk.Hash
}
