package gateway

import (
	"crypto/md5"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/headrace/headrace/s3/gateway/internal/store"
	"github.com/headrace/headrace/s3/internal/checksum"
)

var partA, partB = noise(1, store.MinPartSize), noise(2, store.MinPartSize)

const unsigned = "x-amz-content-sha256: UNSIGNED-PAYLOAD"

// A multipart is an upload to "key", and the list of its parts so far.
type multipart struct {
	*fixture
	id    string
	parts map[int]string
}

func (f *fixture) begin(headers ...string) *multipart {
	f.t.Helper()
	return &multipart{f, f.send("POST /bucket/key?uploads", "", headers...).is("200").field("UploadId"), map[int]string{}}
}

func (m *multipart) line(number int) string {
	return fmt.Sprintf("PUT /bucket/key?uploadId=%s&partNumber=%d", m.id, number)
}

func (m *multipart) part(number int, data string, headers ...string) answer {
	m.t.Helper()
	a := m.send(m.line(number), data, append(headers, unsigned)...)
	if a.StatusCode == 200 {
		m.parts[number] = "<ETag>" + a.Header.Get("ETag") + "</ETag>"
		if sum, _ := claimedChecksum(a.Header); sum.Algorithm != checksum.None {
			m.parts[number] += fmt.Sprintf("<Checksum%[1]v>%[2]v</Checksum%[1]v>", sum.Algorithm, sum)
		}
	}
	return a
}

func (m *multipart) complete(numbers []int, headers ...string) answer {
	m.t.Helper()
	document := "<CompleteMultipartUpload>"
	for _, number := range numbers {
		document += fmt.Sprintf("<Part><PartNumber>%d</PartNumber>%s</Part>", number, m.parts[number])
	}
	return m.send("POST /bucket/key?uploadId="+m.id, document+"</CompleteMultipartUpload>", headers...)
}

func TestMultipart(t *testing.T) {
	t.Parallel()
	m := start(t).begin("Content-Type: a/b", "x-amz-meta-a: 1")
	m.part(2, partB).is("200").has("ETag: " + etagOf(partB))
	m.part(3, "a failed attempt that is longer", "Content-MD5: "+sumOf(checksum.MD5, "")).is("400 BadDigest")
	m.part(3, "end").is("200")
	m.fixture = m.restart()
	m.part(1, partA, "x-amz-checksum-crc32: "+sumOf(checksum.CRC32, partA)).is("200")
	m.lists()

	listed, err := m.sdk.ListParts(t.Context(), &s3.ListPartsInput{Bucket: testBucket, Key: aws.String("key"), UploadId: &m.id, PartNumberMarker: aws.String("1"), MaxParts: aws.Int32(1)})
	check(t, err)
	equal(t, "the page of parts", fmt.Sprint(len(listed.Parts), *listed.Parts[0].Size, *listed.IsTruncated, *listed.NextPartNumberMarker), "1 5242880 true2")

	data, err := os.Stat(m.path(filepath.Join(".headrace/s3/uploads", m.id, "data")))
	check(t, err)
	var digests []byte
	for _, part := range []string{partA, partB, "end"} {
		sum := md5.Sum([]byte(part))
		digests = append(digests, sum[:]...)
	}
	for range 2 { // as when the first answer is lost
		equal(t, "the ETag", m.complete([]int{1, 2, 3}).is("200").field("ETag"), fmt.Sprintf(`"%x-3"`, md5.Sum(digests)))
	}
	m.complete([]int{1, 2}).is("404 NoSuchUpload")
	m.part(1, "late").is("404 NoSuchUpload")
	object, err := os.Stat(m.path("key"))
	check(t, err)
	equal(t, "the parts' file being the object", os.SameFile(data, object), true)

	out := m.get("key", partA+partB+"end")
	equal(t, "what it has", fmt.Sprint(*out.ContentType, out.Metadata, out.ChecksumType, out.ChecksumCRC64NVME != nil), "a/bmap[a:1]FULL_OBJECTtrue")
	m.send("GET /bucket/key?partNumber=3", "").is("206").holds("end").has("x-amz-mp-parts-count: 3", "Content-Range: bytes 10485760-10485762/10485763")
	m.send("GET /bucket/key?partNumber=4", "").is("416 InvalidPartNumber")
	m.isTidy()
}

func TestMultipartOfUnevenParts(t *testing.T) {
	t.Parallel()
	m := start(t).begin()
	m.put("source", "+"+partB+"!?")
	m.part(1, partB).is("200")
	m.part(1, partA).is("200")
	m.part(1, "refused", "Content-MD5: "+sumOf(checksum.MD5, "")).is("400 BadDigest")
	m.part(2, "unused").is("200")
	m.part(9000, "end").is("200")
	m.send(m.line(7), "", "x-amz-copy-source: bucket/source", "x-amz-copy-source-range: bytes=0-99999999").is("400 InvalidArgument")
	copied := m.send(m.line(7), "", "x-amz-copy-source: bucket/source", fmt.Sprint("x-amz-copy-source-range: bytes=1-", len(partB)+1)).is("200")
	m.parts[7] = "<ETag>" + copied.field("ETag") + "</ETag>"
	m.complete([]int{1, 7, 9000}).is("200")
	m.get("key", partA+partB+"!end")
	m.isTidy()
}

func TestMultipartChecksums(t *testing.T) {
	t.Parallel()
	f := start(t)
	for _, kind := range []string{checksum.Composite, checksum.FullObject} {
		m := f.begin("x-amz-checksum-algorithm: CRC32C", "x-amz-checksum-type: "+kind)
		m.part(1, "x", "x-amz-checksum-sha1: "+sumOf(checksum.SHA1, "x")).is("400 InvalidRequest")
		var sums []byte
		for i, part := range []string{partA, "end"} {
			sum, _ := checksum.CRC32C.Parse(sumOf(checksum.CRC32C, part))
			m.part(i+1, part, "x-amz-checksum-crc32c: "+sum.String()).is("200")
			sums = append(sums, sum.Value...)
		}
		want := sumOf(checksum.CRC32C, partA+"end")
		if kind == checksum.Composite {
			want = sumOf(checksum.CRC32C, string(sums)) + "-2"
		}
		m.complete([]int{1, 2}, "x-amz-checksum-crc32c: AAAAAA==").is("400 BadDigest")
		equal(t, "the checksum", m.complete([]int{1, 2}, "x-amz-checksum-crc32c: "+want).is("200").field("ChecksumCRC32C"), want)
		f.send("HEAD /bucket/key", "", "x-amz-checksum-mode: ENABLED").has("x-amz-checksum-crc32c: "+want, "x-amz-checksum-type: "+kind)
	}
	f.send("POST /bucket/key?uploads", "", "x-amz-checksum-algorithm: SHA256", "x-amz-checksum-type: FULL_OBJECT").is("400 InvalidRequest")
	f.send("POST /bucket/key?uploads", "", "x-amz-checksum-algorithm: CRC64NVME", "x-amz-checksum-type: COMPOSITE").is("400 InvalidRequest")
}

func TestFailedCompleteChangesNothing(t *testing.T) {
	t.Parallel()
	m := start(t).begin()
	m.put("key", "old")
	m.part(0, "").is("400 InvalidArgument")
	m.part(10001, "").is("400 InvalidArgument")
	m.part(1, partA).is("200")
	m.part(2, "small").is("200")
	m.part(3, "end").is("200")
	m.complete(nil).is("400 MalformedXML")
	m.complete([]int{2, 1}).is("400 InvalidPartOrder")
	m.complete([]int{1, 1}).is("400 InvalidPartOrder")
	m.complete([]int{1, 4}).is("400 InvalidPart")
	m.complete([]int{1, 2, 3}).is("400 EntityTooSmall")
	m.complete([]int{1}, "x-amz-mp-object-size: 1").is("400 InvalidRequest")
	m.complete([]int{1}, "If-None-Match: *").is("412 PreconditionFailed")
	m.complete([]int{1}, "Content-MD5: "+sumOf(checksum.MD5, "")).is("400 BadDigest")
	m.parts[3] = m.parts[2]
	m.complete([]int{1, 3}).is("400 InvalidPart")
	m.send("GET /bucket/other?uploadId="+m.id, "").is("404 NoSuchUpload")
	m.send("DELETE /bucket/key?uploadId=../..", "").is("404 NoSuchUpload")
	m.get("key", "old")
	m.complete([]int{1, 2}).is("200")
	m.get("key", partA+"small")
}

// A part that is still arriving must not reach an object that was completed without it.
func TestLatePart(t *testing.T) {
	t.Parallel()
	m := start(t).begin()
	m.part(1, partA).is("200")
	body, feed := io.Pipe()
	r := m.request(m.line(2), partB, unsigned)
	r.Body = body
	answered := make(chan answer)
	go func() { answered <- m.do(m.sign(r)) }()
	_, err := io.WriteString(feed, partB[:2*bufferSize])
	check(t, err)
	until(t, "the part to be under way", func() bool {
		info, err := os.Stat(m.path(filepath.Join(".headrace/s3/uploads", m.id, "data")))
		return err == nil && info.Size() > store.MinPartSize
	})
	m.complete([]int{1}).is("200")
	_, err = io.WriteString(feed, partB[2*bufferSize:])
	check(t, err)
	check(t, feed.Close())
	(<-answered).is("404 NoSuchUpload")
	m.get("key", partA)
}

func TestListAndAbortUploads(t *testing.T) {
	t.Parallel()
	f := start(t)
	var want []string
	for _, key := range []string{"a", "a", "b/1", "b/2", "c"} {
		if id := f.send("POST /bucket/"+key+"?uploads", "").is("200").field("UploadId"); key[0] != 'b' {
			want = append(want, key+"?uploadId="+id)
		} else if key == "b/1" {
			want = append(want, "b/")
		}
	}
	var got []string
	for pages := s3.NewListMultipartUploadsPaginator(f.sdk, &s3.ListMultipartUploadsInput{Bucket: testBucket, Delimiter: aws.String("/"), MaxUploads: aws.Int32(1)}); pages.HasMorePages(); {
		page, err := pages.NextPage(t.Context())
		check(t, err)
		for _, upload := range page.Uploads {
			got = append(got, *upload.Key+"?uploadId="+*upload.UploadId)
		}
		for _, prefix := range page.CommonPrefixes {
			got = append(got, *prefix.Prefix)
		}
	}
	equal(t, "the uploads", strings.Join(got, " "), strings.Join(want, " "))
	f.send("DELETE /bucket/"+want[0], "").is("204")
	f.send("DELETE /bucket/"+want[0], "").is("404 NoSuchUpload")
	equal(t, "the files of four uploads", len(f.leftovers()), 8)
	f.send("DELETE /bucket", "").is("204")
}

// A key and a folder of one name take turns, and whatever is read is whole.
func TestRacesForAKeyAndItsFolder(t *testing.T) {
	t.Parallel()
	f := start(t)
	oneOf := func(a answer, statuses ...string) {
		if a.StatusCode >= 300 && !slices.Contains(statuses, a.field("Code")) {
			a.is("a success, or one of " + fmt.Sprint(statuses))
		}
	}
	var clients sync.WaitGroup
	for i := range 8 {
		clients.Go(func() {
			for j := range 20 {
				key := []string{"key", "key/", "key/a", "key/a/b"}[(i+j)%4]
				data := fmt.Sprint(key, strings.Repeat(string(rune('a'+i)), 1000))
				if begun := f.send("POST /bucket/key?uploads", ""); begun.StatusCode != 200 {
					oneOf(begun, "InvalidRequest")
				} else {
					m := &multipart{f, begun.field("UploadId"), map[int]string{}}
					m.part(1, "key"+data[len(key):]).is("200")
					oneOf(m.complete([]int{1}), "InvalidRequest")
					oneOf(m.send("DELETE /bucket/key?uploadId="+m.id, ""), "NoSuchUpload")
					f.send("DELETE /bucket/key", "").is("204")
				}
				oneOf(f.send("PUT /bucket/"+key, data), "InvalidRequest")
				got := f.send("GET /bucket/"+key, "")
				if oneOf(got, "NoSuchKey"); got.StatusCode == 200 {
					got.holds(key + strings.Repeat(got.body[len(got.body)-1:], 1000))
				}
				f.send("GET /bucket", "").is("200")
				f.send("DELETE /bucket/"+key, "").is("204")
			}
		})
	}
	clients.Wait()
	f.lists()
	f.isTidy()
}
