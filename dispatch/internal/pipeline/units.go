package pipeline

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"iter"
	"sort"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/schedule"
)

const batchChunks = 256

// A unit is one chunk of a large file, or a run of small files. Its bytes are one
// range of the listing's files laid end to end.
type unit struct {
	start     int64
	length    int32
	entry     int32 // its first
	chunks    int32
	firstHash int32
}

// cut yields the units of a plan. They follow from the listing alone, so all who pull it cut it alike.
func (p *Plan) cut() iter.Seq[unit] {
	entries := p.Catalog.Listing().Entries
	return func(yield func(unit) bool) {
		if p.Only != nil {
			for _, chunk := range p.Only {
				if !yield(unit{start: entries[chunk.Entry].Offset + chunk.Offset, length: chunk.Length, entry: chunk.Entry, chunks: 1}) {
					return
				}
			}
			return
		}
		var small unit
		for i := range entries {
			entry := &entries[i]
			if entry.IsDir {
				continue
			}
			if small.chunks > 0 && (int64(small.length)+entry.Size > BatchBytes || small.chunks == batchChunks) {
				if !yield(small) {
					return
				}
				small = unit{}
			}
			if entry.Size <= manifest.ChunkSize {
				if small.chunks == 0 {
					small.start, small.entry = entry.Offset, int32(i)
				}
				small.length, small.chunks = small.length+int32(entry.Size), small.chunks+1
				continue
			}
			for at := int64(0); at < entry.Size; at += manifest.ChunkSize {
				if !yield(unit{start: entry.Offset + at, length: int32(min(entry.Size-at, manifest.ChunkSize)), entry: int32(i), chunks: 1}) {
					return
				}
			}
		}
		if small.chunks > 0 {
			yield(small)
		}
	}
}

// Fingerprint is the same for runs that can relay to each other. The version id is
// not known yet, so times stand in for contents; a relay's bytes are verified anyway.
func (r *Run) Fingerprint() string {
	sum := sha256.New()
	e := codec.NewEncoder(sum)
	for i := range r.listing.Entries {
		entry := &r.listing.Entries[i]
		e.Uint(int64(entry.Parent))
		e.Text(entry.Name)
		e.Uint(entry.Size)
		if !entry.IsDir {
			e.Int(entry.ModTime.Sec)
			e.Uint(entry.ModTime.Nsec)
		}
	}
	for _, chunk := range r.plan.Only {
		e.Uint(r.listing.Entries[chunk.Entry].Offset + chunk.Offset)
	}
	_ = e.Flush() // a hash takes all that it is given
	return string(sum.Sum(nil))
}

// chunksOf appends the chunks of a unit. The caller holds the lock.
func (r *Run) chunksOf(chunks []Chunk, number schedule.Unit) []Chunk {
	u, entries := r.units[number], r.listing.Entries
	hashes, start := r.hashes[u.firstHash:][:u.chunks], u.start
	for index := u.entry; len(hashes) > 0; index++ {
		if entry := &entries[index]; !entry.IsDir {
			offset := start - entry.Offset
			length := min(entry.Size-offset, manifest.ChunkSize)
			chunks = append(chunks, Chunk{Hash: hashes[0], Offset: offset, Entry: index, Length: int32(length)})
			hashes, start = hashes[1:], start+length
		}
	}
	return chunks
}

// unitAt finds the unit that holds a byte of the listing. The caller holds the lock.
func (r *Run) unitAt(offset int64) (_ schedule.Unit, ok bool) {
	at := sort.Search(len(r.units), func(i int) bool { return r.units[i].start+int64(r.units[i].length) > offset })
	return schedule.Unit(at), at < len(r.units) && r.units[at].start <= offset
}

// fill puts units on the board as their hashes come, and returns once the catalog is sealed.
func (r *Run) fill(ctx context.Context) error {
	supply, entries := hashSupply{catalog: r.plan.Catalog}, r.listing.Entries
	for _, chunk := range r.plan.Only {
		supply.hashes = append(supply.hashes, chunk.Hash)
	}
	var hashes []manifest.Hash
	for u := range r.plan.cut() {
		hashes = hashes[:0]
		for index := u.entry; len(hashes) < int(u.chunks); index++ {
			if !entries[index].IsDir {
				hash, err := supply.next(ctx, entries[index].Size)
				if err != nil {
					return err
				}
				hashes = append(hashes, hash)
			}
		}
		if err := r.add(ctx, u, hashes); err != nil {
			return err
		}
	}
	if r.plan.Only != nil {
		return nil
	}
	if err := supply.refill(ctx); err == nil {
		return errHashCount
	} else if err != io.EOF { //nolint:errorlint // a wrapped EOF is a broken stream, not a seal
		return err
	}
	return nil
}

func (r *Run) add(ctx context.Context, u unit, hashes []manifest.Hash) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.waiting >= r.plan.Lookahead && !r.inRing && ctx.Err() == nil {
		r.hasRoom.Wait()
	}
	key := u.entry
	if entry := &r.listing.Entries[key]; entry.Size <= manifest.ChunkSize {
		key = entry.Parent
	}
	u.firstHash = int32(len(r.hashes))
	r.units, r.hashes, r.waiting = append(r.units, u), append(r.hashes, hashes...), r.waiting+len(hashes)
	r.board.Add(key)
	r.dispatch()
	return ctx.Err()
}

var errHashCount = errors.New("the catalog's hashes do not match its listing in number")

type hashSupply struct {
	catalog Catalog
	hashes  []manifest.Hash
}

func (s *hashSupply) refill(ctx context.Context) (err error) {
	for len(s.hashes) == 0 && err == nil {
		if err = ctx.Err(); err == nil {
			s.hashes, err = s.catalog.Hashes(ctx)
		}
	}
	return err
}

// next returns the hash of the next chunk, which is in a file of that size.
func (s *hashSupply) next(ctx context.Context, size int64) (hash manifest.Hash, _ error) {
	if size == 0 {
		return manifest.Sum(nil), nil
	}
	if err := s.refill(ctx); err == io.EOF { //nolint:errorlint // a wrapped EOF is a broken stream, not a seal
		return hash, errHashCount
	} else if err != nil {
		return hash, err
	}
	hash, s.hashes = s.hashes[0], s.hashes[1:]
	return hash, nil
}
