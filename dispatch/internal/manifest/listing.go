// Package manifest describes a tree: its listing, the hashes of its chunks and
// its version id, and how a server streams them. It does no I/O of its own.
package manifest

import (
	"errors"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/headrace/headrace/dispatch/internal/codec"
)

// The limits of a listing.
const (
	MaxEntries   = 2_000_000
	MaxName      = 255
	MaxNameBytes = 128 << 20 // of all names together
	MaxDepth     = 1024
	MaxPath      = 32 << 10
	MaxBytes     = 1 << 50
)

// The mode bits that travel. Set-user-id and set-group-id never do.
const (
	FileModeBits = 0o777
	DirModeBits  = 0o1777
)

// Names that pulls keep their state under. No listing holds one.
const (
	StateDir      = ".headrace"
	PartialPrefix = ".headrace-partial."
	// JournalDir exists in StateDir while a commit is unfinished.
	JournalDir = "journal"
	// RecordFile, in StateDir, is replaced by each commit.
	RecordFile = "record"
)

// IsReserved reports whether a name belongs to a pull's state. It ignores case,
// as some file systems do.
func IsReserved(name string) bool {
	return strings.HasPrefix(name, ".") && (strings.EqualFold(name, StateDir) || strings.HasPrefix(name, PartialPrefix))
}

// A Time is a file's time, over the whole range that file systems store.
type Time struct{ Sec, Nsec int64 }

// An Entry is a directory or a regular file.
type Entry struct {
	Name    string // any bytes but slash and NUL
	Size    int64
	Offset  int64 // with the listing's files laid end to end
	ModTime Time
	Parent  int32 // the index of an earlier directory
	Mode    uint16
	IsDir   bool
}

// A Listing is a tree in depth-first order, with each directory's names in
// rising byte order. Entry 0 is the root, which has no name.
type Listing struct {
	Entries      []Entry
	Files, Bytes int64
	// Single means that the source is one file: entry 1, in a made-up root.
	Single bool
	// Hub is nil unless the files come from the Hub.
	Hub *HubCommit
}

// Path returns the path of an entry from the root.
func (l *Listing) Path(index int32) string {
	var names []string
	for ; index != 0; index = l.Entries[index].Parent {
		names = append(names, l.Entries[index].Name)
	}
	slices.Reverse(names)
	return strings.Join(names, "/")
}

// Find returns the index of the file that holds the byte at offset.
func (l *Listing) Find(offset int64) (index int32, ok bool) {
	found := sort.Search(len(l.Entries), func(i int) bool { return l.Entries[i].Offset+l.Entries[i].Size > offset })
	return int32(found), offset >= 0 && found < len(l.Entries)
}

// A Builder makes a listing that keeps every rule and limit. All listings come
// from one, whether from a disk or from a peer.
type Builder struct {
	listing   Listing
	open      []openDir // from the root to the latest directory
	nameBytes int
}

type openDir struct {
	index      int32
	pathLength int
	lastName   string
}

// NewBuilder starts a listing at root, with room for capacity entries.
func NewBuilder(root Entry, single bool, capacity int) *Builder {
	root = Entry{IsDir: true, Mode: root.Mode, ModTime: root.ModTime}
	return &Builder{
		listing: Listing{Entries: append(make([]Entry, 0, capacity), root), Single: single},
		open:    []openDir{{}},
	}
}

// Add appends an entry, sets its Offset and returns its index.
func (b *Builder) Add(entry Entry) (int32, error) {
	l := &b.listing
	for len(b.open) > 1 && b.open[len(b.open)-1].index != entry.Parent {
		b.open = b.open[:len(b.open)-1]
	}
	parent := &b.open[len(b.open)-1]
	pathLength := parent.pathLength + 1 + len(entry.Name)
	b.nameBytes += len(entry.Name)
	switch {
	case parent.index != entry.Parent || entry.Name <= parent.lastName:
		return 0, fmt.Errorf("%q is out of order or listed twice", entry.Name)
	case l.Single && (entry.IsDir || l.Files > 0):
		return 0, errors.New("the listing of one file holds more")
	case len(l.Entries) == MaxEntries:
		return 0, ErrTooManyEntries
	case b.nameBytes > MaxNameBytes:
		return 0, fmt.Errorf("the tree's names take more than the limit of %d bytes", MaxNameBytes)
	case len(b.open) > MaxDepth:
		return 0, ErrTooDeep
	case pathLength > MaxPath:
		return 0, fmt.Errorf("the path to %q is longer than the limit of %d bytes", entry.Name, MaxPath)
	case entry.Size > MaxBytes-l.Bytes:
		return 0, fmt.Errorf("with %q the tree is larger than the limit of 1 PiB", entry.Name)
	}
	if err := CheckName(entry.Name); err != nil {
		return 0, err
	}
	index := int32(len(l.Entries))
	parent.lastName, entry.Offset = entry.Name, l.Bytes
	l.Entries = append(l.Entries, entry)
	if entry.IsDir {
		b.open = append(b.open, openDir{index: index, pathLength: pathLength})
	} else {
		l.Files++
		l.Bytes += entry.Size
	}
	return index, nil
}

// Listing returns the result. The builder must not be used again.
func (b *Builder) Listing() *Listing { return &b.listing }

// Limits that a scan can meet before it builds a listing.
var (
	ErrTooManyEntries = fmt.Errorf("the tree has more than the limit of %d files and directories", MaxEntries)
	ErrTooDeep        = fmt.Errorf("the tree is deeper than the limit of %d levels", MaxDepth)
)

// CheckName refuses what could lead out of a directory or into the state of a pull.
func CheckName(name string) error {
	if name == "" || name == "." || name == ".." || len(name) > MaxName ||
		strings.IndexByte(name, '/') >= 0 || strings.IndexByte(name, 0) >= 0 || IsReserved(name) {
		return fmt.Errorf("%q cannot be the name of a file in a tree", name)
	}
	return nil
}

// EncodeEntry writes the entry that has the given index.
func EncodeEntry(e codec.Encoder, index int32, entry *Entry) {
	e.Uint(int64(index - entry.Parent))
	e.Text(entry.Name)
	e.Bool(entry.IsDir)
	e.Uint(int64(entry.Mode))
	e.Int(entry.ModTime.Sec)
	e.Uint(entry.ModTime.Nsec)
	e.Uint(entry.Size)
}

// DecodeEntry reads the entry that has the given index. It checks the name and
// that the parent comes earlier, but not that the parent is a directory.
func DecodeEntry(d *codec.Decoder, index int32) Entry {
	var entry Entry
	entry.Parent = index - int32(d.Uint("the distance to a parent", int64(index)))
	entry.Name = d.Text("the length of a name", MaxName)
	entry.IsDir = d.Bool()
	modeBits, maxSize := int64(FileModeBits), int64(MaxBytes)
	if entry.IsDir {
		modeBits, maxSize = DirModeBits, 0
	}
	entry.Mode = uint16(d.Uint("a mode", modeBits))
	entry.ModTime = Time{d.Int(), d.Uint("a count of nanoseconds", 999_999_999)}
	entry.Size = d.Uint("a size", maxSize)
	if index == 0 {
		if !entry.IsDir || entry.Name != "" {
			d.Fail("the first entry is not the root")
		}
	} else if err := CheckName(entry.Name); err != nil {
		d.Fail("%w", err)
	} else if entry.Parent == index {
		d.Fail("%q is its own parent", entry.Name)
	}
	return entry
}
