package manifest

import (
	"errors"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/headrace/headrace/dispatch/internal/codec"
)

const maxMessage = 8192

// failureKinds are the errors that keep their identity across the wire.
var failureKinds = []error{ErrChanged, ErrUnexpected, fs.ErrNotExist, fs.ErrPermission, ErrLive}

// A Failure is a source's reason for not giving what it was asked for.
type Failure struct {
	message string
	kind    error
}

func (f *Failure) Error() string { return f.message }
func (f *Failure) Unwrap() error { return f.kind }

// EncodeFailure writes a reason's kind and message.
func EncodeFailure(e codec.Encoder, reason error) {
	e.Uint(int64(1 + slices.IndexFunc(failureKinds, func(kind error) bool { return errors.Is(reason, kind) })))
	message := reason.Error()
	if len(message) > maxMessage { // the cause is at the end, after a long path
		message = "..." + message[len(message)-maxMessage+len("..."):]
	}
	e.Text(message)
}

// DecodeFailure returns a *Failure, or why it could not read one.
func DecodeFailure(d *codec.Decoder) error {
	kind := d.Uint("the kind of a failure", int64(len(failureKinds)))
	failure := &Failure{message: d.Text("the length of a message", maxMessage)}
	if d.Err() != nil {
		return d.Err()
	}
	if !utf8.ValidString(failure.message) || strings.ContainsFunc(failure.message, func(c rune) bool { return !strconv.IsPrint(c) }) {
		failure.message = strconv.Quote(failure.message)
	}
	if kind > 0 {
		failure.kind = failureKinds[kind-1]
	}
	return failure
}

// Reply sends an answer: 0 and what body writes, or 1 and the reason if that is not nil.
func Reply(e codec.Encoder, reason error, body func()) error {
	if e.Bool(reason != nil); reason != nil {
		EncodeFailure(e, reason)
	} else {
		body()
	}
	return e.Flush()
}

// ReadReply reads up to the body of what Reply sent.
func ReadReply(d *codec.Decoder) error {
	if d.Bool() {
		return DecodeFailure(d)
	}
	return d.Err()
}
