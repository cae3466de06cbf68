package gateway

import (
	"strings"
	"testing"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/s3/rdma"
)

// declines checks that a token gets a GET its body, and a PUT nothing.
func (f *fixture) declines(token string) {
	f.t.Helper()
	const declined = rdma.HeaderReply + ": 501"
	f.put("key", "old")
	f.send("GET /bucket/key", "", token).is("200").holds("old").has(declined)
	f.send("GET /bucket/key", "", token, "Range: bytes=1-").is("206").holds("ld").has(declined)
	f.send("HEAD /bucket/key", "", token).is("200").has("Content-Length: 3", rdma.HeaderReply+": ")
	for _, body := range []string{"", "new"} {
		f.send("PUT /bucket/key", body, token).is("501 RDMANotSupported").has(declined, "ETag: ")
	}
	m := f.begin()
	m.part(1, "", token).is("501 RDMANotSupported").has(declined, "ETag: ")
	equal(f.t, "the part being listed", strings.Contains(f.send("GET /bucket/key?uploadId="+m.id, "").is("200").body, "<Part>"), false)
	f.get("key", "old")
}

func TestForeignTokensAreDeclined(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.declines(rdma.HeaderToken + ": " + strings.Repeat("0", 88))
	f.declines("x-rdma-info: anything")
	f.send("PUT /bucket/key", "", rdma.HeaderToken+": nonsense").is("400 InvalidRDMAToken")
	f.send("GET /bucket/key", "", rdma.HeaderToken+": nonsense").is("400 InvalidRDMAToken")
	f.send("PUT /bucket/key", "", "x-amz-rdma-descriptor: of another dialect").is("501 RDMANotSupported")
	f.do(f.request("POST "+rdma.ControlPrefix+"connect", "")).is("403 AccessDenied")
	f.get("key", "old")
}

func TestEncryptAlwaysDeclinesTokens(t *testing.T) {
	t.Parallel()
	f := withTLS(t, headrace.EncryptAlways)
	f.declines(rdma.HeaderToken + ": " + rdma.Token{Kind: rdma.RC, Size: 3}.String())
	if message := f.send("POST "+rdma.ControlPrefix+"connect", "").is("501 RDMANotSupported").field("Message"); !strings.Contains(message, "always encrypts") {
		t.Errorf("the reason is %q", message)
	}
}
