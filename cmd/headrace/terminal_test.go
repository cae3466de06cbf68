package main

import (
	"io"
	"os"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/term"
)

const ctrlC = "\x03"

// A terminal is a process on a pty. Both its transcripts are the screen.
type terminal struct {
	*process
	keyboard *os.File
}

func (s shell) onTerminal(columns uint16, args ...string) terminal {
	s.t.Helper()
	keyboard, tty, err := pty.Open()
	check(s.t, err)
	s.t.Cleanup(func() { keyboard.Close() })
	defer tty.Close()
	check(s.t, pty.Setsize(tty, &pty.Winsize{Cols: columns, Rows: columns / 4}))
	p := s.prepare(args...)
	p.stderr = p.stdout
	p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = tty, tty, tty
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	p.relays.Go(func() { _, _ = io.Copy(p.stdout, keyboard) }) // EIO is how a pty ends
	return terminal{p.start(), keyboard}
}

func (p terminal) press(keys string) *process {
	p.t.Helper()
	_, err := p.keyboard.WriteString(keys)
	check(p.t, err)
	return p.process
}

// redraw is what the bar sends to replace itself.
const redraw = `\x1b\[1A\x1b\[J`

func TestPullShowsABarAndResumesAfterCtrlC(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	args, relay := sh.stalledPull()
	pull := sh.onTerminal(80, args...)
	pull.await(pull.stdout, redraw+`transferring \[=+>-+\] +`+partway)
	// The last bar starts in the first column, although ^C has been echoed.
	match(t, pull.press(ctrlC).exits(exitFailure).stdout,
		`\r`+redraw+`transferring .*\nheadrace: interrupted; the same command resumes the pull\r\n$`)
	sh.lacks("dest")

	relay.release()
	match(t, sh.onTerminal(80, args...).exits(0).stdout, `\[=+>?\] +100%, 32 MiB of 32 MiB, .*\nPulled 1 file, 32 MiB \([\d.]+ MiB moved\) .*\n$`)
	sh.same("big", "dest")
}

func TestTerminalsThatCannotHoldABarGetLines(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	args := []string{"pull", closedPort(t), "dest", "--wait=5m"}
	for _, pull := range []terminal{sh.with("TERM=dumb").onTerminal(80, args...), sh.onTerminal(0, args...)} {
		pull.await(pull.stdout, `^connecting\r\n`)
	}
}

func TestServeAnswersWhileItHashesAndStopsAtCtrlC(t *testing.T) {
	t.Parallel()
	sh := newShell(t)
	sh.write("tree/hole", 0)
	check(t, os.Truncate(sh.path("tree/hole"), 256<<30))
	server := sh.onTerminal(80, "serve", "tree", "--listen=127.0.0.1:0")
	server.await(server.stdout, `hashing \[.*\] +\d+%, .* of 256 GiB`)
	sh.with("HEADRACE_KEY="+otherKey).fails(exitFailure, `different cluster keys`, "pull", server.address(), "dest")
	// A log line takes the place of the bar, which moves down.
	server.await(server.stdout, redraw+`level=WARN msg="refused a peer .*\nhashing \[`)
	server.press(ctrlC).exits(0)
}

func TestHostileNamesStayText(t *testing.T) {
	t.Parallel()
	name := "a\x1b]0;title\a\x1b[2J\r\n\u009b31m\u202e\U000e0041$(b)'"
	if runtime.GOOS == "linux" {
		name += "\xff"
	}
	sh := newShell(t)
	sh.write(name+"/"+name, 10)
	sh.write("other/file", 10)
	check(t, syscall.Mkfifo(sh.path(name+"/pipe"+name), 0o600))
	server := sh.onTerminal(80, "serve", name, "--listen=127.0.0.1:0")
	address := server.address()
	server.version()

	local := sh.succeeds("pull", "./"+name, "local", "--json", "--transport=tcp")
	local.reports(record{"sources": []record{{"address": "./" + strings.ToValidUTF8(name, "\uFFFD"), "bytes": 10}}})
	sh.succeeds("pull", address, "dest")
	sh.holds("dest", name)
	keyed := sh.with("HEADRACE_KEY=", "HEADRACE_KEY_FILE="+name+".key").reading(testKey)

	own := regexp.MustCompile(redraw + `|\r?\n\r?`)
	for _, output := range []*transcript{
		local.stdout,
		local.stderr,
		sh.onTerminal(80, "pull", address+"/missing"+name, "missing").exits(exitFailure).stdout,
		sh.onTerminal(80, "pull", "other", "dest").exits(exitFailure).stdout, // names the stale file
		sh.onTerminal(80, "pull", "--"+name).exits(exitUsage).stdout,
		keyed.succeeds("key", "--set").stderr,
		keyed.succeeds("doctor", "--transport=tcp", "--encrypt=never").stdout,
		server.press(ctrlC).exits(0).stdout,
	} {
		match(t, output, `a\\(x1b|u001b)\]0;title`)
		if text := own.ReplaceAllString(strings.TrimPrefix(output.String(), "\r"), ""); !isInert(text) {
			t.Errorf("a terminal would act on %q", text)
		}
	}
}

func TestKeyIsTypedWithoutEcho(t *testing.T) {
	t.Parallel()
	sh := newShell(t).with("HEADRACE_KEY=")
	state := func(p terminal) term.State {
		state, err := term.GetState(int(p.keyboard.Fd()))
		check(t, err)
		return *state
	}
	plain := sh.onTerminal(80, "version")
	plain.exits(0)
	prompt := func() terminal {
		p := sh.onTerminal(80, "key", "--set")
		for deadline := time.Now().Add(patience); state(p) == state(plain); time.Sleep(5 * time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatal("echo was never turned off")
			}
		}
		return p
	}
	match(t, prompt().press(otherKey+"\n").exits(0).stdout, `^Key: \r\nStored the key in .*\n$`)
	abandoned := prompt()
	match(t, abandoned.press(testKey+ctrlC).exits(exitFailure).stdout, `^Key: \r\nheadrace: interrupted\r\n$`)
	if state(abandoned) != state(plain) {
		t.Error("Ctrl-C left echo off")
	}
	match(t, sh.succeeds("key").stdout, `^`+otherKey+`\n$`)
}
