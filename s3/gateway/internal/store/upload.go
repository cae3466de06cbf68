package store

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"regexp"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/internal/checksum"
)

// S3's limits on parts.
const (
	MaxParts    = 10000
	MinPartSize = 5 << 20
)

// The files of an upload's directory, besides the parts that have their own.
const (
	// logFile has a line of JSON for the UploadInfo, and one for each Part that arrived.
	logFile = "log"
	// dataFile holds each part where it will lie in the object if all parts are of
	// one size, so that completing copies nothing. Without it the upload is over.
	dataFile = "data"
)

// An UploadInfo describes a multipart upload.
type UploadInfo struct {
	ID, Key   string
	Initiated time.Time
	Headers   map[string]string
	// Algorithm is what the client asked for, and Composite how the parts' checksums make the object's.
	Algorithm checksum.Algorithm
	Composite bool
}

// A Part is one that has arrived.
type Part struct {
	Number   int
	Size     int64
	Modified time.Time
	MD5      []byte
	// Checksum is of the algorithm that the client used, and Term of the one that the object will have.
	Checksum checksum.Sum
	Term     []byte

	File string
	// Stride is the room for each part in dataFile.
	Stride int64 `json:",omitempty"`
}

func (p Part) offset() int64 { return int64(p.Number-1) * p.Stride }

// An upload is what the requests about one have in common.
type upload struct {
	mu      sync.Mutex
	loaded  bool
	over    bool
	info    UploadInfo
	logSize int64
	parts   map[int]Part
	stride  int64
	// writing holds the parts that are on their way into dataFile.
	writing map[int]bool
}

// An Upload is one request's handle on a multipart upload.
type Upload struct {
	UploadInfo
	*upload
	bucket *Bucket
	dir    dir
}

// An id begins with the time, so that ids sort as S3 lists them.
var uploadID = regexp.MustCompile(`^[0-9a-f]{16}[A-Z2-7]{26}$`)

// CreateUpload returns the id of a new upload, once that is on disk.
func (b *Bucket) CreateUpload(info UploadInfo) (string, error) {
	if err := b.admit(info.Key, nil); err != nil {
		return "", err
	}
	uploads, err := b.state(uploadsPath)
	if err != nil {
		return "", err
	}
	defer uploads.close()
	info.Initiated = time.Now()
	info.ID = fmt.Sprintf("%016x%.26s", info.Initiated.UnixNano(), rand.Text())
	line, err := json.Marshal(info)
	if err != nil {
		return "", err
	}
	d, err := uploads.ensure(info.ID)
	if err != nil {
		return "", err
	}
	defer d.close()
	if err = d.write(logFile, append(line, '\n'), b.syncer.sync); err == nil {
		err = errors.Join(d.write(dataFile, nil, b.syncer.sync), b.syncer.sync(int(d)), b.syncer.sync(int(uploads)))
	}
	if err != nil {
		_ = uploads.removeTree(info.ID)
	}
	return info.ID, err
}

var errNoUpload = fault.NoSuchUpload.Errorf("There is no such upload for this key. It may have been completed or aborted.")

// Upload opens the upload of an id, which must be for key.
func (b *Bucket) Upload(key, id string) (*Upload, error) {
	if !uploadID.MatchString(id) {
		return nil, errNoUpload
	}
	b.mu.Lock() // so that none is entered after end has removed it
	d, err := b.dir.walk(uploadsPath + id)
	if err == nil && b.uploads[id] == nil {
		b.uploads[id] = &upload{parts: map[int]Part{}, writing: map[int]bool{}}
	}
	u := &Upload{upload: b.uploads[id], bucket: b, dir: d}
	b.mu.Unlock()
	if err == nil {
		err = u.load()
	}
	if absent(err) || err == nil && u.Key != key {
		err = errNoUpload
	}
	if err != nil {
		d.close()
		return nil, err
	}
	return u, nil
}

// Close ends the use of the handle.
func (u *Upload) Close() { u.dir.close() }

func (u *Upload) load() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.over {
		return errNoUpload
	}
	if !u.loaded {
		if _, err := u.dir.stat(dataFile); err != nil {
			return err
		}
		log, err := u.dir.read(logFile, math.MaxInt64)
		if err != nil {
			return err
		} else if !u.replay(log) {
			return errNoUpload
		}
		u.loaded = true
	}
	u.UploadInfo = u.info
	return nil
}

// replay stops at a line that a crash has torn, which the next one overwrites.
func (u *upload) replay(log []byte) bool {
	u.logSize = 0
	for line := range bytes.Lines(log) {
		if !bytes.HasSuffix(line, []byte("\n")) || !u.replayLine(line) {
			break
		}
		u.logSize += int64(len(line))
	}
	return u.logSize > 0
}

func (u *upload) replayLine(line []byte) bool {
	if u.logSize == 0 {
		return json.Unmarshal(line, &u.info) == nil
	}
	var part Part
	if json.Unmarshal(line, &part) != nil || part.File != dataFile && !partFile.MatchString(part.File) {
		return false
	}
	u.parts[part.Number], u.stride = part, cmp.Or(part.Stride, u.stride)
	return true
}

var partFile = regexp.MustCompile(`^[A-Z2-7]+$`)

// Parts returns the parts in order.
func (u *Upload) Parts() []Part {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.SortedFunc(maps.Values(u.parts), func(a, b Part) int { return a.Number - b.Number })
}

// Abort discards the upload. Parts that are still arriving will fail.
func (u *Upload) Abort() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.over {
		return errNoUpload
	}
	if err := u.dir.unlink(dataFile); err != nil && !absent(err) {
		return err
	}
	err := u.bucket.syncer.sync(int(u.dir))
	u.end()
	return err
}

// end leaves to the next start what it cannot remove.
func (u *Upload) end() {
	b := u.bucket
	u.over = true
	if uploads, err := b.dir.walk(uploadsPath); err == nil {
		_ = uploads.removeTree(u.ID)
		uploads.close()
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.uploads, u.ID)
}

func (b *Bucket) eachUpload(visit func(uploads dir, id string) error) error {
	uploads, err := b.dir.walk(uploadsPath)
	if absent(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer uploads.close()
	return uploads.each(func(entry fs.DirEntry) error { return visit(uploads, entry.Name()) })
}

// readUploadInfo reads no more of the log than it must.
func readUploadInfo(uploads dir, id string) (info UploadInfo, err error) {
	d, err := uploads.sub(id)
	if err != nil {
		return info, err
	}
	defer d.close()
	if _, err := d.stat(dataFile); err != nil {
		return info, err
	}
	log, err := d.file(logFile, unix.O_RDONLY)
	if err != nil {
		return info, err
	}
	defer log.Close()
	err = json.NewDecoder(log).Decode(&info)
	return info, err
}

// Uploads returns the unfinished uploads, by key and then by age.
func (b *Bucket) Uploads() (infos []UploadInfo, err error) {
	err = b.eachUpload(func(uploads dir, id string) error {
		info, err := readUploadInfo(uploads, id)
		if err == nil {
			infos = append(infos, info)
		} else if _, system := errors.AsType[unix.Errno](err); system && !absent(err) {
			return err
		}
		return nil
	})
	slices.SortFunc(infos, func(a, b UploadInfo) int { return cmp.Or(cmp.Compare(a.Key, b.Key), cmp.Compare(a.ID, b.ID)) })
	return infos, err
}

// sweepUploads removes those that a crash left half made or half removed.
func (b *Bucket) sweepUploads() {
	_ = b.eachUpload(func(uploads dir, id string) error {
		if _, err := readUploadInfo(uploads, id); absent(err) || errors.Is(err, io.EOF) {
			_ = uploads.removeTree(id)
		}
		return nil
	})
}
