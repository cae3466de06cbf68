// Package dispatch serves trees of files and pulls them, verified, over a
// headrace engine. It also loads tensors from such trees into memory, and
// publishes live ones. docs/pull.md and docs/tensors.md describe its behaviour,
// limits and formats.
package dispatch

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/headrace/headrace/dispatch/internal/chmod"
	"github.com/headrace/headrace/dispatch/internal/glob"
)

// A Filter selects files by their paths below the top of the tree. A file is
// taken if it matches one of Include, or that is empty, and none of Exclude.
//
// Patterns are those of the Hub's client: *, ?, [set] and [!set], where * also
// matches slashes. The name of a directory stands for all that is in it.
type Filter struct{ Include, Exclude []string }

// Validate reports the first pattern that is malformed.
func (f Filter) Validate() error {
	_, err := f.compile()
	return err
}

func (f Filter) compile() (glob.Filter, error) { return glob.New(f.Include, f.Exclude) }

// ServeOptions configures Serve. The zero value is ready for use.
type ServeOptions struct {
	Filter Filter
	// FollowLinks serves what links point to even outside the tree.
	FollowLinks bool
	// CacheDir keeps hashes and downloads across restarts. The default is headrace
	// in the user's cache directory.
	CacheDir string
	// Timeout is how long a download may go without progress; 0 means
	// headrace.DefaultTimeout.
	Timeout time.Duration
	// Logger is silent if nil.
	Logger *slog.Logger
}

func (o ServeOptions) cacheDir() (string, error) {
	if o.CacheDir != "" {
		return o.CacheDir, nil
	}
	user, err := os.UserCacheDir()
	return filepath.Join(user, "headrace"), err
}

// PullOptions configures Pull. The zero value is ready for use.
type PullOptions struct {
	Filter Filter
	// Expect is the only version id or Hub commit to take, or its first 12 or more digits.
	Expect string
	// HubCache makes dest a cache of the Hub's client, and adds the model to it. The
	// source must be the Hub, or a server of it.
	HubCache bool
	Stale    Stale
	// Chmod changes the modes that arrive, by the rules of rsync's --chmod:
	// "a+rX" lets every user read, and "D755,F644" sets them outright.
	Chmod string
	// Wait is how long to go on trying a source that is not up yet. One that is
	// lost during the pull is tried for that long too, or for Timeout if longer.
	Wait time.Duration
	// Timeout is how long a server may show no progress while it lists and
	// hashes, and another pull into the destination no sign of life; 0 means
	// headrace.DefaultTimeout. Connecting and moving data are bounded by the
	// engine's own timeout.
	Timeout time.Duration
	// FollowLinks lets links in a local source lead out of its tree.
	FollowLinks bool
	// Direct keeps the pull out of the ring of its server's pullers. Without it the
	// pull fetches from them, and relays to them if its engine listens.
	Direct bool
	// Rate, unless it is 0, is the most bytes a second to fetch, and again to relay.
	Rate int64
	// Reuse is an older tree on this machine, which may be missing. Chunks that it has
	// at the same path and offset are copied and not fetched.
	Reuse string
	// Link is the path of a symbolic link, which is switched to dest once that is whole.
	Link string
	// Progress, if not nil, is kept up to date for the caller to poll.
	Progress *Progress
	// Logger is silent if nil.
	Logger *slog.Logger
}

// Stale says what to do with files that an earlier pull wrote and the source lacks.
type Stale int

// The choices.
const (
	StaleRefuse Stale = iota // fail with ErrStale, and change nothing
	StaleDelete
	StaleKeep
)

var staleNames = []string{"refuse", "delete", "keep"}

func (s Stale) String() string { return nameOf(staleNames, s) }

func nameOf[T ~int | ~int32](names []string, value T) string {
	if value < 0 || int(value) >= len(names) {
		return fmt.Sprintf("invalid(%d)", int(value))
	}
	return names[value]
}

// MarshalText returns refuse, delete or keep.
func (s Stale) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText takes refuse, delete or keep.
func (s *Stale) UnmarshalText(text []byte) error {
	index := slices.Index(staleNames, strings.ToLower(strings.TrimSpace(string(text))))
	if index < 0 {
		return fmt.Errorf("%q is not one of delete, keep and refuse", text)
	}
	*s = Stale(index)
	return nil
}

var expectPattern = regexp.MustCompile(`^([0-9a-f]{12,64})?$`)

// Validate reports the first option that is malformed.
func (o PullOptions) Validate() error {
	switch _, err := chmod.Parse(o.Chmod); {
	case err != nil:
		return err
	case !expectPattern.MatchString(o.expected()):
		return fmt.Errorf("%q is not a version id or Hub commit, which has 12 to 64 hexadecimal digits", o.Expect)
	case o.Stale < StaleRefuse || o.Stale > StaleKeep:
		return fmt.Errorf("the choice for stale files is %v", o.Stale)
	case o.Rate < 0:
		return fmt.Errorf("the rate of %d bytes a second is negative", o.Rate)
	case o.Link != "" && o.HubCache:
		return errors.New("a link cannot point to a model in the Hub's cache, which has references of its own")
	case o.Timeout < 0 || o.Wait < 0:
		return fmt.Errorf("the timeout of %v or the wait of %v is negative", o.Timeout, o.Wait)
	}
	return o.Filter.Validate()
}

func (o PullOptions) expected() string { return strings.ToLower(strings.TrimSpace(o.Expect)) }

func orSilent(logger *slog.Logger) *slog.Logger {
	if logger == nil {
		return slog.New(slog.DiscardHandler)
	}
	return logger
}
