//go:build cgo

package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"

	"github.com/headrace/headrace/internal/setting"
)

// variable returns the zero value if the setting's variable is not set.
func variable[T any](name string, parse func(string) (T, error)) (value T, err error) {
	origin, text := setting.Variable(name)
	if text == "" {
		return value, nil
	}
	if value, err = parse(text); err != nil {
		err = invalidError{fmt.Errorf("invalid value %q in %s: %w", text, origin, err)}
	}
	return value, err
}

// lodgeRelay makes an engine that listens for other readers of a server, as that
// of a pull does, and does without a port that it cannot have.
func lodgeRelay(settings map[string]string) (lodging, error) {
	listen, err := variable("listen", setting.Listen)
	if err != nil {
		return lodging{}, err
	}
	_, advertise := setting.Variable("advertise")
	listening := maps.Clone(settings)
	listening["listen"], listening["advertise"] = cmp.Or(settings["listen"], listen, ":0"), cmp.Or(settings["advertise"], advertise)
	home, err := lodge(0, listening)
	refusal, ok := errors.AsType[*net.OpError](err)
	if !ok || refusal.Op != "listen" {
		return home, err
	}
	delete(settings, "listen")
	if home, err = lodge(0, settings); err == nil {
		home.config.Logger.Warn("relaying to nobody; HEADRACE_LISTEN chooses another port", "reason", refusal)
	}
	return home, err
}
