package upstream

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/headrace/headrace/dispatch/internal/glob"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/tree"
)

const (
	fileMode = 0o644
	dirMode  = 0o755
)

// A Selection is what a filter takes of a snapshot, and how to read it.
type Selection struct {
	Listing *manifest.Listing
	Name    string
	Streams int
	// Omitted has the path of a file that was left out for its name, if any was.
	Omitted string
	ReadOptions

	files []*File // for each entry; nil for a directory
}

// ReadOptions configures the reads of a selection.
type ReadOptions struct {
	// Timeout is how long a range may go without a byte, over all its attempts.
	Timeout time.Duration
	// WholeFiles is for a source that has given ErrNoRanges.
	WholeFiles bool
	Pulse      *Pulse
}

// Select lists the files as a scan of the same tree would, so that they get the
// same version id.
func (s *Snapshot) Select(ctx context.Context, filter glob.Filter, opts ReadOptions) (*Selection, error) {
	selected := &Selection{Name: s.Name, Streams: max(s.Streams, 1), ReadOptions: opts}
	var named []namedFile
	for i := range s.Files {
		file := &s.Files[i]
		names := strings.Split(strings.TrimSuffix(file.Path, "/"), "/")
		switch bad := slices.IndexFunc(names, func(name string) bool { return manifest.CheckName(name) != nil }); {
		case bad < 0 && file.Size >= 0:
			named = append(named, namedFile{names, file})
		case !filter.Selects(file.Path):
		case bad >= 0 && manifest.IsReserved(names[bad]):
			selected.Omitted = file.Path
		default:
			return nil, fmt.Errorf("%q, of %d bytes, cannot be a file in a tree; exclude it", file.Path, file.Size)
		}
	}
	whole, files, err := s.build(named, filter)
	if err != nil {
		return nil, err
	}
	part, err := tree.Virtual(whole, nil).Select(ctx, "", filter)
	if err != nil {
		return nil, err
	}
	selected.Listing = part.Listing
	for i := range part.Listing.Entries {
		selected.files = append(selected.files, files[part.InWhole(int32(i))])
	}
	return selected, nil
}

type namedFile struct {
	names []string
	*File
}

func (f namedFile) isDir() bool { return strings.HasSuffix(f.Path, "/") }

func (s *Snapshot) build(named []namedFile, filter glob.Filter) (*manifest.Listing, []*File, error) {
	slices.SortFunc(named, func(a, b namedFile) int { return cmp.Or(slices.Compare(a.names, b.names), cmp.Compare(a.Path, b.Path)) })
	var latest manifest.Time // which directories get, having no time of their own
	for _, file := range named {
		latest.Sec = max(latest.Sec, file.ModTime.Unix())
	}
	builder := manifest.NewBuilder(manifest.Entry{Mode: dirMode, ModTime: latest}, s.Single, len(named)+1)
	files, blobs := []*File{nil}, []string{""}
	openNames, openDirs := []string{}, []int32{0}
	for _, file := range named {
		dirs := file.names
		if !file.isDir() {
			dirs = dirs[:len(dirs)-1]
		}
		shared := 0
		for shared < min(len(dirs), len(openNames)) && dirs[shared] == openNames[shared] {
			shared++
		}
		openNames, openDirs = dirs, openDirs[:shared+1]
		for _, name := range dirs[shared:] {
			index, err := builder.Add(manifest.Entry{Name: name, Parent: openDirs[len(openDirs)-1], IsDir: true, Mode: dirMode, ModTime: latest})
			if err != nil {
				return nil, nil, fmt.Errorf("the directory of %q: %w", file.Path, err)
			}
			openDirs, files, blobs = append(openDirs, index), append(files, nil), append(blobs, "")
		}
		if file.isDir() || !filter.Selects(file.Path) {
			continue
		}
		_, err := builder.Add(manifest.Entry{
			Name: file.names[len(dirs)], Parent: openDirs[len(dirs)], Size: file.Size, Mode: fileMode,
			ModTime: manifest.Time{Sec: file.ModTime.Unix(), Nsec: int64(file.ModTime.Nanosecond())},
		})
		if err != nil {
			return nil, nil, fmt.Errorf("%q: %w", file.Path, err)
		}
		files, blobs = append(files, file.File), append(blobs, file.Pin)
	}
	listing := builder.Listing()
	if s.Single && listing.Files == 0 {
		return nil, nil, tree.ErrNothingSelected
	}
	if s.Hub != nil {
		hub := *s.Hub
		hub.Blobs, listing.Hub = blobs, &hub
	}
	return listing, files, nil
}

// File returns the file of an entry, or nil for a directory.
func (s *Selection) File(entry int32) *File { return s.files[entry] }

// Paths returns those of all files.
func (s *Selection) Paths() (paths []string) {
	for _, file := range s.files {
		if file != nil {
			paths = append(paths, file.Path)
		}
	}
	return paths
}

// Only narrows a selection to the files with the given sorted paths.
func (s *Selection) Only(ctx context.Context, paths []string) (*Selection, error) {
	part := Snapshot{Name: s.Name, Single: s.Listing.Single, Hub: s.Listing.Hub, Streams: s.Streams}
	for _, file := range s.files {
		if file == nil {
			continue
		}
		if _, ok := slices.BinarySearch(paths, file.Path); ok {
			part.Files = append(part.Files, *file)
		}
	}
	return part.Select(ctx, glob.Filter{}, s.ReadOptions)
}
