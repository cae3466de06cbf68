package tree

import (
	"path"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// A virtual tree is one that no scan found, such as a download under way.
type virtual struct {
	open func(index int32) (fd int, _ error)
	// whole has each entry's index in the listing that Virtual was given.
	whole []int32
}

// Virtual returns a tree whose files open gives. It can be selected from and
// read, but not hashed or checked.
func Virtual(listing *manifest.Listing, open func(index int32) (fd int, _ error)) *Tree {
	whole := make([]int32, len(listing.Entries))
	for i := range whole {
		whole[i] = int32(i)
	}
	return &Tree{Listing: listing, origins: make([]origin, len(whole)), virtual: &virtual{open, whole}}
}

// InWhole returns the index that an entry of a virtual tree, or of a part of
// one, has in the listing that Virtual was given.
func (t *Tree) InWhole(index int32) int32 { return t.virtual.whole[index] }

// inherit makes t the virtual part of from that has root and the kept entries.
func (t *Tree) inherit(from *Tree, root int32, kept []bool) {
	t.virtual = &virtual{from.virtual.open, pick(from.virtual.whole, root, kept)}
	if from.Listing.Hub != nil {
		hub := *from.Listing.Hub
		hub.Subdir, hub.Blobs = path.Join(hub.Subdir, from.Listing.Path(root)), pick(hub.Blobs, root, kept)
		t.Listing.Hub = &hub
	}
}

func pick[T any](all []T, root int32, kept []bool) []T {
	picked := []T{all[root]}
	for i := int(root) + 1; i < len(all); i++ {
		if kept[i] {
			picked = append(picked, all[i])
		}
	}
	return picked
}
