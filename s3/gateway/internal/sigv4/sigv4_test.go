package sigv4

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
)

// The credentials, requests and signatures are the worked examples of AWS's API reference.
const exampleKey = "AKIAIOSFODNN7EXAMPLE"

var (
	verifier    = NewVerifier(map[string]string{exampleKey: "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"})
	exampleTime = time.Date(2013, 5, 24, 0, 0, 0, 0, time.UTC)
	payload     = strings.Repeat("a", 66560)
)

func chunks(first, second, last string) string {
	return "10000;chunk-signature=" + first + "\r\n" + payload[:65536] + "\r\n400;chunk-signature=" + second + "\r\n" + payload[65536:] +
		"\r\n0;chunk-signature=" + last + "\r\n"
}

type example struct {
	kind, headers, signature, body string
}

var examples = []example{{
	signedChunks, "content-encoding;content-length;host;x-amz-content-sha256;x-amz-date;x-amz-decoded-content-length;x-amz-storage-class",
	"4f232c4386841ef735655705268965c44a0e4690baa4adea153f7db9fa80a0a9",
	chunks("ad80c730a21e5b8d04586a2213dd63b9a0e99e0e2307b0ade35a65485a288648", "0055627c9e194cb4542bae2aa5492e3c1575bbb81b612b7d234b86a503ef5497",
		"b6c6ea8a5354eaf15b3cb7646744f4275b71ea724fed81ceb9323e279d449df9") + "\r\n",
}, {
	signedChunksTrailer, "content-encoding;host;x-amz-content-sha256;x-amz-date;x-amz-decoded-content-length;x-amz-storage-class;x-amz-trailer",
	"106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e",
	chunks("b474d8862b1487a5145d686f57f013e54db672cee1c953b3010fb58501ef5aa2", "1c1344b170168f8e65b41376b44b20fe354e373826ccbbe2c1d40a8cae51e5c7",
		"2ca2aba2005185cf7159c6277faf83795951dd77a3a99e6e65d5c9f85863f992") +
		"x-amz-checksum-crc32c:sOO8/Q==\r\nx-amz-trailer-signature:d81f82fc3505edab99d459891051a732e8730629a2e4a59689829ca17fe2e435\r\n\r\n",
}}

func (e example) read(body string) (string, error) {
	r := httptest.NewRequest(http.MethodPut, "http://s3.amazonaws.com/examplebucket/chunkObject.txt", strings.NewReader(e.body))
	r.Header = http.Header{
		"Content-Encoding": {"aws-chunked"}, "X-Amz-Content-Sha256": {e.kind}, "X-Amz-Date": {"20130524T000000Z"},
		"X-Amz-Decoded-Content-Length": {"66560"}, "X-Amz-Storage-Class": {"REDUCED_REDUNDANCY"},
		"Authorization": {algorithm + " Credential=" + exampleKey + "/20130524/us-east-1/s3/aws4_request,SignedHeaders=" + e.headers + ",Signature=" + e.signature},
	}
	if e.kind == signedChunksTrailer {
		r.Header.Set("X-Amz-Trailer", "x-amz-checksum-crc32c")
	}
	s, err := verifier.Verify(r, nil, "", exampleTime)
	if err != nil {
		return "", err
	}
	b, err := s.Body(r, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	got, err := io.ReadAll(b)
	return string(got) + b.Trailer.Get("x-amz-checksum-crc32c"), err
}

func TestSignedChunks(t *testing.T) {
	for _, e := range examples {
		want, changes := payload, [][2]string{{"aaaa\r\n400", "aaab\r\n400"}, {"aaaa\r\n0;", "aaab\r\n0;"}, {"\n0;chunk-signature=", "\n0;chunk-signature=0"}}
		if e.kind == signedChunksTrailer {
			want, changes = payload+"sOO8/Q==", append(changes, [2]string{"sOO8", "sOO9"}, [2]string{"x-amz-trailer-signature", "x-other"})
		}
		if got, err := e.read(e.body); got != want || err != nil {
			t.Errorf("%s: %d bytes, %v", e.kind, len(got), err)
		}
		for _, change := range changes {
			if _, err := e.read(strings.Replace(e.body, change[0], change[1], 1)); !errors.Is(err, fault.SignatureDoesNotMatch) {
				t.Errorf("%s with %q: %v", e.kind, change[1], err)
			}
		}
		for _, end := range []int{0, 10, 100, 65624, 65626, 66736, 66738, 66800} {
			if _, err := e.read(e.body[:end]); !errors.Is(err, fault.IncompleteBody) {
				t.Errorf("%s cut at %d: %v", e.kind, end, err)
			}
		}
	}
}

func TestLegacyURL(t *testing.T) {
	const url = "http://johnsmith.s3.amazonaws.com/photos/puppy.jpg?AWSAccessKeyId=" + exampleKey + "&Signature=NpgCjnDzrM%2BWFzoENXmpNDUsSn8%3D&Expires=1175139620"
	end := time.Unix(1175139620, 0)
	for _, c := range []struct {
		method, more string
		now          time.Time
		want         error
	}{
		{"GET", "", end, nil},
		{"GET", "", end.Add(time.Second), fault.AccessDenied},
		{"GET", "", end.Add(-2 * maxExpiry), fault.AccessDenied},
		{"PUT", "", end, fault.SignatureDoesNotMatch},
		{"GET", "&prefix=a", end, fault.SignatureDoesNotMatch},
		{"GET", "&x-amz-rdma-token=a", end, fault.SignatureDoesNotMatch},
	} {
		r := httptest.NewRequest(c.method, url+c.more, nil)
		if _, err := verifier.Verify(r, r.URL.Query(), "johnsmith", c.now); !errors.Is(err, c.want) {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func FuzzVerify(f *testing.F) {
	credential := exampleKey + "/20130524/r/s3/aws4_request"
	f.Add(algorithm+" Credential="+credential+", SignedHeaders=host;x-amz-date, Signature=00", "20130524T000000Z", "")
	f.Add("", "", "X-Amz-Algorithm="+algorithm+"&X-Amz-Credential="+credential+"&X-Amz-Date=20130524T000000Z&X-Amz-Expires=1&X-Amz-SignedHeaders=host&X-Amz-Signature=0")
	f.Add("", "", "AWSAccessKeyId="+exampleKey+"&Expires=1369353600&Signature=")
	f.Fuzz(func(t *testing.T, authorization, date, query string) {
		r := httptest.NewRequest(http.MethodGet, "/bucket", nil)
		if r.URL.RawQuery = query; authorization != "" {
			r.Header = http.Header{"Authorization": {authorization}, "X-Amz-Date": {date}, "X-Amz-Content-Sha256": {emptyHash}}
		}
		_, err := verifier.Verify(r, r.URL.Query(), "", exampleTime)
		if answer, ok := errors.AsType[*fault.Error](err); !ok || answer.Code.Status/100 != 4 {
			t.Errorf("a request that nobody signed gives %v", err)
		}
	})
}

func FuzzChunks(f *testing.F) {
	f.Add("3\r\nabc\r\n1\r\nd\r\n0\r\nx-amz-checksum-crc32:AAAAAA==\r\n\r\n", uint8(4))
	f.Add("0\r\n", uint8(0))
	f.Fuzz(func(t *testing.T, body string, size uint8) {
		r := &http.Request{Header: http.Header{"X-Amz-Decoded-Content-Length": {strconv.Itoa(int(size))}}}
		b, err := (&Signature{payload: plainChunksTrailer}).Body(r, strings.NewReader(body))
		if err != nil {
			t.Fatal(err)
		}
		if got, err := io.ReadAll(b); len(got) > int(size) || err == nil && len(got) != int(size) {
			t.Errorf("%d bytes and %v, of %d", len(got), err, size)
		}
	})
}
