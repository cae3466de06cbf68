package rdma

import (
	"encoding/xml"
	"errors"
	"io"
	"net/http"
	"strconv"
)

// The headers of a transfer.
const (
	HeaderToken = "X-Amz-Rdma-Token" // on the request; it must be signed
	HeaderReply = "X-Amz-Rdma-Reply"
	HeaderBytes = "X-Amz-Rdma-Bytes-Transferred"
)

// headerDell carries the token of Dell's dialect, which no signature need cover.
const headerDell = "X-Rdma-Info"

// Errors to test for with errors.Is.
var (
	// ErrDeclined means that nothing has moved, and that the client should use
	// HTTP: a GET gets Decline and its body, and a PUT gets this error.
	ErrDeclined = errors.New("RDMA is declined")
	// ErrInvalidToken means that a token is malformed, names no session of the
	// access key, or has too small a window.
	ErrInvalidToken = errors.New("the RDMA token is invalid")
	// ErrTransferFailed means that the network or the client's adapter failed the transfer.
	ErrTransferFailed = errors.New("the RDMA transfer failed")
)

var refusals = []struct {
	err    error
	status int
	code   string
}{
	// The draft standard declines a PUT with 200, which some clients take for success.
	{ErrDeclined, http.StatusNotImplemented, "RDMANotSupported"},
	{ErrInvalidToken, http.StatusBadRequest, "InvalidRDMAToken"},
	{ErrTransferFailed, http.StatusInternalServerError, "RDMATransferFailed"},
}

// Status returns the HTTP status and S3 error code for an error of this package,
// and for any other 0 and "". ErrDeclined also needs Decline.
func Status(err error) (status int, code string) {
	for _, r := range refusals {
		if errors.Is(err, r.err) {
			return r.status, r.code
		}
	}
	return 0, ""
}

// ErrorOf is for a client. It returns the error of this package that has an S3
// error code, or nil.
func ErrorOf(code string) error {
	for _, r := range refusals {
		if r.code == code {
			return r.err
		}
	}
	return nil
}

type errorBody struct {
	XMLName       xml.Name `xml:"Error"`
	Code, Message string
}

// WriteError answers a request with an S3 error. One that is not of this package
// becomes InternalError, and its text is not sent.
func WriteError(w http.ResponseWriter, err error) {
	status, code := Status(err)
	body := errorBody{Code: code, Message: err.Error()}
	if status == 0 {
		status, body = http.StatusInternalServerError, errorBody{Code: "InternalError", Message: "The server could not complete the request."}
	}
	if errors.Is(err, ErrDeclined) {
		Decline(w.Header())
	}
	w.Header().Del("ETag")
	w.Header().Del("Content-Length")
	w.Header().Set("Content-Type", "application/xml")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, xml.Header) // a client that has gone needs no answer
	_ = xml.NewEncoder(w).Encode(body)
}

// HasToken reports whether a request asks for RDMA. A server that has no Server
// must still decline such a PUT, whose empty body is not the object.
func HasToken(r *http.Request) bool {
	return (r.Method == http.MethodGet || r.Method == http.MethodPut) && (r.Header[HeaderToken] != nil || r.Header[headerDell] != nil)
}

// Decline sets the header that tells a client that its token was not used.
func Decline(h http.Header) { h.Set(HeaderReply, "501") }

// ReplyGet sets the headers of a GET whose n bytes went by RDMA. status is the
// response's own, 200 or 206. The response must have no body.
func ReplyGet(h http.Header, status int, n int64) {
	h.Set(HeaderReply, strconv.Itoa(status))
	h.Set(HeaderBytes, strconv.FormatInt(n, 10))
	h.Set("Content-Length", "0")
}

// ReplyPut sets the header of a PUT whose bytes came by RDMA and are stored.
func ReplyPut(h http.Header) { h.Set(HeaderReply, "200") }

// Served is for a client. It reports whether a response says that its bytes went
// by RDMA, and how many, or -1 if it does not say.
func Served(h http.Header) (n int64, ok bool) {
	reply := h.Get(HeaderReply)
	n, err := strconv.ParseInt(h.Get(HeaderBytes), 10, 64)
	if err != nil {
		n = -1
	}
	return n, reply == "200" || reply == "204" || reply == "206"
}
