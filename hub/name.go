// Package hub reads models from the Hugging Face Hub, and knows the layout of
// the cache that the Hub's own client keeps. docs/hub.md describes its behaviour.
package hub

import (
	"fmt"
	"io/fs"
	"net/url"
	"regexp"
	"strings"
	"unicode"
)

// DefaultRevision is what a name without a revision stands for.
const DefaultRevision = "main"

const maxRevision = 255

// A Name is a model's repository, and a branch, tag or commit of it.
type Name struct{ Repo, Revision string }

var (
	repoPattern   = regexp.MustCompile(`^(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?$`)
	commitPattern = regexp.MustCompile(`^[0-9a-f]{40}$`)
	blobPattern   = regexp.MustCompile(`^[0-9a-f]{40}([0-9a-f]{24})?$`)
)

// ParseName reads ORG/NAME[@REV]. Slashes in REV may be plain or escaped.
func ParseName(text string) (Name, error) {
	repo, revision, pinned := strings.Cut(strings.TrimRight(strings.TrimSpace(text), "/"), "@")
	if !pinned {
		revision = DefaultRevision
	} else if unescaped, err := url.PathUnescape(revision); err == nil {
		revision = unescaped
	}
	if lower := strings.ToLower(revision); commitPattern.MatchString(lower) {
		revision = lower
	}
	name := Name{repo, revision}
	return name, name.Validate()
}

// Validate refuses what the Hub would, and so all that could lead out of a cache.
func (n Name) Validate() error {
	switch first, _, _ := strings.Cut(n.Repo, "/"); {
	case first == "datasets" || first == "spaces":
		return fmt.Errorf("only models can be read, not %s", first)
	case strings.Count(n.Repo, "/") > 1:
		return fmt.Errorf("%.200q is more than ORG/NAME; choose files with --include, and a revision with @REV", n.Repo)
	case !repoPattern.MatchString(n.Repo) || strings.Contains(n.Repo, "--") || strings.Contains(n.Repo, ".."):
		return fmt.Errorf("%.200q is not the name of a model, which is ORG/NAME[@REV]", n.Repo)
	case !isPath(n.Revision) || len(n.Revision) > maxRevision || strings.ContainsFunc(n.Revision, func(c rune) bool { return c == ' ' || !unicode.IsPrint(c) }):
		return fmt.Errorf("%.200q is not a branch, tag or commit", n.Revision)
	}
	return nil
}

func isPath(text string) bool {
	return fs.ValidPath(text) && text != "." && !strings.Contains(text, "\x00")
}

func (n Name) String() string {
	if n.Revision == DefaultRevision {
		return n.Repo
	}
	return n.Repo + "@" + n.Revision
}
