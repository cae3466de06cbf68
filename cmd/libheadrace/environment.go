package main

// #include <stdlib.h>
// #ifdef __APPLE__
// #include <crt_externs.h>
// #define environ (*_NSGetEnviron())
// #else
// extern char **environ;
// #endif
// static char **environment(void) { return environ; }
import "C"

import (
	"os"
	"strings"
	"unsafe"
)

// texts reads a list that ends with NULL.
func texts(list unsafe.Pointer) (found []string) {
	for at := (**C.char)(list); at != nil && *at != nil; at = &unsafe.Slice(at, 2)[1] {
		found = append(found, C.GoString(*at))
	}
	return found
}

// pairs reads such a list of "name=value".
func pairs(list unsafe.Pointer) map[string]string {
	found := make(map[string]string)
	for _, pair := range texts(list) {
		name, text, _ := strings.Cut(pair, "=")
		found[name] = text
	}
	return found
}

// followEnvironment updates Go's copy, which is of the process's start.
func followEnvironment() {
	current := pairs(unsafe.Pointer(C.environment()))
	for _, pair := range os.Environ() {
		name, _, _ := strings.Cut(pair, "=")
		if _, ok := current[name]; !ok {
			_ = os.Unsetenv(name)
		}
	}
	for name, text := range current {
		if known, ok := os.LookupEnv(name); !ok || known != text {
			_ = os.Setenv(name, text) // only a malformed name is refused
		}
	}
}
