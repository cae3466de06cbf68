package hub

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"
)

// The limits of a listing.
const (
	MaxEntries   = 2_000_000
	maxPages     = 100_000
	maxPageBytes = 64 << 20
	maxPathBytes = 128 << 20 // of all paths together
)

// A Snapshot is one commit of a repository.
type Snapshot struct {
	Commit string
	// Modified is the commit's time, or that of the listing if the endpoint gives none.
	Modified time.Time
	Files    []*File
	// Partial means that Files are those of a cache, and the commit may have more.
	Partial bool `json:"-"`
}

// Pin finds the commit that a name stands for now, and lists it.
func (c *Client) Pin(ctx context.Context, name Name) (*Snapshot, error) {
	if err := name.Validate(); err != nil {
		return nil, err
	}
	if c.config.Listings != "" {
		return c.pinKept(ctx, name)
	}
	return c.list(ctx, name)
}

func (c *Client) list(ctx context.Context, name Name) (*Snapshot, error) {
	if c.config.Offline {
		return c.pinOffline(name)
	}
	api := c.base + "/api/models/" + name.Repo
	var revision struct{ SHA, LastModified string }
	if _, err := c.getJSON(ctx, name, api+"/revision/"+url.PathEscape(name.Revision), &revision); err != nil {
		return nil, err
	}
	if !commitPattern.MatchString(revision.SHA) || commitPattern.MatchString(name.Revision) && revision.SHA != name.Revision {
		return nil, fmt.Errorf("list %s: %s gives %.100q as its commit", name, c.endpoint.Host, revision.SHA)
	}
	snapshot := &Snapshot{Commit: revision.SHA, Modified: time.Now()}
	if modified, err := time.Parse(time.RFC3339, revision.LastModified); err == nil {
		snapshot.Modified = modified
	}
	entries, pathBytes, seen := 0, 0, map[string]bool{}
	for next := api + "/tree/" + snapshot.Commit + "?recursive=true&expand=false"; next != ""; {
		if seen[next] || len(seen) == maxPages {
			return nil, fmt.Errorf("list %s: its pages never end", name)
		}
		seen[next] = true
		var page []treeEntry
		var err error
		if next, err = c.getJSON(ctx, name, next, &page); err != nil {
			return nil, err
		}
		for _, entry := range page {
			if entries, pathBytes = entries+1, pathBytes+len(entry.Path); entries > MaxEntries || pathBytes > maxPathBytes {
				return nil, fmt.Errorf("list %s: it is over the limit of %d entries or %d bytes of paths", name, MaxEntries, maxPathBytes)
			}
			if entry.Type != "file" {
				continue
			}
			if entry.LFS.OID != "" { // the outer one is that of git's pointer
				entry.OID = entry.LFS.OID
			}
			if err := c.add(snapshot, name, entry.Path, entry.Size, entry.OID); err != nil {
				return nil, err
			}
		}
	}
	return snapshot, nil
}

type treeEntry struct {
	Type, Path, OID string
	Size            int64
	LFS             struct{ OID string }
}

func (c *Client) add(to *Snapshot, name Name, path string, size int64, blob string) error {
	switch {
	case strings.HasPrefix(blob, "*"): // the hashes are hidden from those who may not have the files
		return c.gated(name)
	case !isPath(path) || size < 0:
		return fmt.Errorf("list %s: %.200q, of %d bytes, cannot be a file", name, path, size)
	case !blobPattern.MatchString(blob):
		return fmt.Errorf("list %s: %.200q has no hash to be checked against, but %.100q", name, path, blob)
	}
	to.Files = append(to.Files, &File{Path: path, Size: size, Blob: blob, client: c, name: name, commit: to.Commit})
	return nil
}

var nextPattern = regexp.MustCompile(`<([^>]*)>[^<]*;\s*rel="?next\b`)

// getJSON returns the address of the next page, if there is one.
func (c *Client) getJSON(ctx context.Context, name Name, address string, into any) (next string, _ error) {
	var text []byte
	response, err := c.do(ctx, call{method: http.MethodGet, address: address, read: func(response *http.Response) (err error) {
		text, err = c.readBody(response, maxPageBytes+1)
		return err
	}})
	if err != nil {
		return "", fmt.Errorf("list %s: %w", name, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", c.explain(response, name, "")
	}
	if len(text) > maxPageBytes {
		return "", fmt.Errorf("list %s: a page is over the limit of %d bytes", name, maxPageBytes)
	}
	if err := json.Unmarshal(text, into); err != nil {
		return "", fmt.Errorf("list %s: %q does not answer as the Hub does; check HF_ENDPOINT: %w", name, response.Request.URL.Host, err)
	}
	links := strings.Join(response.Header.Values("Link"), ",")
	link := nextPattern.FindStringSubmatch(links)
	if link == nil {
		return "", nil
	}
	page, err := response.Request.URL.Parse(link[1])
	if err != nil || len(link[1]) > maxLink {
		return "", fmt.Errorf("list %s: %q gives a malformed address for the next page", name, response.Request.URL.Host)
	}
	return page.String(), nil
}

const maxLink = 8 << 10
