package dispatch

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/safetensors"
)

// A Source names a tree or a file to pull. ParseSource makes one.
type Source struct {
	text    string
	address string  // of a peer
	scheme  *scheme // of an upstream
	subdir  string
	// maybePath marks a host that could as well be a mistyped path.
	maybePath bool
}

var (
	schemePattern   = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+.-]*)://`)
	hostNamePattern = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*$`)
)

// ParseSource reads a local path, HOST[:PORT][/SUBDIR], headrace://HOST[:PORT][/SUBDIR]
// or a URL such as hf://ORG/NAME[@REV]. Text that could be either a path or a host
// is a path if that exists. A path that is missing is left for Pull to report.
func ParseSource(text string) (Source, error) {
	if prefix := schemePattern.FindStringSubmatch(strings.TrimSpace(text)); prefix != nil {
		name := strings.ToLower(prefix[1])
		source := Source{text: strings.TrimSpace(text), scheme: schemes[name]}
		if name == "headrace" {
			return parseRemote(text, source.rest())
		} else if source.scheme == nil {
			return Source{}, fmt.Errorf("source %q: %s is not known; give a path, HOST[:PORT][/SUBDIR] or a URL with %s", text, prefix[0], schemeList())
		} else if err := source.scheme.check(source.rest()); err != nil {
			return Source{}, fmt.Errorf("source %q: %w", text, err)
		}
		return source, nil
	}
	if strings.TrimSpace(text) == "" {
		return Source{}, errors.New("the source is empty; give a path or HOST[:PORT][/SUBDIR]")
	}
	host, _, _ := strings.Cut(strings.TrimSpace(text), "/")
	isName := hostNamePattern.MatchString(host)
	couldBeHost := isName || strings.Contains(host, ":") && host[0] != '.'
	if _, err := os.Lstat(text); !couldBeHost || err == nil || errors.Is(err, fs.ErrPermission) && isDir(host) {
		return Source{text: text}, nil
	}
	source, err := parseRemote(text, strings.TrimSpace(text))
	if err != nil && isName {
		return Source{text: text}, nil
	}
	_, notIP := netip.ParseAddr(host)
	source.maybePath = isName && notIP != nil
	return source, err
}

// ParseServed reads what Serve takes: a local path, or a URL such as hf://ORG/NAME[@REV].
func ParseServed(text string) (Source, error) {
	if text != "" && !schemePattern.MatchString(strings.TrimSpace(text)) {
		return Source{text: text}, nil
	}
	source, err := ParseSource(text)
	if source.IsPeer() {
		return Source{}, fmt.Errorf("source %q: another server cannot be served; pull from it, and serve the copy", text)
	}
	return source, err
}

func schemeList() string { return strings.Join(slices.Sorted(maps.Keys(schemes)), ":// or ") + "://" }

// rest returns what follows the scheme.
func (s Source) rest() string {
	_, rest, _ := strings.Cut(s.text, "://")
	return rest
}

func parseRemote(text, rest string) (Source, error) {
	host, subdir, _ := strings.Cut(rest, "/")
	address, err := headrace.ParseAddress(host)
	if err != nil {
		return Source{}, fmt.Errorf("source %q: %w", text, err)
	}
	if slices.Contains(strings.Split(subdir, "/"), "..") {
		return Source{}, fmt.Errorf("source %q: a subdirectory cannot contain \"..\"", text)
	}
	return Source{text: text, address: address, subdir: path.Clean("/" + subdir)[1:]}, nil
}

// IsLocal reports whether the source is a path on this machine, and so needs no engine.
func (s Source) IsLocal() bool { return !s.IsPeer() && s.scheme == nil }

// IsPeer reports whether the source is another engine, and so needs the cluster key.
func (s Source) IsPeer() bool { return s.address != "" }

// String returns the text that was parsed.
func (s Source) String() string { return s.text }

// splitIndex returns the directory and the name of a source that is the index of
// a checkpoint, and any other source as it is.
func (s Source) splitIndex() (_ Source, index string) {
	name := &s.subdir
	if !s.IsPeer() {
		name = &s.text
	}
	if !safetensors.IsIndex(*name) || s.scheme == schemes["hf"] { // which names no file
		return s, ""
	}
	if *name, index = path.Split(*name); s.IsLocal() && *name == "" {
		*name = "."
	}
	return s, index
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// name is how results and messages refer to the source.
func (s Source) name() string { return cmp.Or(s.address, s.text) }
