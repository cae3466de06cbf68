package hub

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// pinOffline lists a commit from the cache. Unless the Hub's client has stored
// the commit's listing there, that is only as much as has been downloaded.
func (c *Client) pinOffline(name Name) (*Snapshot, error) {
	cache := c.config.Cache
	commit := cache.Resolve(name)
	dir := cache.SnapshotDir(name.Repo, commit)
	info, err := os.Stat(dir)
	if cache == "" || commit == "" || err != nil {
		return nil, refuse(fs.ErrNotExist, "HF_HUB_OFFLINE is set, and the Hub's cache %q does not have %s", cache, name)
	}
	snapshot := &Snapshot{Commit: commit, Modified: info.ModTime()}
	if stored := readStoredTree(filepath.Join(cache.RepoDir(name.Repo), "trees", commit+".json")); stored != nil {
		for path, file := range stored {
			if file.SHA256 != "" {
				file.Blob = file.SHA256
			}
			if err := c.add(snapshot, name, path, file.Size, file.Blob); err != nil {
				return nil, err
			}
		}
		return snapshot, nil
	}
	snapshot.Partial = true
	c.config.Logger.Info("HF_HUB_OFFLINE is set, so the model is taken to be what the Hub's cache has of it", "dir", dir)
	err = fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		blob, err := os.Readlink(filepath.Join(dir, path))
		if err != nil {
			return fmt.Errorf("HF_HUB_OFFLINE is set, and the hash of %q is not known; give %q as the source", path, dir)
		}
		info, err := os.Stat(filepath.Join(dir, path))
		if err != nil {
			return err
		}
		return c.add(snapshot, name, path, info.Size(), filepath.Base(blob))
	})
	if err != nil {
		return nil, err
	}
	return snapshot, nil
}

type storedFile struct {
	Size   int64  `json:"size"`
	Blob   string `json:"blob_id"`
	SHA256 string `json:"lfs_sha256"`
}

// readStoredTree returns nil for a file that is missing or not understood.
func readStoredTree(path string) map[string]storedFile {
	var tree struct {
		Version int                   `json:"format_version"`
		Files   map[string]storedFile `json:"files"`
	}
	if text, err := os.ReadFile(path); err != nil || json.Unmarshal(text, &tree) != nil || tree.Version != 1 {
		return nil
	}
	return tree.Files
}
