package safetensors

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"
)

// maxDepth is how deeply the reference reader lets arrays and objects nest.
const maxDepth = 127

// A walker steps through valid JSON. encoding/json alone would take duplicate
// keys, keys in any case, null for a number, and half a surrogate pair. Its first
// error is kept, and ends all loops.
type walker struct {
	rest  []byte
	depth int
	err   error
}

func newWalker(text []byte) *walker {
	w := &walker{rest: text}
	if !utf8.Valid(text) {
		w.fail(errors.New("it is not UTF-8"))
	} else if !json.Valid(text) {
		w.fail(fmt.Errorf("it is not JSON: %w", json.Unmarshal(text, new(struct{}))))
	}
	return w
}

func (w *walker) fail(err error) {
	if w.rest = nil; w.err == nil {
		w.err = err
	}
}

// peek returns the first byte of the next value or closing bracket, and 0 after an error.
func (w *walker) peek() byte {
	for ; len(w.rest) > 0; w.rest = w.rest[1:] {
		if c := w.rest[0]; c > ' ' && c != ',' && c != ':' {
			return c
		}
	}
	return 0
}

func (w *walker) expect(first byte, what string) bool {
	if w.peek() != first {
		w.fail(fmt.Errorf("%.20q stands where %s belongs", w.rest[:min(len(w.rest), 80)], what))
	}
	return w.err == nil
}

func (w *walker) each(opening, closing byte, what string, item func()) {
	if !w.expect(opening, what) {
		return
	}
	w.rest = w.rest[1:]
	if w.depth++; w.depth > maxDepth {
		w.fail(fmt.Errorf("it nests more than %d deep", maxDepth))
	}
	for w.err == nil && w.peek() != closing {
		item()
	}
	if w.depth--; w.err == nil {
		w.rest = w.rest[1:]
	}
}

// array calls item at each value, which item must step over.
func (w *walker) array(item func()) { w.each('[', ']', "an array", item) }

// object calls member at each value, which member must step over.
func (w *walker) object(member func(key string)) {
	w.each('{', '}', "an object", func() { member(w.text()) })
}

// once fails if key was seen before.
func (w *walker) once(key string, seen bool) {
	if seen {
		w.fail(fmt.Errorf("the key %.200q comes twice", key))
	}
}

// texts reads an object whose values are strings.
func (w *walker) texts() map[string]string {
	found := map[string]string{}
	w.object(func(key string) {
		_, seen := found[key]
		w.once(key, seen)
		found[key] = w.text()
	})
	return found
}

func (w *walker) text() (text string) {
	if !w.expect('"', "a string") {
		return ""
	}
	end, escaped := 1, false
	for ; w.rest[end] != '"'; end++ {
		if w.rest[end] != '\\' {
			continue
		}
		if escaped = true; utf16.IsSurrogate(escapedRune(w.rest[end:])) {
			if utf16.DecodeRune(escapedRune(w.rest[end:]), escapedRune(w.rest[end+6:])) == utf8.RuneError {
				w.fail(errors.New("a string has half a surrogate pair"))
				return ""
			}
			end += 6
		}
		end++
	}
	quoted := w.rest[:end+1]
	if w.rest = w.rest[end+1:]; !escaped {
		return string(quoted[1:end])
	}
	_ = json.Unmarshal(quoted, &text) // it is valid
	return text
}

// escapedRune returns the value of a \uXXXX at the start of text, or 0.
func escapedRune(text []byte) rune {
	if !bytes.HasPrefix(text, []byte(`\u`)) {
		return 0
	}
	value, _ := strconv.ParseUint(string(text[2:6]), 16, 16)
	return rune(value)
}

// word returns a number, true, false or null as it is written.
func (w *walker) word() []byte {
	w.peek()
	end := 0
	for end < len(w.rest) && w.rest[end] > ' ' && w.rest[end] != ',' && w.rest[end] != ']' && w.rest[end] != '}' {
		end++
	}
	word := w.rest[:end]
	w.rest = w.rest[end:]
	return word
}

func (w *walker) counts() []int64 {
	found := make([]int64, 0, 2)
	w.array(func() {
		word := w.word()
		n, err := strconv.ParseUint(string(word), 10, 63)
		if err != nil {
			w.fail(fmt.Errorf("%.40q is not a whole number from 0 to 2^63-1", word))
		}
		found = append(found, int64(n))
	})
	return found
}

// skip steps over any value.
func (w *walker) skip() {
	switch w.peek() {
	case '{':
		w.object(func(string) { w.skip() })
	case '[':
		w.array(w.skip)
	case '"':
		w.text()
	default:
		if _, err := strconv.ParseFloat(string(w.word()), 64); errors.Is(err, strconv.ErrRange) {
			w.fail(errors.New("a number is out of range"))
		}
	}
}
