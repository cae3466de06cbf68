package store

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sort"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"
)

// A Query asks for a page of keys.
type Query struct {
	Prefix, Delimiter string
	// After is the key or common prefix that the page follows.
	After string
	Limit int
}

// CommonPrefix returns what a key is rolled up into, or "".
func (q Query) CommonPrefix(key string) string {
	if rest, ok := strings.CutPrefix(key, q.Prefix); ok && q.Delimiter != "" {
		if i := strings.Index(rest, q.Delimiter); i >= 0 {
			return key[:len(q.Prefix)+i+len(q.Delimiter)]
		}
	}
	return ""
}

// A Page is an answer to a Query.
type Page struct {
	Objects  []Info
	Prefixes []string
	// Next is the After of the next page, or empty if there is none.
	Next string
}

// List reads only the directories that the page's keys are in, and those above them.
func (b *Bucket) List(ctx context.Context, q Query) (Page, error) {
	l := lister{Query: q, ctx: ctx, bucket: b, skip: q.CommonPrefix(q.After)}
	base := q.Prefix[:strings.LastIndexByte(q.Prefix, '/')+1]
	if q.Limit == 0 || base != "" && checkKey(base) != nil {
		return Page{}, nil
	}
	d, err := b.dir.walk(base)
	if err == nil {
		defer d.close()
		err = l.visit(d, base)
	}
	if errors.Is(err, errStop) {
		l.page.Next = l.last
	} else if err != nil && !absent(err) {
		return Page{}, err
	}
	return l.page, nil
}

type lister struct {
	Query
	ctx    context.Context
	bucket *Bucket
	page   Page
	last   string
	// skip is a common prefix that has been given.
	skip string
}

// visit goes through a directory in the order of keys. It returns errStop at the first that the page has no room for.
func (l *lister) visit(d dir, base string) error {
	names, err := l.bucket.store.listings.names(d)
	if err != nil {
		return err
	}
	from := max(l.After, l.Prefix)
	i := sort.Search(len(names), func(i int) bool {
		return base+names[i] >= from || strings.HasSuffix(names[i], "/") && strings.HasPrefix(from, base+names[i])
	})
	for ; i < len(names) && err == nil; i++ {
		key := base + names[i]
		switch {
		case !strings.HasPrefix(key, l.Prefix):
			return nil
		case l.skip != "" && strings.HasPrefix(key, l.skip):
			i += sort.Search(len(names)-i, func(j int) bool { return !strings.HasPrefix(base+names[i+j], l.skip) }) - 1
		case len(key) <= MaxKey:
			err = l.take(d, key, names[i])
		}
	}
	return err
}

func (l *lister) take(d dir, key, name string) error {
	if prefix := l.CommonPrefix(key); prefix != "" {
		if err := l.findAny(d, key, name); !errors.Is(err, errStop) {
			return err
		} else if err := l.reserve(prefix); err != nil {
			return err
		}
		l.page.Prefixes, l.skip = append(l.page.Prefixes, prefix), prefix
		return nil
	}
	if strings.HasSuffix(name, "/") {
		return l.enter(d, key, name, l.visit)
	}
	if key <= l.After {
		return nil
	}
	info, err := l.bucket.describeIn(d, key)
	if absent(err) {
		return nil
	} else if err != nil {
		return err
	} else if err := l.reserve(key); err != nil {
		return err
	}
	l.page.Objects = append(l.page.Objects, info)
	return nil
}

func (l *lister) reserve(key string) error {
	if len(l.page.Objects)+len(l.page.Prefixes) == l.Limit {
		return errStop
	}
	l.last = key
	return nil
}

// enter fails at a directory that it may not read, since a listing with a hole could make a sync delete.
func (l *lister) enter(d dir, key, name string, visit func(dir, string) error) error {
	sub, err := d.sub(strings.TrimSuffix(name, "/"))
	if absent(err) || err != nil && name == "lost+found/" {
		return nil
	} else if err != nil {
		return fmt.Errorf("list %q: %w", key, err)
	}
	defer sub.close()
	if err := l.ctx.Err(); err != nil {
		return err
	}
	return visit(sub, key)
}

// findAny returns errStop if an entry is an object or has one below it.
func (l *lister) findAny(d dir, key, name string) error {
	switch {
	case len(key) > MaxKey:
		return nil
	case strings.HasSuffix(name, "/"):
		return l.enter(d, key, name, func(sub dir, base string) error {
			return sub.each(func(entry fs.DirEntry) error {
				name, ok := listedName(entry)
				if !ok {
					return nil
				} else if entry.Type().IsRegular() && len(base)+len(name) <= MaxKey {
					return errStop
				}
				return l.findAny(sub, base+name, name)
			})
		})
	}
	if _, err := l.bucket.describeIn(d, key); absent(err) {
		return nil
	} else if err != nil {
		return err
	}
	return errStop
}

func (b *Bucket) describeIn(d dir, key string) (Info, error) {
	if key == "" {
		return Info{}, unix.ENOENT
	}
	lock := b.lock(key)
	lock.RLock()
	defer lock.RUnlock()
	fd, info, err := b.findIn(d, key, maxLinks)
	if err == nil {
		_ = unix.Close(fd)
	} else if errors.Is(err, unix.EACCES) { // an object all the same, though it cannot be read
		_, name := split(key)
		st, err := d.stat(name)
		return describe(key, &st, nil), err
	}
	return info, err
}

// listedName returns what an entry adds to a key, so that names sort as their keys do.
func listedName(entry fs.DirEntry) (name string, ok bool) {
	switch name = entry.Name(); {
	case name == folderFile && !entry.IsDir():
		return "", true
	case reserved(name) || !utf8.ValidString(name):
		return "", false
	case entry.IsDir():
		return name + "/", true
	}
	return name, entry.Type()&^fs.ModeSymlink == 0
}

const (
	// A directory of more than cachedFrom names takes several pages, each of which would read and sort it all.
	cachedFrom     = 2000
	maxCachedNames = 4 << 20
)

// A listingCache keeps the sorted names of large directories until they change.
type listingCache struct {
	mu       sync.Mutex
	listings map[inode]listing
	total    int
}

type inode struct{ device, number uint64 }

type listing struct {
	changed int64
	names   []string
}

func (c *listingCache) names(d dir) (names []string, err error) {
	began := time.Now()
	st, err := fstat(int(d))
	if err != nil {
		return nil, err
	}
	id, changed := inode{uint64(st.Dev), st.Ino}, st.Ctim.Nano() //nolint:unconvert // Dev is narrower on macOS
	c.mu.Lock()
	cached, ok := c.listings[id]
	c.mu.Unlock()
	if ok && cached.changed == changed {
		return cached.names, nil
	}
	err = d.each(func(entry fs.DirEntry) error {
		if name, ok := listedName(entry); ok {
			names = append(names, name)
		}
		return nil
	})
	slices.Sort(names)
	names = slices.Compact(names) // a name that is replaced meanwhile may be read twice
	// A change within the same tick of the file system's clock, which may be 2 s, would go unseen.
	if err == nil && len(names) > cachedFrom && began.Sub(time.Unix(0, changed)) > 2*time.Second {
		c.keep(id, listing{changed, names})
	}
	return names, err
}

func (c *listingCache) keep(id inode, l listing) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.total += len(l.names) - len(c.listings[id].names)
	if c.listings == nil || c.total > maxCachedNames {
		c.listings, c.total = map[inode]listing{}, len(l.names)
	}
	c.listings[id] = l
}
