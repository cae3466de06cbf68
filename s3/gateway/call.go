package gateway

import (
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/gateway/internal/sigv4"
	"github.com/headrace/headrace/s3/gateway/internal/store"
	"github.com/headrace/headrace/s3/rdma"
)

// maxDrain is how much of a refused body is read, for clients that see no answer until they have sent it all.
const maxDrain = 64 << 20

// A call is one request.
type call struct {
	*Gateway
	w          http.ResponseWriter
	r          *http.Request
	controller *http.ResponseController
	id         string

	bucketName, key string
	query           url.Values
	accessKey       string
	body            *sigv4.Body
	bucket          *store.Bucket
	operation       string
	// status is 0 until the answer has begun.
	status int
}

// ServeHTTP answers a request as the gateway's own listener does.
func (g *Gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c := &call{Gateway: g, w: w, r: r, controller: http.NewResponseController(w), id: fmt.Sprintf("%016X", rand.Uint64())}
	began := time.Now()
	c.set("x-amz-request-id", c.id)
	c.set("Server", "Headrace")
	if !g.requests.TryRLock() {
		c.fail(fault.SlowDown.Errorf("The gateway is stopping."))
		return
	}
	defer g.requests.RUnlock()

	err := c.serve()
	broken := err != nil && c.status != 0
	if err != nil && !broken {
		c.fail(err)
	}
	level := slog.LevelDebug
	if c.status >= 500 && c.status != http.StatusNotImplemented && r.Context().Err() == nil || errors.Is(err, fault.InternalError) {
		level = slog.LevelWarn
	}
	if g.config.Logger.Enabled(r.Context(), level) {
		g.config.Logger.Log(r.Context(), level, "S3 request", "id", c.id, "client", r.RemoteAddr, "method", r.Method, "operation", c.operation,
			"path", r.URL.Path, "status", c.status, "rdma", w.Header().Get(rdma.HeaderReply), "took", time.Since(began), "error", err)
	}
	if broken {
		panic(http.ErrAbortHandler) // the only way left to tell the client
	}
}

func (c *call) serve() (err error) {
	if c.r.ContentLength != 0 {
		c.extendRead() // net/http reads on where a handler has not
	} else if c.expectsContinue() {
		c.w.WriteHeader(http.StatusContinue) // net/http would not, and older botocore then misreads its next answer
	}
	if c.query, err = url.ParseQuery(c.r.URL.RawQuery); err != nil {
		return fault.InvalidURI.Errorf("The query cannot be parsed: %v.", err)
	}
	hosted := c.hostedBucket()
	if path := strings.TrimPrefix(c.r.URL.Path, "/"); hosted != "" {
		c.bucketName, c.key = hosted, path
	} else {
		c.bucketName, c.key, _ = strings.Cut(path, "/")
	}
	signature, err := c.verifier.Verify(c.r, c.query, hosted, time.Now())
	if err != nil {
		return err
	}
	c.accessKey = signature.AccessKey
	welcome(c.r)
	if hosted == "" && rdma.IsControl(c.r) {
		c.operation = "RDMA"
		return c.control()
	}
	op, err := c.route()
	if err != nil {
		return err
	}
	c.operation = op.name
	if c.body, err = signature.Body(c.r, (*patientBody)(c)); err != nil {
		return err
	}
	if op.target != service && op.name != "CreateBucket" {
		if c.bucket, err = c.store.Bucket(c.bucketName); err != nil {
			return err
		}
		defer c.bucket.Close()
	}
	return op.run(c)
}

func (c *call) hostedBucket() string {
	host, _, err := net.SplitHostPort(c.r.Host)
	if err != nil {
		host = c.r.Host
	}
	if name, ok := strings.CutSuffix(strings.ToLower(host), "."+c.config.Domain); ok {
		return name
	}
	return ""
}

func (c *call) expectsContinue() bool {
	return strings.EqualFold(c.r.Header.Get("Expect"), "100-continue")
}

// A deadline cannot be set only on a closed connection, which the next call reports.
func (c *call) extendRead()  { _ = c.controller.SetReadDeadline(time.Now().Add(c.config.Timeout)) }
func (c *call) extendWrite() { _ = c.controller.SetWriteDeadline(time.Now().Add(c.config.Timeout)) }

// A patientBody waits for each read as long as the timeout.
type patientBody call

func (b *patientBody) Read(p []byte) (int, error) {
	if b.r.Body == http.NoBody {
		return 0, io.EOF // net/http is already watching the connection, and a deadline would cancel the request
	}
	(*call)(b).extendRead()
	n, err := b.r.Body.Read(p)
	switch {
	case errors.Is(err, io.EOF):
		b.r.Body = http.NoBody
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = fault.RequestTimeout.Errorf("No byte of the body came for %v.", b.config.Timeout)
	case err != nil:
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

// set keeps a header's case, on which some clients depend.
func (c *call) set(name, value string) { c.w.Header()[name] = []string{value} }

func (c *call) begin(status int) {
	c.status = status
	c.extendWrite()
	c.w.WriteHeader(status)
}

// reply sends the whole answer before Close can break the connection.
func (c *call) reply(status int, body []byte) error {
	if h := c.w.Header(); h["Content-Length"] == nil && status != http.StatusNoContent && status != http.StatusNotModified {
		c.set("Content-Length", strconv.Itoa(len(body)))
	}
	c.begin(status)
	if len(body) > 0 {
		if _, err := c.w.Write(body); err != nil {
			return err
		}
	}
	_ = c.controller.Flush() // a client that has gone needs no answer
	return nil
}

func (c *call) replyXML(status int, name xml.Name, value any) error {
	var body strings.Builder
	body.WriteString(xml.Header)
	if err := xml.NewEncoder(&body).EncodeElement(value, xml.StartElement{Name: name}); err != nil {
		return err
	}
	c.set("Content-Type", "application/xml")
	return c.reply(status, []byte(body.String()))
}

// result answers with a document of S3's.
func (c *call) result(name string, value any) error {
	return c.replyXML(http.StatusOK, xml.Name{Space: "http://s3.amazonaws.com/doc/2006-03-01/", Local: name}, value)
}

func (c *call) fail(err error) {
	answer := asFault(err)
	if errors.Is(err, rdma.ErrDeclined) {
		rdma.Decline(c.w.Header())
	}
	if c.accessKey != "" && !c.expectsContinue() && c.r.ContentLength <= maxDrain && !errors.Is(err, fault.RequestTimeout) {
		_, _ = io.CopyN(io.Discard, (*patientBody)(c), maxDrain)
	}
	_ = c.replyXML(answer.Code.Status, xml.Name{Local: "Error"}, struct {
		Code, Message   string
		BucketName, Key string `xml:",omitempty"`
		Resource        string
		RequestID       string `xml:"RequestId"`
	}{answer.Code.Name, answer.Message, c.bucketName, c.key, c.r.URL.Path, c.id})
}

// asFault keeps the gateway's paths out of what a client is told.
func asFault(err error) *fault.Error {
	if answer, ok := errors.AsType[*fault.Error](err); ok {
		return answer
	} else if status, code := rdma.Status(err); status != 0 {
		return fault.Code{Name: code, Status: status}.Errorf("%v", err)
	}
	errno, ok := errors.AsType[syscall.Errno](err)
	switch {
	case !ok:
		return fault.InternalError.Errorf("The gateway failed, and its log says why.")
	case errors.Is(errno, fs.ErrPermission) || errno == syscall.EROFS:
		return fault.AccessDenied.Errorf("The file system refuses the gateway: %v.", errno)
	case errno == syscall.ENOSPC || errno == syscall.EDQUOT:
		return fault.InsufficientStorage.Errorf("The bucket's file system is full: %v.", errno)
	case errno == syscall.EFBIG:
		return fault.EntityTooLarge.Errorf("The bucket's file system cannot hold so large a file.")
	case errno == syscall.EMFILE || errno == syscall.ENFILE:
		return fault.SlowDown.Errorf("The gateway has too many files open.")
	}
	return fault.InternalError.Errorf("The file system failed: %v.", errno)
}

// number reads a parameter that is a count.
func (c *call) number(name string, initial int) (int, error) {
	if !c.query.Has(name) {
		return initial, nil
	}
	n, err := strconv.ParseUint(c.query.Get(name), 10, 31)
	if err != nil {
		return 0, fault.InvalidArgument.Errorf("%s must be a whole number from 0 to 2147483647.", name)
	}
	return int(n), nil
}
