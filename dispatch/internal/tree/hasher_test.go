package tree

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// scanWith lists dir once its one file has the given content.
func scanWith(t *testing.T, dir, content string) *Tree {
	check(t, os.WriteFile(dir+"/w", []byte(content), 0o600))
	tree, err := Scan(t.Context(), dir, Options{})
	check(t, err)
	return tree
}

func hashAll(t *testing.T, h *Hasher, tree *Tree) error {
	catalog := h.Catalog(tree)
	defer catalog.Close()
	return catalog.Each(t.Context(), func([]manifest.Hash) error { return nil })
}

func TestFileThatChangedSinceTheScanIsNotHashed(t *testing.T) {
	dir, h := t.TempDir(), NewHasher(true)
	tree := scanWith(t, dir, "old")
	check(t, os.WriteFile(dir+"/w", []byte("new"), 0o600))
	check(t, os.Chtimes(dir+"/w", time.Time{}, time.Unix(1, 0))) // the clock may not have ticked
	if err := hashAll(t, h, tree); !errors.Is(err, manifest.ErrChanged) || len(h.known) > 0 {
		t.Fatalf("got %v, and the hasher knows %v", err, h.known)
	}
}

func TestOldTreeDoesNotEvictTheHashesOfANewOne(t *testing.T) {
	dir, h := t.TempDir(), NewHasher(true)
	old := scanWith(t, dir, "old")
	check(t, hashAll(t, h, old))
	fresh := scanWith(t, dir, "fresh")
	check(t, hashAll(t, h, fresh))
	h.Retain(fresh)
	h.Retain(old)
	if _, ok := h.recall(fresh, []block{{entry: 1}}); !ok || len(h.known) != 1 {
		t.Fatalf("the hasher knows %v", h.known)
	}
}
