package main

import (
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/headrace/headrace/internal/setting"
)

// parses checks what a parser makes of each text, and that it refuses the others.
func parses[T comparable](t *testing.T, parse func(string) (T, error), valid map[string]T, invalid ...string) {
	t.Helper()
	for text, want := range valid {
		if got, err := parse(text); got != want || err != nil {
			t.Errorf("%q gives %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range invalid {
		if got, err := parse(text); err == nil {
			t.Errorf("%q gives %v; want an error", text, got)
		}
	}
}

func TestValues(t *testing.T) {
	parses(t, parseSize, map[string]int64{"512": 512, "4KiB": 4096, "4 kib": 4096, "4KB": 4000, "1.5MiB": 3 << 19},
		"", "0", "-1", "4K", "1,5MiB", "8EiB", "big")
	parses(t, setting.Duration, map[string]time.Duration{"0": 0, "1.5": 1500 * time.Millisecond, "2 M": 2 * time.Minute, "1h30m": 90 * time.Minute},
		"", "-1", "inf", "1,5s", "9999999999999h")
	parses(t, parseCount, map[string]int{"1": 1, "1024": 1024}, "", "0", "1.5", "1,024")
	parses(t, setting.Listen, map[string]string{"9000": ":9000", "host": "host:7400", "::1": "[::1]:7400", "[::]:0": "[::]:0"}, "", "-1", "a b")
	parses(t, parseMetrics, map[string]string{"9400": ":9400", "host:7400": "host:7400", "[::1]:0": "[::1]:0"}, "", "true", "10.0.0.1", "::1", "host:")
}

func FuzzValues(f *testing.F) {
	for _, seed := range []string{"4KiB", "1.5", "1e9", "\x1b]0;title\a", "a\u009b\u202e\xff\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := parseSize(text); err == nil && size < 1 {
			t.Errorf("%q is a size of %d", text, size)
		}
		if timeout, err := setting.Timeout(text); err == nil && timeout <= 0 {
			t.Errorf("%q is a timeout of %v", text, timeout)
		}
		if shown := printable(text); !isInert(shown) {
			t.Errorf("%q is shown as %q", text, shown)
		}
	})
}

// isInert reports whether a terminal would do nothing with text but show it.
func isInert(text string) bool {
	return utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Cf, unicode.Zl, unicode.Zp) })
}
