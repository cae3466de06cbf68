package dispatch_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/testhost"
	"github.com/headrace/headrace/safetensors"
)

func TestCheckpointListsAndReadsAllTensors(t *testing.T) {
	m := newModel(1)
	forEachSource(t, m, func(t *testing.T, source string) {
		c := open(t, newEngine(t, headrace.Config{}), source)
		want(t, "tensors", len(c.Tensors()), len(m))
		want(t, "metadata", fmt.Sprint(c.Metadata()), "map[format:pt]")
		size := 0
		for _, tensor := range m {
			listed, _ := c.Tensor(tensor.Name)
			want(t, "description", fmt.Sprint(listed), fmt.Sprint(tensor.Tensor))
			c.wantRead(t, model{tensor})
			size += len(tensor.data)
		}
		result := c.wantRead(t, m)
		want(t, "bytes", result.Bytes, int64(size))
		want(t, "version", result.Version, c.Version())
	})
}

// wantRandomSlices reads subsets in any order, with some tensors more than once.
func wantRandomSlices(t *testing.T, c opened, m model, rounds int) {
	r := rand.New(rand.NewPCG(4, 4))
	for range rounds {
		subset, slices := make(model, 1+r.IntN(4)), []*safetensors.Slice{}
		for i := range subset {
			var s *safetensors.Slice
			if subset[i] = m[r.IntN(len(m))]; len(subset[i].Shape) > 0 && r.IntN(5) > 0 {
				s = &safetensors.Slice{Dim: r.IntN(len(subset[i].Shape))}
				a, b := r.Int64N(subset[i].Shape[s.Dim]+1), r.Int64N(subset[i].Shape[s.Dim]+1)
				s.Start, s.Stop = min(a, b), max(a, b)
			}
			slices = append(slices, s)
		}
		c.wantRead(t, subset, slices...)
	}
}

func TestRandomSlices(t *testing.T) {
	t.Parallel()
	m := newModel(1)
	forEachSource(t, m, func(t *testing.T, source string) {
		for _, transport := range []headrace.Transport{headrace.Auto, headrace.TCP} {
			wantRandomSlices(t, open(t, newEngine(t, headrace.Config{Transport: transport}), source), m, 12)
		}
	})
}

func TestGPUDestinations(t *testing.T) {
	testhost.NeedGPU(t)
	m := newModel(1)
	forEachSource(t, m, func(t *testing.T, source string) {
		c := open(t, newEngine(t, headrace.Config{}), source)
		c.alloc = onGPU
		c.wantRead(t, m)
		wantRandomSlices(t, c, m, 6)
	})
}

func TestLittleMoreThanAShareCrossesTheWire(t *testing.T) {
	t.Parallel()
	m := model{newTensor(1, "w", "F32", 1024, 2048)}
	for _, source := range []string{serve(t, m.sharded().write(t)).addr, publish(t, m).Address()} {
		for dim := range 2 {
			// All is held up for good once a share and an allowance for set-up have passed.
			c := open(t, overTCP(t), newProxy(t, mib+mib/8, source).addr)
			share := m[0].Shape[dim] / 8
			result := c.wantRead(t, m, &safetensors.Slice{Dim: dim, Start: 3 * share, Stop: 4 * share})
			want(t, "transport", result.Transport, "tcp")
		}
	}
}

func TestManyTensors(t *testing.T) {
	t.Parallel()
	m, data := make(model, 50_000), random(1, 50_000*8)
	for i := range m {
		m[i] = tensor{safetensors.Tensor{Name: fmt.Sprint("t", i), DType: "F32", Shape: []int64{2}}, data[8*i:][:8]}
	}
	for _, source := range []string{serve(t, files{"m.safetensors": m.file()}.write(t)).addr, publish(t, m).Address()} {
		open(t, overTCP(t), source).wantRead(t, m)
	}
}

func TestBadReadsWriteNothing(t *testing.T) {
	m := newModel(1)[:2]
	forEachSource(t, m, func(t *testing.T, source string) {
		c := open(t, overTCP(t), source)
		foreign, errForeign := listening(t).Alloc(mib)
		closed, errClosed := c.engine.Alloc(mib)
		check(t, errors.Join(errForeign, errClosed, closed.Close()))
		for words, spoil := range map[string]func(*dispatch.TensorRead){
			`no tensor "nrom"`: func(r *dispatch.TensorRead) { r.Name = "nrom" },
			"no dimension 1":   func(r *dispatch.TensorRead) { r.Slice = &safetensors.Slice{Dim: 1} },
			"out of range":     func(r *dispatch.TensorRead) { r.Offset += 2 },
			"overlap":          func(r *dispatch.TensorRead) { r.Offset -= 2 },
			"no region":        func(r *dispatch.TensorRead) { r.Region = nil },
			"another engine":   func(r *dispatch.TensorRead) { r.Region, r.Offset = foreign, 0 },
			"region is closed": func(r *dispatch.TensorRead) { r.Region, r.Offset = closed, 0 },
		} {
			r := c.request(t, m)
			spoil(&r.reads[1])
			c.wantRefusal(t, r, nil, words)
		}
		c.wantRead(t, m)
		check(t, c.Close())
		c.wantRefusal(t, c.request(t, m), headrace.ErrClosed)
	})
}

func TestWaysToNameACheckpoint(t *testing.T) {
	t.Parallel()
	a, b := model{newTensor(1, "a", "U8", 3), newTensor(2, "b", "U8", 5)}, model{newTensor(3, "c", "U8", 7)}
	dir := files{
		"odd/weights.bin": b.file(), "two/x.safetensors": a.file(), "two/y.safetensors": b.file(), "none/config.json": "{}",
		"deep/model.safetensors.index.json": `{"weight_map":{"c":"parts/0.bin"}}`, "deep/parts/0.bin": b.file(),
		"out/model.safetensors.index.json":     `{"weight_map":{"c":"../two/y.safetensors"}}`,
		"lacking/model.safetensors.index.json": `{"weight_map":{"a":"y.safetensors"}}`, "lacking/y.safetensors": b.file(),
		"lost/model.safetensors.index.json": `{"weight_map":{"a":"y.safetensors"}}`,
		"twice/x-1-of-2.safetensors":        b.file(), "twice/x-2-of-2.safetensors": b.file(),
		"short/x.safetensors": b.file()[:len(b.file())-1], "empty/x.safetensors": "",
	}.write(t)
	a.sharded().writeTo(t, dir+"/sharded")
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		top, engine := sourceOf(dir), overTCP(t)
		for name, m := range map[string]model{
			"sharded": a, "sharded/model.safetensors.index.json": a, "sharded/model-00002-of-00002.safetensors": a[1:], "odd/weights.bin": b, "deep": b,
		} {
			c := open(t, engine, top+"/"+name)
			want(t, name, len(c.Tensors()), len(m))
			c.wantRead(t, m)
		}
		for name, words := range map[string]string{
			"two": `"x.safetensors", "y.safetensors"`, "none": "no *.safetensors file", "out": "not a file below", "lacking": "which lacks it",
			"lost": `"y.safetensors" is missing`, "twice": "is in both", "short": "cut short", "empty": "only 0 bytes", "absent": "absent",
		} {
			_, err := tryOpen(t, engine, top+"/"+name, dispatch.OpenOptions{})
			wantError(t, err, nil, words)
		}
		c, err := tryOpen(t, engine, top+"/two", dispatch.OpenOptions{Filter: dispatch.Filter{Exclude: []string{"x*"}}})
		check(t, err)
		c.wantRead(t, b)
		_, err = tryOpen(t, engine, top+"/sharded", dispatch.OpenOptions{Want: dispatch.Want{AtLeast: 1}})
		wantError(t, err, dispatch.ErrUnexpected, "only live tensors")
	})
}

func TestLocalCheckpointAmongLinks(t *testing.T) {
	m := model{newTensor(1, "a", "U8", 3)}
	dir := files{
		"models--o--n/blobs/1": m.file(), "models--o--n/snapshots/c/model.safetensors@": "../../blobs/1",
		"run/model.safetensors": m.file(), "run/latest@": "nowhere", "run/data@": "..",
		"linked/model.safetensors@": "../run/model.safetensors",
	}.write(t)
	engine := overTCP(t)
	open(t, engine, dir+"/models--o--n/snapshots/c").wantRead(t, m)
	open(t, engine, dir+"/run").wantRead(t, m)
	_, err := tryOpen(t, engine, dir+"/linked", dispatch.OpenOptions{})
	wantError(t, err, nil, "leads out of the tree")
	_, err = tryOpen(t, engine, dir+"/linked", dispatch.OpenOptions{FollowLinks: true})
	check(t, err)
	_, err = tryOpen(t, engine, dir+"/absent", dispatch.OpenOptions{})
	wantError(t, err, fs.ErrNotExist)
}

func TestCheckpointExpectsTheIDOfAPull(t *testing.T) {
	dir := newModel(1)[:2].sharded().write(t)
	id := pull(t, dir, newDest(t), options{}).Version
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		source := sourceOf(dir)
		c, err := tryOpen(t, overTCP(t), source, dispatch.OpenOptions{Expect: id[:12]})
		check(t, err)
		want(t, "version", c.Version(), dispatch.Version{ID: id})
		_, err = tryOpen(t, overTCP(t), source, dispatch.OpenOptions{Expect: strings.Repeat("0", 12)})
		wantError(t, err, dispatch.ErrUnexpected, id)
	})
}

func TestChangedFilesAreNeverRead(t *testing.T) {
	t.Parallel()
	old, next := newModel(1)[:1], newModel(2)[:1]
	column := &safetensors.Slice{Dim: 1, Start: 5, Stop: 9}
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) {
		for _, slice := range []*safetensors.Slice{nil, column} {
			path := files{"m.safetensors": old.file()}.write(t) + "/m.safetensors"
			c := open(t, overTCP(t), sourceOf(path))
			overwrite(t, path, 0, next.file())
			c.wantRefusal(t, c.request(t, old, slice), dispatch.ErrChanged)
			check(t, c.Refresh(t.Context(), dispatch.Want{}))
			c.wantRead(t, next, slice)
			check(t, os.Truncate(path, 100))
			c.wantRefusal(t, c.request(t, next, slice), dispatch.ErrChanged)
		}
	})
}

// A meddler is a destination file that lets a test act in the middle of a read.
type meddler struct {
	*os.File
	size   int64
	meddle func()
}

func (m meddler) Size() int64             { return m.size }
func (m meddler) Release(headrace.Extent) {}
func (m meddler) Acquire(int64) (headrace.Extent, error) {
	m.meddle()
	return headrace.Extent{FD: int(m.Fd()), Size: m.size}, nil
}

// readAround calls meddle once, when the read has begun to write.
func (c opened) readAround(ctx context.Context, t *testing.T, m model, meddle func(), slices ...*safetensors.Slice) (request, error) {
	file, err := os.Create(tempDir(t) + "/destination")
	check(t, err)
	t.Cleanup(func() { check(t, file.Close()) })
	c.alloc = func(engine *headrace.Engine, size int64) (*headrace.Region, error) {
		check(t, file.Truncate(size))
		return engine.RegisterFiles(meddler{file, size, sync.OnceFunc(meddle)})
	}
	r := c.request(t, m, slices...)
	_, err = c.Read(ctx, r.reads)
	return r, err
}

func TestLocalFileIsCutShortUnderASlice(t *testing.T) {
	m := model{newTensor(1, "tall", "U8", 5000, 1000)}
	path := files{"m.safetensors": m.file()}.write(t) + "/m.safetensors"
	_, err := open(t, overTCP(t), path).readAround(t.Context(), t, m, func() { check(t, os.Truncate(path, 0)) }, &safetensors.Slice{Dim: 1, Stop: 900})
	wantError(t, err, dispatch.ErrChanged, dispatch.ErrPartlyWritten.Error())
}

func TestLocalFileChangesDuringARead(t *testing.T) {
	m := newModel(1)[:1]
	path := files{"m.safetensors": m.file()}.write(t) + "/m.safetensors"
	_, err := open(t, overTCP(t), path).readAround(t.Context(), t, m, func() { overwrite(t, path, 1000, "new") })
	wantError(t, err, dispatch.ErrChanged, "modified")
	wantError(t, err, dispatch.ErrPartlyWritten)
}

func TestCancelledReadLeavesTheCheckpointUsable(t *testing.T) {
	m := largeModel(1)
	for _, source := range []string{serve(t, m.sharded().write(t)).addr, publish(t, m).Address()} {
		c := open(t, overTCP(t), source)
		ctx, cancel := context.WithCancel(t.Context())
		_, err := c.readAround(ctx, t, m, cancel)
		wantError(t, err, context.Canceled, dispatch.ErrPartlyWritten.Error())
		c.wantRead(t, m)
	}
}

// largeModel has more chunks than there can be workers.
func largeModel(seed uint64) model { return model{newTensor(seed, "large", "U8", 36, mib)} }

func TestBytesDamagedOnTheWayAreFetchedAgain(t *testing.T) {
	t.Parallel()
	m, plain := newModel(1)[:1], headrace.Config{Listen: "127.0.0.1:0", Transport: headrace.TCP, Encrypt: headrace.EncryptNever}
	m[0].data = strings.Repeat("w", len(m[0].data))
	engine := newEngine(t, plain)
	s, err := dispatch.Serve(engine, m.sharded().write(t), dispatch.ServeOptions{CacheDir: tempDir(t)})
	check(t, err)
	defer s.Close()
	for _, slice := range []*safetensors.Slice{nil, {Dim: 1, Start: 0, Stop: 1000}} {
		gate := newProxy(t, math.MaxInt64, engine.Addr())
		c := open(t, newEngine(t, plain), gate.addr)
		gate.damage(m[0].data[:16])
		c.wantRead(t, m, slice)
		want(t, "the proxy has done its damage", gate.hasDamaged(), true)
	}
}
