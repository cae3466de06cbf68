package safetensors_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/headrace/headrace/safetensors"
)

func TestChoose(t *testing.T) {
	expand := strings.NewReplacer("+", ".safetensors", "#", ".safetensors.index.json").Replace
	for _, c := range []struct{ paths, chosen, refusal string }{
		{"config.json x+", "x+", ""},
		{"x+ ._x+ .cache/y+", "x+", ""},
		{"x# x-1-of-2+ x-2-of-2+", "x#", ""},
		{"x# y-1-of-2+ y-2-of-2+", "x#", ""},
		{"x-2-of-2+ x-1-of-2+", "x-1-of-2+ x-2-of-2+", ""},
		{"consolidated+ model# model-1-of-1+", "model#", ""},
		{"model# model+ adapter_model+", "model+", ""},
		{"model+.index.fp16.json model.fp16-1-of-1+", "model+.index.fp16.json", ""},
		{"u/diffusion_pytorch_model+ u/diffusion_pytorch_model.fp16+", "u/diffusion_pytorch_model+", ""},
		{"x+ checkpoint-500/model+", "x+", ""},
		{"pytorch_model.bin", "", "no *.safetensors file"},
		{"a+ b+", "", `these 2: "a+", "b+"`},
		{"unet/x+ text/model+", "", `these 2: "text/model+", "unet/x+"`},
		{"x-01-of-03+ x-03-of-03+", "", "one of 3 shards, but there are 2"},
	} {
		got, err := safetensors.Choose(strings.Fields(expand(c.paths)))
		if strings.Join(got, " ") != expand(c.chosen) || !strings.Contains(fmt.Sprint(err), expand(c.refusal)) {
			t.Errorf("%s: got %q and %v, want %q or %q", c.paths, got, err, c.chosen, c.refusal)
		}
	}
}

const validIndex = `{"metadata":{"total_size":3},"weight_map":{"a":"y","b":"./sub//x","c":"y"}}`

func TestIndex(t *testing.T) {
	if index, err := safetensors.ParseIndex([]byte(validIndex)); err != nil || fmt.Sprint(index.Files()) != "[sub/x y]" {
		t.Errorf("got %v and %v", index, err)
	}
	for _, weights := range []string{`{"a":"../x"}`, `{"a":"s/../../x"}`, `{"a":"/x"}`, `{"a":""}`, `{"a":1}`, `{"a":"x","a":"x"}`, `null`, `{},"weight_map":{}`} {
		if _, err := safetensors.ParseIndex([]byte(`{"weight_map":` + weights + `}`)); !errors.Is(err, safetensors.ErrFormat) {
			t.Errorf("%s: got error %v", weights, err)
		}
	}
}

func FuzzIndex(f *testing.F) {
	f.Add([]byte(validIndex))
	f.Fuzz(func(t *testing.T, text []byte) {
		index, _ := safetensors.ParseIndex(text)
		for _, file := range index.Files() {
			if !filepath.IsLocal(file) {
				t.Fatalf("%q is outside the index's directory", file)
			}
		}
	})
}
