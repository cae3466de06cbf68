// Package fault holds S3's error codes.
package fault

import (
	"fmt"
	"net/http"
)

// A Code is a kind of error, with its HTTP status. errors.Is matches an Error to its Code.
type Code struct {
	Name   string
	Status int
}

// The codes that the gateway answers with.
var (
	AccessDenied                      = Code{"AccessDenied", http.StatusForbidden}
	AuthorizationHeaderMalformed      = Code{"AuthorizationHeaderMalformed", http.StatusBadRequest}
	AuthorizationQueryParametersError = Code{"AuthorizationQueryParametersError", http.StatusBadRequest}
	BadDigest                         = Code{"BadDigest", http.StatusBadRequest}
	BucketAlreadyExists               = Code{"BucketAlreadyExists", http.StatusConflict}
	BucketAlreadyOwnedByYou           = Code{"BucketAlreadyOwnedByYou", http.StatusConflict}
	BucketNotEmpty                    = Code{"BucketNotEmpty", http.StatusConflict}
	ContentSHA256Mismatch             = Code{"XAmzContentSHA256Mismatch", http.StatusBadRequest}
	EntityTooLarge                    = Code{"EntityTooLarge", http.StatusBadRequest}
	EntityTooSmall                    = Code{"EntityTooSmall", http.StatusBadRequest}
	IncompleteBody                    = Code{"IncompleteBody", http.StatusBadRequest}
	InsufficientStorage               = Code{"InsufficientStorage", http.StatusInsufficientStorage}
	InternalError                     = Code{"InternalError", http.StatusInternalServerError}
	InvalidAccessKeyID                = Code{"InvalidAccessKeyId", http.StatusForbidden}
	InvalidArgument                   = Code{"InvalidArgument", http.StatusBadRequest}
	InvalidBucketName                 = Code{"InvalidBucketName", http.StatusBadRequest}
	InvalidDigest                     = Code{"InvalidDigest", http.StatusBadRequest}
	InvalidPart                       = Code{"InvalidPart", http.StatusBadRequest}
	InvalidPartNumber                 = Code{"InvalidPartNumber", http.StatusRequestedRangeNotSatisfiable}
	InvalidPartOrder                  = Code{"InvalidPartOrder", http.StatusBadRequest}
	InvalidRange                      = Code{"InvalidRange", http.StatusRequestedRangeNotSatisfiable}
	InvalidRequest                    = Code{"InvalidRequest", http.StatusBadRequest}
	InvalidURI                        = Code{"InvalidURI", http.StatusBadRequest}
	KeyTooLong                        = Code{"KeyTooLongError", http.StatusBadRequest}
	MalformedTrailer                  = Code{"MalformedTrailerError", http.StatusBadRequest}
	MalformedXML                      = Code{"MalformedXML", http.StatusBadRequest}
	MaxMessageLengthExceeded          = Code{"MaxMessageLengthExceeded", http.StatusBadRequest}
	MetadataTooLarge                  = Code{"MetadataTooLarge", http.StatusBadRequest}
	MissingContentLength              = Code{"MissingContentLength", http.StatusLengthRequired}
	NoSuchBucket                      = Code{"NoSuchBucket", http.StatusNotFound}
	NoSuchKey                         = Code{"NoSuchKey", http.StatusNotFound}
	NoSuchUpload                      = Code{"NoSuchUpload", http.StatusNotFound}
	NotImplemented                    = Code{"NotImplemented", http.StatusNotImplemented}
	PreconditionFailed                = Code{"PreconditionFailed", http.StatusPreconditionFailed}
	RequestHeaderSectionTooLarge      = Code{"RequestHeaderSectionTooLarge", http.StatusBadRequest}
	RequestTimeTooSkewed              = Code{"RequestTimeTooSkewed", http.StatusForbidden}
	RequestTimeout                    = Code{"RequestTimeout", http.StatusBadRequest}
	SignatureDoesNotMatch             = Code{"SignatureDoesNotMatch", http.StatusForbidden}
	SlowDown                          = Code{"SlowDown", http.StatusServiceUnavailable}
)

func (c Code) Error() string { return c.Name }

// Errorf returns an Error of this code.
func (c Code) Errorf(format string, args ...any) *Error {
	return &Error{c, fmt.Sprintf(format, args...)}
}

// An Error is an answer to a client.
type Error struct {
	Code    Code
	Message string
}

func (e *Error) Error() string { return e.Code.Name + ": " + e.Message }
func (e *Error) Unwrap() error { return e.Code }
