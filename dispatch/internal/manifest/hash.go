package manifest

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/headrace/headrace/dispatch/internal/codec"
)

// ChunkSize is the length of every chunk of a file but its last.
const ChunkSize = 1 << 20

var (
	// ErrChanged means that the source changed while it was read. A new attempt may succeed.
	ErrChanged = errors.New("the source changed while it was read")
	// ErrUnexpected means that the source has another version than the one asked for.
	ErrUnexpected = errors.New("the source is not the expected version")
	// ErrLive is a publisher's answer to a request for files.
	ErrLive = errors.New("it publishes live tensors, not files; load them with headrace.load in Python or dispatch.Open in Go")
)

// A Hash is the XXH3-128 of a chunk, most significant byte first.
type Hash [16]byte

// Sum hashes a chunk.
func Sum(chunk []byte) Hash { return xxh3.Hash128(chunk).Bytes() }

// Chunks returns how many chunks, and so hashes, a file of this size has.
func Chunks(size int64) int64 { return (size + ChunkSize - 1) / ChunkSize }

// A Digest computes a version id from a listing and its hashes.
type Digest struct {
	sha     hash.Hash
	encoder codec.Encoder
}

// NewDigest takes in the names and sizes of a listing.
func NewDigest(l *Listing) *Digest {
	sha := sha256.New()
	e := codec.NewEncoder(sha)
	e.Text("headrace tree 1")
	e.Uint(int64(len(l.Entries) - 1))
	for i := range l.Entries[1:] {
		entry := &l.Entries[1+i]
		e.Uint(int64(entry.Parent))
		e.Text(entry.Name)
		e.Bool(entry.IsDir)
		e.Uint(entry.Size)
	}
	return &Digest{sha, e}
}

// Add takes in the next hashes, in the order of the listing.
func (d *Digest) Add(hashes []Hash) {
	for i := range hashes {
		d.encoder.Raw(hashes[i][:])
	}
}

// Version returns the id, as 64 hexadecimal digits.
func (d *Digest) Version() string {
	_ = d.encoder.Flush() // a hash takes all that it is given
	return hex.EncodeToString(d.sha.Sum(nil))
}

// CheckVersion returns ErrUnexpected unless version starts with expect.
func CheckVersion(version, expect string) error {
	if !strings.HasPrefix(version, expect) {
		return fmt.Errorf("%w: it has %s, not %s", ErrUnexpected, version, expect)
	}
	return nil
}
