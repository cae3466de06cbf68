package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/gather"
	"github.com/headrace/headrace/dispatch/internal/glob"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/tree"
	"github.com/headrace/headrace/safetensors"
)

// fineStride is the distance between runs up to which reading the gaps too costs
// less than a system call for each run.
const fineStride = 4096

// A localLibrary is a checkpoint in this machine's files.
type localLibrary struct {
	localOrigin
	engine  *headrace.Engine
	index   string
	current *localFiles
}

// localFiles are a tree as it was listed once.
type localFiles struct {
	tree.Files
	listing *manifest.Listing
	region  *headrace.Region
	windows []*headrace.Region // one for each worker, made on first use
}

// refuseWant fails if want names a version, which files do not have.
func refuseWant(want Want, source Source) error {
	if want.AtLeast != 0 || want.Exactly != 0 {
		return fmt.Errorf("%w: %q has files, and only live tensors have numbered versions", ErrUnexpected, source)
	}
	return nil
}

func (o *localLibrary) open(ctx context.Context, want Want) (found *contents, _ error) {
	if err := refuseWant(want, o.source); err != nil {
		return nil, err
	}
	err := o.persist(ctx, &o.localOrigin, func([]int64) error {
		t, err := o.scan(ctx)
		if err != nil {
			return err
		}
		next := &localFiles{Files: t.Open(), listing: t.Listing, windows: make([]*headrace.Region, workers)}
		if found, err = o.survey(ctx, t, next); err == nil {
			o.current, next = next, o.current
		}
		next.close()
		return err
	})
	return found, err
}

// scan passes over files that are no checkpoint's, so that a broken link among
// them does no harm. A version id stands for them too, though.
func (o *localLibrary) scan(ctx context.Context) (*tree.Tree, error) {
	if o.Expect == "" && len(o.Filter.Include) == 0 && isDir(o.source.text) {
		filter, err := glob.New([]string{"*" + safetensors.FileSuffix, "*" + safetensors.FileSuffix + ".index*.json"}, o.Filter.Exclude)
		if err != nil {
			return nil, err
		}
		if t, err := tree.Scan(ctx, o.source.text, scanOptions(filter, o.FollowLinks, nil)); !errors.Is(err, tree.ErrNothingSelected) {
			return t, err
		}
	}
	return tree.Scan(ctx, o.source.text, scanOptions(o.sink.Filter, o.FollowLinks, nil))
}

func (o *localLibrary) survey(ctx context.Context, t *tree.Tree, files *localFiles) (_ *contents, err error) {
	var version Version
	if version.ID, err = tree.NewHasher(false).CheckVersion(ctx, t, o.expected()); err != nil {
		return nil, err
	}
	if files.region, err = o.engine.RegisterFiles(files.Files); err != nil {
		return nil, err
	}
	found, err := surveyor{engine: o.engine, listing: t.Listing, read: func(l *load) error { return files.read(ctx, l) }}.survey(o.source, o.index)
	if err == nil {
		found.version = version
	}
	return found, err
}

func (o *localLibrary) read(ctx context.Context, _ Version, l *load) error {
	if l.bytes > 0 {
		o.paths.add("local", false)
		o.Progress.counters.Fetched.Add(l.bytes)
	}
	return o.current.read(ctx, l)
}

func (o *localLibrary) release() {}
func (o *localLibrary) close()   { o.current.close() }

func (f *localFiles) close() {
	if f == nil {
		return
	}
	for _, region := range append(f.windows, f.region) {
		if region != nil {
			_ = region.Close()
		}
	}
	f.Close()
}

func (f *localFiles) read(ctx context.Context, l *load) error {
	if err := f.check(ctx, l); err != nil {
		return err
	}
	var coarse []piece
	var fine []*job
	for _, p := range l.pieces {
		if p.runs.Count == 1 || p.runs.Stride > fineStride {
			coarse = append(coarse, p)
			continue
		}
		for p.runs.Count > 0 {
			fine = append(fine, &job{pieces: []piece{p.take(gather.WindowSize / p.runs.Stride)}})
		}
	}
	err := runJobs(ctx, directJobs(coarse), workers, func(ctx context.Context, _ int, j *job) error {
		return l.deliver(ctx, f.region, f.listing.Entries[j.pieces[0].part].Offset, j.pieces)
	})
	if err == nil {
		err = runJobs(ctx, fine, workers, func(ctx context.Context, worker int, j *job) error { return f.readFine(ctx, l, worker, j) })
	}
	// A change explains a read that failed, and spoils one that did not.
	return cmp.Or(f.check(ctx, l), err)
}

func (f *localFiles) readFine(ctx context.Context, l *load, worker int, j *job) (err error) {
	if f.windows[worker] == nil {
		if f.windows[worker], err = l.engine.Alloc(gather.WindowSize); err != nil {
			return err
		}
	}
	window, runs := f.windows[worker], j.pieces[0].runs
	bytes := window.Bytes()[:gather.End(runs)-runs.Offset]
	if err := f.ReadAt(j.pieces[0].part, bytes, runs.Offset); err != nil {
		return err
	}
	runs.Offset = 0
	gather.Append(bytes[:0], bytes, runs)
	return l.deliver(ctx, window, 0, packed(j.pieces))
}

// check fails if a file that l reads has changed since it was listed.
func (f *localFiles) check(ctx context.Context, l *load) error {
	for i, p := range l.pieces {
		if i == 0 || p.part != l.pieces[i-1].part {
			if err := f.Check(ctx, p.part); err != nil {
				return err
			}
		}
	}
	return nil
}
