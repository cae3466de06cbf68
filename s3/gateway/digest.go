package gateway

import (
	"bytes"
	"crypto/md5"
	"hash"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/internal/checksum"
)

const (
	// defaultChecksum is what S3 gives an object that comes with none.
	defaultChecksum = checksum.CRC64NVME
	// parallelFrom is the least that is worth a goroutine for its MD5.
	parallelFrom = 64 << 10
)

// digests hashes the bytes on their way to a file, and compares the results with what the client claims.
type digests struct {
	claimedMD5 []byte
	// claimed has no Value while that is still to come in the trailer.
	claimed checksum.Sum

	dst    io.Writer
	md5    hash.Hash
	hashes map[checksum.Algorithm]hash.Hash
}

// claimedChecksum returns the one checksum among some headers, or none.
func claimedChecksum(h http.Header) (sum checksum.Sum, err error) {
	for header, values := range h {
		algorithm := checksum.OfHeader(header)
		if algorithm == checksum.None {
			continue
		} else if sum.Algorithm != checksum.None {
			return sum, errTwoChecksums
		}
		var ok bool
		if sum, ok = algorithm.Parse(strings.Join(values, ",")); !ok {
			return sum, fault.InvalidRequest.Errorf("Value for %s header is invalid.", algorithm.Header())
		}
	}
	return sum, nil
}

var errTwoChecksums = fault.InvalidRequest.Errorf("Expecting a single x-amz-checksum- header. Multiple checksum types are not allowed.")

// algorithmIn returns None if the header is not there.
func algorithmIn(h http.Header, header string) (checksum.Algorithm, error) {
	algorithm := checksum.Named(h.Get(header))
	if algorithm == checksum.None && h.Get(header) != "" {
		return algorithm, fault.InvalidRequest.Errorf("%q in %s is no checksum algorithm.", h.Get(header), header)
	}
	return algorithm, nil
}

// contentMD5 returns nil if the header is not there.
func contentMD5(h http.Header) ([]byte, error) {
	values, given := h["Content-Md5"]
	sum, ok := checksum.MD5.Parse(strings.Join(values, ","))
	if given && (!ok || sum.Parts > 0) {
		return nil, fault.InvalidDigest.Errorf("Content-MD5 is not 16 bytes in base64.")
	}
	return sum.Value, nil
}

func newDigests(h http.Header) (d *digests, err error) {
	d = new(digests)
	if d.claimedMD5, err = contentMD5(h); err != nil {
		return nil, err
	}
	if d.claimed, err = claimedChecksum(h); err != nil {
		return nil, err
	} else if d.claimed.Parts > 0 {
		return nil, fault.InvalidRequest.Errorf("Value for %s header is invalid.", d.claimed.Algorithm.Header())
	}
	if trailer := strings.Join(h["X-Amz-Trailer"], ","); trailer != "" {
		if d.claimed.Algorithm != checksum.None {
			return nil, errTwoChecksums
		} else if d.claimed.Algorithm = checksum.OfHeader(trailer); d.claimed.Algorithm == checksum.None {
			return nil, fault.InvalidRequest.Errorf("x-amz-trailer must name one checksum's header, not %q.", trailer)
		}
	}
	switch named, err := algorithmIn(h, "x-amz-sdk-checksum-algorithm"); {
	case err != nil:
		return nil, err
	case named != checksum.None && d.claimed.Algorithm == checksum.None:
		return nil, fault.InvalidRequest.Errorf("x-amz-sdk-checksum-algorithm is given, but no x-amz-checksum-* or x-amz-trailer header.")
	case named != checksum.None && named != d.claimed.Algorithm:
		return nil, fault.BadDigest.Errorf("x-amz-sdk-checksum-algorithm is %v, but the checksum is %v.", named, d.claimed.Algorithm)
	}
	return d, nil
}

// into readies d to be written to. It computes the checksum that is claimed, and also another.
func (d *digests) into(dst io.Writer, also checksum.Algorithm) *digests {
	d.dst, d.md5, d.hashes = dst, md5.New(), map[checksum.Algorithm]hash.Hash{}
	for _, algorithm := range []checksum.Algorithm{d.claimed.Algorithm, also} {
		if algorithm != checksum.None && d.hashes[algorithm] == nil {
			d.hashes[algorithm] = algorithm.New()
		}
	}
	return d
}

// Write gives MD5 a core of its own, since it takes longer than all the rest.
func (d *digests) Write(p []byte) (int, error) {
	if len(p) < parallelFrom {
		d.md5.Write(p)
	} else {
		var hashing sync.WaitGroup
		defer hashing.Wait()
		hashing.Go(func() { d.md5.Write(p) })
	}
	for _, h := range d.hashes {
		h.Write(p)
	}
	return d.dst.Write(p)
}

func (d *digests) sum(algorithm checksum.Algorithm) checksum.Sum {
	if algorithm == checksum.None {
		return checksum.Sum{}
	}
	return checksum.Sum{Algorithm: algorithm, Value: d.hashes[algorithm].Sum(nil)}
}

func (d *digests) verify(trailer http.Header) error {
	algorithm := d.claimed.Algorithm
	if algorithm != checksum.None && d.claimed.Value == nil {
		text := trailer.Get(algorithm.Header())
		if text == "" || len(trailer) > 1 {
			return fault.MalformedTrailer.Errorf("The trailer must hold %s, as x-amz-trailer says.", algorithm.Header())
		}
		var ok bool
		if d.claimed, ok = algorithm.Parse(text); !ok || d.claimed.Parts > 0 {
			return fault.InvalidRequest.Errorf("Value for %s trailing header is invalid.", algorithm.Header())
		}
	} else if len(trailer) > 0 {
		return fault.MalformedTrailer.Errorf("The body has a trailer that x-amz-trailer does not announce.")
	}
	if d.claimedMD5 != nil && !bytes.Equal(d.claimedMD5, d.md5.Sum(nil)) {
		return fault.BadDigest.Errorf("The Content-MD5 you specified did not match what was received.")
	} else if !bytes.Equal(d.claimed.Value, d.sum(algorithm).Value) {
		return errChecksum(algorithm)
	}
	return nil
}

func errChecksum(algorithm checksum.Algorithm) error {
	return fault.BadDigest.Errorf("The %v you specified did not match the calculated checksum.", algorithm)
}

func (c *call) setChecksum(sum checksum.Sum) {
	if sum.Algorithm != checksum.None {
		c.set(sum.Algorithm.Header(), sum.String())
		c.set("x-amz-checksum-type", sum.Type())
	}
}
