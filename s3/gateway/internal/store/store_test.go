package store

import (
	"bytes"
	"crypto/md5"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/internal/checksum"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// openBucket returns the bucket of a new store, and its directory.
func openBucket(t testing.TB) (*Bucket, string) {
	t.Helper()
	s, err := Open(t.TempDir())
	check(t, err)
	t.Cleanup(s.Close)
	check(t, s.CreateBucket("bucket"))
	b, err := s.Bucket("bucket")
	check(t, err)
	t.Cleanup(b.Close)
	return b, filepath.Join(s.path, "bucket")
}

func put(t *testing.T, b *Bucket, key, data string, headers map[string]string) Info {
	t.Helper()
	draft, err := b.NewDraft(key, int64(len(data)), nil)
	check(t, err)
	defer draft.Close()
	_, err = io.WriteString(draft, data)
	check(t, err)
	sum := md5.Sum([]byte(data))
	info, err := draft.Commit(Attributes{MD5: sum[:], Checksum: checksum.Sum{Algorithm: checksum.MD5, Value: sum[:]}, Headers: headers})
	check(t, err)
	return info
}

func stat(t *testing.T, b *Bucket, key string) Info {
	t.Helper()
	object, err := b.Open(key)
	check(t, err)
	object.File.Close()
	return object.Info
}

func TestRecordsInFiles(t *testing.T) {
	for name, c := range map[string]struct{ attribute, value string }{
		// The kernel refuses a name that is too long, as some file systems do all.
		"no extended attributes": {"user." + strings.Repeat("n", 300), "short"},
		"a long record":          {"user.headrace", strings.Repeat("long", maxAttribute)},
	} {
		t.Run(name, func(t *testing.T) {
			b, path := openBucket(t)
			b.store.attribute = c.attribute
			records := func(want int) {
				t.Helper()
				if found, err := os.ReadDir(filepath.Join(path, recordsPath)); err != nil || len(found) != want {
					t.Errorf("%d records (%v), want %d", len(found), err, want)
				}
			}
			put(t, b, "key", "old", nil)
			want := put(t, b, "key", "new", map[string]string{"cache-control": c.value})
			if got := stat(t, b, "key"); !reflect.DeepEqual(got, want) {
				t.Errorf("got %+v, want %+v", got, want)
			}
			records(1)
			check(t, b.Delete("key", nil))
			records(0)

			want = put(t, b, "key", "new", map[string]string{"cache-control": c.value})
			for began := time.Now(); stat(t, b, "key").ETag == want.ETag; {
				check(t, os.WriteFile(filepath.Join(path, "key"), []byte("odd"), 0o644))
				check(t, os.Chtimes(filepath.Join(path, "key"), time.Time{}, want.Modified))
				if time.Since(began) > time.Minute {
					t.Fatal("a file that was rewritten keeps its ETag")
				}
			}
		})
	}
}

// Direct writes end at the first that is not aligned, in its length or in memory.
func TestDraftTakesWritesOfAnyShape(t *testing.T) {
	b, path := openBucket(t)
	data := make([]byte, directFrom+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for _, second := range [][]byte{data[1<<20 : 1<<20+1], data[1<<20 : 2<<20], append([]byte{0}, data[1<<20:2<<20]...)[1:]} {
		draft, err := b.NewDraft("key", int64(len(data)), nil)
		check(t, err)
		defer draft.Close()
		for _, p := range [][]byte{data[:1<<20], second, data[1<<20+len(second):]} {
			if _, err := draft.Commit(Attributes{}); !errors.Is(err, errSize) {
				t.Fatalf("committing too early gives %v", err)
			}
			_, err := draft.Write(p)
			check(t, err)
		}
		if _, err := draft.Write([]byte{0}); !errors.Is(err, errSize) {
			t.Errorf("a byte too many gives %v", err)
		}
		_, err = draft.Commit(Attributes{})
		check(t, err)
		if got, err := os.ReadFile(filepath.Join(path, "key")); !bytes.Equal(got, data) {
			t.Errorf("the file differs (%v)", err)
		}
	}
}

func TestFailedCommitLeavesNoFolders(t *testing.T) {
	b, path := openBucket(t)
	draft, err := b.NewDraft("a/b/key", 0, nil)
	check(t, err)
	defer draft.Close()
	check(t, draft.dir.unlink(draft.name)) // so that the rename fails, as one into another mount does
	if _, err := draft.Commit(Attributes{}); err == nil {
		t.Fatal("the commit succeeded")
	}
	if _, err := os.Stat(filepath.Join(path, "a")); !os.IsNotExist(err) {
		t.Errorf("its folders are still there (%v)", err)
	}
}

func TestBucketThatCannotBeRemovedKeepsItsUploads(t *testing.T) {
	b, path := openBucket(t)
	_, err := b.CreateUpload(UploadInfo{Key: "key"})
	check(t, err)
	check(t, os.Rename(path, path+"2")) // so that rmdir fails, as it does for a mount point
	if err := b.Remove(); err == nil {
		t.Fatal("the bucket was removed")
	}
	if uploads, err := b.Uploads(); len(uploads) != 1 {
		t.Errorf("it has %d uploads (%v)", len(uploads), err)
	}
}

func FuzzRecord(f *testing.F) {
	usual := record{1, 2, 5 << 30, Attributes{
		MD5: make([]byte, 16), Checksum: checksum.Sum{Algorithm: checksum.CRC64NVME, Value: make([]byte, 8)},
		Headers: map[string]string{"content-type": "application/octet-stream"},
	}}
	if size := len(usual.encode()); size > 64 {
		f.Errorf("a usual record has %d bytes, which an inode of ext4 cannot hold", size)
	}
	f.Add(usual.encode())
	usual.Parts, usual.UploadID, usual.Headers["x-amz-meta-a"] = []Run{{4, 1 << 30}, {2, 1 << 29}}, "id", "b"
	f.Add(usual.encode())
	f.Fuzz(func(t *testing.T, encoded []byte) {
		if r, ok := decodeRecord(encoded); ok {
			if again, ok := decodeRecord(r.encode()); !ok || !reflect.DeepEqual(again, r) {
				t.Errorf("%+v comes back as %+v", r, again)
			}
		}
	})
}

// Every listing, page by page, is what S3's rules make of the sorted keys.
func TestListAgainstModel(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func(most int) (text string) {
		for range random.IntN(most + 1) {
			text += string("ab-0//"[random.IntN(6)]) // - and 0 sort on either side of the slash
		}
		return text
	}
	b, path := openBucket(t)
	present := map[string]bool{}
	for range 1500 {
		key := word(7)
		if checkKey(key) != nil {
			continue
		}
		parent, name := split(key)
		// Some folders stay empty, and some keys clash.
		if os.MkdirAll(filepath.Join(path, parent), 0o755) == nil && len(key) > 3 && random.IntN(3) > 0 && os.WriteFile(filepath.Join(path, parent, name), nil, 0o644) == nil {
			present[key] = true
		}
	}
	keys := slices.Sorted(maps.Keys(present))
	for range 400 {
		q := Query{Prefix: word(3), Delimiter: []string{"", "/", "/", "-", "a/", "/b"}[random.IntN(6)], After: word(1) + word(4), Limit: 1 + random.IntN(30)}
		var want []string
		for _, key := range keys {
			rest, ok := strings.CutPrefix(key, q.Prefix)
			if before, _, found := strings.Cut(rest, q.Delimiter); found && q.Delimiter != "" {
				key = q.Prefix + before + q.Delimiter
			}
			if ok && key > q.After {
				want = append(want, key)
			}
		}
		for want = slices.Compact(want); ; want = want[q.Limit:] {
			page, err := b.List(t.Context(), q)
			check(t, err)
			got := page.Prefixes
			for _, info := range page.Objects {
				got = append(got, info.Key)
			}
			if slices.Sort(got); !slices.Equal(got, want[:min(len(want), q.Limit)]) || (page.Next != "") != (len(want) > q.Limit) {
				t.Fatalf("%+v gives %q and then %q; want the first of %q", q, got, page.Next, want)
			}
			if q.After = page.Next; page.Next == "" {
				break
			}
		}
	}
}

func TestLargeDirectoryIsReadAgainOnceChanged(t *testing.T) {
	t.Parallel()
	b, path := openBucket(t)
	check(t, os.WriteFile(filepath.Join(path, "file"), nil, 0o644))
	for i := range cachedFrom {
		check(t, os.Link(filepath.Join(path, "file"), filepath.Join(path, fmt.Sprint("link", i))))
	}
	first := func() string {
		page, err := b.List(t.Context(), Query{Limit: 1})
		check(t, err)
		return page.Next
	}
	for began := time.Now(); first() == "file" && b.store.listings.total == 0; time.Sleep(100 * time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatal("the names are never kept")
		}
	}
	put(t, b, "early", "", nil)
	if got := first(); got != "early" {
		t.Errorf("the first key is %q", got)
	}
}

func TestUploadOutlivesATornLog(t *testing.T) {
	b, path := openBucket(t)
	id, err := b.CreateUpload(UploadInfo{Key: "key"})
	check(t, err)
	addPart := func(number int) []Part {
		clear(b.uploads) // as after a restart
		upload, err := b.Upload("key", id)
		check(t, err)
		defer upload.Close()
		draft, err := upload.NewPart(number, 0)
		check(t, err)
		defer draft.Close()
		_, err = draft.Commit(Part{})
		check(t, err)
		return upload.Parts()
	}
	addPart(1)
	log := filepath.Join(path, uploadsPath, id, logFile)
	whole, err := os.ReadFile(log)
	check(t, err)
	check(t, os.WriteFile(log, append(whole, `{"Number":7,"MD5":"`+strings.Repeat("A", 500)...), 0o644))
	addPart(2)
	if parts := addPart(3); len(parts) != 3 || parts[2].Number != 3 {
		t.Errorf("the parts are %+v", parts)
	}

	// A crash while completing leaves an upload whose data has become the object.
	check(t, os.Rename(filepath.Join(path, uploadsPath, id, dataFile), filepath.Join(path, "key")))
	clear(b.uploads)
	if _, err := b.Upload("key", id); !errors.Is(err, fault.NoSuchUpload) {
		t.Errorf("opening it gives %v", err)
	}
	b.sweep()
	if _, err := os.Stat(log); !os.IsNotExist(err) {
		t.Errorf("its log is still there (%v)", err)
	}
}

func FuzzUploadLog(f *testing.F) {
	f.Add([]byte(`{"Key":"a"}` + "\n" + `{"Number":1,"File":"data","Stride":5}` + "\n" + `{"Number":2,"File":"../x"}` + "\n"))
	f.Fuzz(func(t *testing.T, log []byte) {
		u := upload{parts: map[int]Part{}}
		if u.replay(log) && !bytes.HasSuffix(log[:u.logSize], []byte("\n")) {
			t.Errorf("the log would go on in the middle of a line")
		}
		for _, part := range u.parts {
			if !filepath.IsLocal(part.File) {
				t.Errorf("a part is in %q", part.File)
			}
		}
	})
}

// A caller may share only a sync that begins after it has come.
func TestSyncerNeverJoinsARoundUnderWay(t *testing.T) {
	s := syncer{shareable: true}
	for range crowd - 1 {
		if r, _ := s.join(0); r != nil {
			t.Fatal("a few callers share a sync")
		}
	}
	first, leads := s.join(0)
	if same, alsoLeads := s.join(0); first == nil || !leads || same != first || alsoLeads {
		t.Fatal("a crowd does not share one sync")
	}
	s.run(first, -1)
	if next, leads := s.join(0); first.err == nil || next == first || !leads {
		t.Errorf("the round ended with %v, and a later caller leads a new one: %v", first.err, leads)
	}
}

// A delete may be in a mount inside the bucket.
func TestSyncerSharesNothingWithAnotherFileSystem(t *testing.T) {
	b, _ := openBucket(t)
	elsewhere, other, err := os.Pipe()
	check(t, err)
	defer elsewhere.Close()
	defer other.Close()
	s := syncer{waiting: crowd}
	s.consider(int(b.dir))
	s.shareable = true
	for fd, want := range map[int]bool{int(b.dir): false, int(elsewhere.Fd()): true} {
		alone := false
		_ = s.syncOr(fd, func() error { alone = true; return nil })
		if alone != want {
			t.Errorf("a caller syncs by itself: %v, want %v", alone, want)
		}
	}
}

// BenchmarkList times a page of 1,000 keys from the middle of a bucket whose folders have 1,000 each.
func BenchmarkList(b *testing.B) {
	for _, folders := range []int{2, 1000} {
		b.Run(fmt.Sprint(folders*1000, " objects"), func(b *testing.B) {
			bucket, path := openBucket(b)
			for i := range folders {
				check(b, os.Mkdir(fmt.Sprintf("%s/%04d", path, i), 0o755))
				for j := range 1000 {
					check(b, os.WriteFile(fmt.Sprintf("%s/%04d/%04d", path, i, j), nil, 0o644))
				}
			}
			for b.Loop() {
				page, err := bucket.List(b.Context(), Query{After: fmt.Sprintf("%04d/0500", folders/2-1), Limit: 1000})
				if check(b, err); len(page.Objects) != 1000 {
					b.Fatalf("the page has %d keys", len(page.Objects))
				}
			}
		})
	}
}
