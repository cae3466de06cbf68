package tree

import (
	"context"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/glob"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

const (
	// maxDirLinks stops links that multiply a small tree long before the limit on entries does.
	maxDirLinks = 20_000
	maxOmitted  = 10
	statBatch   = 1024
)

var (
	// ErrUnfinished means that a pull into the tree has not finished its commit.
	ErrUnfinished = errors.New("a pull into it has not finished its commit; run that pull again")
	// ErrLinkOut means that a link leads out of the tree.
	ErrLinkOut = errors.New("it leads out of the tree; exclude it, or allow that with --follow-links")
)

// Options says what a scan takes.
type Options struct {
	Filter      glob.Filter
	FollowLinks bool
	// KeyFile is left out, under any name.
	KeyFile string
	// Activity, if not nil, rises as the scan goes on.
	Activity *atomic.Int64
}

// A node is an entry that has been found but not numbered yet. One that is left
// out has no name.
type node struct {
	entry    manifest.Entry
	origin   origin
	children []node
}

// A visit is a directory as the listing sees it, which may be through links.
type visit struct {
	parent *visit
	dir    *fsys.Dir
	inode  fsys.Inode
	path   string
	depth  int
}

type scanner struct {
	Options
	path    string
	root    *fsys.Dir
	key     fsys.Inode
	helpers chan struct{}
	entries atomic.Int64
	ctx     context.Context //nolint:containedctx // a scanner lives for one call
	fail    context.CancelCauseFunc

	mu       sync.Mutex
	resolver *resolver
	dirLinks int
	omitted  []string
	commits  map[*fsys.Dir]stamp // of the record of each pull's DEST that was met
}

// Scan lists the directory or file at a path of the user's.
func Scan(ctx context.Context, path string, opts Options) (*Tree, error) {
	s := &scanner{
		Options: opts, path: path, resolver: newResolver(), commits: map[*fsys.Dir]stamp{},
		helpers: make(chan struct{}, min(2*runtime.GOMAXPROCS(0), 16)),
	}
	defer s.resolver.cursor.Close()
	s.ctx, s.fail = context.WithCancelCause(ctx)
	defer s.fail(nil)
	if s.Activity == nil {
		s.Activity = new(atomic.Int64)
	}
	if key, err := fsys.StatPath(opts.KeyFile); err == nil {
		s.key = key.Inode
	}
	root, single, err := s.scanRoot()
	if err != nil {
		return nil, fsys.PathError("read", path, err)
	}
	for dir, before := range s.commits {
		if s.noteCommits(dir); s.commits[dir] != before {
			s.fail(fmt.Errorf("%w: a pull into %q was committed", manifest.ErrChanged, dir.Path("")))
		}
	}
	if err := context.Cause(s.ctx); err != nil {
		return nil, err
	}
	count := int(s.entries.Load()) + 1
	slices.Sort(s.omitted)
	t := &Tree{Omitted: s.omitted, origins: append(make([]origin, 0, count), root.origin), listedAt: time.Now()}
	builder := manifest.NewBuilder(root.entry, single, count)
	if err := t.add(builder, 0, &root); err != nil {
		return nil, fsys.PathError("read", path, err)
	}
	t.Listing = builder.Listing()
	return t.Select(ctx, "", opts.Filter)
}

func (t *Tree) add(builder *manifest.Builder, index int32, dir *node) error {
	for i := range dir.children {
		if child := &dir.children[i]; child.entry.Name != "" {
			child.entry.Parent = index
			added, err := builder.Add(child.entry)
			if err != nil {
				return err
			}
			t.origins = append(t.origins, child.origin)
			if err := t.add(builder, added, child); err != nil {
				return err
			}
		}
	}
	dir.children = nil
	return nil
}

func (s *scanner) scanRoot() (root node, single bool, err error) {
	top, err := s.resolver.resolveRoot(s.path)
	if err != nil {
		return root, false, err
	}
	if isPullState(top.dir) {
		return root, false, errors.New("it is part of a pull's own state")
	}
	s.root = top.dir
	for dir := top.dir; dir.Parent != nil; dir = dir.Parent {
		s.noteCommits(dir)
	}
	if top.info.IsDir() {
		root = newNode("", top)
		s.scanDir(&root, &visit{dir: top.dir, inode: top.info.Inode}, fsys.None)
		return root, false, nil
	}
	if top.info.Inode == s.key {
		return root, false, errors.New("it is the cluster key")
	}
	root = node{origin: origin{dir: top.dir}, children: []node{newNode(filepath.Base(s.path), top)}}
	root.entry.Mode, root.entry.ModTime = 0o755, top.info.ModTime
	return root, true, nil
}

func newNode(name string, at target) node {
	n := node{
		entry:  manifest.Entry{Name: name, ModTime: at.info.ModTime, IsDir: at.info.IsDir()},
		origin: origin{dir: at.dir, name: at.name, inode: at.info.Inode},
	}
	if n.entry.IsDir {
		n.entry.Mode = uint16(at.info.Mode & manifest.DirModeBits)
	} else {
		n.entry.Mode, n.entry.Size = uint16(at.info.Mode&manifest.FileModeBits), at.info.Size
		n.origin.changed = at.info.ChangeTime
	}
	return n
}

// noteCommits fails the scan if dir is a pull's DEST in the middle of a commit.
// It also notes which commit was the last, so that a second call after the scan
// shows one that began and ended meanwhile.
func (s *scanner) noteCommits(dir *fsys.Dir) {
	s.mu.Lock()
	defer s.mu.Unlock()
	state, err := s.resolver.cursor.OpenFile(dir, manifest.StateDir, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return
	}
	defer fsys.Close(state)
	if _, err := fsys.Lstat(state, manifest.JournalDir); err == nil {
		s.fail(fsys.PathError("read", dir.Path(""), ErrUnfinished))
	}
	record, _ := fsys.Lstat(state, manifest.RecordFile)
	s.commits[dir] = stampOf(&record)
}

func (s *scanner) failAt(op string, at *visit, name string, err error) {
	s.fail(fsys.PathError(op, path.Join(s.path, at.path, name), err))
}

// scanDir fills in the children of n. parent is the directory that really holds
// it, or None if that is not open.
func (s *scanner) scanDir(n *node, at *visit, parent int) {
	fd, err := openDir(at.dir, parent)
	var names []string
	if err == nil {
		defer fsys.Close(fd)
		names, err = fsys.Names(fd, manifest.MaxEntries)
	}
	switch {
	case at.parent != nil && (fsys.IsAbsent(err) || errors.Is(err, unix.EACCES) && n.entry.Name == "lost+found"):
		*n = node{}
		return
	case err == nil && len(names) > manifest.MaxEntries:
		err = manifest.ErrTooManyEntries
	case err == nil && len(names) > 0 && at.depth >= manifest.MaxDepth:
		err = manifest.ErrTooDeep
	}
	if err != nil {
		s.failAt("list", at, "", err)
		return
	}
	slices.Sort(names)
	names = slices.Compact(names) // a directory that changes can repeat one
	if _, found := slices.BinarySearch(names, manifest.StateDir); found && at.parent != nil {
		s.noteCommits(at.dir)
	}
	n.children = make([]node, len(names))
	var running sync.WaitGroup
	for start := 0; start < len(names); start += statBatch {
		end := min(start+statBatch, len(names))
		s.share(&running, end < len(names), func() { s.scanNames(n.children[start:end], names[start:end], at, fd) })
	}
	running.Wait()
	for i := range n.children {
		if child := &n.children[i]; child.entry.IsDir && s.ctx.Err() == nil {
			below := &visit{at, child.origin.dir, child.origin.inode, path.Join(at.path, child.entry.Name), at.depth + 1}
			holder := fd
			if below.dir.Parent != at.dir {
				holder = fsys.None
			}
			s.share(&running, true, func() { s.scanDir(child, below, holder) })
		}
	}
	running.Wait()
}

// openDir opens dir for reading, through its parent if that is open.
func openDir(dir *fsys.Dir, parent int) (int, error) {
	if parent != fsys.None {
		return fsys.OpenDir(parent, dir.Name)
	}
	cursor := newCursor()
	defer cursor.Close()
	return cursor.OpenFile(dir, ".", unix.O_RDONLY|unix.O_DIRECTORY, 0)
}

// share runs work here, or on a helper if it is worthwhile and one is free.
func (s *scanner) share(running *sync.WaitGroup, worthwhile bool, work func()) {
	if worthwhile {
		select {
		case s.helpers <- struct{}{}:
			running.Go(func() {
				work()
				<-s.helpers
			})
			return
		default:
		}
	}
	work()
}

func (s *scanner) scanNames(nodes []node, names []string, at *visit, fd int) {
	found := int64(0)
	for i, name := range names {
		if i%16 == 0 && s.ctx.Err() != nil {
			return
		}
		if manifest.IsReserved(name) {
			if name != manifest.StateDir {
				s.omit(at, name, "named like a pull's own state")
			}
			continue
		}
		if to, ok := s.examine(name, at, fd); ok {
			nodes[i] = newNode(name, to)
			found++
		}
		s.Activity.Add(1)
	}
	if s.entries.Add(found) >= manifest.MaxEntries {
		s.fail(fsys.PathError("read", s.path, manifest.ErrTooManyEntries))
	}
}

// examine returns what a name stands for, unless it is left out.
func (s *scanner) examine(name string, at *visit, fd int) (to target, ok bool) {
	asFile, asDir := true, true
	if !s.Filter.SelectsAll() {
		entryPath := path.Join(at.path, name)
		if asFile, asDir = s.Filter.Selects(entryPath), s.Filter.Enters(entryPath); !asFile && !asDir {
			return to, false
		}
	}
	info, err := fsys.Lstat(fd, name)
	if err != nil {
		if !errors.Is(err, unix.ENOENT) {
			s.failAt("examine", at, name, err)
		}
		return to, false
	}
	to = target{at.dir, name, info}
	if info.IsDir() {
		to.dir, to.name = at.dir.Child(name), "."
	} else if info.IsLink() {
		to, err = s.follow(name, at)
	}
	switch {
	case to.info.IsDir() && !asDir, !to.info.IsDir() && !asFile:
	case err != nil:
		s.failAt("follow the link", at, name, err)
	case to.info.Inode == s.key:
		s.omit(at, name, "the cluster key")
	case !to.info.IsDir() && !to.info.IsRegular():
		s.omit(at, name, "a socket, pipe or device")
	default:
		return to, true
	}
	return to, false
}

func (s *scanner) omit(at *visit, name, kind string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.omitted) < maxOmitted {
		s.omitted = append(s.omitted, fmt.Sprintf("%q is %s", path.Join(at.path, name), kind))
	}
}

// follow returns where a link ends, even when that is not allowed.
func (s *scanner) follow(name string, at *visit) (target, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	to, err := s.resolver.resolve(at.dir, name)
	switch {
	case err != nil:
		return to, err
	case !s.FollowLinks && !to.dir.Within(s.root) && !isHubBlob(at.dir, to):
		return to, ErrLinkOut
	case isPullState(to.dir):
		return to, errors.New("it leads into a pull's own state")
	case !to.info.IsDir():
		return to, nil
	}
	for above := at; above != nil; above = above.parent {
		if above.inode == to.info.Inode {
			return to, errors.New("it leads to a directory that holds it, and so never ends")
		}
	}
	if s.dirLinks++; s.dirLinks > maxDirLinks {
		return to, fmt.Errorf("the tree passes the limit of %d links to directories", maxDirLinks)
	}
	return to, nil
}
