package manifest

import (
	"io"
	"slices"
	"sync"

	"github.com/headrace/headrace/dispatch/internal/codec"
)

// A stream is a listing, any number of runs of hashes, and a seal. Signs of
// life may come between records, and a failure in place of any.
const (
	recordAlive = iota
	recordFailure
	recordListing
	recordHashes
	recordSeal
)

const (
	maxRun = 4096
	// trustedCount is the most entries that a peer's word alone makes room for.
	trustedCount = 1 << 18
)

// A Writer streams a manifest. It is safe for concurrent use.
type Writer struct {
	mu sync.Mutex
	e  codec.Encoder
}

// NewWriter returns a writer to w.
func NewWriter(w io.Writer) *Writer { return &Writer{e: codec.NewEncoder(w)} }

func (w *Writer) record(kind int64, flush bool, body func()) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.e.Uint(kind)
	if body(); !flush {
		return nil
	}
	return w.e.Flush()
}

// Alive tells the reader that work goes on.
func (w *Writer) Alive() error { return w.record(recordAlive, true, func() {}) }

// Listing sends the listing, and the token of an export of its files.
func (w *Writer) Listing(l *Listing, token string) error {
	return w.record(recordListing, true, func() {
		w.e.Text(token)
		w.e.Bool(l.Single)
		w.e.Uint(int64(len(l.Entries)))
		for i := range l.Entries {
			EncodeEntry(w.e, int32(i), &l.Entries[i])
		}
		encodeHub(w.e, l)
	})
}

// Hashes sends the next hashes. With more, they may wait for the next record.
func (w *Writer) Hashes(hashes []Hash, more bool) error {
	for run := range slices.Chunk(hashes, maxRun) {
		err := w.record(recordHashes, !more, func() {
			w.e.Uint(int64(len(run)))
			for i := range run {
				w.e.Raw(run[i][:])
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Seal ends the manifest.
func (w *Writer) Seal(version string) error {
	return w.record(recordSeal, true, func() { w.e.Text(version) })
}

// Fail ends the stream with the reason why there is no manifest.
func (w *Writer) Fail(reason error) error {
	return w.record(recordFailure, true, func() { EncodeFailure(w.e, reason) })
}

// A Reader reads a manifest: Listing once, then Hashes until io.EOF, then Version.
type Reader struct {
	d       *codec.Decoder
	digest  *Digest
	left    int64 // hashes
	run     []Hash
	version string
}

// NewReader returns a reader from r.
func NewReader(r io.Reader) *Reader { return &Reader{d: codec.NewDecoder(r)} }

// expect reads up to the body of a record of the given kind.
func (r *Reader) expect(want int64) error {
	for {
		kind := r.d.Uint("the kind of a record", recordSeal)
		switch {
		case r.d.Err() != nil || kind == want:
			return r.d.Err()
		case kind == recordFailure:
			return DecodeFailure(r.d)
		case kind != recordAlive:
			r.d.Fail("record %d came where %d belongs", kind, want)
		}
	}
}

// Listing returns the listing and the token.
func (r *Reader) Listing() (*Listing, string, error) {
	if err := r.expect(recordListing); err != nil {
		return nil, "", err
	}
	d := r.d
	token := DecodeToken(d)
	single := d.Bool()
	count := int32(d.Uint("the number of entries", MaxEntries))
	builder := NewBuilder(DecodeEntry(d, 0), single, min(int(count), trustedCount))
	for i := int32(1); i < count && d.Err() == nil; i++ {
		entry := DecodeEntry(d, i)
		if _, err := builder.Add(entry); err != nil {
			d.Fail("%w", err)
		}
		r.left += Chunks(entry.Size)
	}
	listing := builder.Listing()
	if count == 0 || single && listing.Files == 0 {
		d.Fail("the listing is empty")
	}
	if decodeHub(d, listing); d.Err() != nil {
		return nil, "", d.Err()
	}
	r.digest = NewDigest(listing)
	return listing, token, nil
}

// DecodeToken reads the token of an export.
func DecodeToken(d *codec.Decoder) string { return d.Text("the length of a token", 1024) }

// Hashes returns the next hashes, which are valid until the next call. After
// the last it returns io.EOF, if the seal agrees with all that came before it.
func (r *Reader) Hashes() ([]Hash, error) {
	if r.left == 0 {
		return nil, r.seal()
	}
	if err := r.expect(recordHashes); err != nil {
		return nil, err
	}
	count := int(r.d.Uint("the number of hashes", min(r.left, maxRun)))
	r.run = slices.Grow(r.run[:0], count)[:count]
	for i := range r.run {
		r.d.Raw(r.run[i][:])
	}
	r.left -= int64(count)
	r.digest.Add(r.run)
	return r.run, r.d.Err()
}

func (r *Reader) seal() error {
	if err := r.expect(recordSeal); err != nil {
		return err
	}
	version := r.digest.Version()
	if r.d.Text("the length of a version id", versionLength) != version {
		r.d.Fail("the seal does not match the listing and hashes")
		return r.d.Err()
	}
	r.version = version
	return io.EOF
}

// Version returns the id of a sealed manifest.
func (r *Reader) Version() string { return r.version }
