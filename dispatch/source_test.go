package dispatch

import (
	"os"
	"path"
	"slices"
	"strings"
	"testing"
)

func TestParseSource(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, dir := range []string{"models/llama", "odd:7400"} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			t.Fatal(err)
		}
	}
	for text, want := range map[string][2]string{
		"models/llama": {}, "odd:7400": {}, "./missing": {}, "/missing": {}, "../x": {}, "two words": {},
		"models/other":              {"models:7400", "other"},
		"headrace://models/llama":   {"models:7400", "llama"},
		"gpu-01":                    {"gpu-01:7400", ""},
		" 10.0.0.1:9000/a//b/./ ":   {"10.0.0.1:9000", "a/b"},
		"[fd00::1]:9000/tokenizer/": {"[fd00::1]:9000", "tokenizer"},
		"[::1]":                     {"[::1]:7400", ""},
	} {
		source, err := ParseSource(text)
		if got := [2]string{source.address, source.subdir}; err != nil || got != want {
			t.Errorf("%q: got %q and %v, want %q", text, got, err, want)
		}
	}
	for text, word := range map[string]string{
		"": "empty", "http://x": "not known", "hf://org/name/file": "ORG/NAME", "host:1/a/../b": `".."`, "host:99999": "port", "headrace://": "source",
	} {
		if _, err := ParseSource(text); err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("%q: got %v, want an error with %q", text, err, word)
		}
	}
}

func FuzzParseSource(f *testing.F) {
	for _, seed := range []string{"host", "host:1/a/b", "headrace://[::1]:5/x", "./x", "s3://b", "hf://a/b@c", "a/../b", ":"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		source, err := ParseSource(text)
		if err != nil {
			return
		}
		if strings.TrimSpace(source.String()) != strings.TrimSpace(text) || path.IsAbs(source.subdir) || slices.Contains(strings.Split(source.subdir, "/"), "..") {
			t.Fatalf("%q became %#v", text, source)
		}
	})
}
