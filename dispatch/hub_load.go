package dispatch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/upstream"
	"github.com/headrace/headrace/hub"
	"github.com/headrace/headrace/safetensors"
)

var errNotCached = errors.New("it is not to be loaded through the Hub's cache")

// unwritable has the errors of a cache that is read-only, or can hold no links.
var unwritable = []syscall.Errno{syscall.EROFS, syscall.EACCES, syscall.EPERM, syscall.ENOTSUP, syscall.ENOSYS}

// openCached pulls the files of the checkpoint, and no others, into the Hub's
// cache. So the ranks of a machine, and later runs, share one download.
func (c *upstreamCheckpoint) openCached(ctx context.Context, selected *upstream.Selection) (tensorReader, *contents, error) {
	from, cache := selected.Listing.Hub, hub.DefaultCache()
	if from == nil || cache == "" {
		return nil, nil, errNotCached
	}
	paths, err := safetensors.Choose(selected.Paths())
	if err != nil {
		return nil, nil, fmt.Errorf("load %q: %w", c.source, err)
	}
	c.dest, c.HubCache = string(cache), true
	first := filepath.Join(cache.SnapshotDir(from.Repo, from.Commit), paths[0])
	needed := paths
	if safetensors.IsIndex(first) {
		if err = c.cacheFiles(ctx, selected, paths, from.Commit); err == nil {
			needed, err = shardsOf(first, path.Dir(paths[0]))
		}
	}
	if err == nil {
		err = c.cacheFiles(ctx, selected, needed, c.refToMove(cache, from, needed))
	}
	if errno, _ := errors.AsType[syscall.Errno](err); slices.Contains(unwritable, errno) {
		c.Logger.Warn("the Hub's cache cannot be written, so what it lacks is downloaded and not kept", "error", err)
		return nil, nil, errNotCached
	} else if err != nil {
		return nil, nil, err
	}
	opts := PullOptions{Timeout: c.Timeout, Logger: c.Logger}
	if len(paths) > 1 { // numbered shards, in one directory
		first = filepath.Dir(first)
		for _, shard := range paths {
			opts.Filter.Include = append(opts.Filter.Include, globEscaper.Replace(path.Base(shard)))
		}
	}
	local, err := prepare(c.verb, "", opts)
	if err != nil {
		return nil, nil, err
	}
	files, err := newLibrary(ctx, local, c.engine, Source{text: first})
	if err != nil {
		return nil, nil, err
	}
	found, err := files.open(ctx, Want{})
	if err != nil {
		files.close()
		return nil, nil, err
	}
	return cachedFiles{files, c.pull}, found, nil
}

var globEscaper = strings.NewReplacer("*", "[*]", "?", "[?]", "[", "[[]")

// refToMove returns the revision, or the commit, which has no ref, if moving that
// would take a file from those who read the cache offline: a load brings no tokenizer.
func (c *upstreamCheckpoint) refToMove(cache hub.Cache, from *manifest.HubCommit, coming []string) string {
	before := cache.Resolve(hub.Name{Repo: from.Repo, Revision: from.Revision})
	if before == "" || before == from.Commit {
		return from.Revision
	}
	has := func(commit, file string) bool {
		_, err := os.Stat(filepath.Join(cache.SnapshotDir(from.Repo, commit), file))
		return err == nil
	}
	coming = slices.Sorted(slices.Values(coming))
	for _, file := range c.snapshot.Files {
		if _, comes := slices.BinarySearch(coming, file.Path); !comes && has(before, file.Path) && !has(from.Commit, file.Path) {
			c.Logger.Info("in the Hub's cache the revision stays at a commit of which that has more", "revision", from.Revision, "commit", before)
			return from.Commit
		}
	}
	return from.Revision
}

// cacheFiles reads no file that is as an earlier pull verified it.
func (c *upstreamCheckpoint) cacheFiles(ctx context.Context, selected *upstream.Selection, paths []string, revision string) error {
	slices.Sort(paths)
	part, err := selected.Only(ctx, paths)
	if err != nil {
		return err
	}
	if int(part.Listing.Files) < len(paths) {
		present := part.Paths()
		missing := slices.DeleteFunc(paths, func(name string) bool { return slices.Contains(present, name) })
		return fmt.Errorf("load %q: the checkpoint's file %q is missing or filtered out: %w", c.source, missing[0], fs.ErrNotExist)
	}
	part.Listing.Hub.Revision = revision
	store, err := newHubStore(hub.Cache(c.dest), part.Listing)
	if err != nil || store.isReady() {
		return err
	}
	d, err := c.begin(ctx, part)
	if err != nil {
		return err
	}
	defer d.Close(nil)
	if !store.isReady() { // as it is if this has waited for another rank
		_, err = c.finish(ctx, d)
	}
	return err
}

// shardsOf returns the files that an index in dir of the repository names.
func shardsOf(indexFile, dir string) ([]string, error) {
	file, err := os.Open(indexFile)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, safetensors.MaxHeader))
	if err != nil {
		return nil, err
	}
	index, err := safetensors.ParseIndex(text)
	if err != nil {
		return nil, fmt.Errorf("%q: %w", indexFile, err)
	}
	shards := index.Files()
	for i, shard := range shards {
		shards[i] = path.Join(dir, shard)
	}
	return shards, nil
}

// cachedFiles are local files whose reads count for the checkpoint of the Hub.
type cachedFiles struct {
	library
	pull *pull
}

func (f cachedFiles) read(ctx context.Context, version Version, l *load) error {
	if l.bytes > 0 {
		f.pull.paths.add("local", false)
		f.pull.Progress.counters.Fetched.Add(l.bytes)
	}
	return f.library.read(ctx, version, l)
}
