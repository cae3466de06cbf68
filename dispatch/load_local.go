package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/tree"
)

// mappedRuns is the number of runs from which mapping a file costs less than a
// system call for each.
const mappedRuns = 64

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
	err := o.persist(ctx, &o.localOrigin, func([]int64) (err error) {
		found, err = o.search(ctx)
		return err
	})
	return found, err
}

// search lists no more of a directory than it must, so that a large or broken
// part that is no checkpoint's does no harm. A version id stands for all, though.
func (o *localLibrary) search(ctx context.Context) (*contents, error) {
	filters := []Filter{o.Filter}
	if o.Expect == "" && len(o.Filter.Include) == 0 && isDir(o.source.text) {
		likely := []string{"*.safetensors", "*.safetensors.index*.json"}
		filters = []Filter{{likely, append([]string{"*/*"}, o.Filter.Exclude...)}, {likely, o.Filter.Exclude}, o.Filter}
	}
	var missing error
	for _, filter := range filters {
		found, err := o.openFiltered(ctx, filter)
		switch {
		case errors.Is(err, tree.ErrNothingSelected):
		case errors.Is(err, fs.ErrNotExist):
			missing = err
		case err != nil && missing != nil:
			return nil, fmt.Errorf("%w; in looking further: %w", missing, err)
		default:
			return found, err
		}
	}
	return nil, cmp.Or(missing, fmt.Errorf("load %q: %w", o.source, tree.ErrNothingSelected))
}

func (o *localLibrary) openFiltered(ctx context.Context, filter Filter) (*contents, error) {
	compiled, err := filter.compile()
	if err != nil {
		return nil, err
	}
	t, err := tree.Scan(ctx, o.source.text, scanOptions(compiled, o.FollowLinks, nil))
	if err != nil {
		return nil, err
	}
	next := &localFiles{Files: t.Open(), listing: t.Listing}
	found, err := o.survey(ctx, t, next)
	if err == nil {
		o.current, next = next, o.current
	}
	next.close()
	return found, err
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
	if f.region != nil {
		_ = f.region.Close()
	}
	f.Close()
}

func (f *localFiles) read(ctx context.Context, l *load) error {
	if err := f.check(ctx, l); err != nil {
		return err
	}
	var plain []piece
	var jobs []*job
	for _, p := range l.pieces {
		if p.runs.Count < mappedRuns {
			plain = append(plain, p)
		} else {
			jobs = append(jobs, directJobs([]piece{p})...)
		}
	}
	err := runJobs(ctx, append(jobs, directJobs(plain)...), workers, func(ctx context.Context, _ int, j *job) error { return f.move(ctx, l, j) })
	// A change explains a read that failed, and spoils one that did not.
	return cmp.Or(f.check(ctx, l), err)
}

// move reads the file if it is not worth mapping, or its file system does not allow that.
func (f *localFiles) move(ctx context.Context, l *load, j *job) error {
	if p := j.pieces[0]; p.runs.Count >= mappedRuns {
		start := p.runs.Offset &^ int64(os.Getpagesize()-1)
		if mapped, err := f.mapPart(p.part, start, p.runs.End()); err == nil {
			defer unix.Munmap(mapped) //nolint:errcheck // it fails only on bad arguments
			region, err := l.engine.Register(mapped)
			if err != nil {
				return err
			}
			defer region.Close()
			return l.deliver(ctx, region, -start, j.pieces)
		}
	}
	return l.deliver(ctx, f.region, f.listing.Entries[j.pieces[0].part].Offset, j.pieces)
}

func (f *localFiles) mapPart(entry int32, start, end int64) ([]byte, error) {
	extent, err := f.Acquire(f.listing.Entries[entry].Offset)
	if err != nil {
		return nil, err
	}
	defer f.Release(extent)
	return unix.Mmap(extent.FD, start, int(end-start), unix.PROT_READ, unix.MAP_SHARED)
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
