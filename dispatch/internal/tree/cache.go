package tree

import (
	"errors"
	"maps"
	"math"
	"os"
	"path/filepath"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

var cacheFormat = codec.Format{Name: "headrace hash cache", Version: 1}

// Load adds what Save stored to what a hasher remembers.
func (h *Hasher) Load(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	d, err := cacheFormat.Open(file)
	if err != nil {
		return err
	}
	loaded := map[blockKey][]manifest.Hash{}
	for left := d.Uint("the number of blocks", math.MaxInt64); left > 0 && d.Err() == nil; left-- {
		var key blockKey
		key.inode = fsys.Inode{Device: d.Bits(), Number: d.Bits()}
		key.size = d.Uint("a size", manifest.MaxBytes)
		key.modified = manifest.Time{Sec: d.Int(), Nsec: d.Int()}
		key.changed = manifest.Time{Sec: d.Int(), Nsec: d.Int()}
		key.offset = d.Uint("an offset", key.size)
		hashes := make([]manifest.Hash, manifest.Chunks(min(blockSize, key.size-key.offset)))
		for i := range hashes {
			d.Raw(hashes[i][:])
		}
		loaded[key] = hashes
		h.Activity.Add(1)
	}
	if d.Err() == nil {
		h.mu.Lock()
		defer h.mu.Unlock()
		maps.Copy(h.known, loaded)
	}
	return d.Err()
}

// Save stores what a hasher remembers, if that has changed. The file is not
// synced: its checksum shows one that a crash has torn.
func (h *Hasher) Save(path string) error {
	h.mu.Lock()
	if !h.unsaved {
		h.mu.Unlock()
		return nil
	}
	known := maps.Clone(h.known)
	h.unsaved = false
	h.mu.Unlock()

	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*")
	if err != nil {
		return err
	}
	err = cacheFormat.Write(file, func(e codec.Encoder) {
		e.Uint(int64(len(known)))
		for key, hashes := range known {
			e.Bits(key.inode.Device)
			e.Bits(key.inode.Number)
			e.Uint(key.size)
			for _, t := range [...]manifest.Time{key.modified, key.changed} {
				e.Int(t.Sec)
				e.Int(t.Nsec)
			}
			e.Uint(key.offset)
			for i := range hashes {
				e.Raw(hashes[i][:])
			}
		}
	})
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		_ = os.Remove(file.Name())
	}
	return err
}
