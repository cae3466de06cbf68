package gateway

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/s3/internal/checksum"
)

func TestBuckets(t *testing.T) {
	t.Parallel()
	f := start(t)
	_, err := f.sdk.CreateBucket(t.Context(), &s3.CreateBucketInput{
		Bucket: aws.String("new.one"), CreateBucketConfiguration: &types.CreateBucketConfiguration{LocationConstraint: "eu-west-3"},
	})
	check(t, err)
	f.write("../Was_There/key", "")
	f.write("../.hidden/key", "")
	f.write("../file", "")
	var names []string
	for pages := s3.NewListBucketsPaginator(f.sdk, &s3.ListBucketsInput{MaxBuckets: aws.Int32(2)}); pages.HasMorePages(); {
		page, err := pages.NextPage(t.Context())
		check(t, err)
		for _, b := range page.Buckets {
			names = append(names, *b.Name)
		}
	}
	equal(t, "the buckets", fmt.Sprint(names), "[Was_There bucket new.one]")
	for _, name := range []string{"ab", "Upper", "a..b", "-ab", "127.0.0.1", "..", ".headrace", strings.Repeat("a", 64)} {
		f.send("PUT /"+name, "").is("400 InvalidBucketName")
	}
	f.send("PUT /bucket", "").is("409 BucketAlreadyOwnedByYou")
	f.send("PUT /file", "").is("409 BucketAlreadyExists")
	f.send("PUT /key", "an object, not a configuration").is("400 MalformedXML")
	f.send("HEAD /bucket/", "").is("200")
	f.send("HEAD /none", "").is("404")
	f.send("PUT /none/key", "").is("404 NoSuchBucket")

	f.send("PUT /key", "data", "Host: bucket.localhost:9000").is("200")
	check(t, os.MkdirAll(f.path("hollow/inner"), 0o755))
	f.send("DELETE /bucket", "").is("409 BucketNotEmpty")
	check(t, os.Mkdir(f.path("hollow/inner/still-there"), 0o755))
	f.send("DELETE /bucket/key", "").is("204")
	f.write(".headrace/replaced/kept-by-a-pull", "")
	f.send("DELETE /bucket", "").is("409 BucketNotEmpty")
	check(t, os.RemoveAll(f.path(".headrace/replaced")))
	f.send("DELETE /bucket", "").is("204")
	f.send("DELETE /bucket", "").is("404 NoSuchBucket")
	f.send("PUT /bucket", "").is("200")
	f.put("again", "")
}

func TestListings(t *testing.T) {
	t.Parallel()
	f := start(t)
	for _, key := range []string{"a b", "a/1", "a/2", "b+", "c/d/e"} {
		f.write(key, "")
	}
	const want = "a b a/ b+ c/ "
	var v1, v2, versions string
	entries := func(objects []types.Object, prefixes []types.CommonPrefix) (text string) {
		for _, object := range objects {
			text += *object.Key + " "
		}
		for _, prefix := range prefixes {
			text += *prefix.Prefix + " "
		}
		return text
	}
	slash, one := aws.String("/"), aws.Int32(1)
	for marker := aws.String(""); marker != nil; {
		page, err := f.sdk.ListObjects(t.Context(), &s3.ListObjectsInput{Bucket: testBucket, Delimiter: slash, MaxKeys: one, Marker: marker})
		check(t, err)
		v1, marker = v1+entries(page.Contents, page.CommonPrefixes), page.NextMarker
	}
	for pages := s3.NewListObjectsV2Paginator(f.sdk, &s3.ListObjectsV2Input{Bucket: testBucket, Delimiter: slash, MaxKeys: one}); pages.HasMorePages(); {
		page, err := pages.NextPage(t.Context())
		check(t, err)
		v2 += entries(page.Contents, page.CommonPrefixes)
	}
	for pages := s3.NewListObjectVersionsPaginator(f.sdk, &s3.ListObjectVersionsInput{Bucket: testBucket, Delimiter: slash, MaxKeys: one}); pages.HasMorePages(); {
		page, err := pages.NextPage(t.Context())
		check(t, err)
		for _, version := range page.Versions {
			equal(t, "the version", fmt.Sprint(*version.VersionId, *version.IsLatest), "nulltrue")
			versions += *version.Key + " "
		}
		versions += entries(nil, page.CommonPrefixes)
	}
	equal(t, "the three listings", [3]string{v1, v2, versions}, [3]string{want, want, want})

	page := f.send("GET /bucket?list-type=2&start-after=a%20b&prefix=a&encoding-type=url&max-keys=5000", "").is("200")
	equal(t, "the page", fmt.Sprint(page.field("KeyCount"), page.field("StartAfter"), page.field("MaxKeys"), page.field("IsTruncated")), "2a%20b1000false")
	equal(t, "an empty page's end", f.send("GET /bucket?max-keys=0", "").field("IsTruncated"), "false")
	for _, query := range []string{"max-keys=-1", "max-keys=x", "encoding-type=x", "list-type=3", "list-type=2&continuation-token=x", "versions&version-id-marker=null"} {
		f.send("GET /bucket?"+query, "").is("400 InvalidArgument")
	}
}

func TestDeleteObjects(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("a", "")
	f.put("b", "")
	f.put("c", "")
	out, err := f.sdk.DeleteObjects(t.Context(), &s3.DeleteObjectsInput{Bucket: testBucket, Delete: &types.Delete{Quiet: aws.Bool(true), Objects: []types.ObjectIdentifier{
		{Key: aws.String("a"), VersionId: aws.String("null")}, {Key: aws.String("b"), VersionId: aws.String("1")},
		{Key: aws.String("c"), ETag: aws.String("other")}, {Key: aws.String("none")},
	}}})
	check(t, err)
	equal(t, "the result", fmt.Sprint(len(out.Deleted), len(out.Errors), *out.Errors[0].Code, *out.Errors[1].Code), "0 2InvalidArgumentPreconditionFailed")
	entry := "<Object><Key>b</Key></Object>"
	f.send("POST /bucket?delete", "<Delete>"+entry+"</Delete>").is("400 InvalidRequest")
	f.send("POST /bucket?delete", "<Delete>"+entry+"</Delete>", "Content-MD5: "+sumOf(checksum.MD5, "")).is("400 BadDigest")
	for _, document := range []string{"", "<Delete>" + entry, "<Delete/>", "<Other>" + entry + "</Other>", "<Delete>" + strings.Repeat(entry, 1001) + "</Delete>"} {
		f.send("POST /bucket?delete", document, "Content-MD5: "+sumOf(checksum.MD5, document)).is("400 MalformedXML")
	}
	for _, filler := range []string{strings.Repeat("<a/>", maxMarkup), "<a" + strings.Repeat(` b=""`, maxMarkup) + "/>", strings.Repeat(" ", maxDocument)} {
		document := "<Delete>" + entry + filler + "</Delete>"
		f.send("POST /bucket?delete", document, "Content-MD5: "+sumOf(checksum.MD5, document)).is("400 MaxMessageLengthExceeded")
	}
	f.lists("b", "c")
}

func TestNoSilentSuccess(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("key", "old")
	for _, line := range []string{
		"PUT /bucket/key?acl", "PUT /bucket/key?tagging", "DELETE /bucket/key?tagging", "PUT /bucket/key?partNumber=1", "GET /bucket/key?attributes",
		"PUT /bucket/key?renameObject", "POST /bucket/key?restore", "PUT /bucket?versioning", "DELETE /bucket?policy", "GET /bucket?cors",
		"POST /bucket", "PATCH /bucket/key", "DELETE /",
	} {
		f.send(line, "new").is("501 NotImplemented")
	}
	for _, header := range []string{
		"x-amz-acl: public-read", "x-amz-grant-read: id=1", "x-amz-tagging: a=b", "x-amz-storage-class: GLACIER", "x-amz-server-side-encryption: AES256",
		"x-amz-server-side-encryption-customer-key: k", "x-amz-object-lock-mode: COMPLIANCE", "x-amz-write-offset-bytes: 3",
		"x-amz-expected-bucket-owner: 1", "x-amz-checksum-crc7: AA==", `If-None-Match: "tag"`, "x-amz-content-sha256: STREAMING-AWS4-ECDSA-P256-SHA256-PAYLOAD",
		"Content-Range: bytes 3-5/6",
	} {
		f.send("PUT /bucket/key", "new", header).is("501 NotImplemented")
	}
	f.send("DELETE /bucket/key?versionId=3", "").is("400 InvalidArgument")
	f.get("key", "old")
	f.send("PUT /bucket/key", "new", "x-amz-acl: private", "x-amz-storage-class: STANDARD").is("200")
}

func TestSignatures(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("key", "data")
	f.do(f.request("GET /bucket/key", "")).is("403 AccessDenied")
	f.do(f.request("GET /none", "")).is("403 AccessDenied")
	f.do(f.request("GET /", "", "Authorization: AWS tester:c2lnbmF0dXJl")).is("400 InvalidRequest")
	f.do(f.request("GET /", "", "Authorization: AWS4-HMAC-SHA256 Credential=tester")).is("400 AuthorizationHeaderMalformed")
	for want, change := range map[string][]func(*http.Request){
		"403 SignatureDoesNotMatch": {
			func(r *http.Request) { r.Method = http.MethodDelete }, func(r *http.Request) { r.URL.Path += "2" },
			func(r *http.Request) { r.URL.RawQuery = "partNumber=1" }, func(r *http.Request) { r.Host = "localhost" },
			func(r *http.Request) { r.Header.Set("Range", "bytes=0-0") }, func(r *http.Request) { r.Header.Set("X-Amz-Content-Sha256", "UNSIGNED-PAYLOAD") },
		},
		"403 AccessDenied":   {func(r *http.Request) { r.Header.Set("X-Amz-Rdma-Token", "added") }, func(r *http.Request) { r.Header.Del("X-Amz-Date") }},
		"400 InvalidRequest": {func(r *http.Request) { r.Header.Del("X-Amz-Content-Sha256") }},
	} {
		for _, change := range change {
			r := f.sign(f.request("GET /bucket/key", "", "Range: bytes=1-2"))
			change(r)
			f.do(r).is(want)
		}
	}
	f.signer.SecretAccessKey = otherSecret
	f.send("GET /", "").is("403 SignatureDoesNotMatch")
	f.signer.AccessKeyID = "stranger"
	f.send("GET /", "").is("403 InvalidAccessKeyId")
	f.signer.AccessKeyID = otherAccessKey
	f.send("GET /", "").is("200")
	f.signedAt = time.Now().Add(-time.Hour)
	f.send("GET /", "").is("403 RequestTimeTooSkewed")
}

func TestPresignedURLs(t *testing.T) {
	t.Parallel()
	f := start(t)
	presigner, key := s3.NewPresignClient(f.sdk), aws.String("a b+c")
	use := func(method, url, body string, headers ...string) answer {
		return f.do(f.request(method+" "+strings.TrimPrefix(url, f.URL()), body, headers...))
	}
	put, err := presigner.PresignPutObject(t.Context(), &s3.PutObjectInput{Bucket: testBucket, Key: key, ChecksumCRC32: aws.String(sumOf(checksum.CRC32, "data"))})
	check(t, err)
	var signed []string
	for header := range put.SignedHeader {
		signed = append(signed, header+": "+put.SignedHeader.Get(header))
	}
	use("PUT", put.URL, "else", signed...).is("400 BadDigest")
	use("PUT", put.URL, "data", signed...).is("200")
	use("PUT", put.URL, "", "x-amz-copy-source: bucket/secret").is("403 AccessDenied")
	use("GET", put.URL, "", signed...).is("403 SignatureDoesNotMatch")

	get, err := presigner.PresignGetObject(t.Context(), &s3.GetObjectInput{Bucket: testBucket, Key: key})
	check(t, err)
	use("GET", get.URL, "").is("200").holds("data")
	use("GET", strings.Replace(get.URL, "Expires=900", "Expires=9000", 1), "").is("403 SignatureDoesNotMatch")
	use("GET", strings.Replace(get.URL, "Expires=900", "Expires=900000", 1), "").is("400 AuthorizationQueryParametersError")
	brief, err := presigner.PresignGetObject(t.Context(), &s3.GetObjectInput{Bucket: testBucket, Key: key}, s3.WithPresignExpires(time.Second))
	check(t, err)
	until(t, "the URL to expire", func() bool { return use("GET", brief.URL, "").field("Message") == "Request has expired." })
}

// partly sends the headers of a PUT and some of its body.
func (f *fixture) partly(size int64, sent string, headers ...string) net.Conn {
	f.t.Helper()
	r := f.request("PUT /bucket/key", "", append(headers, unsigned)...)
	r.ContentLength = size
	conn, err := net.Dial("tcp", f.sign(r).Host)
	check(f.t, err)
	f.t.Cleanup(func() { conn.Close() })
	conn.SetDeadline(time.Now().Add(time.Minute))
	var text strings.Builder
	fmt.Fprintf(&text, "PUT /bucket/key HTTP/1.1\r\nHost: %s\r\nContent-Length: %d\r\n", r.Host, size)
	check(f.t, r.Header.Write(&text))
	_, err = io.WriteString(conn, text.String()+"\r\n"+sent)
	check(f.t, err)
	return conn
}

func (f *fixture) answerOn(conn net.Conn) answer {
	f.t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), f.request("PUT /bucket/key", ""))
	check(f.t, err)
	body, err := io.ReadAll(response.Body)
	check(f.t, err)
	return answer{response, f.t, string(body)}
}

func TestBrokenPutKeepsTheOldObject(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("key", "old")
	conn := f.partly(10, "half")
	check(t, conn.(*net.TCPConn).CloseWrite())
	f.answerOn(conn).is("400 IncompleteBody")
	f.answerOn(f.partly(maxPut+1, "")).is("400 EntityTooLarge")
	f.answerOn(f.partly(10, "", "Expect: 100-continue", "If-None-Match: *")).is("412 PreconditionFailed")
	r := f.request("PUT /bucket/key", "of no stated length")
	r.ContentLength = -1
	f.do(f.sign(r)).is("411 MissingContentLength")

	f.partly(10, "half")
	until(t, "the PUT to be under way", func() bool { return f.leftovers() != nil })
	f.get("key", "old")
	f.lists("key")
}

func TestStalledClients(t *testing.T) {
	t.Parallel()
	f := start(t, func(c *Config) { c.Timeout = time.Second })
	f.write("large", "")
	check(t, os.Truncate(f.path("large"), 128<<20))
	// On a starved machine even the headers may come too late, and that too ends the connection.
	if response, err := f.http.Do(f.sign(f.request("GET /bucket/large", ""))); err == nil {
		defer response.Body.Close()
	}
	if _, err := io.ReadAll(f.partly(10, "half")); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the gateway waits for a body for ever")
	}
	until(t, "the gateway to give up on both", func() bool {
		idle := f.requests.TryLock()
		if idle {
			f.requests.Unlock()
		}
		return idle
	})
	f.isTidy()
}

// It is not parallel, since it lowers the limit on descriptors, a quarter of which strangers get.
func TestStrangersCannotUseUpTheDescriptors(t *testing.T) {
	const room = 32
	var files syscall.Rlimit
	check(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files))
	check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 4 * room, Max: files.Max}))
	defer func() { check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files)) }()
	f := start(t)
	check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files))

	signed := f.partly(8, "half")
	until(t, "the PUT to be under way", func() bool { return f.leftovers() != nil })
	var strangers []net.Conn
	for range 2 * room {
		conn, err := net.Dial("tcp", signed.RemoteAddr().String())
		check(t, err)
		defer conn.Close()
		conn.SetDeadline(time.Now().Add(time.Minute))
		_, err = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: unsigned\r\n\r\n")
		check(t, err)
		f.answerOn(conn).is("403 AccessDenied")
		strangers = append(strangers, conn)
	}
	for _, conn := range strangers[:room] {
		if _, err := io.ReadAll(conn); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("the oldest strangers are kept")
		}
	}
	_, err := io.WriteString(signed, "more")
	check(t, err)
	f.answerOn(signed).is("200")
	f.get("key", "halfmore")
}

// withTLS borrows the certificate of httptest, which is for 127.0.0.1.
func withTLS(t *testing.T, encrypt headrace.Encryption) *fixture {
	t.Helper()
	lender := httptest.NewTLSServer(nil)
	lender.Close()
	f := start(t, func(c *Config) { c.Certificate, c.Encrypt = &lender.TLS.Certificates[0], encrypt })
	f.http.Transport.(*http.Transport).TLSClientConfig = lender.Client().Transport.(*http.Transport).TLSClientConfig
	return f
}

// Over TLS the SDK streams, with its checksum in a trailer.
func TestTLS(t *testing.T) {
	t.Parallel()
	f := withTLS(t, headrace.EncryptAuto)
	for _, data := range []string{"", noise(1, bufferSize+70000)} {
		f.put("key", data)
		out := f.get("key", data)
		equal(t, "the checksum and encoding", *out.ChecksumCRC32+aws.ToString(out.ContentEncoding), sumOf(checksum.CRC32, data))
	}
}

func TestServeRefuses(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.put("key", "")
	refuses := func(dir, want string, adjust func(*Config)) {
		t.Helper()
		config := f.config
		adjust(&config)
		if g, err := Serve(dir, config); err == nil {
			t.Errorf("a gateway started, and should have said %q: %v", want, g.Close())
		} else if !strings.Contains(err.Error(), want) {
			t.Errorf("got %q, want %q", err, want)
		}
	}
	refuses(f.dir, "another gateway", func(*Config) {})
	check(t, f.Close())
	refuses(f.path("key"), "not a directory", func(*Config) {})
	refuses(f.dir, "never anonymous", func(c *Config) { c.Credentials = nil })
	refuses(f.dir, "no secret", func(c *Config) { c.Credentials = map[string]string{"key": ""} })
	refuses(f.dir, "certificate", func(c *Config) { c.Listen = ":0" })
	refuses(f.dir, "certificate", func(c *Config) { c.Encrypt = headrace.EncryptAlways })
	f.write(".headrace/s3/format", "2\n")
	refuses(f.dir, "another version", func(*Config) {})
}
