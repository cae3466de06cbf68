package gateway

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/headrace/headrace/s3/internal/checksum"
)

func sumOf(algorithm checksum.Algorithm, data string) string {
	h := algorithm.New()
	_, _ = io.WriteString(h, data)
	return base64.StdEncoding.EncodeToString(h.Sum(nil))
}

func TestObjectsAreFiles(t *testing.T) {
	t.Parallel()
	f := start(t)
	for _, size := range []int{0, 1, maxCopied, maxCopied + 1, bufferSize, 2*bufferSize + 1} {
		data := noise(1, size)
		f.put("a/b/c", data)
		equal(t, "the ETag", *f.get("a/b/c", data).ETag, etagOf(data))
		stored, err := os.ReadFile(f.path("a/b/c"))
		check(t, err)
		equal(t, "the file being the object", string(stored) == data, true)
	}
	check(t, os.Chmod(f.path("a/b/c"), 0o600))
	f.put("a/b/c", "private")
	info, err := os.Stat(f.path("a/b/c"))
	check(t, err)
	equal(t, "the mode of a replaced file", info.Mode(), 0o600)

	f.send("DELETE /bucket/a/b/c", "").is("204")
	f.send("DELETE /bucket/a/b/c", "").is("204")
	f.send("GET /bucket/a/b/c", "").is("404 NoSuchKey")
	if _, err := os.Stat(f.path("a")); !os.IsNotExist(err) {
		t.Errorf("the last object's folders are still there (%v)", err)
	}
	f.isTidy()
}

var oddKeys = []string{
	" leading and trailing ", "a+b=c&d;e,f", "100%25 %zz", "q?x=1#y", `back\slash`, `"'<&>]]>`, "tab\tline\nreturn\r", "~!@$^*()[]{}|`:",
	"ünï/日本語/🙂", "...", "..a/.b", "folder/", "folder/inner/", "folder/file", "folder-", "folder0", ".headraces", strings.Repeat("n", 255),
	strings.Repeat("deep/", 204) + "last",
}

func TestOddKeys(t *testing.T) {
	t.Parallel()
	f := start(t)
	var doomed []types.ObjectIdentifier
	for _, key := range oddKeys {
		f.put(key, key)
		f.get(key, key)
		_, err := f.sdk.CopyObject(t.Context(), &s3.CopyObjectInput{Bucket: testBucket, Key: aws.String("copy"), CopySource: aws.String("bucket/" + url.QueryEscape(key))})
		check(t, err)
		f.get("copy", key)
		doomed = append(doomed, types.ObjectIdentifier{Key: &key})
	}
	f.send("DELETE /bucket/copy", "").is("204")
	f.lists(slices.Sorted(slices.Values(oddKeys))...)
	out, err := f.sdk.DeleteObjects(t.Context(), &s3.DeleteObjectsInput{Bucket: testBucket, Delete: &types.Delete{Objects: doomed}})
	check(t, err)
	equal(t, "the number deleted", len(out.Deleted), len(oddKeys))
	f.lists()

	// XML 1.0 cannot hold this one.
	f.put("bell\a", "")
	for query, want := range map[string]string{"": "<Key>bell&#x7;</Key>", "?encoding-type=url": "<Key>bell%07</Key>"} {
		if body := f.send("GET /bucket"+query, "").body; !strings.Contains(body, want) {
			t.Errorf("%s lacks %s", body, want)
		}
	}
}

func TestKeysThatCannotBeFiles(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("file", "old")
	f.put("folder/file", "old")
	f.write("../other/secret", "secret")
	for key, want := range map[string]string{
		"../other/secret": "InvalidArgument", "%2E%2E%2Fother%2Fsecret": "InvalidArgument", "folder/../file": "InvalidArgument", "./file": "InvalidArgument",
		"/file": "InvalidArgument", "folder//file": "InvalidArgument", "file%00": "InvalidArgument", "%FF": "InvalidArgument",
		".headrace/s3/format": "InvalidArgument", "a/.HEADRACE/b": "InvalidArgument", ".headrace-partial.x": "InvalidArgument", "folder/.headrace-folder": "InvalidArgument",
		strings.Repeat("n", 256): "KeyTooLongError", "file/below": "InvalidRequest", "file/": "InvalidRequest", "folder": "InvalidRequest",
	} {
		f.send("PUT /bucket/"+key, "new").is("400 " + want)
		f.send("POST /bucket/"+key+"?uploads", "").is("400 " + want)
		f.send("GET /bucket/"+key, "").is("404 NoSuchKey")
		f.send("PUT /bucket/copy", "", "x-amz-copy-source: bucket/"+key).is("404 NoSuchKey")
		f.send("DELETE /bucket/"+key, "").is("204")
	}
	f.send("PUT /bucket/"+strings.Repeat("a/", 512)+"a", "").is("400 KeyTooLongError")
	for _, name := range []string{"..", ".", "%2E%2E", ""} {
		f.send("GET /"+name+"/"+filepath.Base(f.dir)+"/other/secret", "").is("404 NoSuchBucket")
	}
	for _, prefix := range []string{"../other/", ".headrace/", ".headrace/s3/f", "/", "folder//"} {
		equal(t, "the keys under "+prefix, f.send("GET /bucket?list-type=2&prefix="+prefix, "").is("200").field("KeyCount"), "0")
	}
	f.lists("file", "folder/file")
	f.send("GET /other/secret", "").holds("secret")

	// Folders that hold nothing are in nobody's way.
	check(t, os.MkdirAll(f.path("hollow/inner"), 0o755))
	f.put("hollow", "file")
}

func TestLinksStayInTheirBucket(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("blobs/1", "blob")
	f.write("../other/secret", "secret")
	resolved, err := filepath.EvalSymlinks(f.path("blobs/1"))
	check(t, err)
	check(t, os.Mkdir(f.path("links"), 0o755))
	for name, target := range map[string]string{
		"links/relative": "../blobs/1", "links/absolute": resolved, "links/chain": "relative",
		"out": "../other/secret", "outside": f.path("../other/secret"), "folder": "../other", "through": "folder/secret",
		"state": ".headrace/s3/format", "loop": "loop", "dangling": "nothing", "../linked": "other",
	} {
		check(t, os.Symlink(target, f.path(name)))
	}
	check(t, syscall.Mkfifo(f.path("pipe"), 0o644))
	f.lists("blobs/1", "links/absolute", "links/chain", "links/relative")
	f.get("links/chain", "blob")
	for _, key := range []string{"out", "outside", "folder/secret", "through", "state", "loop", "dangling", "pipe"} {
		f.send("GET /bucket/"+key, "").is("404 NoSuchKey")
	}
	f.send("GET /linked/secret", "").is("404 NoSuchBucket")
	f.send("PUT /bucket/folder/secret", "new").is("400 InvalidRequest")
	f.send("DELETE /bucket/folder/secret", "").is("204")

	// A write takes the place of a link, and a delete removes only the link.
	f.put("out", "new")
	f.put("links/relative", "new")
	f.send("DELETE /bucket/links/absolute", "").is("204")
	f.send("GET /other/secret", "").holds("secret")
	f.get("blobs/1", "blob")
}

func TestMetadata(t *testing.T) {
	t.Parallel()
	f := start(t)
	kept := []string{
		"Content-Type: text/x-odd; a=b", "Content-Encoding: gzip", "Content-Language: de", `Content-Disposition: attachment; filename="a  b"`,
		"Cache-Control: max-age=1", "Expires: Wed, 21 Oct 2037 07:28:00 GMT", "x-amz-meta-colour: grün", "x-amz-meta-long: " + strings.Repeat("v", 2000),
	}
	f.send("PUT /bucket/key", "data", kept...).is("200")
	f = f.restart()
	f.send("HEAD /bucket/key", "").is("200").has(kept...).has("Content-Length: 4", "ETag: "+etagOf("data"))
	f.send("GET /bucket/key?response-content-type=a%2Fb&response-expires=0", "").has("Content-Type: a/b", "Expires: 0")

	f.send("PUT /bucket/copy", "", "x-amz-copy-source: /bucket/key", "x-amz-meta-ignored: 1").is("200")
	f.send("GET /bucket/copy", "").has(kept...).has("x-amz-meta-ignored: ")
	f.send("PUT /bucket/copy", "", "x-amz-copy-source: /bucket/copy").is("400 InvalidRequest")
	f.send("PUT /bucket/copy", "", "x-amz-copy-source: /bucket/copy", "x-amz-metadata-directive: REPLACE", "x-amz-meta-new: 1").is("200")
	f.send("GET /bucket/copy", "").holds("data").has("x-amz-meta-new: 1", "x-amz-meta-colour: ", "Content-Type: binary/octet-stream")

	f.send("PUT /bucket/key", "", "x-amz-meta-a: "+strings.Repeat("v", 2048)).is("400 MetadataTooLarge")
	f.send("PUT /bucket/key", "", "Cache-Control: "+strings.Repeat("v", 9000)).is("400 RequestHeaderSectionTooLarge")
	f.send("PUT /bucket/key", "", "x-amz-meta-a: \xff").is("400 InvalidArgument")
}

func TestFilesOfOtherPrograms(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.write("there.json", "{}")
	etag := f.send("GET /bucket/there.json", "").holds("{}").has("Content-Type: application/json").Header.Get("ETag")
	if !regexp.MustCompile(`^"[0-9a-f]{16}-1"$`).MatchString(etag) {
		t.Errorf("the ETag is %s", etag)
	}
	f = f.restart()
	f.send("GET /bucket/there.json", "", "If-Match: "+etag).is("200")
	if _, err := os.Stat(f.path(".headrace")); !os.IsNotExist(err) {
		t.Errorf("reading made state (%v)", err)
	}

	f.send("PUT /bucket/key", "ours", "x-amz-meta-a: 1").is("200")
	f.write("key", "mine")
	stale := "If-Match: " + etagOf("ours")
	f.send("GET /bucket/key", "", stale).is("412 PreconditionFailed")
	f.send("GET /bucket/key", "", "x-amz-checksum-mode: ENABLED").holds("mine").has("x-amz-checksum-crc64nvme: ", "x-amz-meta-a: ")

	// Nor does it help to restore the time, once the file system's clock has moved on.
	f.put("key", "ours")
	before, err := os.Stat(f.path("key"))
	check(t, err)
	until(t, "the change to be noticed", func() bool {
		f.write("key", "mine")
		check(t, os.Chtimes(f.path("key"), time.Time{}, before.ModTime()))
		return f.send("HEAD /bucket/key", "", stale).StatusCode == http.StatusPreconditionFailed
	})
	f.get("key", "mine")
}

func TestFileChangedDuringGet(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.write("large", "")
	check(t, os.Truncate(f.path("large"), 128<<20)) // more than sockets hold
	response, err := f.http.Do(f.sign(f.request("GET /bucket/large", "")))
	check(t, err)
	defer response.Body.Close()
	check(t, os.Chtimes(f.path("large"), time.Time{}, time.Now().Add(time.Hour)))
	if _, err := io.Copy(io.Discard, response.Body); err == nil {
		t.Error("a GET of a file that changed meanwhile succeeded")
	}
}

func TestRanges(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("key", "0123456789")
	for header, want := range map[string]string{"2-4": "234", "7-": "789", "-3": "789", "-99": "0123456789", "9-99999999999999999999": "9"} {
		first := strings.Index("0123456789", want)
		f.send("GET /bucket/key", "", "Range: bytes="+header).is("206").holds(want).has(fmt.Sprintf("Content-Range: bytes %d-%d/10", first, first+len(want)-1))
	}
	for _, ignored := range []string{"bytes=4-2", "bytes=0-1,3-4", "lines=1-2", "bytes=-", "bytes=+1-2"} {
		f.send("GET /bucket/key", "", "Range: "+ignored).is("200").holds("0123456789")
	}
	for _, header := range []string{"10-", "-0"} {
		f.send("GET /bucket/key", "", "Range: bytes="+header).is("416 InvalidRange").has("Content-Range: bytes */10")
	}
	f.send("GET /bucket/key", "", "Range: bytes=1-2", "x-amz-checksum-mode: ENABLED").has("x-amz-checksum-crc32: ")
	f.send("GET /bucket/key", "", "Range: bytes=1-2", `If-Range: "old"`).is("200")
	f.send("HEAD /bucket/key", "", "Range: bytes=1-2").is("206").has("Content-Length: 2")
	f.put("empty", "")
	f.send("GET /bucket/empty", "", "Range: bytes=0-").is("416 InvalidRange")
	large := noise(1, 3*bufferSize)
	f.put("large", large)
	f.send("GET /bucket/large", "", "Range: bytes=7-1100000").is("206").holds(large[7:1100001])
}

func FuzzRange(f *testing.F) {
	for _, seed := range []string{"bytes=0-0", "bytes=-5", "bytes=5-", "bytes=99999999999999999999-"} {
		f.Add(seed, uint32(10))
	}
	f.Fuzz(func(t *testing.T, header string, size uint32) {
		s, err := parseRange(header, int64(size))
		if err == nil && (s.start < 0 || s.start+s.length > int64(size) || s.partial && s.length < 1 || !s.partial && s.length != int64(size)) {
			t.Errorf("%q of %d bytes is %+v", header, size, s)
		}
	})
}

func TestConditions(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("key", "data")
	etag, now, past := etagOf("data"), f.send("HEAD /bucket/key", "").Header.Get("Last-Modified"), "Mon, 02 Jan 2006 15:04:05 GMT"
	for headers, want := range map[string]string{
		"If-Match: " + etag: "200", `If-Match: "x", ` + strings.Trim(etag, `"`): "200", `If-Match: "x"`: "412 PreconditionFailed",
		"If-None-Match: W/" + etag: "304", "If-None-Match: *": "304", `If-None-Match: "x"`: "200",
		"If-Modified-Since: " + now: "304", "If-Modified-Since: " + past: "200", "If-Modified-Since: never": "200",
		"If-Unmodified-Since: " + now: "200", "If-Unmodified-Since: " + past: "412 PreconditionFailed",
		"If-Match: " + etag + "|If-Unmodified-Since: " + past: "200", "If-None-Match: " + etag + "|If-Modified-Since: " + past: "304",
	} {
		f.send("GET /bucket/key", "", strings.Split(headers, "|")...).is(want)
		if want != "200" {
			want = "412 PreconditionFailed"
		}
		f.send("PUT /bucket/copy", "", strings.Split("x-amz-copy-source: bucket/key|"+strings.ReplaceAll(headers, "If-", "x-amz-copy-source-if-"), "|")...).is(want)
	}
	f.send("PUT /bucket/key", "new", "If-None-Match: *").is("412 PreconditionFailed")
	f.send("PUT /bucket/key", "new", `If-Match: "x"`).is("412 PreconditionFailed")
	f.send("PUT /bucket/none", "new", "If-Match: "+etag).is("404 NoSuchKey")
	f.send("DELETE /bucket/key", "", `If-Match: "x"`).is("412 PreconditionFailed")
	f.send("PUT /bucket/key", "new", "If-Match: "+etag).is("200")
	f.send("DELETE /bucket/key", "", "If-Match: "+etagOf("new")).is("204")

	var writers sync.WaitGroup
	var winners atomic.Int32
	for i := range 16 {
		writers.Go(func() {
			_, err := f.sdk.PutObject(t.Context(), &s3.PutObjectInput{Bucket: testBucket, Key: aws.String("lock"), IfNoneMatch: aws.String("*"), Body: strings.NewReader(fmt.Sprint(i))})
			if err == nil {
				winners.Add(1)
			} else {
				refused(t, err, "PreconditionFailed")
			}
		})
	}
	writers.Wait()
	equal(t, "the number that made the same new object", winners.Load(), 1)
}

func TestChecksums(t *testing.T) {
	t.Parallel()
	f := start(t)
	for algorithm := checksum.CRC32; algorithm.Valid(); algorithm++ {
		header := algorithm.Header() + ": " + sumOf(algorithm, "data")
		f.send("PUT /bucket/key", "data", header).is("200").has(header)
		f.send("PUT /bucket/key", "else", header).is("400 BadDigest")
		f.send("GET /bucket/key", "", "x-amz-checksum-mode: ENABLED").holds("data").has(header, "x-amz-checksum-type: FULL_OBJECT")
		f.send("GET /bucket/key", "").has(algorithm.Header() + ": ")
	}
	for _, algorithm := range []types.ChecksumAlgorithm{"CRC32", "CRC32C", "CRC64NVME", "SHA1", "SHA256"} {
		_, err := f.sdk.PutObject(t.Context(), &s3.PutObjectInput{Bucket: testBucket, Key: aws.String("key"), Body: strings.NewReader("data"), ChecksumAlgorithm: algorithm})
		check(t, err)
	}
	f.send("PUT /bucket/key", "data").has("x-amz-checksum-crc64nvme: " + sumOf(checksum.CRC64NVME, "data"))
	copied := f.send("PUT /bucket/copy", "", "x-amz-copy-source: bucket/key", "x-amz-checksum-algorithm: SHA1")
	equal(t, "the copy's checksum", copied.field("ChecksumSHA1"), sumOf(checksum.SHA1, "data"))

	crc := "x-amz-checksum-crc32: " + sumOf(checksum.CRC32, "else")
	for headers, want := range map[string]string{
		"Content-MD5: " + sumOf(checksum.MD5, "data"): "BadDigest", "Content-MD5: short": "InvalidDigest",
		"x-amz-content-sha256: " + strings.Repeat("0", 64): "XAmzContentSHA256Mismatch", "x-amz-content-sha256: what": "InvalidArgument",
		"x-amz-checksum-crc32: AAAA": "InvalidRequest", crc + "|x-amz-checksum-sha1: " + sumOf(checksum.SHA1, "else"): "InvalidRequest",
		"x-amz-sdk-checksum-algorithm: CRC32": "InvalidRequest", crc + "|x-amz-sdk-checksum-algorithm: SHA1": "BadDigest",
		"x-amz-trailer: x-amz-checksum-crc32": "MalformedTrailerError", "x-amz-decoded-content-length: 2": "InvalidRequest",
	} {
		f.send("PUT /bucket/key", "else", strings.Split(headers, "|")...).is("400 " + want)
	}
	f.get("key", "data")
	f.isTidy()
}

func TestTrailingChecksums(t *testing.T) {
	t.Parallel()
	f := start(t)
	trailer := "x-amz-checksum-crc32:" + sumOf(checksum.CRC32, "streamed") + "\r\n\r\n"
	stream := func(body string) answer {
		return f.send("PUT /bucket/key", body, "x-amz-content-sha256: STREAMING-UNSIGNED-PAYLOAD-TRAILER", "Content-Encoding: aws-chunked,br",
			"x-amz-trailer: x-amz-checksum-crc32", "x-amz-decoded-content-length: 8")
	}
	stream("3\r\nstr\r\n5\r\neamed\r\n0\r\n" + trailer).is("200")
	stream("8\r\nstreamer\r\n0\r\n" + trailer).is("400 BadDigest")
	stream("8\r\nstreamer\r\n0\r\n\r\n").is("400 MalformedTrailerError")
	for _, body := range []string{"", "8\r\nstr", "8\r\nstreamed\r\n", "3\r\nstr\r\n0\r\n" + trailer, "9\r\nstreamed!\r\n0\r\n" + trailer, "x\r\n"} {
		stream(body).is("400 IncompleteBody")
	}
	f.send("GET /bucket/key", "").holds("streamed").has("Content-Encoding: br")
}

// Writers, readers and deleters of the same keys see whole objects, each with its own ETag.
func TestConcurrentRequests(t *testing.T) {
	t.Parallel()
	f := start(t)
	var clients sync.WaitGroup
	for i := range 12 {
		clients.Go(func() {
			for j := range 15 {
				target := fmt.Sprintf(" /bucket/a/%d/%d", j%2, (i+j)%2)
				f.send("PUT"+target, noise(byte(i), 1000*(i+1))).is("200")
				if got := f.send("GET"+target, ""); got.StatusCode != http.StatusNotFound {
					got.is("200").has("ETag: " + etagOf(got.body))
				}
				f.send("GET /bucket?delimiter=/&prefix=a/", "").is("200")
				f.send("DELETE"+target, "").is("204")
			}
		})
	}
	clients.Wait()
	f.lists()
	f.isTidy()
}

// A listing of links and their targets may be deleted in any order.
func TestDeletedLinkDoesNotComeBack(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("blob", "old")
	f.put("v2/file", "")
	for name, target := range map[string]string{"link": "blob", "chain": "link", "latest": "v2", "out": "../none"} {
		check(t, os.Symlink(target, f.path(name)))
	}
	for _, key := range []string{"blob", "chain", "link", "latest", "out"} {
		f.send("DELETE /bucket/"+key, "").is("204")
	}
	f.put("blob", "new")
	f.lists("blob", "v2/file")
	for _, neverAnObject := range []string{"latest", "out"} {
		_, err := os.Readlink(f.path(neverAnObject))
		check(t, err)
	}
}

func TestPrivateFilesStayPrivate(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("key", "old")
	for _, name := range []string{"drafts", "uploads", "records"} {
		info, err := os.Stat(f.path(".headrace/s3/" + name))
		check(t, err)
		equal(t, "what others may do in "+name, info.Mode()&0o077, 0)
	}
	if os.Geteuid() != 0 {
		return // only root can give a file away
	}
	check(t, os.Chown(f.path("key"), 1, 2))
	f.put("key", "new")
	var st syscall.Stat_t
	check(t, syscall.Stat(f.path("key"), &st))
	equal(t, "the owner and group", [2]uint32{st.Uid, st.Gid}, [2]uint32{1, 2})
	equal(t, "the ETag", *f.get("key", "new").ETag, etagOf("new"))
}

// A condition is obeyed or refused, even one from a variable that was never set.
func TestNoConditionIsIgnored(t *testing.T) {
	t.Parallel()
	m := start(t).begin()
	m.put("key", "old")
	for _, header := range []string{"If-Match: ", "If-None-Match: "} {
		m.send("PUT /bucket/key", "new", header).is("400 InvalidArgument")
		m.send("DELETE /bucket/key", "", header).is("400 InvalidArgument")
	}
	for _, line := range []string{"POST /bucket/key?uploads", m.line(1), "DELETE /bucket/key?uploadId=" + m.id, "POST /bucket?delete", "PUT /other"} {
		m.send(line, "", "If-None-Match: *").is("501 NotImplemented")
		m.send(line, "", `If-Match: "x"`).is("501 NotImplemented")
	}
	out, err := m.sdk.DeleteObjects(t.Context(), &s3.DeleteObjectsInput{Bucket: testBucket, Delete: &types.Delete{
		Objects: []types.ObjectIdentifier{{Key: aws.String("key"), ETag: aws.String("")}},
	}})
	check(t, err)
	equal(t, "the number refused", len(out.Errors), 1)
	m.get("key", "old")
}
