package store

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/s3/internal/checksum"
)

// Attributes are what an upload gave an object besides its bytes.
type Attributes struct {
	// MD5 is that of the bytes, or if there are Parts that of their MD5s.
	MD5      []byte
	Checksum checksum.Sum
	// Headers has the user's metadata too. Its names are in lower case.
	Headers map[string]string
	// Parts and UploadID are those of a multipart upload.
	Parts    []Run
	UploadID string
}

// A Run is so many parts of one size.
type Run struct{ Count, Size int64 }

// PartCount returns 0 for an object that was not uploaded in parts.
func (a *Attributes) PartCount() (count int) {
	for _, run := range a.Parts {
		count += int(run.Count)
	}
	return count
}

// An Info describes an object.
type Info struct {
	Key      string
	Size     int64
	Modified time.Time
	// ETag has its quotes.
	ETag string
	Attributes
}

// A record holds the Attributes of a file, for as long as the file is as the gateway left it.
type record struct {
	// sealed is later than the gateway's own last change to the inode, so a later
	// change time is someone else's. It is 0 until the file has its name, since a
	// rename moves the change time. A seal that a crash loses is only a check less.
	sealed         int64
	modified, size int64
	Attributes
}

const (
	recordVersion = 1
	// sealedAt is the place of the seal, which can thus be written by itself.
	sealedAt = 1
	// maxAttribute is what ext4 surely holds. A longer record gets a file.
	maxAttribute = 3 << 10
	maxRecord    = 1 << 20
)

// common strings take one byte, so that a usual record fits in the 64 bytes that
// an inode of ext4 has spare, and costs no block. The list is part of the format.
var common = []string{
	"", "content-type", "application/octet-stream", "binary/octet-stream", "application/json",
	"text/plain", "text/plain; charset=utf-8", "image/jpeg", "image/png", "x-amz-meta-mtime",
}

func appendText(b []byte, text string) []byte {
	if i := slices.Index(common, text); i >= 0 {
		return binary.AppendUvarint(b, uint64(i))
	}
	return append(binary.AppendUvarint(b, uint64(len(common)+len(text))), text...)
}

func (r *record) encode() []byte {
	b := append(make([]byte, 0, 128), recordVersion)
	b = binary.LittleEndian.AppendUint64(b, uint64(r.sealed))
	b = binary.LittleEndian.AppendUint64(b, uint64(r.modified))
	for _, n := range []int64{r.size, int64(r.Checksum.Algorithm), int64(r.Checksum.Parts), int64(len(r.Parts)), int64(len(r.Headers))} {
		b = binary.AppendUvarint(b, uint64(n))
	}
	b = appendText(appendText(appendText(b, string(r.MD5)), string(r.Checksum.Value)), r.UploadID)
	for _, run := range r.Parts {
		b = binary.AppendUvarint(binary.AppendUvarint(b, uint64(run.Count)), uint64(run.Size))
	}
	for _, name := range slices.Sorted(maps.Keys(r.Headers)) {
		b = appendText(appendText(b, name), r.Headers[name])
	}
	return b
}

// A decoder gives zeros once it has failed.
type decoder struct {
	rest   []byte
	failed bool
}

func (d *decoder) number(most int64) int64 {
	n, size := binary.Uvarint(d.rest)
	if d.failed = d.failed || size <= 0 || n > uint64(most); d.failed {
		return 0
	}
	d.rest = d.rest[size:]
	return int64(n)
}

func (d *decoder) text() string {
	n := int(d.number(maxRecord))
	if n < len(common) {
		return common[n]
	}
	n -= len(common)
	if d.failed = n > len(d.rest); d.failed {
		return ""
	}
	text := string(d.rest[:n])
	d.rest = d.rest[n:]
	return text
}

func decodeRecord(b []byte) (r record, ok bool) {
	if len(b) < 17 || b[0] != recordVersion {
		return record{}, false
	}
	r.sealed, r.modified = int64(binary.LittleEndian.Uint64(b[sealedAt:])), int64(binary.LittleEndian.Uint64(b[9:]))
	d := decoder{rest: b[17:]}
	r.size = d.number(1 << 62)
	r.Checksum.Algorithm, r.Checksum.Parts = checksum.Algorithm(d.number(255)), int(d.number(MaxParts))
	runs, headers := d.number(MaxParts), d.number(int64(len(b)))
	r.MD5, r.Checksum.Value, r.UploadID = []byte(d.text()), []byte(d.text()), d.text()
	var inParts int64
	for range runs {
		run := Run{d.number(MaxParts), d.number(1 << 33)}
		r.Parts, inParts = append(r.Parts, run), inParts+run.Count*run.Size
	}
	r.Headers = make(map[string]string, headers)
	for range headers {
		name := d.text()
		r.Headers[name] = d.text()
	}
	return r, !d.failed && len(d.rest) == 0 && r.Checksum.Algorithm.Valid() && (runs == 0 || inParts == r.size)
}

// describe believes as much of a record as the file's times allow.
func describe(key string, st *unix.Stat_t, r *record) Info {
	info := Info{Key: key, Size: st.Size, Modified: time.Unix(st.Mtim.Unix())}
	switch {
	case r == nil || r.size != st.Size || r.modified != st.Mtim.Nano():
	case r.sealed != 0 && st.Ctim.Nano() > r.sealed:
		// It was moved, or its mode was changed, or it was rewritten and given its old time.
		info.Headers = r.Headers
	default:
		info.Attributes = r.Attributes
	}
	switch {
	case len(info.MD5) == 0:
		// Clients take an ETag with a hyphen for a multipart upload's, and do not compare it with an MD5.
		var stamp []byte
		for _, n := range []int64{int64(st.Ino), st.Size, st.Mtim.Nano(), st.Ctim.Nano()} {
			stamp = binary.LittleEndian.AppendUint64(stamp, uint64(n))
		}
		info.ETag = fmt.Sprintf(`"%016x-1"`, xxh3.Hash(stamp))
	case len(info.Parts) > 0:
		info.ETag = `"` + hex.EncodeToString(info.MD5) + "-" + strconv.Itoa(info.PartCount()) + `"`
	default:
		info.ETag = `"` + hex.EncodeToString(info.MD5) + `"`
	}
	return info
}

// recordName is not the key, so that the old object keeps its record until the new one has replaced it.
func recordName(st *unix.Stat_t) string { return fmt.Sprintf("%x-%x", st.Ino, st.Mtim.Nano()) }

func (b *Bucket) recordsDir() dir {
	if !b.recordsTried {
		b.recordsTried = true
		b.records, _ = b.dir.walk(recordsPath)
	}
	return b.records
}

// loadRecord returns nil if a file has none that can be read.
func (b *Bucket) loadRecord(fd int, st *unix.Stat_t) *record {
	var small [256]byte // the kernel clears as much as it is offered
	encoded := small[:]
	n, err := unix.Fgetxattr(fd, b.store.attribute, encoded)
	if errors.Is(err, unix.ERANGE) {
		encoded = make([]byte, maxAttribute)
		n, err = unix.Fgetxattr(fd, b.store.attribute, encoded)
	}
	if err == nil {
		encoded = encoded[:n]
	} else if b.recordsDir() == noDir {
		return nil
	} else if encoded, err = b.records.read(recordName(st), maxRecord); err != nil {
		return nil
	}
	if r, ok := decodeRecord(encoded); ok {
		return &r
	}
	return nil
}

// saveRecord gives a file that has no name yet its record, and returns how to change the seal.
func (b *Bucket) saveRecord(fd int, st *unix.Stat_t, r *record) (setSeal func(int64) error, err error) {
	encoded := r.encode()
	if len(encoded) <= maxAttribute && unix.Fsetxattr(fd, b.store.attribute, encoded, 0) == nil {
		return func(sealed int64) error {
			binary.LittleEndian.PutUint64(encoded[sealedAt:], uint64(sealed))
			return unix.Fsetxattr(fd, b.store.attribute, encoded, 0)
		}, nil
	}
	_ = unix.Fremovexattr(fd, b.store.attribute) // that of an earlier attempt to complete an upload
	records, err := b.state(recordsPath)
	if err != nil {
		return nil, err
	}
	b.records.close()
	b.records, b.recordsTried = records, true
	name := recordName(st)
	if err := records.write(name, encoded, b.syncer.sync); err != nil {
		return nil, err
	}
	return func(sealed int64) error {
		file, err := records.file(name, unix.O_WRONLY)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = file.WriteAt(binary.LittleEndian.AppendUint64(nil, uint64(sealed)), sealedAt)
		return err
	}, b.syncer.sync(int(records))
}

// seal allows for the change that writing the seal is itself.
func seal(fd int, setSeal func(int64) error) {
	st, err := fstat(fd)
	for slack := 200 * time.Microsecond; err == nil && slack < time.Minute; slack *= 4 {
		sealed := st.Ctim.Nano() + int64(slack)
		if err = setSeal(sealed); err == nil {
			if st, err = fstat(fd); err == nil && st.Ctim.Nano() <= sealed {
				return
			}
		}
	}
	_ = setSeal(0)
}

// dropRecord is for a file that has lost its name.
func (b *Bucket) dropRecord(st *unix.Stat_t) {
	if isRegular(st) && b.recordsDir() != noDir {
		_ = b.records.unlink(recordName(st))
	}
}
