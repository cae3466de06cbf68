package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/headrace/headrace/internal/testhost"
)

func TestWrongCalls(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	for call, pattern := range map[string]string{
		"pul":                                     `there is no command "pul"; did you mean pull\?`,
		"help nothing":                            `there is no command "nothing"`,
		"completion tcsh":                         `there is no command "tcsh"`,
		"version 2":                               `version takes no arguments`,
		"serve":                                   `serve takes one SOURCE`,
		"serve headrace://gpu-01":                 `another server cannot be served`,
		"serve hf://org/name/file":                `more than ORG/NAME`,
		"pull hf://org/name@ b":                   `is not a branch, tag or commit`,
		"serve ./a --listen 70000":                `--listen.* 0 to 65535`,
		"serve ./a --advertise a/b":               `--advertise.* is not HOST`,
		"pull ./a":                                `pull takes .*SOURCE and DEST`,
		"pull ./a b --jsno":                       `unknown flag: --jsno`,
		"pull ftp://127.0.0.1/a b":                `ftp:// is not known`,
		"pull 127.0.0.1:port b":                   `is not a number`,
		"pull ./a b --transport udp":              `--transport.* auto, rdma, shm, tcp`,
		"pull ./a b --stale maybe":                `--stale.* delete, keep`,
		"pull ./a b --timeout 0":                  `--timeout.* above 0`,
		"pull ./a b --wait -1s":                   `--wait.* use a time such as`,
		"pull ./a b --expect main":                `"main" is not a version id`,
		"pull ./a b --log-level loud":             `--log-level.* debug, info, warn, error`,
		"pull ./a b --log-format xml":             `--log-format.* text, json`,
		"bench --block 4K":                        `write KB or KiB`,
		"bench --block 9GiB":                      `limit of 8(\.0)? GiB`,
		"bench --batch 65537":                     `1 to 65536 blocks`,
		"bench --in-flight 257":                   `1 to 256`,
		"bench a --listen=127.0.0.1:0":            `an address or --listen, not both`,
		"doctor a b":                              `at most one address`,
		"doctor a/b":                              `is not HOST`,
		"doctor --encrypt always --transport shm": `--encrypt always .* cannot go with --transport shm`,
	} {
		sh.fails(exitUsage, pattern+".*\\(see `headrace[ a-z]* --help`\\)", strings.Fields(call)...)
	}
	sh.fails(exitUsage, `DEST is empty`, "pull", "./a", "")
	sh.fails(exitUsage, `source is empty`, "pull", "", "b")
	sh.with("HEADRACE_ENCRYPT=yes").fails(exitUsage, `"yes" in HEADRACE_ENCRYPT: .*auto, always, never`, "pull", "./a", "b")
	sh.with("HEADRACE_DIRECT=yes").fails(exitUsage, `"yes" in HEADRACE_DIRECT: use true or false`, "pull", "./a", "b")
	match(t, sh.start().exits(exitUsage).stderr, `(?s)^Usage:.*\nheadrace: a command is missing`)
	sh.lacks("b")
}

func TestVersionAndHelp(t *testing.T) {
	t.Parallel()
	// Images often set these to say what they hold.
	sh := newShell(t).with("HEADRACE_VERSION=1.2", "HEADRACE_HELP=none")
	for _, call := range []string{"version", "--version"} {
		match(t, sh.succeeds(call).stdout, `^headrace \S+ \(protocol \d+, go\S+.*, \w+/\w+\)\n$`)
	}
	match(t, sh.succeeds("--help").stdout, `(?s)\n  bench .*\n  doctor .*\n  key .*\n  pull .*\n  serve .*\n  version `)
	match(t, sh.succeeds("help", "pull").stdout, `--transport auto\|rdma\|shm\|tcp`)
}

func TestCompletionInBash(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	for _, name := range []string{"zsh", "fish", "powershell"} {
		match(t, sh.succeeds("completion", name).stdout, `__complete`)
	}
	bash, err := exec.LookPath("bash")
	testhost.Need(t, err == nil, "bash")
	// The function stands in for the one of the bash-completion package.
	const script = `source <("$0" completion bash)
		_get_comp_words_by_ref() { words=("${COMP_WORDS[@]}") cword=$COMP_CWORD cur=${COMP_WORDS[-1]} prev=${COMP_WORDS[-2]}; }
		COMP_WORDS=("$0" "$@") COMP_CWORD=$#
		__start_headrace 2>/dev/null
		echo "${COMPREPLY[*]}"`
	binary := sh.binary
	sh.binary = bash
	for typed, want := range map[string]string{"se": "serve", "pull --tra": "--transport", "pull --transport r": "rdma", "bench --op w": "write"} {
		match(t, sh.succeeds(slices.Concat([]string{"-c", script, binary}, strings.Fields(typed))...).stdout, `^`+want+`\n$`)
	}
}

func TestTheEngineLinksNoneOfTheCommandsLibraries(t *testing.T) {
	t.Parallel()
	linked, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "../..").Output()
	check(t, err)
	if found := regexp.MustCompile(`(?m)^(net/http|.*/(prometheus|protobuf|spf13|mpb)/.*)$`).FindAll(linked, -1); found != nil {
		t.Errorf("it links %q", found)
	}
}

func TestManualHasEveryOption(t *testing.T) {
	var manual []byte
	pages, err := filepath.Glob("../../docs/*.md")
	check(t, err)
	for _, page := range pages {
		text, err := os.ReadFile(page)
		check(t, err)
		manual = append(manual, text...)
	}
	for _, cmd := range newRoot().Commands() {
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if !strings.Contains(string(manual), "--"+flag.Name) {
				t.Errorf("docs/ lacks %s --%s", cmd.Name(), flag.Name)
			}
		})
	}
}
