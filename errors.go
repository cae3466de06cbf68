package headrace

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/wire"
)

// Errors to test for with errors.Is. A call that its context ended returns the
// context's error.
var (
	// ErrKeyMismatch means that the two ends do not hold the same cluster key.
	ErrKeyMismatch = errors.New("the two ends have different cluster keys")
	// ErrClosed means that something the call needs was closed at this end. It
	// matches net.ErrClosed.
	ErrClosed error = &kindError{"closed", net.ErrClosed}
	// ErrPeerLost means that the connection to the peer has ended.
	ErrPeerLost = errors.New("lost the peer")
	// ErrTimeout means that nothing moved for Config.Timeout. It matches
	// os.ErrDeadlineExceeded.
	ErrTimeout error = &kindError{"timed out", os.ErrDeadlineExceeded}
	// ErrExportClosed means that the peer has no export with the token.
	ErrExportClosed = errors.New("the export is closed, expired or unknown")
	// ErrExportChanged means that the export was updated again and again before a
	// transfer could finish.
	ErrExportChanged = errors.New("the export keeps being updated during the transfer")
	// ErrRights means that the export does not allow the operation.
	ErrRights = errors.New("the export does not grant that right")
	// ErrRange means that a span or range lies outside its region or export.
	ErrRange = errors.New("out of range")
	// ErrStorage means that a file or a GPU could not be read or written, at either end.
	ErrStorage = errors.New("storage error")
	// ErrNoListener means that the peer takes no stream of that name.
	ErrNoListener = errors.New("the peer does not listen for that stream")

	errFull         = errors.New("the owner does not take its notifications")
	errRefused      = errors.New("the peer refused the call")
	errOtherVersion = errors.New("run the same release at both")
)

type kindError struct {
	text string
	kind error
}

func (e *kindError) Error() string { return e.text }
func (e *kindError) Unwrap() error { return e.kind }

func closedError(what string) error { return fmt.Errorf("the %s is %w", what, ErrClosed) }

// A PathError says why a transport does not work between two engines.
type PathError struct {
	Transport Transport
	// Absent means that hardware, placement or policy rules the transport out,
	// so that nothing is broken.
	Absent bool
	Err    error
}

func (e *PathError) Error() string { return fmt.Sprintf("%v is unavailable: %v", e.Transport, e.Err) }
func (e *PathError) Unwrap() error { return e.Err }

// errorsByCode is how errors cross the wire, in both directions.
var errorsByCode = map[wire.Code]error{
	wire.NoExport:   ErrExportClosed,
	wire.Stale:      transport.ErrRevoked,
	wire.NoRight:    ErrRights,
	wire.OutOfRange: ErrRange,
	wire.Storage:    ErrStorage,
	wire.NoListener: ErrNoListener,
	wire.Full:       errFull,
}

func encodeError(err error) (wire.Code, string) {
	if err == nil {
		return wire.OK, ""
	}
	if unavailable, ok := errors.AsType[*transport.Unavailable](err); ok {
		if unavailable.Absent {
			return wire.Absent, err.Error()
		}
		return wire.Unavailable, err.Error()
	}
	for code, kind := range errorsByCode {
		if errors.Is(err, kind) {
			return code, err.Error()
		}
	}
	return wire.Refused, err.Error()
}

func decodeError(code wire.Code, text string) error {
	if code == wire.OK {
		return nil
	}
	kind, known := errorsByCode[code]
	if known && text == kind.Error() {
		return kind
	} else if !known {
		kind = errRefused
	}
	err := &kindError{"at the peer: " + printable(text), kind}
	if code == wire.Unavailable || code == wire.Absent {
		return &transport.Unavailable{Reason: err, Absent: code == wire.Absent}
	}
	return err
}

// printable escapes a peer's text if a terminal might obey any of it.
func printable(text string) string {
	for _, r := range text {
		if !strconv.IsPrint(r) || r == '\uFFFD' {
			return strconv.Quote(text)
		}
	}
	return text
}

// storageError marks what a cursor met in a file or a GPU.
func storageError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrStorage, err)
}

// explain prefers the reason why ctx ended to the error that this caused.
func explain(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// callerError gives a caller whose context has ended that context's own error,
// whatever cause it carries.
func callerError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}
