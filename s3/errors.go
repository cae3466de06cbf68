package s3

import (
	"context"
	"crypto/tls"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"time"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/s3/rdma"
)

// Errors to test for with errors.Is, besides fs.ErrNotExist, fs.ErrPermission and
// the engine's.
var (
	// ErrChanged means that an object is no longer the one that was listed or asked for.
	ErrChanged = errors.New("the object has changed")
	// ErrChecksum means that the bytes of an object do not have its checksum.
	ErrChecksum = errors.New("the bytes do not have the object's checksum")
	// ErrNoRanges means that the server answers a range with the whole object.
	ErrNoRanges = errors.New("the server does not serve ranges")
)

// An Error is a server's refusal.
type Error struct {
	Status int
	// Code is S3's, such as NoSuchKey. The answer to a HEAD has none.
	Code, Message string

	region string    // the bucket's, if the server names it
	date   time.Time // by the server's clock
}

func (e *Error) isExpiry() bool { return e.Code == "ExpiredToken" || e.Code == "TokenRefreshRequired" }

func (e *Error) Error() string {
	text := fmt.Sprintf("the server answers %d %s", e.Status, http.StatusText(e.Status))
	if e.Code != "" {
		text += fmt.Sprintf(", %.60q", e.Code)
	}
	if e.Message != "" {
		text += fmt.Sprintf(": %.400q", e.Message)
	}
	return text
}

func (e *Error) Unwrap() error {
	switch e.Status {
	case http.StatusNotFound:
		return fs.ErrNotExist
	case http.StatusUnauthorized, http.StatusForbidden:
		return fs.ErrPermission
	case http.StatusPreconditionFailed:
		return ErrChanged
	}
	return rdma.ErrorOf(e.Code)
}

const maxErrorBody = 16 << 10

// refusal closes the response.
func refusal(r *http.Response) *Error {
	defer r.Body.Close()
	body, _ := io.ReadAll(io.LimitReader(r.Body, maxErrorBody))
	var said struct{ Code, Message, Region string }
	_ = xml.Unmarshal(body, &said) // the status says enough
	e := &Error{Status: r.StatusCode, Code: said.Code, Message: said.Message, region: r.Header.Get("X-Amz-Bucket-Region")}
	e.date, _ = http.ParseTime(r.Header.Get("Date")) // the zero time if there is none
	if e.region == "" {
		e.region = said.Region
	}
	return e
}

// plain strips the SDK's layers from an error, which repeat what the caller says.
func plain(err error) error {
	if isPathError(err) {
		return err
	} else if refused, ok := errors.AsType[*Error](err); ok {
		return refused
	} else if broken, ok := errors.AsType[*linkError](err); ok {
		return broken
	} else if unsent, ok := errors.AsType[*smithyhttp.RequestSendError](err); ok {
		return unsent.Err
	} else if late, ok := errors.AsType[smithy.APIError](err); ok { // in the body of a 200
		return &Error{Status: http.StatusOK, Code: late.ErrorCode(), Message: late.ErrorMessage()}
	}
	return err
}

// A linkError is a failure of the connection to a host.
type linkError struct {
	host string
	err  error
}

func (e *linkError) Error() string { return e.host + ": " + e.err.Error() }
func (e *linkError) Unwrap() error { return e.err }

// isTransient reports whether the same request may succeed later.
func isTransient(err error) bool {
	if refused, ok := errors.AsType[*Error](err); ok {
		switch refused.Status {
		case http.StatusTooManyRequests, http.StatusRequestTimeout, http.StatusInternalServerError,
			http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
			return true
		}
		return refused.Code == "RequestTimeout" || refused.Code == "InternalError" || refused.Code == "SlowDown"
	}
	_, broken := errors.AsType[*linkError](err)
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	return broken && !untrusted && !notTLS
}

// isAbsent reports whether nothing is there to connect to.
func isAbsent(err error) bool {
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && (failed.Op == "dial" || failed.Op == "proxyconnect")
}

// describe gives an error its operation, and prefers the caller's own cancellation.
func describe(ctx context.Context, verb string, l Location, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil && !errors.Is(err, headrace.ErrClosed) {
		err = ctx.Err()
	}
	return fmt.Errorf("%s %q: %w", verb, l, err)
}
