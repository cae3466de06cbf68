package dirsink

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// commitLabel follows the version id in a record. A commit names a tree only
// together with the part of it that was selected.
func commitLabel(commit, selection string) string {
	if commit == "" {
		return ""
	}
	return fmt.Sprintf(" %s %.16x", commit, sha256.Sum256([]byte(selection)))
}

// Recorded returns the version id that the last pull left in a directory, and its
// Hub commit if it made that selection. It vouches for no file.
func Recorded(dest, selection string) (version, commit string) {
	state, err := fsys.OpenDirPath(dest + "/" + manifest.StateDir)
	if err != nil {
		return "", ""
	}
	defer fsys.Close(state)
	recorded, _, err := readTable(state, manifest.RecordFile, func(manifest.Entry, action) error { return nil })
	if err != nil {
		return "", ""
	}
	version, label, _ := strings.Cut(recorded, " ")
	if commit, _, _ = strings.Cut(label, " "); recorded != version+commitLabel(commit, selection) {
		commit = ""
	}
	return version, commit
}

// openFinished returns a home that has no state and no stage.
func openFinished(dest, fileName string, hasStore bool) (_ *home, err error) {
	h, outer := newHome(dest), dest
	switch info, _ := fsys.StatPath(dest); {
	case hasStore:
		h.layout = inStore
	case fileName == "":
		h.layout = existingTree
	case info.IsDir():
		h.layout, h.name = oneFile, fileName
	default:
		h.layout = oneFile
		outer, h.name = splitPath(dest)
	}
	h.outer, err = fsys.OpenDirPath(outer)
	return h, fsys.PathError("relay from", dest, err)
}
