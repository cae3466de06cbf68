// Package checksum computes the checksums that S3 knows, of objects and of their parts.
package checksum

import (
	"crypto/md5"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"encoding/base64"
	"hash"
	"hash/crc32"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"
	"github.com/minio/crc64nvme"
	"github.com/zeebo/xxh3"
)

// An Algorithm is one of S3's. The gateway stores these numbers, so they never change.
type Algorithm uint8

// The algorithms.
const (
	None Algorithm = iota
	CRC32
	CRC32C
	CRC64NVME
	SHA1
	SHA256
	SHA512
	MD5
	XXHash64
	XXHash3
	XXHash128
)

var algorithms = [...]struct {
	name string
	size int
	new  func() hash.Hash
	// polynomial is a CRC's, with its bits reversed.
	polynomial uint64
}{
	CRC32:     {"CRC32", 4, func() hash.Hash { return crc32.NewIEEE() }, crc32.IEEE},
	CRC32C:    {"CRC32C", 4, func() hash.Hash { return crc32.New(crc32.MakeTable(crc32.Castagnoli)) }, crc32.Castagnoli},
	CRC64NVME: {"CRC64NVME", 8, func() hash.Hash { return crc64nvme.New() }, crc64nvme.NVME},
	SHA1:      {"SHA1", sha1.Size, sha1.New, 0},
	SHA256:    {"SHA256", sha256.Size, sha256.New, 0},
	SHA512:    {"SHA512", sha512.Size, sha512.New, 0},
	MD5:       {"MD5", md5.Size, md5.New, 0},
	XXHash64:  {"XXHASH64", 8, func() hash.Hash { return xxhash.New() }, 0},
	XXHash3:   {"XXHASH3", 8, func() hash.Hash { return xxh3.New() }, 0},
	XXHash128: {"XXHASH128", 16, func() hash.Hash { return xxh128{xxh3.New()} }, 0},
}

type xxh128 struct{ *xxh3.Hasher }

func (xxh128) Size() int { return 16 }

func (h xxh128) Sum(b []byte) []byte {
	sum := h.Sum128().Bytes()
	return append(b, sum[:]...)
}

// HeaderPrefix begins the name of each checksum's header.
const HeaderPrefix = "x-amz-checksum-"

// Named returns the algorithm of a name in either case, or None.
func Named(name string) Algorithm {
	for a := CRC32; a.Valid(); a++ {
		if strings.EqualFold(name, algorithms[a].name) {
			return a
		}
	}
	return None
}

// OfHeader returns the algorithm whose checksum a header holds, or None.
func OfHeader(header string) Algorithm {
	if len(header) > len(HeaderPrefix) && strings.EqualFold(header[:len(HeaderPrefix)], HeaderPrefix) {
		return Named(header[len(HeaderPrefix):])
	}
	return None
}

// Valid reports whether a is an algorithm other than None.
func (a Algorithm) Valid() bool { return a != None && int(a) < len(algorithms) }

// String returns S3's name, which is empty for None.
func (a Algorithm) String() string { return algorithms[a].name }

// Header returns the name of the header that holds such a checksum.
func (a Algorithm) Header() string { return HeaderPrefix + strings.ToLower(a.String()) }

// Size returns the bytes of a checksum.
func (a Algorithm) Size() int { return algorithms[a].size }

// New returns a hash whose Sum is in S3's byte order.
func (a Algorithm) New() hash.Hash { return algorithms[a].new() }

// A Sum is a checksum. The zero Sum is none.
type Sum struct {
	Algorithm Algorithm
	Value     []byte
	// Parts is 0 if Value covers the object's bytes. Otherwise the Sum is
	// composite: it covers the checksums of so many parts.
	Parts int
}

// Parse reads a checksum as headers and XML hold it.
func (a Algorithm) Parse(text string) (_ Sum, ok bool) {
	sum := Sum{Algorithm: a}
	text, parts, composite := strings.Cut(strings.TrimSpace(text), "-")
	var err error
	if composite {
		if sum.Parts, err = strconv.Atoi(parts); err != nil || sum.Parts < 1 {
			return Sum{}, false
		}
	}
	if sum.Value, err = base64.StdEncoding.Strict().DecodeString(text); err != nil || len(sum.Value) != a.Size() {
		return Sum{}, false
	}
	return sum, true
}

func (s Sum) String() string {
	text := base64.StdEncoding.EncodeToString(s.Value)
	if s.Parts > 0 {
		text += "-" + strconv.Itoa(s.Parts)
	}
	return text
}

// The types of checksum, as S3 names them.
const (
	FullObject = "FULL_OBJECT"
	Composite  = "COMPOSITE"
)

// Type returns FullObject or Composite, or "" for the zero Sum.
func (s Sum) Type() string {
	switch {
	case s.Algorithm == None:
		return ""
	case s.Parts > 0:
		return Composite
	}
	return FullObject
}
