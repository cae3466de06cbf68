package hub

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

const keptVersion = 1

// A keptListing is a file in Config.Listings.
type keptListing struct {
	Version int
	*Snapshot
}

// pinKept asks the endpoint only what a kept listing cannot settle. A commit never
// changes, and a branch is where it was last seen unless the endpoint says otherwise.
func (c *Client) pinKept(ctx context.Context, name Name) (*Snapshot, error) {
	path := filepath.Join(c.config.Listings, fmt.Sprintf("%.16x.json", sha256.Sum256([]byte(c.endpoint.Redacted()+" "+name.String()))))
	kept := c.readKept(path, name)
	if kept != nil && (kept.Commit == name.Revision || c.config.Offline) {
		return kept, nil
	}
	snapshot, err := c.list(ctx, name)
	_, isRefused := errors.AsType[*refusal](err)
	switch {
	case err == nil && !snapshot.Partial:
		if err := writeKept(path, snapshot); err != nil {
			c.config.Logger.Warn("the listing cannot be kept, so a restart will need the Hub", "error", err)
		}
	case err != nil && kept != nil && !isRefused && ctx.Err() == nil:
		c.config.Logger.Warn("going on with the commit that was pinned last", "commit", kept.Commit, "reason", err)
		return kept, nil
	}
	return snapshot, err
}

// readKept returns nil for a file that is missing or not understood.
func (c *Client) readKept(path string, name Name) *Snapshot {
	kept := keptListing{Snapshot: new(Snapshot)}
	text, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(text, &kept) != nil || kept.Version != keptVersion || !commitPattern.MatchString(kept.Commit) {
		return nil
	}
	snapshot := &Snapshot{Commit: kept.Commit, Modified: kept.Modified}
	for _, file := range kept.Files {
		if file == nil || c.add(snapshot, name, file.Path, file.Size, file.Blob) != nil {
			return nil
		}
	}
	return snapshot
}

func writeKept(path string, snapshot *Snapshot) error {
	text, err := json.Marshal(keptListing{keptVersion, snapshot})
	if err = cmp.Or(err, os.MkdirAll(filepath.Dir(path), 0o777)); err != nil {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".listing-")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(text)
	if err = cmp.Or(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}
