package sigv4

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
)

const (
	signedChunks        = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
	signedChunksTrailer = signedChunks + "-TRAILER"
	plainChunksTrailer  = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"

	maxTrailerLines = 8
)

// A Body is the payload of a request, without its framing. Nothing that is read
// from it may be believed before it returns io.EOF, which it does only if the
// length and all signatures are right.
type Body struct {
	// Size is -1 if the request does not say.
	Size int64
	// Trailer is complete at io.EOF.
	Trailer http.Header

	source io.Reader
	read   int64
	err    error
	// hash covers the payload, or the current chunk, if that is signed.
	hash      hash.Hash
	signature *Signature

	// The rest is for a payload in chunks.
	chunks            *bufio.Reader
	left              int64
	previous, claimed string
}

// Body returns the payload of the request, whose bytes come from source.
func (s *Signature) Body(r *http.Request, source io.Reader) (*Body, error) {
	b := &Body{Size: r.ContentLength, source: source, signature: s, previous: s.value}
	if r.ContentLength == 0 && r.Header.Get("Content-Length") == "" {
		b.Size = -1
	}
	chunked := false
	switch s.payload {
	case unsignedPayload:
	case signedChunks, signedChunksTrailer:
		b.hash, chunked = sha256.New(), true
	case plainChunksTrailer:
		chunked = true
	default:
		if strings.HasPrefix(s.payload, "STREAMING-") {
			return nil, fault.NotImplemented.Errorf("A payload of the kind %q is not implemented.", s.payload)
		} else if sum, err := hex.DecodeString(s.payload); err != nil || len(sum) != sha256.Size {
			return nil, fault.InvalidArgument.Errorf("x-amz-content-sha256 must be a SHA-256 in hex, %s or a kind of streaming.", unsignedPayload)
		}
		b.hash = sha256.New()
	}
	decoded := r.Header.Get("X-Amz-Decoded-Content-Length")
	if !chunked {
		if decoded != "" && decoded != strconv.FormatInt(b.Size, 10) { // the framing would be stored as data
			return nil, fault.InvalidRequest.Errorf("A body in aws-chunked encoding needs an x-amz-content-sha256 that begins with STREAMING-.")
		}
		return b, nil
	}
	size, err := strconv.ParseUint(decoded, 10, 63)
	if err != nil {
		return nil, fault.MissingContentLength.Errorf("A body in chunks needs a valid x-amz-decoded-content-length.")
	}
	b.Size, b.chunks, b.Trailer = int64(size), bufio.NewReader(source), http.Header{}
	return b, nil
}

var errIncomplete = fault.IncompleteBody.Errorf("The body does not have the length or the framing that the headers announce.")

func (b *Body) Read(p []byte) (n int, err error) {
	if b.err != nil {
		return 0, b.err
	}
	if b.chunks != nil {
		n, err = b.readChunk(p)
	} else {
		n, err = b.readPlain(p)
	}
	b.read += int64(n)
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) && b.Size >= 0 && b.read != b.Size {
		err = errIncomplete
	}
	b.err = err
	return n, err
}

func (b *Body) readPlain(p []byte) (int, error) {
	n, err := b.source.Read(p)
	if b.hash != nil {
		b.hash.Write(p[:n])
		if errors.Is(err, io.EOF) && !strings.EqualFold(hex.EncodeToString(b.hash.Sum(nil)), b.signature.payload) {
			err = fault.ContentSHA256Mismatch.Errorf("The body's SHA-256 is not the one in x-amz-content-sha256.")
		}
	}
	return n, err
}

func (b *Body) readChunk(p []byte) (int, error) {
	if b.left == 0 {
		if err := b.nextChunk(); err != nil {
			return 0, err
		}
	}
	n, err := b.chunks.Read(p[:min(int64(len(p)), b.left)])
	if b.left -= int64(n); b.hash != nil {
		b.hash.Write(p[:n])
	}
	if errors.Is(err, io.EOF) {
		err = errIncomplete
	}
	return n, err
}

// line returns io.EOF only where no line has begun.
func (b *Body) line() (string, error) {
	line, err := b.chunks.ReadSlice('\n')
	if errors.Is(err, bufio.ErrBufferFull) || errors.Is(err, io.EOF) && len(line) > 0 {
		err = errIncomplete
	}
	return string(bytes.TrimRight(line, "\r\n")), err
}

// nextChunk ends a chunk and begins the next. After the last it returns io.EOF.
func (b *Body) nextChunk() error {
	line, err := b.line()
	if b.read > 0 && err == nil {
		if line != "" {
			return errIncomplete
		} else if err := b.checkChunk(); err != nil {
			return err
		}
		line, err = b.line()
	}
	if errors.Is(err, io.EOF) {
		return errIncomplete
	} else if err != nil {
		return err
	}
	digits, extension, _ := strings.Cut(line, ";")
	size, err := strconv.ParseUint(digits, 16, 63)
	if err != nil || int64(size) > b.Size-b.read {
		return errIncomplete
	}
	if b.left, b.claimed = int64(size), strings.TrimPrefix(extension, "chunk-signature="); size > 0 {
		return nil
	} else if err := b.checkChunk(); err != nil {
		return err
	}
	return b.readTrailer()
}

func (b *Body) checkChunk() error {
	if b.hash == nil {
		return nil
	}
	if !b.signature.signs(b.claimed, algorithm+"-PAYLOAD", b.previous, emptyHash, hex.EncodeToString(b.hash.Sum(nil))) {
		return errMismatch
	}
	b.previous = b.claimed
	b.hash.Reset()
	return nil
}

// readTrailer passes over empty lines, on whose number clients differ.
func (b *Body) readTrailer() error {
	var signed []byte
	var claimed string
	for range maxTrailerLines {
		line, err := b.line()
		if errors.Is(err, io.EOF) {
			mustSign := b.signature.payload == signedChunksTrailer || b.hash != nil && signed != nil
			if mustSign && !b.signature.signs(claimed, algorithm+"-TRAILER", b.previous, hashOf(signed)) {
				return errMismatch
			}
		}
		if err != nil {
			return err
		}
		name, value, ok := strings.Cut(line, ":")
		name, value = strings.ToLower(name), strings.TrimSpace(value)
		switch {
		case name == "x-amz-trailer-signature":
			claimed = value
		case ok:
			b.Trailer.Add(name, value)
			signed = append(signed, name+":"+value+"\n"...)
		case line != "":
			return errTrailer
		}
	}
	return errTrailer
}

var errTrailer = fault.MalformedTrailer.Errorf("The trailer is not a few lines of NAME:VALUE.")
