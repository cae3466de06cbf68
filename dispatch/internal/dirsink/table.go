package dirsink

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// An action is what a commit does to an entry.
type action uint8

const (
	// install moves the staged file, or the whole staged directory, into DEST.
	install action = 1 << iota
	// remove deletes a file, or a directory if it is empty.
	remove
	// setAside modifies both: what is in DEST is kept in the state directory.
	setAside
	// touch sets the mode and time, and syncs.
	touch

	allActions = install | remove | setAside | touch
)

// A table is everything in DEST that is a pull's: the listing, and after it what
// earlier pulls left. Stored, it is the journal of a commit, and under another
// name the record of one that is over.
type table struct {
	version  string
	aside    string // the directory, in asideDir, of this commit
	root     manifest.Entry
	listed   []manifest.Entry
	leftover []manifest.Entry
	actions  []action
	dirs     []*fsys.Dir // nil for files
}

var tableFormat = codec.Format{Name: "headrace commit", Version: 1}

const maxTable = 4 * manifest.MaxEntries

func newTable(listed []manifest.Entry) *table {
	t := &table{root: listed[0], listed: listed, actions: make([]action, len(listed)), dirs: make([]*fsys.Dir, len(listed))}
	t.dirs[0] = new(fsys.Dir)
	for i := 1; i < len(listed); i++ {
		if entry := &listed[i]; entry.IsDir {
			t.dirs[i] = t.dirs[entry.Parent].Child(entry.Name)
		}
	}
	return t
}

func (t *table) len() int32 { return int32(len(t.actions)) }

func (t *table) entry(index int32) *manifest.Entry {
	switch {
	case index == 0:
		return &t.root
	case int(index) < len(t.listed):
		return &t.listed[index]
	}
	return &t.leftover[int(index)-len(t.listed)]
}

// place returns the directory and the name of any entry but the root.
func (t *table) place(index int32) (*fsys.Dir, string) {
	entry := t.entry(index)
	return t.dirs[entry.Parent], entry.Name
}

func (t *table) path(index int32) string {
	return t.dirs[t.entry(index).Parent].Path(t.entry(index).Name)
}

func (t *table) add(entry manifest.Entry, todo action) int32 {
	var dir *fsys.Dir
	if entry.IsDir {
		dir = t.dirs[entry.Parent].Child(entry.Name)
	}
	t.leftover, t.actions, t.dirs = append(t.leftover, entry), append(t.actions, todo), append(t.dirs, dir)
	return t.len() - 1
}

// store writes the table to a new file, and returns it open.
func (t *table) store(dir int, name string) (*os.File, error) {
	fd, err := fsys.Open(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, 0o660)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), name)
	err = tableFormat.Write(file, func(e codec.Encoder) {
		e.Text(t.version)
		e.Text(t.aside)
		e.Uint(int64(t.len()))
		for i := range t.len() {
			manifest.EncodeEntry(e, i, t.entry(i))
			e.Uint(int64(t.actions[i]))
		}
	})
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// loadTable returns what store wrote.
func loadTable(dir int, name string) (*table, error) {
	var entries []manifest.Entry
	var actions []action
	version, aside, err := readTable(dir, name, func(entry manifest.Entry, todo action) error {
		entries, actions = append(entries, entry), append(actions, todo)
		return nil
	})
	if err != nil {
		return nil, err
	}
	t := newTable(entries)
	t.version, t.aside, t.actions = version, aside, actions
	return t, nil
}

// readTable calls visit for each entry of a stored table, in order. A parent
// that it names is a directory.
func readTable(dir int, name string, visit func(manifest.Entry, action) error) (version, aside string, _ error) {
	fd, err := fsys.Open(dir, name, unix.O_RDONLY, 0)
	if err != nil {
		return "", "", err
	}
	file := os.NewFile(uintptr(fd), name)
	defer file.Close()
	d, err := tableFormat.Open(file)
	if err != nil {
		return "", "", err
	}
	return decodeTable(d, visit)
}

func decodeTable(d *codec.Decoder, visit func(manifest.Entry, action) error) (version, aside string, _ error) {
	version = d.Text("the length of a version id", manifest.MaxName)
	aside = d.Text("the length of a name", manifest.MaxName)
	if err := manifest.CheckName(aside); err != nil {
		d.Fail("%w", err)
	}
	count := int32(d.Uint("the number of entries", maxTable))
	if count == 0 {
		d.Fail("it has no root")
	}
	var isDir []bool
	for i := range count {
		entry := manifest.DecodeEntry(d, i)
		todo := action(d.Uint("an action", int64(allActions)))
		if isDir = append(isDir, entry.IsDir); !isDir[entry.Parent] {
			d.Fail("the parent of %q is a file", entry.Name)
		}
		if d.Err() != nil {
			break
		}
		if err := visit(entry, todo); err != nil {
			return "", "", err
		}
	}
	return version, aside, d.Err()
}
