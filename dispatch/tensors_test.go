package dispatch_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"testing"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/safetensors"
)

// A tensor is a description with its bytes.
type tensor struct {
	safetensors.Tensor
	data string
}

func newTensor(seed uint64, name string, dtype safetensors.DType, shape ...int64) tensor {
	t := safetensors.Tensor{Name: name, DType: dtype, Shape: append([]int64{}, shape...)}
	size, _ := t.Size()
	return tensor{t, random(seed, int(size))}
}

// slice selects element by element, and so shares no logic with what it checks.
func (t tensor) slice(s *safetensors.Slice) string {
	if s == nil {
		return t.data
	}
	step := int64(t.DType.Bits() / 8)
	for _, n := range t.Shape[s.Dim+1:] {
		step *= n
	}
	var selected []byte
	for at := int64(0); at < int64(len(t.data)); at += step {
		if index := at / step % t.Shape[s.Dim]; s.Start <= index && index < s.Stop {
			selected = append(selected, t.data[at:at+step]...)
		}
	}
	return string(selected)
}

type model []tensor

// newModel has tensors that span chunks, share one, and are empty. Seeds differ only in bytes.
func newModel(seed uint64) model {
	return model{
		newTensor(seed, "embed", "BF16", 300, 4100), newTensor(seed+1, "norm", "F32", 77), newTensor(seed+2, "none", "I64", 0, 3),
		newTensor(seed+3, "step", "I64"), newTensor(seed+4, "conv", "F32", 24, 50, 7, 33), newTensor(seed+5, "wide", "U8", 2, mib+5),
	}
}

func (m model) file() string {
	header, data := map[string]any{"__metadata__": map[string]string{"format": "pt"}}, []byte{}
	for _, t := range m {
		header[t.Name] = map[string]any{"dtype": t.DType, "shape": t.Shape, "data_offsets": []int{len(data), len(data) + len(t.data)}}
		data = append(data, t.data...)
	}
	text, _ := json.Marshal(header)
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(text)))) + string(text) + string(data)
}

// sharded returns two files and their index.
func (m model) sharded() files {
	all, weights := files{"config.json": "{}"}, map[string]string{}
	for name, shard := range map[string]model{"model-00001-of-00002.safetensors": m[:len(m)/2], "model-00002-of-00002.safetensors": m[len(m)/2:]} {
		all[name] = shard.file()
		for _, t := range shard {
			weights[t.Name] = name
		}
	}
	index, _ := json.Marshal(map[string]any{"metadata": map[string]int{"total_size": 1}, "weight_map": weights})
	all["model.safetensors.index.json"] = string(index)
	return all
}

// place lays the tensors end to end in one region, with a gap before each.
func (m model) place(engine *headrace.Engine, alloc func(*headrace.Engine, int64) (*headrace.Region, error)) ([]dispatch.LiveTensor, error) {
	live, all := make([]dispatch.LiveTensor, len(m)), []byte{}
	for i, t := range m {
		all = append(all, "gap"...)
		live[i], all = dispatch.LiveTensor{Tensor: t.Tensor, Offset: int64(len(all))}, append(all, t.data...)
	}
	region, err := alloc(engine, int64(len(all)))
	if err != nil {
		return nil, err
	}
	for i := range live {
		live[i].Region = region
	}
	_, err = region.WriteAt(all, 0)
	return live, err
}

var onHost = (*headrace.Engine).Alloc

func onGPU(engine *headrace.Engine, size int64) (*headrace.Region, error) {
	return engine.AllocGPU(0, size)
}

type publisher struct {
	*dispatch.Publisher
	engine *headrace.Engine
	live   []dispatch.LiveTensor
}

func publish(t testing.TB, m model) publisher { return publishIn(t, m, onHost) }

func publishIn(t testing.TB, m model, alloc func(*headrace.Engine, int64) (*headrace.Region, error)) publisher {
	t.Helper()
	engine := listening(t)
	live, err := m.place(engine, alloc)
	check(t, err)
	p, err := dispatch.Publish(engine, live, dispatch.PublishOptions{Metadata: map[string]string{"format": "pt"}})
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return publisher{p, engine, live}
}

// forEachSource runs test with each way to name a model as a source.
func forEachSource(t *testing.T, m model, test func(t *testing.T, source string)) {
	dir := m.sharded().write(t)
	forLocalAndServed(t, func(t *testing.T, sourceOf func(string) string) { test(t, sourceOf(dir)) })
	t.Run("published", func(t *testing.T) { test(t, publish(t, m).Address()) })
}

// An opened checkpoint has its engine at hand, and says where its destinations lie.
type opened struct {
	*dispatch.Checkpoint
	engine *headrace.Engine
	alloc  func(*headrace.Engine, int64) (*headrace.Region, error)
}

func tryOpen(t testing.TB, engine *headrace.Engine, text string, opts dispatch.OpenOptions) (opened, error) {
	source, err := dispatch.ParseSource(text)
	check(t, err)
	if opts.Timeout == 0 {
		opts.Timeout = patience
	}
	c, err := dispatch.Open(t.Context(), engine, source, opts)
	if err == nil {
		t.Cleanup(func() { check(t, c.Close()) })
	}
	return opened{c, engine, func(e *headrace.Engine, size int64) (*headrace.Region, error) { return e.Register(make([]byte, size)) }}, err
}

func open(t testing.TB, engine *headrace.Engine, source string) opened {
	t.Helper()
	c, err := tryOpen(t, engine, source, dispatch.OpenOptions{})
	check(t, err)
	return c
}

// A request is reads into one region, and all that the region must then hold.
type request struct {
	reads  []dispatch.TensorRead
	region *headrace.Region
	wanted []byte
}

// request leaves a byte between destinations, which must stay zero. slices is empty or has one for each tensor.
func (c opened) request(t testing.TB, m model, slices ...*safetensors.Slice) request {
	t.Helper()
	var r request
	for i, tensor := range m {
		read := dispatch.TensorRead{Name: tensor.Name, Offset: int64(len(r.wanted))}
		if len(slices) > 0 {
			read.Slice = slices[i]
		}
		r.reads, r.wanted = append(r.reads, read), append(append(r.wanted, tensor.slice(read.Slice)...), 0)
	}
	var err error
	r.region, err = c.alloc(c.engine, int64(len(r.wanted)))
	check(t, err)
	for i := range r.reads {
		r.reads[i].Region = r.region
	}
	return r
}

func (r request) got(t testing.TB) []byte {
	t.Helper()
	got := make([]byte, len(r.wanted))
	_, err := r.region.ReadAt(got, 0)
	check(t, err)
	return got
}

func (r request) wantFilled(t testing.TB) {
	t.Helper()
	if !bytes.Equal(r.got(t), r.wanted) {
		t.Fatalf("wrong bytes were read for %+v", r.reads[:min(len(r.reads), 8)])
	}
}

func (c opened) wantRead(t testing.TB, m model, slices ...*safetensors.Slice) dispatch.ReadResult {
	t.Helper()
	r := c.request(t, m, slices...)
	defer r.region.Close()
	result, err := c.Read(t.Context(), r.reads)
	check(t, err)
	r.wantFilled(t)
	return result
}

// wantRefusal wants reads to fail, say that they wrote nothing, and be right in that.
func (c opened) wantRefusal(t testing.TB, r request, kind error, words ...string) {
	t.Helper()
	_, err := c.Read(t.Context(), r.reads)
	wantError(t, err, kind, append(words, "nothing was written")...)
	want(t, "bytes that are still zero", bytes.Count(r.got(t), []byte{0}), len(r.wanted))
}
