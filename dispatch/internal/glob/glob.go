// Package glob selects paths with the patterns of the Hugging Face Hub's
// client: fnmatch over the whole path, in which * also matches slashes.
package glob

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

// Limits on a filter, which peers send too.
const (
	MaxPatterns = 4096
	MaxBytes    = 256 << 10 // of all patterns together
)

// A Filter selects paths. The zero value selects all.
type Filter struct{ include, exclude []pattern }

// A pattern has been cleaned, and its brackets are closed.
type pattern struct {
	text  string
	fixed string // what comes before the first wildcard
}

// New compiles a filter that selects what matches one of include, or anything
// if that is empty, and none of exclude.
func New(include, exclude []string) (Filter, error) {
	var patterns []pattern
	size := 0
	for _, text := range slices.Concat(include, exclude) {
		if size += len(text); size > MaxBytes || len(patterns) == MaxPatterns {
			return Filter{}, fmt.Errorf("a filter may have at most %d patterns and %d bytes", MaxPatterns, MaxBytes)
		}
		compiled, err := compile(text)
		if err != nil {
			return Filter{}, fmt.Errorf("pattern %q: %w", text, err)
		}
		patterns = append(patterns, compiled)
	}
	return Filter{include: patterns[:len(include)], exclude: patterns[len(include):]}, nil
}

func compile(text string) (pattern, error) {
	if strings.HasSuffix(text, "/") {
		text += "*"
	}
	text = strings.TrimLeft(strings.TrimPrefix(text, "./"), "/")
	if text == "" {
		return pattern{}, errors.New("it is empty")
	}
	for i := 0; i < len(text); i++ {
		if text[i] == '[' {
			length := classLength(text[i:])
			if length < 0 {
				return pattern{}, errors.New("a [ is not closed; write [[] for the character itself")
			}
			i += length - 1
		}
	}
	if wild := strings.IndexAny(text, "*?["); wild >= 0 {
		return pattern{text, text[:wild]}, nil
	}
	return pattern{text, text}, nil
}

// SelectsAll reports whether the filter has no patterns.
func (f Filter) SelectsAll() bool { return len(f.include)+len(f.exclude) == 0 }

// Selects reports whether the filter selects a slash-separated relative path.
func (f Filter) Selects(path string) bool {
	matches := func(p pattern) bool { return p.matches(path) }
	return (len(f.include) == 0 || slices.ContainsFunc(f.include, matches)) && !slices.ContainsFunc(f.exclude, matches)
}

// Enters is false only if the filter selects neither dir nor anything below it.
func (f Filter) Enters(dir string) bool {
	dir += "/"
	reaches := func(p pattern) bool { return strings.HasPrefix(dir, p.fixed) || strings.HasPrefix(p.fixed, dir) }
	covers := func(p pattern) bool { return (p.isPlain() || strings.HasSuffix(p.text, "*")) && p.matches(dir) }
	return (len(f.include) == 0 || slices.ContainsFunc(f.include, reaches)) && !slices.ContainsFunc(f.exclude, covers)
}

func (p pattern) isPlain() bool { return len(p.fixed) == len(p.text) }

func (p pattern) matches(path string) bool {
	rest, ok := strings.CutPrefix(path, p.fixed)
	if p.isPlain() { // the name of a directory stands for all that is in it
		return ok && (rest == "" || rest[0] == '/')
	}
	return ok && match(p.text[len(p.fixed):], rest)
}

// match goes back only to the latest star, so its time is at most the product
// of the two lengths.
func match(text, path string) bool {
	var starText, starPath string
	starred := false
	for path != "" {
		if rest, ok := strings.CutPrefix(text, "*"); ok {
			text, starText, starPath, starred = rest, rest, path, true
			continue
		}
		char, width := next(path)
		if length := matchOne(text, char); length > 0 {
			text, path = text[length:], path[width:]
			continue
		}
		if !starred {
			return false
		}
		_, width = next(starPath)
		starPath = starPath[width:]
		text, path = starText, starPath
	}
	return strings.Trim(text, "*") == ""
}

// matchOne returns the length of text's first element if that matches char, or 0.
func matchOne(text string, char rune) int {
	if text == "" {
		return 0
	}
	want, length := next(text)
	matched := want == char || want == '?'
	if want == '[' {
		length = classLength(text)
		class, negated := strings.CutPrefix(text[1:length-1], "!")
		matched = inClass(class, char) != negated
	}
	if !matched {
		return 0
	}
	return length
}

// classLength measures the class at the start of text, or returns -1. A ] that
// comes first is a member.
func classLength(text string) int {
	first := 1
	if strings.HasPrefix(text, "[!") {
		first++
	}
	if first >= len(text) {
		return -1
	}
	end := strings.IndexByte(text[first+1:], ']')
	if end < 0 {
		return -1
	}
	return first + end + 2
}

func inClass(class string, char rune) bool {
	for class != "" {
		low, width := next(class)
		high := low
		if class = class[width:]; len(class) > 1 && class[0] == '-' {
			high, width = next(class[1:])
			class = class[1+width:]
		}
		if low <= char && char <= high {
			return true
		}
	}
	return false
}

// next decodes one character. A byte that is not UTF-8 equals only itself.
func next(text string) (char rune, width int) {
	char, width = utf8.DecodeRuneInString(text)
	if char == utf8.RuneError && width == 1 {
		char = -rune(text[0])
	}
	return char, width
}
