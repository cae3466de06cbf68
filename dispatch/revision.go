package dispatch

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/dirsink"
	"github.com/headrace/headrace/dispatch/internal/glob"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/tree"
)

// findWhole reports whether dest is the expected version already, so that no source is
// needed. The record only says which version id to look for; every byte is hashed.
func (p *pull) findWhole(ctx context.Context, engine *headrace.Engine, sources []Source) (_ Result, whole bool) {
	if p.expected() == "" || p.HubCache {
		return Result{}, false
	}
	version, commit := dirsink.Recorded(p.dest, p.sink.Selection)
	// A commit does not say which of its files a server selects now, so one that answers is asked.
	if !strings.HasPrefix(version, p.expected()) && (!strings.HasPrefix(commit, p.expected()) || anyAnswers(ctx, engine, sources)) {
		return Result{}, false
	}
	t, err := tree.Scan(ctx, p.dest, scanOptions(glob.Filter{}, false, nil))
	if err != nil {
		return Result{}, false
	}
	for _, entry := range t.Listing.Entries {
		if p.sink.Chmod.Apply(entry.Mode, entry.IsDir) != entry.Mode {
			return Result{}, false
		}
	}
	p.Progress.start(PhaseVerifying, t.Listing.Files, t.Listing.Bytes)
	catalog := tree.NewHasher(false).Catalog(t)
	defer catalog.Close()
	err = catalog.Each(ctx, func([]manifest.Hash) error {
		p.Progress.counters.Bytes.Store(catalog.HashedBytes())
		return nil
	})
	if err != nil || catalog.Version() != version {
		p.Progress.reset()
		return Result{}, false
	}
	p.Progress.counters.Files.Store(t.Listing.Files)
	return Result{Version: version, Commit: commit, Files: t.Listing.Files, Bytes: t.Listing.Bytes}, true
}

// answerWait is how long a server has to show that it is up, when the pull could do without it.
const answerWait = 3 * time.Second

func anyAnswers(ctx context.Context, engine *headrace.Engine, sources []Source) bool {
	return engine != nil && slices.ContainsFunc(sources, func(source Source) bool {
		if !source.IsPeer() {
			return false
		}
		ctx, cancel := context.WithTimeout(ctx, answerWait)
		defer cancel()
		peer, err := engine.Connect(ctx, source.address)
		return err == nil && peer.Close() == nil
	})
}

// checkLink refuses a path at which switchLink would replace anything but a link.
func checkLink(link string) error {
	if link == "" {
		return nil
	}
	info, err := os.Lstat(filepath.Clean(link))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err == nil && info.Mode()&fs.ModeSymlink == 0:
		return fmt.Errorf("%q is not a symbolic link, and %w", link, ErrConflict)
	}
	return err
}

// switchLink points link at dest in one step, durably. The link is relative, so it
// holds wherever the directory of both is mounted.
func switchLink(link, dest string) error {
	if link == "" {
		return nil
	}
	if err := replaceLink(filepath.Clean(link), dest); err != nil {
		return fmt.Errorf("%q is whole, but the link to it could not be made: %w", dest, err)
	}
	return nil
}

func replaceLink(link, dest string) error {
	if err := cmp.Or(checkLink(link), os.MkdirAll(filepath.Dir(link), 0o777)); err != nil {
		return err
	}
	dir, errDir := realPath(filepath.Dir(link))
	dest, errDest := realPath(dest)
	target, errTarget := filepath.Rel(dir, dest)
	if err := cmp.Or(errDir, errDest, errTarget); err != nil {
		return err
	}
	if tree.Contains(dest, dir) {
		return fmt.Errorf("%q would be inside it", link)
	}
	if current, _ := os.Readlink(link); current == target {
		return nil
	}
	next := filepath.Join(dir, manifest.PartialPrefix+rand.Text())
	if err := os.Symlink(target, next); err != nil {
		return err
	}
	if err := os.Rename(next, link); err != nil {
		return errors.Join(err, os.Remove(next))
	}
	parent, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(parent.Sync(), parent.Close())
}

func realPath(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}
