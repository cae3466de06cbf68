package dispatch

import (
	"errors"
	"fmt"
	"io/fs"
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
	address string // empty for a local path
	subdir  string
	// maybePath marks a host that could as well be a mistyped path.
	maybePath bool
}

var (
	schemePattern   = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+.-]*)://`)
	hostNamePattern = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]*$`)
)

// ParseSource reads a local path, HOST[:PORT][/SUBDIR] or
// headrace://HOST[:PORT][/SUBDIR]. Text that could be either a path or a host
// is a path if that exists. A path that is missing is left for Pull to report.
func ParseSource(text string) (Source, error) {
	if scheme := schemePattern.FindStringSubmatch(strings.TrimSpace(text)); scheme != nil {
		switch strings.ToLower(scheme[1]) {
		case "headrace":
			return parseRemote(text, strings.TrimSpace(text)[len(scheme[0]):])
		case "hf", "s3":
			return Source{}, fmt.Errorf("source %q: this version cannot read %s sources; download the files and name their directory", text, scheme[0])
		default:
			return Source{}, fmt.Errorf("source %q: %s is not known; give a path or HOST[:PORT][/SUBDIR]", text, scheme[0])
		}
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
func (s Source) IsLocal() bool { return s.address == "" }

// String returns the text that was parsed.
func (s Source) String() string { return s.text }

// splitIndex returns the directory and the name of a source that is the index of
// a checkpoint, and any other source as it is.
func (s Source) splitIndex() (_ Source, index string) {
	name := &s.subdir
	if s.IsLocal() {
		name = &s.text
	}
	if !safetensors.IsIndex(*name) {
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
