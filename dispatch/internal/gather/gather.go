// Package gather is the format in which a reader asks a server for parts of
// chunks. The server checks each whole chunk against its hash, lays the parts end
// to end in a window, and answers with the hash of those.
package gather

import (
	"fmt"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/safetensors"
)

// FormatVersion is the version of all that is said on the stream.
const FormatVersion = 1

// The limits of one request.
const (
	WindowSize = manifest.ChunkSize
	MaxChunks  = 16
	MaxRuns    = 1 << 16
)

// A Part is what is wanted of one chunk.
type Part struct {
	Offset int64 // of the chunk, with the listing's files laid end to end
	Hash   manifest.Hash
	Runs   []safetensors.Runs // from the chunk's start
}

// EncodeHello starts a stream about the files that have the token.
func EncodeHello(e codec.Encoder, token string) {
	e.Uint(FormatVersion)
	e.Text(token)
}

// DecodeHello reads what EncodeHello wrote.
func DecodeHello(d *codec.Decoder) (token string, err error) {
	if version := d.Bits(); d.Err() == nil && version != FormatVersion {
		return "", fmt.Errorf("the reader asks for gather format %d and the server has %d; run the same release on both", version, FormatVersion)
	}
	return manifest.DecodeToken(d), d.Err()
}

// Encode writes a request.
func Encode(e codec.Encoder, parts []Part) {
	e.Uint(int64(len(parts)))
	for _, part := range parts {
		e.Uint(part.Offset)
		e.Raw(part.Hash[:])
		e.Uint(int64(len(part.Runs)))
		for _, r := range part.Runs {
			e.Uint(r.Offset)
			e.Uint(r.Length)
			e.Uint(min(r.Stride, manifest.ChunkSize)) // a greater one has no second run in the chunk
			e.Uint(r.Count)
		}
	}
}

// Decode reads a request whose bytes fit the window.
func Decode(d *codec.Decoder) ([]Part, error) {
	parts := make([]Part, d.Uint("the number of chunks", MaxChunks))
	room, runsLeft := int64(WindowSize), int64(MaxRuns)
	for i := range parts {
		part := &parts[i]
		part.Offset = d.Uint("an offset", manifest.MaxBytes)
		d.Raw(part.Hash[:])
		part.Runs = make([]safetensors.Runs, d.Uint("the number of runs", runsLeft))
		runsLeft -= int64(len(part.Runs))
		for j := range part.Runs {
			r := &part.Runs[j]
			for _, field := range []*int64{&r.Offset, &r.Length, &r.Stride, &r.Count} {
				*field = d.Uint("a number within a chunk", manifest.ChunkSize)
			}
			if room -= r.Size(); room < 0 || r.Size() == 0 {
				d.Fail("a run is empty, or the runs overflow the window")
			}
		}
	}
	return parts, d.Err()
}

// Append appends the runs of from to window.
func Append(window, from []byte, r safetensors.Runs) []byte {
	for i := range r.Count {
		window = append(window, from[r.Offset+i*r.Stride:][:r.Length]...)
	}
	return window
}
