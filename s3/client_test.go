package s3

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/s3test"
	"github.com/headrace/headrace/internal/testhost"
)

func TestRoundTrips(t *testing.T) { overHTTP(t).roundTrips(HTTP) }

func TestMinIO(t *testing.T) {
	r := newRig(t, s3test.MinIO(t), Config{})
	r.roundTrips(HTTP)
	r.checksComposites()
	old, err := r.Stat(t.Context(), at("medium"))
	check(t, err)
	r.put("medium", noise(9, smallBody+1))
	_, err = old.Open(t.Context(), 1, 2)
	wantError(t, err, ErrChanged)
}

func TestGPURegions(t *testing.T) {
	testhost.NeedGPU(t)
	overHTTP(t).movesGPUMemory(HTTP)
}

func TestFileRegions(t *testing.T) {
	r, content := overHTTP(t), noise(1, minPartSize+1)
	r.put("a", content)
	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	check(t, err)
	defer file.Close()
	check(t, file.Truncate(int64(len(content))))
	region, err := r.engine.RegisterFile(file)
	check(t, err)
	_, err = r.Get(t.Context(), at("a"), region, GetOptions{})
	check(t, err)
	_, err = r.Put(t.Context(), at("b"), region, PutOptions{At: 1, Length: 9})
	check(t, err)
	r.wantObjects(map[string]string{"a": string(content), "b": string(content[1:10])})
}

func TestWrongRequests(t *testing.T) {
	r := overHTTP(t)
	r.put("a", []byte("content"))
	get := func(l Location, opts GetOptions) error {
		_, err := r.Get(t.Context(), l, r.region(make([]byte, 7)), opts)
		return err
	}
	wantError(t, get(at("b"), GetOptions{}), fs.ErrNotExist, "s3://models/b")
	wantError(t, get(at(""), GetOptions{}), nil, "the key is empty")
	wantError(t, get(at("a"), GetOptions{IfMatch: "other"}), ErrChanged)
	for _, opts := range []GetOptions{{At: 1}, {At: -1}, {Offset: 8}, {Offset: -1}, {Offset: 1, Length: 7}, {Length: -1}} {
		wantError(t, get(at("a"), opts), headrace.ErrRange)
	}
	_, err := r.Put(t.Context(), Location{"absent", "a"}, r.region(nil), PutOptions{})
	wantError(t, err, fs.ErrNotExist, "NoSuchBucket")
	_, err = r.Upload(t.Context(), at("a"), strings.NewReader("short"), 6, UploadOptions{})
	wantError(t, err, nil, "unexpected EOF")
	closed := r.region(make([]byte, 7))
	check(t, closed.Close())
	_, err = r.Get(t.Context(), at("a"), closed, GetOptions{})
	wantError(t, err, headrace.ErrClosed)
	r.wantObjects(map[string]string{"a": "content"})
}

// putComposite uploads parts of unequal sizes, with a checksum of their checksums.
func (r rig) putComposite(key string, content []byte) {
	ctx, api, bucket := r.t.Context(), r.server.SDK, new(s3test.Bucket)
	created, err := api.CreateMultipartUpload(ctx, &sdk.CreateMultipartUploadInput{Bucket: bucket, Key: &key, ChecksumAlgorithm: types.ChecksumAlgorithmSha256})
	check(r.t, err)
	var done types.CompletedMultipartUpload
	for i, part := range [][]byte{content[:minPartSize+5], content[minPartSize+5 : 2*minPartSize+5], content[2*minPartSize+5:]} {
		number := new(int32(i + 1))
		sent, err := api.UploadPart(ctx, &sdk.UploadPartInput{
			Bucket: bucket, Key: &key, UploadId: created.UploadId, PartNumber: number, Body: bytes.NewReader(part), ChecksumAlgorithm: types.ChecksumAlgorithmSha256,
		})
		check(r.t, err)
		done.Parts = append(done.Parts, types.CompletedPart{PartNumber: number, ETag: sent.ETag, ChecksumSHA256: sent.ChecksumSHA256})
	}
	_, err = api.CompleteMultipartUpload(ctx, &sdk.CompleteMultipartUploadInput{Bucket: bucket, Key: &key, UploadId: created.UploadId, MultipartUpload: &done})
	check(r.t, err)
}

func (r rig) checksComposites() {
	r.putComposite("composite", noise(3, large))
	if result := r.wantGet("composite", GetOptions{}, noise(3, large)); result.Checksum != "SHA256" {
		r.t.Errorf("got %+v", result)
	}
}

func TestWrongBytesAreCaught(t *testing.T) {
	r := overHTTP(t)
	r.checksComposites()
	r.put("small", []byte("content"))
	r.put("large", noise(1, large))
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		s3test.Edited(w, request, next, func(_ http.Header, body []byte) []byte {
			if len(body) > 0 && len(body) < minPartSize { // the last part alone
				body[0]++
			}
			return body
		})
	})
	for _, key := range []string{"small", "large", "composite"} {
		wantError(t, r.tryGet(key, large), ErrChecksum)
	}
}

func TestAnObjectThatChangesIsNeverMixed(t *testing.T) {
	r := newRig(t, s3test.Gateway(t), Config{Transport: headrace.TCP, Streams: 1})
	for _, honoursConditions := range []bool{true, false} {
		r.server.Put(t, "a", string(noise(1, minPartSize+1)))
		r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
			switch {
			case !strings.HasPrefix(request.Header.Get("Range"), "bytes=5"):
				next.ServeHTTP(w, request)
			case honoursConditions:
				r.server.Put(t, "a", string(noise(2, minPartSize+1)))
				next.ServeHTTP(w, request)
			default:
				s3test.Edited(w, request, next, func(h http.Header, body []byte) []byte {
					h.Set("ETag", `"newer"`)
					return body
				})
			}
		})
		wantError(t, r.tryGet("a", minPartSize+1), ErrChanged)
	}
}

func TestPassingFaultsAreOutlived(t *testing.T) {
	r := overHTTP(t)
	var seen sync.Map
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		count, _ := seen.LoadOrStore(request.Method+request.RequestURI+request.Header.Get("Range"), new(atomic.Int32))
		switch attempt := count.(*atomic.Int32).Add(1); {
		case attempt == 1:
			w.WriteHeader(http.StatusServiceUnavailable)
		case attempt == 2 && request.Method == http.MethodGet:
			s3test.Edited(w, request, next, func(_ http.Header, body []byte) []byte { return body[:len(body)/2] })
		case attempt == 2:
			panic(http.ErrAbortHandler)
		default:
			next.ServeHTTP(w, request)
		}
	})
	r.put("a", noise(1, minPartSize+9))
	r.wantGet("a", GetOptions{}, noise(1, minPartSize+9))
}

func TestAFailedUploadIsAborted(t *testing.T) {
	r := overHTTP(t)
	r.put("a", []byte("old"))
	content := bytes.NewReader(noise(1, minPartSize+1))
	upload := func(ctx context.Context, opts UploadOptions) error {
		_, err := r.Upload(ctx, at("a"), content, content.Size(), opts)
		r.wantObjects(map[string]string{"a": "old"})
		return err
	}
	wantError(t, upload(t.Context(), UploadOptions{Confirm: func() error { return fs.ErrInvalid }}), fs.ErrInvalid)
	ctx, cancel := context.WithCancel(t.Context())
	wantError(t, upload(ctx, UploadOptions{Sent: func(int64) { cancel() }}), context.Canceled)

	ctx, cancel = context.WithCancel(t.Context())
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		cancel() // while the upload is being created
		next.ServeHTTP(w, request)
	})
	wantError(t, upload(ctx, UploadOptions{}), context.Canceled)
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if request.URL.Query().Get("partNumber") == "2" {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, request)
	})
	wantError(t, upload(t.Context(), UploadOptions{}), fs.ErrPermission)
}

func TestAnUploadWhoseLastAnswerIsLost(t *testing.T) {
	r, content := overHTTP(t), noise(1, minPartSize+1)
	for _, completes := range []bool{false, true} {
		r.put("a", noise(2, len(content)))
		var attempts atomic.Int32
		r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
			switch {
			case request.Method != http.MethodPost || !request.URL.Query().Has("uploadId"):
				next.ServeHTTP(w, request)
			case attempts.Add(1) > 1:
				w.WriteHeader(http.StatusNotFound)
			case completes:
				next.ServeHTTP(httptest.NewRecorder(), request)
				fallthrough
			default:
				w.WriteHeader(http.StatusGatewayTimeout)
			}
		})
		result, err := r.tryPut("a", content)
		if r.server.Stage(nil); completes {
			check(t, err)
			r.wantGet("a", GetOptions{IfMatch: result.ETag}, content)
		} else {
			wantError(t, err, fs.ErrNotExist)
		}
	}
}

func TestABodyOfUndeclaredLengthIsMeasured(t *testing.T) {
	r := overHTTP(t)
	r.server.Put(t, "a", "packed")
	for body, want := range map[string]error{"packed": nil, "unpacked, and longer": ErrChanged} {
		r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
			if request.Method != http.MethodGet {
				next.ServeHTTP(w, request)
				return
			}
			_ = http.NewResponseController(w).Flush()
			_, _ = io.WriteString(w, body)
		})
		object, err := r.Stat(t.Context(), at("a"))
		check(t, err)
		reader, err := object.Open(t.Context(), 0, object.Size)
		check(t, err)
		got, err := io.ReadAll(reader)
		check(t, reader.Close())
		if errGet := r.tryGet("a", len("packed")); !errors.Is(err, want) || !errors.Is(errGet, want) || want == nil && string(got) != body {
			t.Errorf("%q: read %q and %v, and Get gave %v", body, got, err, errGet)
		}
	}
}

func TestClosingTheRegionStopsAGet(t *testing.T) {
	r := overHTTP(t)
	r.put("a", []byte("content"))
	region := r.region(make([]byte, 7))
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if request.Method == http.MethodGet {
			_ = region.Close()
		}
		next.ServeHTTP(w, request)
	})
	_, err := r.Get(t.Context(), at("a"), region, GetOptions{})
	if wantError(t, err, headrace.ErrClosed); !bytes.Equal(region.Bytes(), make([]byte, 7)) {
		t.Error("the region was written after it was closed")
	}
}

func TestClosingTheRegionAbortsAPut(t *testing.T) {
	r := overHTTP(t)
	region := r.region(noise(1, minPartSize+1))
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if request.Method == http.MethodPost && request.URL.Query().Has("uploadId") {
			_ = region.Close()
			return
		}
		next.ServeHTTP(w, request)
	})
	_, err := r.Put(t.Context(), at("a"), region, PutOptions{})
	wantError(t, err, headrace.ErrClosed)
	r.wantObjects(nil)
}

func TestASilentServerTimesOut(t *testing.T) {
	r := newRig(t, s3test.Gateway(t), Config{Transport: headrace.TCP, Timeout: 200 * time.Millisecond})
	released := make(chan struct{})
	defer close(released)
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, _ http.Handler) {
		if w.Header().Set("Content-Length", "7"); request.Method == http.MethodGet {
			_ = http.NewResponseController(w).Flush()
		}
		if request.Method != http.MethodHead {
			<-released
		}
	})
	wantError(t, r.tryGet("a", 7), headrace.ErrTimeout)
	_, err := r.tryPut("a", make([]byte, minPartSize))
	wantError(t, err, headrace.ErrTimeout)
	for _, err := range r.List(t.Context(), at("")) {
		wantError(t, err, headrace.ErrTimeout)
	}
}

func TestABucketInAnotherRegionIsFollowed(t *testing.T) {
	r := overHTTP(t)
	r.server.Stage(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if !strings.Contains(request.Header.Get("Authorization"), "/eu-north-1/") {
			w.Header().Set("X-Amz-Bucket-Region", "eu-north-1")
			w.WriteHeader(http.StatusMovedPermanently)
			return
		}
		next.ServeHTTP(w, request)
	})
	r.put("a", noise(1, minPartSize+1))
	newRig(t, r.server, Config{Transport: headrace.TCP}).wantGet("a", GetOptions{Length: 1}, noise(1, 1))
}

func TestAListingTakesEveryPage(t *testing.T) {
	r, unseen := overHTTP(t), map[string]bool{}
	for i := range 1001 {
		unseen[strconv.Itoa(i)] = true
		check(t, os.WriteFile(filepath.Join(r.server.Dir, strconv.Itoa(i)), nil, 0o600))
	}
	for object, err := range r.List(t.Context(), at("")) {
		if check(t, err); !unseen[object.Key] {
			t.Fatalf("%q is listed twice", object.Key)
		}
		delete(unseen, object.Key)
	}
	if len(unseen) > 0 {
		t.Errorf("%d keys are missing", len(unseen))
	}
}

func TestAListingMustBeOneAndAdvance(t *testing.T) {
	r := overHTTP(t)
	for answer, want := range map[string]string{
		`<html>Welcome</html>`: "not a listing",
		`<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>a</NextContinuationToken></ListBucketResult>`: "does not advance",
		`<ListBucketResult><Contents><Key>other</Key><Size>1</Size></Contents></ListBucketResult>`:                             "lacks the prefix",
	} {
		r.server.Stage(func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { _, _ = w.Write([]byte(answer)) })
		var last error
		for _, last = range r.List(t.Context(), at("a/")) {
		}
		wantError(t, last, nil, want)
	}
}

func TestARequiredPathIsNotReplaced(t *testing.T) {
	r := newRig(t, s3test.Gateway(t), Config{Transport: headrace.RDMA, RDMADevices: []string{"absent"}})
	r.server.Put(t, "a", "old")
	_, errPut := r.tryPut("a", []byte("new"))
	for _, err := range []error{errPut, r.tryGet("a", 3)} {
		if _, ok := errors.AsType[*headrace.PathError](err); !ok {
			t.Errorf("got %v", err)
		}
	}
	r.wantObjects(map[string]string{"a": "old"})
}
