package glob

import (
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestPatterns(t *testing.T) {
	for _, c := range []struct{ pattern, selected, others string }{
		{"*.json", "a.json d/e/.json", "a.jsonl a.JSON"},
		{"onnx", "onnx onnx/a/b", "onnx2 d/onnx"},
		{"onnx/", "onnx/a", "onnx onnx2/a"},
		{"./a?c", "abc aéc a/c a\xffc", "ac abbc"},
		{"/w-[0-3x]", "w-0 w-3 w-x", "w-4 w--"},
		{"[!a]*", "b ba", "a ab"},
		{"[]][[][a-]", "][a ][-", "][b"},
		{`a\*`, `a\ a\b`, "a*"},
		{"*\xfe", "a\xfe", "a\xff a\ufffd"},
		{strings.Repeat("*a", 60) + "b", strings.Repeat("a", 200) + "b", strings.Repeat("a", 200)},
	} {
		include, errIn := New([]string{c.pattern}, nil)
		exclude, errOut := New(nil, []string{c.pattern})
		if errIn != nil || errOut != nil {
			t.Fatal(errIn, errOut)
		}
		for paths, want := range map[string]bool{c.selected: true, c.others: false} {
			for path := range strings.SplitSeq(paths, " ") {
				if include.Selects(path) != want || exclude.Selects(path) == want {
					t.Errorf("%q matching %q should be %v", c.pattern, path, want)
				}
			}
		}
	}
	for _, pattern := range []string{"", "[", "a[]", "[!]", strings.Repeat("x", MaxBytes+1)} {
		if _, err := New(nil, []string{pattern}); err == nil {
			t.Errorf("%.20q was taken", pattern)
		}
	}
}

func FuzzFilter(f *testing.F) {
	f.Add("*.json", "onnx/", "onnx/config.json")
	f.Add("a/?*/c", "*x*", "a/b/b/c")
	f.Add("[!]-a]*", "a", "b/c")
	f.Fuzz(func(t *testing.T, include, exclude, path string) {
		filter, err := New([]string{include}, []string{exclude})
		if err != nil {
			return
		}
		for i, char := range path {
			if char == '/' && filter.Selects(path) && !filter.Enters(path[:i]) {
				t.Fatalf("a scan would skip %q, which holds a selected file", path[:i])
			}
		}
		p := filter.include[0]
		if p.isPlain() || strings.Contains(p.text, "[") || !utf8.ValidString(p.text) || !utf8.ValidString(path) {
			return
		}
		oracle, err := regexp.Compile("(?s)^" + strings.NewReplacer(`\\`, `\\`, `\*`, ".*", `\?`, ".").Replace(regexp.QuoteMeta(p.text)) + "$")
		if err == nil && p.matches(path) != oracle.MatchString(path) {
			t.Fatalf("%q and %v disagree on %q", p.text, oracle, path)
		}
	})
}
