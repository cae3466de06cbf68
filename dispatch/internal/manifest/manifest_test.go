package manifest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace/dispatch/internal/codec"
)

// The golden bytes follow docs/pull.md. To change them is to change FormatVersion.
const (
	goldenRequest = "\x02" + "\x03sub" + "\x01\x06*.json" + "\x02\x01a\x01b" + "\x02ab" + "\x80\x94\xeb\xdc\x03" + "\x01\x80\x80\x40"

	goldenVersion = "da9151fd3e388a0c058225cfc4ccfba5554a47d0165caa4ed60a6921095bdc20"
	hashOfA       = "\xa9\x6f\xaf\x70\x5a\xf1\x68\x34\xe6\xc6\x32\xb6\x1e\x96\x4e\x1f"
	goldenStream  = "\x00" +
		"\x02" + "\x05token" + "\x00" + "\x04" +
		"\x00\x00\x01\xed\x03\x02\x00\x00" +
		"\x01\x01d\x01\xff\x07\x01\x00\x00" +
		"\x01\x02\xff\n\x00\xa4\x03\x04\x07\x01" +
		"\x03\x05empty\x00\x00\x00\x00\x00" + "\x00" +
		"\x03" + "\x01" + hashOfA +
		"\x04" + "\x40" + goldenVersion
)

var (
	sampleRequest = Request{"sub", []string{"*.json"}, []string{"a", "b"}, "ab", time.Second, []int64{1 << 20}}
	sampleListing = Listing{Files: 2, Bytes: 1, Entries: []Entry{
		{IsDir: true, Mode: 0o755, ModTime: Time{Sec: 1}},
		{Name: "d", IsDir: true, Mode: 0o1777, ModTime: Time{Sec: -1}},
		{Name: "\xff\n", Parent: 1, Mode: 0o644, ModTime: Time{2, 7}, Size: 1},
		{Name: "empty", Offset: 1},
	}}
)

func encode(l *Listing, token string, hashes []Hash) string {
	var out strings.Builder
	w, digest := NewWriter(&out), NewDigest(l)
	digest.Add(hashes)
	_, _, _, _ = w.Alive(), w.Listing(l, token), w.Hashes(hashes, true), w.Seal(digest.Version())
	return out.String()
}

func decode(stream string) (l *Listing, token string, all []Hash, err error) {
	r := NewReader(strings.NewReader(stream))
	for l, token, err = r.Listing(); err == nil; {
		var hashes []Hash
		hashes, err = r.Hashes()
		all = append(all, hashes...)
	}
	if err == io.EOF { //nolint:errorlint // only a bare EOF is the seal
		err = nil
	}
	return l, token, all, err
}

func TestGoldenStream(t *testing.T) {
	hashes := []Hash{Sum([]byte("a"))}
	if got := encode(&sampleListing, "token", hashes); got != goldenStream {
		t.Errorf("wrote\n%q, want\n%q", got, goldenStream)
	}
	listing, token, got, err := decode(goldenStream)
	if err != nil || !reflect.DeepEqual(listing, &sampleListing) || token != "token" || !slices.Equal(got, hashes) {
		t.Errorf("read %+v, %q, %x and %v", listing, token, got, err)
	}
	for length := range len(goldenStream) {
		if _, _, _, err := decode(goldenStream[:length]); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("cut to %d bytes: %v", length, err)
		}
	}
}

func TestGoldenRequest(t *testing.T) {
	var out strings.Builder
	if err := sampleRequest.Write(&out); err != nil || out.String() != goldenRequest {
		t.Errorf("wrote %q and %v, want %q", &out, err, goldenRequest)
	}
	if got, err := ReadRequest(strings.NewReader(goldenRequest)); err != nil || !reflect.DeepEqual(got, sampleRequest) {
		t.Errorf("read %+v and %v", got, err)
	}
	for length := range len(goldenRequest) {
		if _, err := ReadRequest(strings.NewReader(goldenRequest[:length])); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("cut to %d bytes: %v", length, err)
		}
	}
}

func TestFailuresKeepTheirKind(t *testing.T) {
	for text, kind := range map[string]error{"\x01": ErrChanged, "\x02": ErrUnexpected, "\x03": fs.ErrNotExist, "\x04": fs.ErrPermission} {
		var out strings.Builder
		_ = NewWriter(&out).Fail(fmt.Errorf("%s\x1b[2J: %w", strings.Repeat("long/", maxMessage), kind))
		_, _, _, err := decode(out.String())
		if !strings.HasPrefix(out.String(), "\x01"+text) || !errors.Is(err, kind) || !strings.Contains(err.Error(), `\x1b[2J: `+kind.Error()) {
			t.Errorf("%v began with %q and became %.80v", kind, out.String()[:2], err)
		}
	}
}

func TestLimitsOfAListing(t *testing.T) {
	for word, c := range map[string]struct {
		prefix string
		fit    int
	}{
		"files and directories": {"", MaxEntries - 1},
		"names":                 {strings.Repeat("n", MaxName-4), MaxNameBytes / MaxName},
	} {
		// Each directory has the same names, which keeps the test small.
		names := make([]string, 1000)
		for i := range names {
			names[i] = fmt.Sprintf("%s%04d", c.prefix, i)
		}
		builder, added, dir := NewBuilder(Entry{}, false, c.fit+1), 0, int32(0)
		var err error
		for ; err == nil; added++ {
			if added%len(names) == 0 {
				dir, err = builder.Add(Entry{Name: fmt.Sprintf("%s%04d", c.prefix, added/len(names)), IsDir: true})
			} else {
				_, err = builder.Add(Entry{Name: names[added%len(names)], Parent: dir})
			}
		}
		if added-1 != c.fit || !strings.Contains(err.Error(), word) {
			t.Errorf("%d entries fit, want %d, and then %v", added-1, c.fit, err)
		}
	}
}

func fromHub() *Listing {
	l := sampleListing
	l.Hub = &HubCommit{"org/name", "main", strings.Repeat("c", 40), "sub", []string{"", "", strings.Repeat("a", 64), strings.Repeat("b", 40)}}
	return &l
}

func TestHubCommitTravels(t *testing.T) {
	stream := encode(fromHub(), "token", []Hash{Sum([]byte("a"))})
	if got, _, _, err := decode(stream); err != nil || !reflect.DeepEqual(got, fromHub()) || !strings.HasSuffix(stream, goldenVersion) {
		t.Errorf("%q became %+v and %v", stream, got, err)
	}
	for _, digits := range []string{"aaa", "ccc"} {
		if _, _, _, err := decode(strings.Replace(stream, digits, "../", 1)); !errors.Is(err, codec.ErrMalformed) {
			t.Errorf("a path in place of a hash gave %v", err)
		}
	}
}

func FuzzStream(f *testing.F) {
	f.Add(goldenStream)
	f.Add("\x01\x03\x04gone")
	f.Add(encode(fromHub(), "token", []Hash{{}}))
	f.Fuzz(func(t *testing.T, stream string) {
		listing, token, hashes, err := decode(stream)
		if _, failure := errors.AsType[*Failure](err); err != nil && !failure && !errors.Is(err, codec.ErrMalformed) && !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Fatalf("an error of no known kind: %v", err)
		}
		if listing == nil {
			return
		}
		seen := map[string]bool{}
		for i := 1; i < len(listing.Entries); i++ {
			path := listing.Path(int32(i))
			if !filepath.IsLocal(path) || path != filepath.Clean(path) || seen[path] || slices.ContainsFunc(strings.Split(path, "/"), IsReserved) {
				t.Fatalf("the listing has %q", path)
			}
			seen[path] = true
		}
		if err != nil {
			return
		}
		if again, _, _, err := decode(encode(listing, token, hashes)); err != nil || !reflect.DeepEqual(again, listing) {
			t.Fatalf("%+v became %+v and %v", listing, again, err)
		}
	})
}

func FuzzRequest(f *testing.F) {
	f.Add(goldenRequest)
	f.Fuzz(func(t *testing.T, text string) {
		request, err := ReadRequest(strings.NewReader(text))
		if err != nil {
			return
		}
		var out bytes.Buffer
		_ = request.Write(&out)
		if again, err := ReadRequest(&out); err != nil || !reflect.DeepEqual(again, request) {
			t.Fatalf("%+v became %+v and %v", request, again, err)
		}
	})
}
