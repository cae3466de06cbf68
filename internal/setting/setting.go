// Package setting reads an engine's settings from text, so that the command and
// the library take the same names, values and variables.
package setting

import (
	"encoding"
	"fmt"
	"os"
	"slices"
	"strings"
)

// A Setting is a value with a name.
type Setting struct {
	Name string
	// Kind is a word such as TIME, or choices such as read|write.
	Kind           string
	Default, Usage string
	Set            func(text string) error
}

// New returns a setting that parse stores in target.
func New[T any](target *T, parse func(string) (T, error), name, kind, initial, usage string) Setting {
	return Setting{name, kind, initial, usage, func(text string) (err error) {
		*target, err = parse(text)
		return err
	}}
}

// Choice returns a setting that takes one of the words of kind.
func Choice[T any](target *T, name, kind, initial, usage string) Setting {
	return New(target, func(text string) (chosen T, err error) {
		if text = strings.ToLower(text); !slices.Contains(Words(kind), text) {
			return chosen, fmt.Errorf("use one of %s", strings.Join(Words(kind), ", "))
		}
		if named, ok := any(&chosen).(encoding.TextUnmarshaler); ok {
			err = named.UnmarshalText([]byte(text))
		} else {
			_, err = fmt.Sscan(text, &chosen)
		}
		return chosen, err
	}, name, kind, initial, usage)
}

// Words returns the choices of a kind such as "read|write", and none for one such as "SIZE".
func Words(kind string) []string {
	if !strings.Contains(kind, "|") {
		return nil
	}
	return strings.Split(kind, "|")
}

// Variable returns the environment variable of a setting, and its value. An
// empty one counts as unset.
func Variable(setting string) (name, text string) {
	name = "HEADRACE_" + strings.ToUpper(strings.ReplaceAll(setting, "-", "_"))
	return name, strings.TrimSpace(os.Getenv(name))
}
