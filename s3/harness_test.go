package s3

import (
	"bytes"
	"cmp"
	"errors"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/internal/s3test"
	"github.com/headrace/headrace/internal/testhost"
)

// large takes three parts.
const large = 2*minPartSize + 1234

func TestMain(m *testing.M) {
	_ = os.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	goleak.VerifyTestMain(m)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError wants err to be kind, unless that is nil, and to hold each of words.
func wantError(t testing.TB, err, kind error, words ...string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) }) {
		t.Fatalf("got error %v, want %v with %q", err, kind, words)
	}
}

func noise(seed byte, size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

func at(key string) Location { return Location{s3test.Bucket, key} }

// A rig is a client, its server, and an engine for regions.
type rig struct {
	*Client
	t      *testing.T
	server *s3test.Server
	engine *headrace.Engine
}

func newRig(t *testing.T, server *s3test.Server, config Config) rig {
	config.AWS, config.PartSize = cmp.Or(config.AWS, s3test.Settings(server.URL)), minPartSize
	config.Timeout, config.Logger = cmp.Or(config.Timeout, s3test.Patience), cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	client, err := New(t.Context(), config)
	check(t, err)
	engine, err := headrace.New(headrace.Config{Key: headrace.NewKey()})
	check(t, err)
	t.Cleanup(func() { check(t, errors.Join(client.Close(), engine.Close())) })
	return rig{client, t, server, engine}
}

func overHTTP(t *testing.T) rig {
	return newRig(t, s3test.Gateway(t), Config{Transport: headrace.TCP})
}

func (r rig) region(buf []byte) *headrace.Region {
	region, err := r.engine.Register(buf)
	check(r.t, err)
	return region
}

func (r rig) tryPut(key string, content []byte) (Result, error) {
	return r.Put(r.t.Context(), at(key), r.region(content), PutOptions{})
}

func (r rig) put(key string, content []byte) Result {
	r.t.Helper()
	result, err := r.tryPut(key, content)
	check(r.t, err)
	return result
}

func (r rig) tryGet(key string, size int) error {
	_, err := r.Get(r.t.Context(), at(key), r.region(make([]byte, size)), GetOptions{})
	return err
}

// wantGet also wants the bytes around the range to stay as they are.
func (r rig) wantGet(key string, opts GetOptions, want []byte) Result {
	r.t.Helper()
	got := make([]byte, len(want)+2)
	opts.At = 1
	result, err := r.Get(r.t.Context(), at(key), r.region(got), opts)
	if check(r.t, err); !bytes.Equal(got, slices.Concat([]byte{0}, want, []byte{0})) || result.Bytes != int64(len(want)) {
		r.t.Fatalf("%q: the bytes differ; the result is %+v", key, result)
	}
	return result
}

func (r rig) wantObjects(want map[string]string) {
	r.t.Helper()
	if got := r.server.Objects(r.t); !maps.Equal(got, want) {
		r.t.Fatalf("the bucket has %.20q, not %.20q", got, want)
	}
}

// roundTrips is what must work on every server and path.
func (r rig) roundTrips(path Path) {
	want := map[string]string{}
	for key, size := range map[string]int{"empty": 0, "dir/a b+c%41&?#=é☃": 1, "medium": smallBody + 1, "large": large} {
		content := noise(1, size)
		stored := r.put(key, content)
		got := r.wantGet(key, GetOptions{IfMatch: stored.ETag}, content)
		if want[key] = string(content); stored.Path != path || got.Path != path || got.Checksum != "CRC32C" {
			r.t.Errorf("%q: put %+v, and got %+v", key, stored, got)
		}
	}
	r.wantObjects(want)
	r.wantGet("large", GetOptions{Offset: 7, Length: minPartSize + 1}, noise(1, large)[7:][:minPartSize+1])
	r.wantGet("large", GetOptions{Offset: large - 3}, noise(1, large)[large-3:])

	for object, err := range r.List(r.t.Context(), at("dir/a b+")) {
		check(r.t, err)
		delete(want, object.Key)
	}
	if len(want) != 3 {
		r.t.Error("the listing lacks the odd key")
	}
}

// movesGPUMemory fills and reads the GPU as an application would.
func (r rig) movesGPUMemory(path Path) {
	content, got := noise(2, minPartSize+9), make([]byte, minPartSize+9)
	from, errFrom := r.engine.AllocGPU(0, int64(len(content)))
	to, errTo := r.engine.AllocGPU(0, int64(len(content)))
	check(r.t, errors.Join(errFrom, errTo))
	testhost.GPUPut(from.GPUPointer(), content)
	stored, err := r.Put(r.t.Context(), at("weights"), from, PutOptions{At: 4})
	check(r.t, err)
	r.wantObjects(map[string]string{"weights": string(content[4:])})
	result, err := r.Get(r.t.Context(), at("weights"), to, GetOptions{At: 4})
	check(r.t, err)
	if testhost.GPUGet(to.GPUPointer(), got); !bytes.Equal(got[4:], content[4:]) || stored.Path != path || result.Path != path || result.Checksum == "" {
		r.t.Errorf("put %+v, and got %+v, or other bytes", stored, result)
	}
}
