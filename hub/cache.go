package hub

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
)

// A Cache is a directory in the layout of the Hub's own client. "" is no cache.
type Cache string

// BlobsDir is where a repository's directory holds its files under their hashes.
const BlobsDir = "blobs"

const snapshotsDir = "snapshots"

// RepoDir returns the directory of a repository, whose name must be valid.
func (c Cache) RepoDir(repo string) string {
	return filepath.Join(string(c), "models--"+strings.ReplaceAll(repo, "/", "--"))
}

// SnapshotDir returns the directory that has a commit's files under their paths.
func (c Cache) SnapshotDir(repo, commit string) string {
	return filepath.Join(c.RepoDir(repo), snapshotsDir, commit)
}

func (c Cache) refPath(name Name) string {
	return filepath.Join(c.RepoDir(name.Repo), "refs", name.Revision)
}

// Resolve returns the commit that a name stands for in the cache, or "".
func (c Cache) Resolve(name Name) string {
	if commitPattern.MatchString(name.Revision) {
		return name.Revision
	}
	ref, _ := os.ReadFile(c.refPath(name))
	return commitPattern.FindString(strings.TrimSpace(string(ref)))
}

// Find returns where the cache has a file, or "". The bytes there are unchecked.
func (c Cache) Find(repo, commit, file, blob string) string {
	if c == "" {
		return ""
	}
	// A cache without links has the bytes in its snapshots.
	for _, place := range []string{filepath.Join(c.RepoDir(repo), BlobsDir, blob), filepath.Join(c.SnapshotDir(repo, commit), file)} {
		if _, err := os.Stat(place); err == nil {
			return place
		}
	}
	return ""
}

// Links are some or all files of a commit.
type Links struct {
	Name   Name
	Commit string
	// Blobs has the hash of each file, by its path.
	Blobs map[string]string
}

// Validate refuses all that could lead out of the repository's directory.
func (l Links) Validate() error {
	if !commitPattern.MatchString(l.Commit) {
		return fmt.Errorf("%.100q is not a commit", l.Commit)
	}
	for file, blob := range l.Blobs {
		if !isPath(file) || !blobPattern.MatchString(blob) {
			return fmt.Errorf("%.200q, with the hash %.100q, cannot be a file of a model", file, blob)
		}
	}
	return l.Name.Validate()
}

// IsLinked reports whether Link has nothing to do.
func (c Cache) IsLinked(l Links) bool {
	missing, needsRef := c.lacks(l)
	return len(missing) == 0 && !needsRef
}

// lacks returns the targets of the links to be made, by their paths.
func (c Cache) lacks(l Links) (missing map[string]string, needsRef bool) {
	snapshot, missing := c.SnapshotDir(l.Name.Repo, l.Commit), map[string]string{}
	for file, blob := range l.Blobs {
		target := strings.Repeat("../", 2+strings.Count(file, "/")) + path.Join(BlobsDir, blob)
		if found, _ := os.Readlink(filepath.Join(snapshot, file)); found != target {
			missing[file] = target
		}
	}
	ref, _ := os.ReadFile(c.refPath(l.Name))
	return missing, !commitPattern.MatchString(l.Name.Revision) && string(ref) != l.Commit
}

// Link adds files whose blobs are in place to their commit's snapshot, and then
// points the revision at the commit, all durably. A new snapshot appears whole.
//
// Where the snapshot has a file with other bytes in place of a link, as an editor
// leaves it, setAside first gets its path below the repository's directory.
func (c Cache) Link(l Links, setAside func(path string) error) error {
	if err := l.Validate(); err != nil {
		return err
	}
	missing, needsRef := c.lacks(l)
	if len(missing) == 0 && !needsRef {
		return nil
	}
	snapshot := c.SnapshotDir(l.Name.Repo, l.Commit)
	for file := range missing {
		if isEdited(filepath.Join(snapshot, file), l.Blobs[file]) {
			if err := setAside(path.Join(snapshotsDir, l.Commit, file)); err != nil {
				return err
			}
		}
	}
	w := linker{repo: c.RepoDir(l.Name.Repo), unsynced: map[string]bool{}}
	scratch, err := os.MkdirTemp(w.repo, ".links-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	if err := w.addLinks(filepath.Join(scratch, "snapshot"), snapshot, missing); err != nil || !needsRef {
		return err
	}
	return w.setRef(filepath.Join(scratch, "ref"), c.refPath(l.Name), l.Commit)
}

// isEdited reports whether name is a regular file that lacks a blob's hash.
func isEdited(name, blob string) bool {
	info, err := os.Lstat(name)
	if err != nil || !info.Mode().IsRegular() {
		return false
	}
	file, err := os.Open(name)
	if err != nil {
		return true
	}
	defer file.Close()
	check := (&File{Size: info.Size(), Blob: blob}).NewCheck()
	_, err = io.Copy(check, file)
	return err != nil || check.Verify() != nil
}

// A linker makes things aside, and renames them into place.
type linker struct {
	repo     string
	unsynced map[string]bool // directories
}

func (w linker) addLinks(aside, snapshot string, targets map[string]string) error {
	if err := os.Mkdir(aside, 0o777); err != nil {
		return err
	}
	for file, target := range targets {
		link := filepath.Join(aside, file)
		if err := errors.Join(w.makeRoom(link), os.Symlink(target, link)); err != nil {
			return err
		}
	}
	if err := w.sync(); err != nil {
		return err
	}
	if err := w.move(aside, snapshot); err == nil {
		return w.sync()
	} else if !errors.Is(err, fs.ErrExist) {
		return err
	}
	for file := range targets {
		if err := w.move(filepath.Join(aside, file), filepath.Join(snapshot, file)); err != nil {
			return err
		}
	}
	return w.sync()
}

// setRef writes no newline, which the Hub's client would take for part of the commit.
func (w linker) setRef(aside, ref, commit string) error {
	if err := errors.Join(os.WriteFile(aside, []byte(commit), 0o666), syncPath(aside)); err != nil {
		return err
	}
	if err := w.move(aside, ref); err != nil {
		return err
	}
	return w.sync()
}

func (w linker) makeRoom(name string) error {
	for dir := name; dir != w.repo; w.unsynced[dir] = true {
		dir = filepath.Dir(dir)
	}
	return os.MkdirAll(filepath.Dir(name), 0o777)
}

func (w linker) move(from, to string) error {
	if err := w.makeRoom(to); err != nil {
		return err
	}
	return os.Rename(from, to)
}

func (w linker) sync() error {
	defer clear(w.unsynced)
	for dir := range w.unsynced {
		if err := syncPath(dir); err != nil {
			return err
		}
	}
	return nil
}

func syncPath(name string) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := file.Sync(); !errors.Is(err, syscall.EINVAL) { // some file systems cannot sync a directory
		return err
	}
	return nil
}
