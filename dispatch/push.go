package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace/dispatch/internal/tree"
	"github.com/headrace/headrace/s3"
)

// PushOptions configures Push. The zero value is ready for use.
type PushOptions struct {
	Filter Filter
	// FollowLinks lets links lead out of the tree.
	FollowLinks bool
	// S3 sets up the client. Its Logger is silent if nil.
	S3 s3.Config
	// Progress, if not nil, is kept up to date for the caller to poll. Its
	// FetchedBytes are those that have been sent.
	Progress *Progress
}

// A PushResult describes a push that succeeded.
type PushResult struct {
	Files, Bytes int64
	SentBytes    int64 // more than Bytes if a file changed and was sent again
	Duration     time.Duration
	Path         s3.Path
}

type push struct {
	PushOptions
	client *s3.Client
	folder s3.Location
	paths  atomic.Uint32
	// stored has the files that are objects now, by path, each as it was listed then.
	stored map[string]listedFile
}

type listedFile struct {
	tree.Files
	index int32
}

func (f listedFile) ReadAt(p []byte, offset int64) (int, error) {
	if err := f.Files.ReadAt(f.index, p, offset); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Push stores each file of a directory, or one file, as an object in the folder
// at to. It deletes nothing. An object is replaced only by one whole version of
// its file, and when Push succeeds the objects are the files as they were at one
// moment: those that change meanwhile are sent again, a few times at most.
func Push(ctx context.Context, path string, to s3.Location, opts PushOptions) (PushResult, error) {
	began := time.Now()
	filter, err := opts.Filter.compile()
	if err = cmp.Or(err, to.Validate()); err != nil {
		return PushResult{}, err
	}
	opts.S3.Logger, opts.Progress = orSilent(opts.S3.Logger), cmp.Or(opts.Progress, new(Progress))
	opts.Progress.reset()
	p := &push{PushOptions: opts, folder: to.Folder(), stored: map[string]listedFile{}}
	if p.client, err = s3.New(ctx, opts.S3); err != nil {
		return PushResult{}, err
	}
	defer p.client.Close()

	var sent *tree.Tree // by the last round, if that met no change
	var changed error
	for round := 0; ; round++ {
		p.Progress.enter(PhaseListing)
		t, err := tree.Scan(ctx, path, scanOptions(filter, opts.FollowLinks, nil))
		if err != nil {
			return PushResult{}, cmp.Or(ctx.Err(), err)
		} else if round == 0 {
			logOmitted(opts.S3.Logger, t)
		}
		files := t.Open()
		defer files.Close() // later rounds ask it whether its files have changed
		var pending []int32
		if sent == nil || !t.Equal(sent) {
			if pending, err = p.survey(ctx, t); err != nil {
				return PushResult{}, fmt.Errorf("push %q: %w", path, err)
			}
		}
		if len(pending) == 0 {
			p.Progress.enter(PhaseDone)
			return PushResult{t.Listing.Files, t.Listing.Bytes, p.Progress.counters.Fetched.Load(), time.Since(began), s3.Path(p.paths.Load())}, nil
		}
		changed = cmp.Or(changed, fmt.Errorf("%w: %q was added or modified", ErrChanged, t.Listing.Path(pending[0])))
		if round > maxChanges {
			return PushResult{}, fmt.Errorf("push %q: %w, again and again; exclude it, or push when it is still", path, changed)
		} else if round > 0 {
			opts.S3.Logger.Warn("sending again what has changed", "reason", changed.Error())
		}
		if changed, err = p.send(ctx, t, files, pending); err != nil {
			return PushResult{}, cmp.Or(ctx.Err(), err)
		} else if sent = t; changed != nil {
			sent = nil
		}
	}
}

func (p *push) location(path string) s3.Location {
	return s3.Location{Bucket: p.folder.Bucket, Key: p.folder.Key + path}
}

// survey returns the files that are not objects yet. It refuses a name that
// cannot be a key before anything is sent.
func (p *push) survey(ctx context.Context, t *tree.Tree) (pending []int32, _ error) {
	if t.Listing.Files == 0 {
		return nil, errors.New("it has no files")
	}
	p.Progress.start(PhaseTransferring, t.Listing.Files, t.Listing.Bytes)
	for i, entry := range t.Listing.Entries {
		if entry.IsDir {
			continue
		}
		path := t.Listing.Path(int32(i))
		if err := p.location(path).Validate(); err != nil {
			return nil, fmt.Errorf("%w; rename or exclude the file", err)
		}
		if old, ok := p.stored[path]; !ok || old.Check(ctx, old.index) != nil {
			pending = append(pending, int32(i))
			continue
		}
		p.Progress.counters.Files.Add(1)
		p.Progress.counters.Bytes.Add(entry.Size)
	}
	return pending, ctx.Err()
}

// send goes on past files that change, and returns the error of one of those.
func (p *push) send(ctx context.Context, t *tree.Tree, files tree.Files, pending []int32) (changed, _ error) {
	outcomes := make([]error, len(pending))
	var next atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range min(p.client.Streams(), len(pending)) {
		group.Go(func() error {
			for i := next.Add(1) - 1; i < int64(len(pending)); i = next.Add(1) - 1 {
				outcomes[i] = p.sendFile(ctx, t.Listing.Path(pending[i]), t.Listing.Entries[pending[i]].Size, listedFile{files, pending[i]})
				if outcomes[i] != nil && !errors.Is(outcomes[i], ErrChanged) {
					return outcomes[i]
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for i, outcome := range outcomes {
		if changed = cmp.Or(changed, outcome); outcome == nil {
			p.stored[t.Listing.Path(pending[i])] = listedFile{files, pending[i]}
		}
	}
	return changed, nil
}

func (p *push) sendFile(ctx context.Context, path string, size int64, file listedFile) error {
	counters := &p.Progress.counters
	unchanged := func() error { return file.Check(ctx, file.index) }
	if err := unchanged(); err != nil {
		return err
	}
	result, err := p.client.Upload(ctx, p.location(path), file, size, s3.UploadOptions{Confirm: unchanged, Sent: func(bytes int64) {
		counters.Bytes.Add(bytes)
		counters.Fetched.Add(bytes)
	}})
	if err == nil {
		counters.Files.Add(1)
		p.paths.Or(uint32(result.Path))
	}
	return err
}
