package tree

import (
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// The golden bytes follow docs/pull.md. To change them is to change cacheFormat's version.
const (
	goldenBody  = "\x01" + "\x01\x02" + "\x81\x80\xc0\x08" + "\x06\x08\x0a\x0c" + "\x80\x80\x80\x08" + "first hash......second hash....."
	goldenCache = "\x13headrace hash cache\x01" + goldenBody + "\xf0\x91\x2d\x94\x09\xc2\x60\x6f"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestGoldenCache(t *testing.T) {
	path, h := t.TempDir()+"/cache", NewHasher(true)
	check(t, os.WriteFile(path, []byte(goldenCache), 0o600))
	check(t, h.Load(path))
	key := blockKey{stamp{fsys.Inode{Device: 1, Number: 2}, 17<<20 + 1, manifest.Time{Sec: 3, Nsec: 4}, manifest.Time{Sec: 5, Nsec: 6}}, 16 << 20}
	want := map[blockKey][]manifest.Hash{key: {manifest.Hash([]byte("first hash......")), manifest.Hash([]byte("second hash....."))}}
	if !reflect.DeepEqual(h.known, want) {
		t.Fatalf("read %v, want %v", h.known, want)
	}
	h.unsaved = true
	check(t, h.Save(path+"2"))
	if got, err := os.ReadFile(path + "2"); string(got) != goldenCache {
		t.Fatalf("wrote %q and %v", got, err)
	}
}

// FuzzCache gives each input a right checksum.
func FuzzCache(f *testing.F) {
	f.Add(goldenBody)
	f.Fuzz(func(t *testing.T, body string) {
		var stored strings.Builder
		check(t, cacheFormat.Write(&stored, func(e codec.Encoder) { e.Raw([]byte(body)) }))
		path, h, again := t.TempDir()+"/cache", NewHasher(true), NewHasher(true)
		check(t, os.WriteFile(path, []byte(stored.String()), 0o600))
		if err := h.Load(path); err != nil && len(h.known) > 0 {
			t.Fatalf("hashes were kept despite %v", err)
		}
		h.unsaved = true
		check(t, h.Save(path))
		check(t, again.Load(path))
		if !reflect.DeepEqual(again.known, h.known) {
			t.Fatalf("%v became %v", h.known, again.known)
		}
	})
}
