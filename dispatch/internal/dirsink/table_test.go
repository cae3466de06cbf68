package dirsink

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// The golden bytes follow docs/pull.md. To change them is to change tableFormat's version.
const (
	goldenBody = "\x04abcd" + "\x04when" + "\x04" +
		"\x00\x00\x01\xed\x03\x02\x00\x00" + "\x08" +
		"\x01\x01d\x01\xed\x03\x00\x00\x00" + "\x09" +
		"\x01\x01f\x00\xa4\x03\x04\x07\x05" + "\x00" +
		"\x03\x03old\x00\xa4\x03\x00\x00\x01" + "\x06"
	goldenTable = "\x0fheadrace commit\x01" + goldenBody + "\x01\x59\xe7\x49\xd8\xf7\x11\x30"
)

func sampleTable() *table {
	t := newTable([]manifest.Entry{
		{IsDir: true, Mode: 0o755, ModTime: manifest.Time{Sec: 1}},
		{Name: "d", IsDir: true, Mode: 0o755},
		{Name: "f", Parent: 1, Mode: 0o644, ModTime: manifest.Time{Sec: 2, Nsec: 7}, Size: 5},
		{Name: "old", Mode: 0o644, Size: 1},
	})
	t.version, t.aside, t.actions = "abcd", "when", []action{touch, install | touch, 0, remove | setAside}
	return t
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func put(t *testing.T, path, content string) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, []byte(content), 0o644))
}

func openDir(t *testing.T, path string) int {
	fd, err := fsys.OpenDirPath(path)
	check(t, err)
	t.Cleanup(func() { fsys.Close(fd) })
	return fd
}

func TestGoldenTable(t *testing.T) {
	path := t.TempDir()
	dir := openDir(t, path)
	file, err := sampleTable().store(dir, "table")
	check(t, err)
	check(t, file.Close())
	if got, err := os.ReadFile(path + "/table"); string(got) != goldenTable {
		t.Fatalf("wrote\n%q and %v, want\n%q", got, err, goldenTable)
	}
	if got, err := loadTable(dir, "table"); !reflect.DeepEqual(got, sampleTable()) {
		t.Fatalf("read %+v and %v", got, err)
	}
}

// The names here are part of the format: a later release finishes this commit.
func TestGoldenJournalIsFinished(t *testing.T) {
	dest := t.TempDir()
	for path, content := range map[string]string{".headrace/journal/.headrace": goldenTable, ".headrace/journal/d/f": "fresh", "old": "o"} {
		put(t, dest+"/"+path, content)
	}
	check(t, Recover(t.Context(), dest, Options{Logger: slog.New(slog.DiscardHandler)}))
	for path, want := range map[string]string{"d/f": "fresh", ".headrace/record": goldenTable, ".headrace/replaced/when/old": "o", ".headrace/lock/token.free": ""} {
		if got, err := os.ReadFile(dest + "/" + path); err != nil || string(got) != want {
			t.Errorf("%s: got %q and %v, want %q", path, got, err, want)
		}
	}
	for _, path := range []string{"old", ".headrace/journal"} {
		if _, err := os.Lstat(dest + "/" + path); err == nil {
			t.Errorf("%s is still there", path)
		}
	}
}

// FuzzTable gives each input a right checksum, and has a pull meet it as its record and as its journal.
func FuzzTable(f *testing.F) {
	for _, name := range []string{"\x01d", "\x02..", "\x04link", "\x09.headrace"} {
		f.Add(strings.Replace(goldenBody, "\x01d", name, 1))
	}
	f.Add(goldenBody[:12])
	f.Fuzz(func(t *testing.T, body string) {
		top := t.TempDir()
		defer fsys.Clear(openDir(t, top)) //nolint:errcheck // TempDir reports what is left
		var stored strings.Builder
		check(t, tableFormat.Write(&stored, func(e codec.Encoder) { e.Raw([]byte(body)) }))
		put(t, top+"/dest/.headrace/record", stored.String())
		table, err := loadTable(openDir(t, top+"/dest/.headrace"), manifest.RecordFile)
		if err != nil && !errors.Is(err, codec.ErrMalformed) {
			t.Fatalf("a pull could not mend this: %v", err)
		}
		for i := int32(1); err == nil && i < table.len(); i++ {
			if path := table.path(i); !filepath.IsLocal(path) || strings.HasPrefix(path+"/", ".headrace/") {
				t.Fatalf("the table has %q", path)
			}
		}

		for _, path := range []string{"outside/f", "dest/old", "dest/d/f", "dest/.headrace/journal/link/f"} {
			put(t, top+"/"+path, "before")
		}
		check(t, os.Symlink("../outside", top+"/dest/link"))
		put(t, top+"/dest/.headrace/journal/.headrace", stored.String())
		watched := func() (infos [2]fsys.Info) {
			infos[0], _ = fsys.StatPath(top + "/outside")
			infos[1], _ = fsys.StatPath(top + "/outside/f")
			return infos
		}
		before := watched()
		listing := manifest.NewBuilder(manifest.Entry{Mode: 0o755}, false, 1).Listing()
		if sink, err := Open(t.Context(), top+"/dest", listing, Options{DeleteStale: true, Logger: slog.New(slog.DiscardHandler)}); err == nil {
			_ = sink.Commit("version")
			sink.Close()
		}
		if watched() != before {
			t.Fatal("something outside DEST changed")
		}
	})
}
