package s3

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/s3/internal/checksum"
	"github.com/headrace/headrace/s3/rdma"
)

const (
	// uploadChecksum is fast everywhere, and that of parts gives that of the whole.
	uploadChecksum = checksum.CRC32C
	// assemblyRate is the fewest bytes a second at which a server may join parts in silence.
	assemblyRate = 20 << 20
	// cleanupPatience is short, since a user who has interrupted is waiting.
	cleanupPatience = 10 * time.Second
)

// PutOptions configures Put. The zero value takes the whole region.
type PutOptions struct {
	// At and Length select part of the region. Length 0 means to its end.
	At, Length int64
}

// UploadOptions configures Upload. The zero value is ready for use.
type UploadOptions struct {
	// Sent is told the size of each part that the server has taken, from any goroutine.
	Sent func(bytes int64)
	// Confirm is called once every byte has been read, and before the object is
	// replaced. Its error ends the upload.
	Confirm func() error
}

// Put stores a region of host memory, GPU memory or files as an object, with a
// checksum that the server checks. One larger than a part goes as a multipart
// upload, which is aborted if it fails. The object appears whole or not at all.
// Once Put has returned, nothing reads src. Closing src stops it.
func (c *Client) Put(ctx context.Context, l Location, src *headrace.Region, opts PutOptions) (result Result, _ error) {
	size := opts.Length
	if size == 0 {
		size = src.Size() - opts.At
	}
	from, err := placeIn(src, opts.At, size)
	if err == nil {
		err = src.Use(ctx, func(ctx context.Context) (err error) {
			result, err = (&upload{Client: c, Location: l, from: from}).run(ctx, size)
			return err
		})
	}
	return result, describe(ctx, "put", l, err)
}

// Upload is Put for the first size bytes of a reader.
func (c *Client) Upload(ctx context.Context, l Location, src io.ReaderAt, size int64, opts UploadOptions) (Result, error) {
	result, err := (&upload{Client: c, Location: l, UploadOptions: opts, from: place{ReaderAt: src}}).run(ctx, size)
	return result, describe(ctx, "put", l, err)
}

type upload struct {
	*Client
	Location
	UploadOptions
	from  place
	id    string // of a multipart upload
	parts []memory.Range
	sums  [][]byte
	etags []string
	paths atomic.Uint32

	// For an object of one part:
	noToken    error // why its PUT must not have one
	isNew      bool  // its key was seen to hold nothing
	mayBeEmpty bool  // the server may have stored a PUT without its bytes
}

func (u *upload) run(ctx context.Context, size int64) (_ Result, err error) {
	const step = 1 << 20
	if err := u.validateObject(); err != nil {
		return Result{}, err
	} else if size < 0 || size > maxParts*maxPartSize {
		return Result{}, fmt.Errorf("a size of %d bytes is %w of what S3 takes", size, headrace.ErrRange)
	}
	u.parts = cut(size, max(u.config.PartSize, (size+maxParts*step-1)/(maxParts*step)*step))
	u.sums, u.etags = make([][]byte, len(u.parts)), make([]string, len(u.parts))
	if err := u.reach(ctx); err != nil {
		return Result{}, err
	}
	var etag string
	if len(u.parts) == 1 {
		etag, err = u.single(ctx, size)
	} else {
		etag, err = u.multipart(ctx, size)
	}
	if err != nil {
		return Result{}, err
	}
	return Result{Bytes: size, ETag: unquoted(etag), Path: Path(u.paths.Load())}, nil
}

// reach waits for the server, so that one that is not up yet is not taken for one without RDMA.
func (u *upload) reach(ctx context.Context) error {
	if u.reached.Load() || u.direct.Client == nil {
		return nil
	}
	err := u.persist(ctx, u.Bucket, func(b *bucket) error {
		response, err := u.send(ctx, b, request{method: http.MethodHead, header: http.Header{}})
		if err == nil {
			return response.Body.Close()
		} else if u.reached.Load() && isTransient(err) {
			return nil
		}
		return err // which may teach the client the server's clock
	})
	if u.reached.Load() {
		return nil // a user may write to a bucket without the right to look at it
	}
	return err
}

// hasChecksums is false for servers that cannot take them, as the user has said.
func (u *upload) hasChecksums() bool {
	return u.options.RequestChecksumCalculation != aws.RequestChecksumCalculationWhenRequired
}

func (u *upload) confirm() error {
	if u.Confirm == nil {
		return nil
	}
	return u.Confirm()
}

func (u *upload) multipart(ctx context.Context, size int64) (etag string, err error) {
	create := &sdk.CreateMultipartUploadInput{Bucket: &u.Bucket, Key: &u.Key}
	if u.hasChecksums() {
		create.ChecksumAlgorithm, create.ChecksumType = types.ChecksumAlgorithmCrc32c, types.ChecksumTypeFullObject
	}
	var created *sdk.CreateMultipartUploadOutput
	err = u.call(ctx, u.Bucket, func(inRegion func(*sdk.Options)) (err error) {
		// An answer that is not waited for would leave an upload that nobody can abort.
		ctx, cancel := outlasting(ctx)
		defer cancel()
		created, err = u.api.CreateMultipartUpload(ctx, create, inRegion)
		return err
	})
	if err != nil {
		return "", err
	} else if u.id = aws.ToString(created.UploadId); u.id == "" {
		return "", errors.New("the server gives the upload no id")
	}
	defer func() {
		if err != nil {
			u.abort(ctx)
		}
	}()
	if err := u.eachPart(ctx, u.parts, u.sendPart); err != nil {
		return "", err
	}
	if err := u.confirm(); err != nil {
		return "", err
	}

	complete := &sdk.CompleteMultipartUploadInput{Bucket: &u.Bucket, Key: &u.Key, UploadId: &u.id, MultipartUpload: new(types.CompletedMultipartUpload)}
	var whole []byte
	for i := range u.parts {
		whole = uploadChecksum.Combine(whole, u.sums[i], u.parts[i].Length)
		part := types.CompletedPart{PartNumber: new(int32(i + 1)), ETag: &u.etags[i]}
		if u.hasChecksums() {
			part.ChecksumCRC32C = new(encoded(u.sums[i]))
		}
		complete.MultipartUpload.Parts = append(complete.MultipartUpload.Parts, part)
	}
	if u.hasChecksums() && created.ChecksumType == types.ChecksumTypeFullObject { // older servers know only composite ones
		complete.ChecksumType, complete.ChecksumCRC32C = created.ChecksumType, new(encoded(whole))
	}
	patient := context.WithValue(ctx, patienceKey{}, time.Duration(size/assemblyRate)*time.Second)
	attempts := 0
	err = u.call(ctx, u.Bucket, func(inRegion func(*sdk.Options)) error {
		attempts++
		completed, err := u.api.CompleteMultipartUpload(patient, complete, inRegion)
		if err == nil {
			etag = aws.ToString(completed.ETag)
		}
		return err
	})
	if attempts > 1 && errors.Is(err, fs.ErrNotExist) { // an attempt whose answer was lost may have succeeded
		if o, failed := u.stat(ctx, u.Location); failed == nil && o.Size == size && o.sum.Load().String() == encoded(whole) {
			return o.ETag, nil
		}
	}
	return etag, err
}

func encoded(sum []byte) string { return checksum.Sum{Value: sum}.String() }

// outlasting returns a context that ends cleanupPatience after ctx does.
func outlasting(ctx context.Context) (context.Context, func()) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(cleanupPatience, cancel) })
	return longer, func() {
		stop()
		cancel()
	}
}

// cleanup returns a context for undoing an upload, whether or not ctx has ended.
func (u *upload) cleanup(ctx context.Context) (context.Context, func()) {
	return context.WithTimeout(context.WithoutCancel(ctx), min(cleanupPatience, u.config.Timeout))
}

func (u *upload) abort(ctx context.Context) {
	ctx, cancel := u.cleanup(ctx)
	defer cancel()
	err := u.call(ctx, u.Bucket, func(inRegion func(*sdk.Options)) error {
		_, err := u.api.AbortMultipartUpload(ctx, &sdk.AbortMultipartUploadInput{Bucket: &u.Bucket, Key: &u.Key, UploadId: &u.id}, inRegion)
		return err
	})
	if refused, ok := errors.AsType[*Error](err); err != nil && (!ok || refused.Status != http.StatusNotFound) {
		u.config.Logger.Warn("an upload could not be aborted, so its parts take up space until it is", "object", u.String(), "upload_id", u.id, "reason", err.Error())
	}
}

func (u *upload) sendPart(ctx context.Context, index int) error {
	part := u.parts[index]
	data, release, err := u.view(u.from, part)
	if err != nil {
		return err
	}
	defer release()
	if u.sums[index] = sumOf(uploadChecksum, data); u.id == "" {
		if err := u.confirm(); err != nil {
			return err
		}
	}
	spans := []span{hostSpan(data)}
	if s, ok := u.from.span(part); ok && s.pointer != 0 {
		spans = []span{s, spans[0]}
	}

	err = u.persist(ctx, u.Bucket, func(b *bucket) error {
		err := u.noToken
		if err == nil {
			err = u.putDirect(ctx, b, index, spans)
		}
		if !u.fallsBack(err) {
			return err
		}
		return u.putOnce(ctx, b, index, data, "")
	})
	if err == nil && u.Sent != nil {
		u.Sent(part.Length)
	}
	return err
}

// putDirect sends a part from the first of its copies that RDMA can carry.
func (u *upload) putDirect(ctx context.Context, b *bucket, index int, copies []span) (err error) {
	for _, s := range copies {
		err = u.lend(ctx, s, headrace.Read, func(ctx context.Context, token string) error {
			err := u.putOnce(ctx, b, index, nil, token)
			if u.id == "" {
				u.noteTokenFailure(err)
			}
			return err
		})
		if !isPathError(err) {
			break
		}
	}
	return err
}

// putOnce sends a part as the body, or by RDMA if it has a token. A token always
// goes with a checksum, which a server that ignores it finds wrong for an empty body.
func (u *upload) putOnce(ctx context.Context, b *bucket, index int, body []byte, token string) error {
	r := request{method: http.MethodPut, key: u.Key, header: http.Header{}, body: body}
	if u.id != "" {
		r.query = url.Values{"partNumber": {strconv.Itoa(index + 1)}, "uploadId": {u.id}}.Encode()
	}
	if u.hasChecksums() || token != "" {
		r.header.Set(uploadChecksum.Header(), encoded(u.sums[index]))
	}
	if token != "" {
		r.header.Set(rdma.HeaderToken, token)
	}
	response, err := u.send(ctx, b, r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	u.etags[index] = response.Header.Get("Etag")
	path := pathOf(response)
	if token != "" {
		if n, served := rdma.Served(response.Header); !served || n >= 0 && n != u.parts[index].Length {
			return errIgnored
		}
		if path = RDMA; u.id == "" || response.Header.Get(uploadChecksum.Header()) == encoded(u.sums[index]) {
			u.direct.proven.Store(true)
		}
	}
	u.paths.Or(uint32(path))
	return nil
}
