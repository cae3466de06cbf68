package dispatch_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/dispatch/internal/codec"
)

// setAside returns the directory of the only commit that has set files aside.
func setAside(t *testing.T, dest string) string {
	t.Helper()
	commits, _ := filepath.Glob(dest + "/.headrace/replaced/*")
	want(t, "commits that set files aside", len(commits), 1)
	return commits[0]
}

func TestOnlyDifferingChunksAreFetched(t *testing.T) {
	content := random(1, 5*mib+100)
	source := files{"big": content, "small": "small"}.write(t)
	addr := serve(t, source).addr
	for name, c := range map[string]struct {
		change  func(dest string)
		fetched int64
	}{
		"first chunk, same size and time": {func(dest string) { overwrite(t, dest+"/big", 0, "damage") }, mib},
		"last chunk, same size and time":  {func(dest string) { overwrite(t, dest+"/big", 5*mib, "damage") }, 100},
		"across two chunks":               {func(dest string) { overwrite(t, dest+"/big", 3*mib-3, "damage") }, 2 * mib},
		"small file":                      {func(dest string) { overwrite(t, dest+"/small", 0, "S") }, 5},
		"cut short":                       {func(dest string) { check(t, os.Truncate(dest+"/big", 4*mib+1)) }, mib + 100},
		"grown":                           {func(dest string) { files{"big": content + "more", "small": "smaller"}.writeTo(t, dest) }, 0},
		"other time":                      {func(dest string) { check(t, os.Chtimes(dest+"/big", time.Time{}, time.Unix(1, 0))) }, 0},
		"no record":                       {func(dest string) { check(t, os.RemoveAll(dest+"/.headrace")) }, 0},
		"removed":                         {func(dest string) { check(t, os.Remove(dest+"/small")) }, 5},
	} {
		dest := newDest(t)
		pull(t, addr, dest, options{})
		c.change(dest)
		want(t, name+": fetched", pull(t, addr, dest, options{}).FetchedBytes, c.fetched)
		wantCopy(t, dest, source)
	}
}

func TestDestChangesAfterItWasVerified(t *testing.T) {
	same, last := random(1, 3*mib), random(2, mib)
	source, dest := files{"a": same + last}.write(t), files{"a": same + random(3, mib)}.write(t)
	gate := newProxy(t, mib/2, serve(t, source).addr)
	r := startPull(t, overTCP(t), gate.addr, dest, options{})
	eventually(t, "the chunks that match are done", func() bool { return r.Snapshot().DoneBytes == 3*mib })
	overwrite(t, dest+"/a", 0, "late")
	gate.open()
	_, err := r.wait()
	wantError(t, err, nil, "something else wrote")
	want(t, "fetched", pull(t, source, dest, options{}).FetchedBytes, mib)
	wantCopy(t, dest, source)
}

func TestFilesOfTheUserStay(t *testing.T) {
	outside := files{"target": "outside", "twin": "same"}.write(t)
	dest := files{"notes": "mine", "d/mine": "mine", "config": "edited", "link@": outside + "/target"}.write(t)
	check(t, os.Link(outside+"/twin", dest+"/twin"))
	before := describe(t, outside)
	source := files{"config": "theirs", "d/new": "new", "link": "a file", "twin": "same"}.write(t)
	check(t, os.Chmod(source+"/twin", 0o600))

	var log logBuffer
	pull(t, source, dest, options{Stale: dispatch.StaleDelete, Logger: log.logger()})
	wantFiles(t, dest, files{"notes": "mine", "d/mine": "mine", "config": "theirs", "d/new": "new", "link": "a file", "twin": "same"})
	wantFiles(t, setAside(t, dest), files{"config": "edited", "link@": outside + "/target", "twin": "same"})
	want(t, "the pull said where", log.has(setAside(t, dest)), true)
	wantSame(t, describe(t, outside), before)
}

func TestConflictsChangeNothing(t *testing.T) {
	outside := tempDir(t)
	source := files{"dir/file": "1", "file": "2", "other": "3"}.write(t)
	for _, mine := range []files{{"dir": "a file"}, {"file/mine": "m"}, {"dir@": outside}} {
		dest := mine.write(t)
		wantError(t, tryPull(t, source, dest, options{Stale: dispatch.StaleDelete}), dispatch.ErrConflict)
		wantFiles(t, dest, mine)
		want(t, "state was left", exists(dest+"/.headrace"), false)
	}
	wantFiles(t, outside, files{})
}

func TestStaleFiles(t *testing.T) {
	old := files{"config": "1", "old.bin": "old", "edited.bin": "old", "gone/shard": "old", "mixed/shard": "old"}
	source, dest := files{"config": "2", "new.safetensors": "new"}.write(t), newDest(t)
	pull(t, old.write(t), dest, options{})
	files{"mixed/mine": "mine", "edited.bin": "my work"}.writeTo(t, dest)
	before := describe(t, dest)

	wantError(t, tryPull(t, source, dest, options{}), dispatch.ErrStale, "edited.bin", "and 1 more", "--stale delete")
	wantSame(t, describe(t, dest), before)

	pull(t, source, dest, options{Stale: dispatch.StaleKeep})
	wantFiles(t, dest, files{
		"config": "2", "new.safetensors": "new", "old.bin": "old", "edited.bin": "my work", "gone/shard": "old", "mixed/shard": "old", "mixed/mine": "mine",
	})
	wantError(t, tryPull(t, source, dest, options{}), dispatch.ErrStale)

	pull(t, source, dest, options{Stale: dispatch.StaleDelete})
	wantFiles(t, dest, files{"config": "2", "new.safetensors": "new", "mixed/mine": "mine"})
	wantFiles(t, setAside(t, dest), files{"edited.bin": "my work"})
	pull(t, source, dest, options{})
}

func TestWhatAFilterHidesIsNotStaleAndNotForgotten(t *testing.T) {
	source, dest := files{"config": "1"}.write(t), newDest(t)
	pull(t, files{"config": "1", "old/deep/w.bin": "w"}.write(t), dest, options{})
	pull(t, source, dest, options{Filter: dispatch.Filter{Exclude: []string{"*.bin"}}})
	wantFiles(t, dest, files{"config": "1", "old/deep/w.bin": "w"})
	wantError(t, tryPull(t, source, dest, options{}), dispatch.ErrStale, "old/deep/w.bin")
}

func TestDamagedStateIsMended(t *testing.T) {
	source := files{"a": "1"}.write(t)
	for i, damage := range []files{
		{".headrace/record": "junk"}, {".headrace/journal/.headrace": "junk"}, {".headrace/journal": "junk"}, {".headrace/journal/a": "2"},
		{".headrace/stage/a/b": "junk", ".headrace/stage/c@": "/"}, {".headrace/lock/.DS_Store": ""},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			dest := newDest(t)
			pull(t, source, dest, options{})
			damage.writeTo(t, dest)
			want(t, "fetched", pull(t, source, dest, options{}).FetchedBytes, 0)
			wantCopy(t, dest, source)
			wantError(t, tryPull(t, files{"b": "2"}.write(t), dest, options{}), dispatch.ErrStale)
		})
	}
}

func TestStateOfAnotherVersionIsRefused(t *testing.T) {
	var table strings.Builder
	check(t, codec.Format{Name: "headrace commit", Version: 2}.Write(&table, func(codec.Encoder) {}))
	for _, name := range []string{".headrace/record", ".headrace/journal/.headrace"} {
		dest := files{"a": "1", name: table.String()}.write(t)
		wantError(t, tryPull(t, files{"a": "2"}.write(t), dest, options{}), codec.ErrVersion, "version 2")
		wantFiles(t, dest, files{"a": "1"})
		want(t, name+" is still there", exists(dest+"/"+name), true)
	}
}
