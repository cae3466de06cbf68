package manifest

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"

	"github.com/headrace/headrace/dispatch/internal/codec"
)

// A HubCommit says where on the Hugging Face Hub a listing's files come from. It
// is no part of the version id.
type HubCommit struct {
	Repo     string
	Revision string // as the user named it
	Commit   string
	// Subdir is the path of the listing's root in the repository.
	Subdir string
	// Blobs has the Hub's hash for each entry, and "" for a directory.
	Blobs []string
}

const (
	commitLength = 40
	maxHubName   = 1024
)

var hubHashPattern = regexp.MustCompile(`^[0-9a-f]{40}([0-9a-f]{24})?$`)

// Commit returns the Hub's commit, or "" for files from elsewhere.
func (l *Listing) Commit() string {
	if l.Hub == nil {
		return ""
	}
	return l.Hub.Commit
}

// CheckCommit settles what it can of expect before any hash is known, and returns
// what the version id must still start with. Exactly 40 digits are taken for a
// commit, so that a wrong one fails before a download.
func (l *Listing) CheckCommit(expect string) (rest string, _ error) {
	switch {
	case l.Hub == nil:
	case strings.HasPrefix(l.Hub.Commit, expect):
		return "", nil
	case len(expect) == commitLength:
		return "", fmt.Errorf("%w: it has commit %s, not %s", ErrUnexpected, l.Hub.Commit, expect)
	}
	return expect, nil
}

// CheckVersion returns ErrUnexpected unless version, or the Hub's commit, starts with expect.
func (l *Listing) CheckVersion(version, expect string) error {
	rest, err := l.CheckCommit(expect)
	if l.Hub != nil {
		version += " (commit " + l.Hub.Commit + ")"
	}
	return cmp.Or(err, CheckVersion(version, rest))
}

func encodeHub(e codec.Encoder, l *Listing) {
	if e.Bool(l.Hub != nil); l.Hub == nil {
		return
	}
	for _, text := range []string{l.Hub.Repo, l.Hub.Revision, l.Hub.Commit, l.Hub.Subdir} {
		e.Text(text)
	}
	for i, blob := range l.Hub.Blobs {
		if !l.Entries[i].IsDir {
			e.Text(blob)
		}
	}
}

// decodeHub checks the hashes, and leaves the names to whoever makes paths of them.
func decodeHub(d *codec.Decoder, l *Listing) {
	if !d.Bool() {
		return
	}
	hash := func(limit int64) string {
		text := d.Text("the length of a hash", limit)
		if !hubHashPattern.MatchString(text) {
			d.Fail("%q is not a hash of the Hub's", text)
		}
		return text
	}
	l.Hub = &HubCommit{
		Repo: d.Text("the length of a repository's name", maxHubName), Revision: d.Text("the length of a revision", maxHubName),
		Commit: hash(commitLength), Subdir: d.Text("the length of a subdirectory", MaxPath), Blobs: make([]string, len(l.Entries)),
	}
	for i := 0; i < len(l.Entries) && d.Err() == nil; i++ {
		if !l.Entries[i].IsDir {
			l.Hub.Blobs[i] = hash(versionLength)
		}
	}
}
