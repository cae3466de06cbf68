package group

import (
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/headrace/headrace"
)

// Errors to test for with errors.Is.
var (
	// ErrLeft means that a rank has closed the group, or has begun to update it.
	ErrLeft = errors.New("a rank has left")
	// ErrMismatch means that the ranks disagree about a call, or that one declined it.
	// No byte has moved.
	ErrMismatch = errors.New("the ranks disagree")
	// ErrInvalid means a wrong argument or setting at this rank.
	ErrInvalid = errors.New("invalid argument")

	errClosed       = fmt.Errorf("the group is %w", headrace.ErrClosed)
	errUpdated      = fmt.Errorf("the epoch is %w: this rank has begun an update", headrace.ErrClosed)
	errNotConnected = invalidf("the group is not connected; connect or update it first")
)

// A kindError matches its kind without repeating the kind's text.
type kindError struct {
	error
	kind error
}

func (e kindError) Unwrap() []error { return []error{e.error, e.kind} }

func invalidf(format string, args ...any) error {
	return kindError{fmt.Errorf(format, args...), ErrInvalid}
}

// A RankError names the rank that is to blame. With errors.Is it matches
// headrace.ErrPeerLost if that rank died or cannot be reached, headrace.ErrTimeout if
// it is late, ErrLeft or ErrMismatch, or none of them if a call of its own failed.
type RankError struct {
	Rank int
	kind faultKind
	err  error // reads on from "rank 3"
}

func (e *RankError) Error() string { return fmt.Sprintf("rank %d %v", e.Rank, e.err) }

// Unwrap returns the cause, as far as this rank knows it.
func (e *RankError) Unwrap() error { return e.err }

// Is reports whether target is the error's kind.
func (e *RankError) Is(target error) bool { return errors.Is(faultKinds[e.kind], target) }

type faultKind string

const (
	lost       faultKind = "lost"
	late       faultKind = "late"
	left       faultKind = "left"
	mismatched faultKind = "mismatched"
	failed     faultKind = "failed"
)

var faultKinds = map[faultKind]error{
	lost: headrace.ErrPeerLost, late: headrace.ErrTimeout, left: ErrLeft, mismatched: ErrMismatch,
}

func blame(rank int, kind faultKind, format string, args ...any) *RankError {
	return &RankError{rank, kind, fmt.Errorf(format, args...)}
}

// A fault is a RankError on the wire.
type fault struct {
	Rank int       `json:"rank"`
	Kind faultKind `json:"kind"`
	Text string    `json:"text"`
}

func (e *RankError) encode() fault { return fault{e.Rank, e.kind, printable(e.err.Error())} }

func (f fault) decode() *RankError { return blame(f.Rank, f.Kind, "%s", printable(f.Text)) }

// maxText bounds a name or a reason that travels between ranks.
const maxText = 1024

// printable cuts text short, and takes out whatever a terminal might obey.
func printable(text string) string {
	if len(text) > maxText {
		text = text[:maxText-len("...")] + "..."
	}
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) || r == unicode.ReplacementChar {
			return '?'
		}
		return r
	}, text)
}
