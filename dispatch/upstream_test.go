package dispatch_test

import (
	"context"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"path"
	"strings"
	"sync"
	"testing"

	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/dispatch/internal/upstream"
	"github.com/headrace/headrace/safetensors"
)

// A shelf is an upstream with what the Hub lacks: files that change under a pull,
// files without a checksum, empty directories, and sources that are one file.
type shelf struct {
	checksums bool

	mu     sync.Mutex
	files  files
	sent   int64
	onOpen func(name string, offset int64, content string) string
}

func newShelf(t *testing.T, contents files, checksums bool) *shelf {
	s := &shelf{files: contents, checksums: checksums}
	dispatch.AddScheme(t, "shelf", func(rest string, opts upstream.Options) (upstream.Source, error) {
		return shelfSource{s, rest, opts}, nil
	})
	return s
}

func (s *shelf) with(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

// takeSent returns what has been sent since the last call.
func (s *shelf) takeSent() (sent int64) {
	s.with(func() { sent, s.sent = s.sent, 0 })
	return sent
}

type shelfSource struct {
	*shelf
	prefix string
	opts   upstream.Options
}

func (s shelfSource) Close() {}

func (s shelfSource) List(context.Context) (*upstream.Snapshot, error) {
	snapshot := &upstream.Snapshot{Name: s.prefix, Streams: 4}
	s.with(func() {
		for name, content := range s.files {
			below, ok := strings.CutPrefix(name, s.prefix)
			if name == s.prefix {
				below, snapshot.Single = path.Base(name), true
			}
			if ok {
				sum := crc32.ChecksumIEEE([]byte(content))
				snapshot.Files = append(snapshot.Files, upstream.File{Path: below, Size: int64(len(content)), Pin: fmt.Sprint(sum), Content: shelved{s, name, content, sum}})
			}
		}
	})
	return snapshot, nil
}

type shelved struct {
	shelfSource
	name, content string
	sum           uint32
}

func (f shelved) Open(_ context.Context, offset, length int64) (io.ReadCloser, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	content := f.content
	if f.onOpen != nil {
		content = f.onOpen(f.name, offset, content)
	}
	if f.files[f.name] != f.content {
		return nil, dispatch.ErrChanged
	}
	f.sent += length
	f.opts.Used("shelf", true)
	return io.NopCloser(strings.NewReader(content[offset:][:length])), nil
}

func (f shelved) NewCheck(context.Context) (upstream.Check, error) {
	if !f.checksums {
		return nil, nil
	}
	return crcCheck{crc32.NewIEEE(), f.sum}, nil
}

type crcCheck struct {
	hash.Hash32
	want uint32
}

func (c crcCheck) Verify() error {
	if c.Sum32() != c.want {
		return errors.New("the CRC differs")
	}
	return nil
}

func TestUpstreamWithoutChecksums(t *testing.T) {
	contents := files{"a": random(1, 7*mib), "dir/b": random(2, 3*mib), "hollow/": ""}
	for i := range 300 {
		contents[fmt.Sprintf("small/%d/%d", i%7, i)] = random(uint64(i), i)
	}
	s, dest := newShelf(t, contents, false), newDest(t)
	s.onOpen = func(name string, offset int64, content string) string {
		if name == "a" && offset > 0 {
			s.files["a"], s.onOpen = random(3, 7*mib), nil
		}
		return content
	}
	result := pull(t, "shelf://", dest, options{})
	wantFiles(t, dest, contents)
	want(t, "version", result.Version, pull(t, contents.write(t), newDest(t), options{}).Version)
	want(t, "path", fmt.Sprint(result.Transport, result.Encrypted), "shelftrue")
	want(t, "fetched again", pull(t, "shelf://", dest, options{}).FetchedBytes, 0)

	contents["dir/b"] = random(4, 3*mib)
	want(t, "fetched after a change", pull(t, "shelf://", dest, options{}).FetchedBytes, 3*mib)
	wantFiles(t, dest, contents)

	for _, source := range []string{"shelf://dir/b", serve(t, "shelf://dir/b").addr} {
		dir := tempDir(t)
		pull(t, source, dir+"/one", options{})
		wantFiles(t, dir, files{"one": contents["dir/b"]})
	}
}

func TestUpstreamLoadTouchesNoDisk(t *testing.T) {
	m := append(newModel(1), newTensor(9, "long", "U8", 20, mib))
	contents, engine := m.sharded(), overTCP(t)
	last, rows := m[len(m)-1:], &safetensors.Slice{Start: 7, Stop: 9}
	for _, checksums := range []bool{false, true} {
		s := newShelf(t, contents, checksums)
		c := open(t, engine, "shelf://model.safetensors.index.json")
		s.takeSent()
		want(t, "transport", c.wantRead(t, last, rows).Transport, "shelf")
		if whole := int64(len(contents["model-00002-of-00002.safetensors"])); checksums {
			want(t, "sent for the first slice", s.takeSent(), whole)
			c.wantRead(t, last, rows)
		}
		want(t, "sent for a slice", s.takeSent(), 3*mib)
		c.wantRead(t, last, &safetensors.Slice{Dim: 1, Start: 5, Stop: 50})
		c.wantRead(t, m)

		s.with(func() { s.files = newModel(2).sharded() })
		_, err := c.Read(t.Context(), c.request(t, m).reads)
		wantError(t, err, dispatch.ErrChanged)
		check(t, c.Refresh(t.Context(), dispatch.Want{}))
		c.wantRead(t, newModel(2))
	}
}

func TestUpstreamLoadIsChecked(t *testing.T) {
	m := newModel(1)
	s, engine := newShelf(t, files{weightsName: m.file()}, true), overTCP(t)
	replace := func(old, with string) {
		s.with(func() {
			s.onOpen = func(_ string, _ int64, content string) string { return strings.Replace(content, old, with, 1) }
		})
	}
	refuses := func(c opened, words ...string) {
		t.Helper()
		_, err := c.Read(t.Context(), c.request(t, m[:1]).reads)
		wantError(t, err, dispatch.ErrCorrupt, words...)
	}
	c := open(t, engine, "shelf://")
	replace(m[5].data[mib:][:8], "12345678") // in a tensor that is not read
	refuses(c, "the CRC differs")
	replace("", "")
	c.wantRead(t, m[:1])
	replace(m[0].data[2*mib:][:8], "12345678")
	refuses(c, "an earlier read")

	replace(`"BF16"`, `"F16" `) // in the header alone
	c = open(t, engine, "shelf://")
	replace("", "")
	refuses(c)
	refuses(c)
}
