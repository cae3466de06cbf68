package manifest

import (
	"fmt"
	"io"
	"math"
	"time"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/glob"
)

// FormatVersion is the version of the request and of the stream that answers it.
const FormatVersion = 2

const versionLength = 64

// Receipt follows the request once the pull has succeeded.
const Receipt = "\x01"

// A Request is what a puller asks for.
type Request struct {
	Subdir           string
	Include, Exclude []string
	Expect           string
	// Timeout is how long the puller waits for a sign of life.
	Timeout time.Duration
	// Disputed holds offsets of chunks that did not match their hashes in
	// earlier attempts.
	Disputed []int64
}

const maxDisputed = 16

// Write sends the request.
func (r Request) Write(w io.Writer) error {
	e := codec.NewEncoder(w)
	e.Uint(FormatVersion)
	e.Text(r.Subdir)
	for _, patterns := range [][]string{r.Include, r.Exclude} {
		e.Uint(int64(len(patterns)))
		for _, pattern := range patterns {
			e.Text(pattern)
		}
	}
	e.Text(r.Expect)
	e.Uint(int64(r.Timeout))
	e.Uint(int64(len(r.Disputed)))
	for _, offset := range r.Disputed {
		e.Uint(offset)
	}
	return e.Flush()
}

// ReadRequest reads what Request.Write sent.
func ReadRequest(from io.Reader) (Request, error) {
	var r Request
	d := codec.NewDecoder(from)
	if version := d.Bits(); d.Err() == nil && version != FormatVersion {
		return r, fmt.Errorf("the puller asks for manifest format %d and the server has %d; run the same release on both", version, FormatVersion)
	}
	r.Subdir = d.Text("the length of a subdirectory", MaxPath)
	budget := int64(glob.MaxBytes)
	for _, patterns := range []*[]string{&r.Include, &r.Exclude} {
		for range d.Uint("the number of patterns", glob.MaxPatterns) {
			pattern := d.Text("the length of a pattern", budget)
			budget -= int64(len(pattern))
			*patterns = append(*patterns, pattern)
		}
	}
	r.Expect = d.Text("the length of a version id", versionLength)
	r.Timeout = time.Duration(d.Uint("a timeout", math.MaxInt64))
	for range d.Uint("the number of disputed chunks", maxDisputed) {
		r.Disputed = append(r.Disputed, d.Uint("an offset", MaxBytes))
	}
	return r, d.Err()
}
