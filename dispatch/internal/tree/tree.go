// Package tree reads a tree on this machine: it lists it, hashes it, remembers
// the hashes, and opens its files on demand.
package tree

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/glob"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// A Tree is a listing, and where its files were when it was made.
type Tree struct {
	Listing *manifest.Listing
	// Omitted names a few of the things that a scan left out, each with the reason.
	Omitted []string

	origins  []origin // one for each entry
	listedAt time.Time
	files    fileCache
	virtual  *virtual // nil for a tree that was scanned

	parts struct {
		sync.Mutex
		byRequest map[string]*selection
	}
}

// A selection is made by one of those who ask for it, while the others wait.
type selection struct {
	making sync.Mutex
	tree   *Tree
}

// An origin is where an entry really is, with links resolved.
type origin struct {
	dir     *fsys.Dir
	name    string
	inode   fsys.Inode
	changed manifest.Time
}

// A stamp differs whenever a file's bytes may: the change time moves with each
// write, and no call can set it back.
type stamp struct {
	inode             fsys.Inode
	size              int64
	modified, changed manifest.Time
}

func stampOf(info *fsys.Info) stamp {
	return stamp{info.Inode, info.Size, info.ModTime, info.ChangeTime}
}

func (t *Tree) stamp(index int32) stamp {
	entry, origin := &t.Listing.Entries[index], &t.origins[index]
	return stamp{origin.inode, entry.Size, entry.ModTime, origin.changed}
}

// Equal reports whether nothing changed between two scans.
func (t *Tree) Equal(other *Tree) bool {
	var dirs [2]*fsys.Dir // the latest pair that was found to have one path
	return t.Listing.Single == other.Listing.Single && slices.Equal(t.Listing.Entries, other.Listing.Entries) &&
		slices.EqualFunc(t.origins, other.origins, func(a, b origin) bool {
			if pair := [2]*fsys.Dir{a.dir, b.dir}; pair != dirs {
				if dirs = pair; a.dir.Path("") != b.dir.Path("") {
					return false
				}
			}
			return a.name == b.name && a.inode == b.inode && a.changed == b.changed
		})
}

// ErrNothingSelected means that a filter leaves no file.
var ErrNothingSelected = errors.New("no file matches the include and exclude patterns")

// maxParts is how many selections a tree remembers.
const maxParts = 8

// Part is Select for a puller's request. A fleet that asks for one part shares it.
func (t *Tree) Part(ctx context.Context, subdir string, include, exclude []string) (*Tree, error) {
	filter, err := glob.New(include, exclude)
	if err != nil {
		return nil, err
	}
	request := fmt.Sprintf("%q %q %q", subdir, include, exclude)
	t.parts.Lock()
	part := t.parts.byRequest[request]
	if part == nil {
		if t.parts.byRequest == nil || len(t.parts.byRequest) == maxParts {
			t.parts.byRequest = map[string]*selection{}
		}
		part = new(selection)
		t.parts.byRequest[request] = part
	}
	t.parts.Unlock()

	part.making.Lock()
	defer part.making.Unlock()
	if part.tree == nil {
		part.tree, err = t.Select(ctx, subdir, filter)
	}
	return part.tree, err
}

// Select returns the part of t that is at subdir and passes filter, whose
// paths start there. A directory stays if it is selected or holds what is.
func (t *Tree) Select(ctx context.Context, subdir string, filter glob.Filter) (*Tree, error) {
	if subdir == "" && filter.SelectsAll() {
		return t, nil
	}
	top, ok := t.lookup(subdir)
	if !ok {
		return nil, fmt.Errorf("%q is not in the served tree: %w", subdir, fs.ErrNotExist)
	}
	entries := t.Listing.Entries
	root, single := top, t.Listing.Single
	kept := make([]bool, len(entries))
	if entries[top].IsDir {
		if t.mark(ctx, top, filter, kept); ctx.Err() != nil {
			return nil, ctx.Err()
		}
	} else {
		root, single = entries[top].Parent, true
		kept[top] = filter.Selects(entries[top].Name)
	}
	builder := manifest.NewBuilder(entries[root], single, 0)
	part := &Tree{Omitted: t.Omitted, origins: []origin{t.origins[root]}, listedAt: t.listedAt}
	renumbered := make([]int32, len(entries))
	for i := int(root) + 1; i < len(entries); i++ {
		if entry := entries[i]; kept[i] {
			entry.Parent = renumbered[entry.Parent]
			index, err := builder.Add(entry)
			if err != nil {
				return nil, err
			}
			renumbered[i], part.origins = index, append(part.origins, t.origins[i])
		}
	}
	if part.Listing = builder.Listing(); part.Listing.Files == 0 && !filter.SelectsAll() {
		return nil, ErrNothingSelected
	}
	if t.virtual != nil {
		part.inherit(t, root, kept)
	}
	return part, nil
}

func (t *Tree) lookup(subdir string) (index int32, ok bool) {
	for name := range strings.FieldsFuncSeq(subdir, func(c rune) bool { return c == '/' }) {
		step := slices.IndexFunc(t.Listing.Entries[index+1:], func(e manifest.Entry) bool { return e.Parent == index && e.Name == name })
		if step < 0 {
			return 0, false
		}
		index += 1 + int32(step)
	}
	return index, true
}

// mark sets kept for what is selected below top, and for its directories.
func (t *Tree) mark(ctx context.Context, top int32, filter glob.Filter, kept []bool) {
	type openDir struct {
		index int32
		path  string
	}
	entries, open := t.Listing.Entries, []openDir{{top, ""}}
	for i := top + 1; int(i) < len(entries) && entries[i].Parent >= top && ctx.Err() == nil; i++ {
		for open[len(open)-1].index != entries[i].Parent {
			open = open[:len(open)-1]
		}
		entryPath := path.Join(open[len(open)-1].path, entries[i].Name)
		selected := filter.Selects(entryPath)
		if entries[i].IsDir {
			open = append(open, openDir{i, entryPath})
			selected = filter.Enters(entryPath) && filter.Selects(entryPath+"/")
		}
		for up := i; selected && up != top && !kept[up]; up = entries[up].Parent {
			kept[up] = true
		}
	}
}
