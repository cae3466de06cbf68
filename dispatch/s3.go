package dispatch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/upstream"
	"github.com/headrace/headrace/s3"
)

func init() {
	schemes["s3"] = &scheme{
		check: func(rest string) error {
			_, err := s3.ParseURL("s3://" + rest)
			return err
		},
		open: openS3,
	}
}

type s3Source struct {
	client *s3.Client
	at     s3.Location
	used   func(transport string, encrypted bool)
}

func openS3(rest string, opts upstream.Options) (upstream.Source, error) {
	at, err := s3.ParseURL("s3://" + rest)
	if err != nil {
		return nil, err
	}
	config := s3.Config{Wait: opts.Wait, Timeout: opts.Timeout, Logger: opts.Logger}
	if opts.Engine != nil {
		engine := opts.Engine.Config()
		config.Transport, config.Encrypt, config.RDMADevices, config.RDMA = engine.Transport, engine.Encrypt, engine.RDMADevices, engine.RDMA
	}
	client, err := s3.New(context.Background(), config)
	if err != nil {
		return nil, err
	}
	return &s3Source{client, at, opts.Used}, nil
}

func (s *s3Source) Close() { _ = s.client.Close() }

// List takes a key without a slash at its end for an object, if there is one. An
// empty one yields to a folder of its name, which some tools mark that way.
func (s *s3Source) List(ctx context.Context) (*upstream.Snapshot, error) {
	folder := s.at.Folder()
	var single *s3.Object
	var err error
	if s.at != folder {
		// A user who may not list is told that a missing key is forbidden.
		single, err = s.client.Stat(ctx, s.at)
		if refused, ok := errors.AsType[*s3.Error](err); err != nil && (!ok || refused.Status >= 500) {
			return nil, err
		}
	}
	if single == nil || single.Size == 0 {
		listed, err := s.listFolder(ctx, folder)
		if single == nil || !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
			return listed, err
		}
	}
	snapshot := s.newSnapshot(s.at)
	snapshot.Single, snapshot.Files = true, []upstream.File{s.file(path.Base(single.Key), single)}
	return snapshot, nil
}

func (s *s3Source) newSnapshot(at s3.Location) *upstream.Snapshot {
	streams := s.client.Streams()
	if s.client.IsLocal() { // more than the cores can serve would only evict each other's buffers
		streams = min(streams, workers)
	}
	return &upstream.Snapshot{Name: s.client.Address(at.Bucket) + "/" + at.Key, Streams: streams}
}

func (s *s3Source) listFolder(ctx context.Context, folder s3.Location) (*upstream.Snapshot, error) {
	snapshot, found := s.newSnapshot(folder), false
	for object, err := range s.client.List(ctx, folder) {
		if err != nil {
			return nil, err
		} else if len(snapshot.Files) == manifest.MaxEntries {
			return nil, fmt.Errorf("list %q: %w", folder, manifest.ErrTooManyEntries)
		}
		name := strings.TrimPrefix(object.Key, folder.Key)
		if found = true; (name == "" || strings.HasSuffix(name, "/")) && object.Size > 0 {
			name += "." // which is refused, where a directory would drop the bytes
		}
		if name != "" {
			snapshot.Files = append(snapshot.Files, s.file(name, object))
		}
	}
	if !found { // a mistyped prefix must not pass for an empty tree
		return nil, fmt.Errorf("list %q: no key has this prefix: %w", folder, fs.ErrNotExist)
	}
	return snapshot, nil
}

func (s *s3Source) file(name string, o *s3.Object) upstream.File {
	version := o.ETag
	if version == "" {
		version = o.ModTime.UTC().Format(time.RFC3339Nano)
	}
	return upstream.File{Path: name, Size: o.Size, ModTime: o.ModTime, Pin: s.client.Address(o.Bucket) + "/" + o.Key + " " + version, Content: s3Content{o, s}}
}

type s3Content struct {
	object *s3.Object
	source *s3Source
}

// inUpstreamTerms makes an error of package s3 match the one that a download acts on.
func inUpstreamTerms(err error) error {
	switch {
	case errors.Is(err, s3.ErrChanged):
		return fmt.Errorf("%w: %w", ErrChanged, err)
	case errors.Is(err, s3.ErrNoRanges):
		return fmt.Errorf("%w: %w", upstream.ErrNoRanges, err)
	}
	return err
}

func (c s3Content) Open(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	reader, err := c.object.Open(ctx, offset, length)
	if err != nil {
		return nil, inUpstreamTerms(err)
	}
	return s3Reader{reader, c.source}, nil
}

func (c s3Content) NewCheck(ctx context.Context) (upstream.Check, error) {
	check, err := c.object.NewCheck(ctx)
	return check, inUpstreamTerms(err)
}

type s3Reader struct {
	*s3.Reader
	source *s3Source
}

func (r s3Reader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	return n, inUpstreamTerms(err)
}

func (r s3Reader) Close() error {
	r.source.used(r.Path().String(), r.Path().Encrypted())
	return r.Reader.Close()
}
