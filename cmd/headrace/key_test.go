package main

import (
	"os"
	"strings"
	"testing"
)

func TestKeyIsCopiedBetweenMachines(t *testing.T) {
	t.Parallel()
	there, here := newShell(t).with("HEADRACE_KEY="), newShell(t).with("HEADRACE_KEY=")
	there.writeTree()
	address := there.serve("tree").address()
	here.fails(exitFailure, `different cluster keys`, "pull", address, "dest")

	key := match(t, there.succeeds("key").stdout, `^\w{32,}\n$`)
	path := match(t, here.reading(key).succeeds("key", "--set").stderr, `^Stored the key in (.*)\n$`)
	info, err := os.Stat(path)
	if check(t, err); info.Mode() != 0o600 {
		t.Errorf("the key has mode %v", info.Mode())
	}
	here.succeeds("pull", address, "dest")
	here.same(there.path("tree"), "dest")
}

func TestKeyAsEditorsSaveIt(t *testing.T) {
	t.Parallel()
	sh := newShell(t).with("HEADRACE_KEY=", "HEADRACE_KEY_FILE=key")
	for _, text := range []string{testKey, "\uFEFF" + testKey + "\r\n", "\n  " + testKey + " \t\n\n"} {
		check(t, os.WriteFile(sh.path("key"), []byte(text), 0o600))
		match(t, sh.succeeds("key").stdout, `^`+testKey+`\n$`)
		check(t, os.Remove(sh.path("key")))
		sh.reading(text).succeeds("key", "--set")
		match(t, sh.succeeds("key").stdout, `^`+testKey+`\n$`)
	}
}

func TestKeyPrecedence(t *testing.T) {
	t.Parallel()
	sh := newShell(t).with("HEADRACE_KEY_FILE=key")
	sh.with("HEADRACE_KEY=").fails(exitFailure, `key: no such file`, "key")
	sh.eitherWay("set", "true", func(sh shell, flag ...string) {
		match(sh.t, sh.reading(otherKey).succeeds(append([]string{"key"}, flag...)...).stderr, `\nHEADRACE_KEY is set, and is used instead`)
	})
	match(t, sh.succeeds("key").stdout, `^`+testKey+`\n$`)
	match(t, sh.with("HEADRACE_KEY=").succeeds("key").stdout, `^`+otherKey+`\n$`)
	newShell(t).with("HEADRACE_KEY=", "HOME=").fails(exitFailure, `set HEADRACE_KEY or HEADRACE_KEY_FILE`, "key")
}

func TestBadKeyIsNeitherStoredNorShown(t *testing.T) {
	t.Parallel()
	sh := newShell(t).with("HEADRACE_KEY=")
	sh.reading(testKey).succeeds("key", "--set")
	for _, p := range []*process{
		sh.fails(exitFailure, `holds no key; nothing was changed`, "key", "--set"),
		sh.reading(otherKey[:31]).fails(exitFailure, `has 31 characters and needs 32`, "key", "--set"),
		sh.reading("Welcome to gpu-01\n"+otherKey).fails(exitFailure, `must be one line`, "key", "--set"),
		sh.reading(strings.Repeat(otherKey, 1<<15)).fails(exitFailure, `more than 64 KiB`, "key", "--set"),
		sh.fails(exitUsage, `reads the key from standard input`, "key", "--set", otherKey),
		sh.fails(exitUsage, `reads the key from standard input`, "key", "--set="+otherKey),
	} {
		if strings.Contains(p.stderr.String(), otherKey[:10]) {
			t.Errorf("the key is in %q", p.stderr)
		}
	}
	match(t, sh.succeeds("key").stdout, `^`+testKey+`\n$`)
}
