package dispatch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/headrace/headrace/dispatch/internal/dirsink"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/upstream"
	"github.com/headrace/headrace/hub"
)

func init() {
	schemes["hf"] = &scheme{
		check: func(rest string) error {
			_, err := hub.ParseName(rest)
			return err
		},
		open: openHub,
	}
}

type hubSource struct {
	*hub.Client
	name   hub.Name
	config hub.Config
	used   func(transport string, encrypted bool)
}

func openHub(rest string, opts upstream.Options) (upstream.Source, error) {
	name, err := hub.ParseName(rest)
	if err != nil {
		return nil, err
	}
	config, err := hub.ConfigFromEnvironment()
	if err != nil {
		return nil, err
	}
	config.Timeout, config.Wait, config.Logger = max(config.Timeout, opts.Timeout), opts.Wait, opts.Logger
	config.Listings = opts.StateDir
	client, err := hub.NewClient(config)
	if err != nil {
		return nil, err
	}
	if opts.TLSOnly && client.Scheme() != "https" && !config.Offline {
		return nil, errors.New("only TLS may be used, and HF_ENDPOINT is not https")
	}
	return &hubSource{client, name, config, opts.Used}, nil
}

func (s *hubSource) List(ctx context.Context) (*upstream.Snapshot, error) {
	pinned, err := s.Pin(ctx, s.name)
	if err != nil {
		return nil, err
	}
	snapshot := &upstream.Snapshot{
		Name: "hf://" + s.name.Repo + "@" + pinned.Commit, Streams: hub.Connections, Partial: pinned.Partial,
		Hub: &manifest.HubCommit{Repo: s.name.Repo, Revision: s.name.Revision, Commit: pinned.Commit},
	}
	for _, file := range pinned.Files {
		snapshot.Files = append(snapshot.Files, upstream.File{
			Path: file.Path, Size: file.Size, ModTime: pinned.Modified, Pin: file.Blob,
			Local: s.config.Cache.Find(s.name.Repo, pinned.Commit, file.Path, file.Blob), Content: hubContent{file, s},
		})
	}
	return snapshot, nil
}

type hubContent struct {
	file   *hub.File
	source *hubSource
}

func (c hubContent) Open(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	body, err := c.file.Open(ctx, offset, length)
	switch {
	case errors.Is(err, hub.ErrNoRanges):
		return nil, fmt.Errorf("download %q: %w", c.file.Path, upstream.ErrNoRanges)
	case err == nil:
		c.source.used(c.source.Scheme(), c.source.Scheme() == "https")
	}
	return body, err
}

func (c hubContent) NewCheck(context.Context) (upstream.Check, error) { return c.file.NewCheck(), nil }

// openSink opens dest for a listing, as a copy of it or as the Hub's cache.
func (p *pull) openSink(ctx context.Context, listing *manifest.Listing) (*dirsink.Sink, error) {
	if !p.HubCache {
		return dirsink.Open(ctx, p.dest, listing, p.sink)
	}
	in, err := newHubStore(hub.Cache(p.dest), listing)
	if err != nil {
		return nil, fmt.Errorf("pull into %q: %w", p.dest, err)
	}
	return dirsink.OpenStore(ctx, in.dir, listing, in.Store, p.sink)
}

// A hubStore is a listing's place in the Hub's cache.
type hubStore struct {
	dirsink.Store
	dir   string
	cache hub.Cache
	links hub.Links
}

func newHubStore(cache hub.Cache, listing *manifest.Listing) (*hubStore, error) {
	from := listing.Hub
	if from == nil {
		return nil, errors.New("the source does not say which model it is, so it cannot go in the Hub's cache; pull hf://ORG/NAME, or from a server of that")
	}
	links := hub.Links{Name: hub.Name{Repo: from.Repo, Revision: from.Revision}, Commit: from.Commit, Blobs: map[string]string{}}
	for i, blob := range from.Blobs {
		if blob != "" {
			links.Blobs[path.Join(from.Subdir, listing.Path(int32(i)))] = blob
		}
	}
	store := dirsink.Store{Dir: hub.BlobsDir, Names: from.Blobs, Publish: func(setAside func(string) error) error { return cache.Link(links, setAside) }}
	return &hubStore{store, cache.RepoDir(from.Repo), cache, links}, links.Validate()
}

// isReady reports whether the cache has all the files as a pull verified and linked them.
func (s *hubStore) isReady() bool { return s.IsUntouched(s.dir) && s.cache.IsLinked(s.links) }
