package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
)

const (
	asCommandEnv = "HEADRACE_TEST_AS_COMMAND"
	testKey      = "0123456789abcdefghijklmnopqrstuvwxyz"
	otherKey     = "zyxwvutsrqponmlkjihgfedcba9876543210"
	// patience bounds the life of a process, so that a hang fails its test.
	patience = 5 * time.Minute
)

// The test binary is also the command, which thus runs under the race detector
// and is checked for leaks.
func TestMain(m *testing.M) {
	if os.Getenv(asCommandEnv) == "" {
		goleak.VerifyTestMain(m)
		return
	}
	status := run()
	// A read of the terminal cannot be cancelled.
	if err := goleak.Find(goleak.IgnoreAnyFunction("golang.org/x/term.ReadPassword")); err != nil {
		panic(err)
	}
	os.Exit(status)
}

// A shell starts commands in a directory and a home of its own.
type shell struct {
	t      *testing.T
	binary string
	dir    string
	env    []string
	input  string
	// through is a command that runs the binary.
	through []string
}

func newShell(t *testing.T) shell {
	t.Helper()
	binary, err := os.Executable()
	check(t, err)
	home := t.TempDir()
	return shell{t: t, binary: binary, dir: t.TempDir(), env: []string{
		asCommandEnv + "=1", "HEADRACE_KEY=" + testKey, "HOME=" + home, "TMPDIR=" + home, "PATH=" + os.Getenv("PATH"),
		"GORACE=atexit_sleep_ms=0 halt_on_error=1", "GOMAXPROCS=2", "TERM=xterm", "AWS_EC2_METADATA_DISABLED=true",
	}}
}

// with adds variables, of which an empty one counts as unset.
func (s shell) with(env ...string) shell {
	s.env = slices.Concat(s.env, env)
	return s
}

func (s shell) in(t *testing.T) shell {
	s.t = t
	return s
}

// as runs commands as a user who has no name, no home and no capabilities, and owns
// only the directory that is returned. It needs root.
func (s shell) as(uid int) (_ shell, volume string) {
	s.t.Helper()
	s.binary = s.path("headrace") // go test's directory is private
	if _, err := os.Stat(s.binary); err != nil {
		program, err := os.ReadFile("/proc/self/exe")
		check(s.t, err)
		check(s.t, os.WriteFile(s.binary, program, 0o755))
	}
	id := strconv.Itoa(uid)
	check(s.t, errors.Join(os.Chmod(filepath.Dir(s.dir), 0o755), os.Mkdir(s.path(id), 0o755), os.Chown(s.path(id), uid, uid)))
	s.through = slices.Concat(s.through, []string{"setpriv", "--reuid", id, "--regid", id, "--clear-groups", "--inh-caps=-all", "--bounding-set=-all"})
	return s.with("HOME=", "TMPDIR="), id
}

func (s shell) reading(input string) shell {
	s.input = input
	return s
}

// eitherWay runs test with an option on the command line, and then in its variable.
func (s shell) eitherWay(option, value string, test func(s shell, flag ...string)) {
	s.t.Helper()
	s.t.Run("--"+option+"="+value, func(t *testing.T) { test(s.in(t), "--"+option+"="+value) })
	variable := variableOf(option) + "=" + value
	s.t.Run(variable, func(t *testing.T) { test(s.in(t).with(variable)) })
}

func variableOf(option string) string {
	return "HEADRACE_" + strings.ToUpper(strings.ReplaceAll(option, "-", "_"))
}

// A transcript is what a process has written so far.
type transcript struct {
	mu   sync.Mutex
	text []byte
}

func (o *transcript) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.text = append(o.text, p...)
	return len(p), nil
}

func (o *transcript) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return string(o.text)
}

type process struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr *transcript
	relays         sync.WaitGroup // of output that cmd does not copy itself
	ended          chan struct{}
}

func (s shell) prepare(args ...string) *process {
	p := &process{t: s.t, stdout: new(transcript), stderr: new(transcript), ended: make(chan struct{})}
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	s.t.Cleanup(cancel)
	line := slices.Concat(s.through, []string{s.binary}, args)
	p.cmd = exec.CommandContext(ctx, line[0], line[1:]...)
	p.cmd.Dir, p.cmd.Env = s.dir, s.env
	p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = strings.NewReader(s.input), p.stdout, p.stderr
	return p
}

func (p *process) start() *process {
	p.t.Helper()
	check(p.t, p.cmd.Start())
	go func() {
		_ = p.cmd.Wait() // exits looks at the status
		p.relays.Wait()
		close(p.ended)
	}()
	p.t.Cleanup(func() { <-p.ended })
	return p
}

func (s shell) start(args ...string) *process {
	s.t.Helper()
	return s.prepare(args...).start()
}

func (s shell) succeeds(args ...string) *process {
	s.t.Helper()
	return s.start(args...).exits(0)
}

// fails checks that a command ends with status, after one line that matches pattern.
func (s shell) fails(status int, pattern string, args ...string) *process {
	s.t.Helper()
	p := s.start(args...).exits(status)
	match(s.t, p.stdout, `^$`)
	match(s.t, p.stderr, `^`+progressLines+`headrace: .*`+pattern+`.*\n$`)
	return p
}

// progressLines are what a slow machine adds to standard error.
const progressLines = `(?:(?:connecting|listing|waiting|hashing|transferring|committing|done)\b.*\n)*`

func (p *process) exits(status int) *process {
	p.t.Helper()
	if <-p.ended; p.cmd.ProcessState.ExitCode() != status {
		p.t.Fatalf("%q: %v, want %d\nstdout: %s\nstderr: %s", p.cmd.Args[1:], p.cmd.ProcessState, status, p.stdout, p.stderr)
	}
	return p
}

func (p *process) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

func (p *process) signal(signal os.Signal) *process {
	p.t.Helper()
	check(p.t, p.cmd.Process.Signal(signal))
	return p
}

// await waits for output that matches pattern, and returns its last group.
func (p *process) await(output *transcript, pattern string) string {
	p.t.Helper()
	for wanted := regexp.MustCompile(pattern); !wanted.MatchString(output.String()); {
		select {
		case <-p.ended:
			if !wanted.MatchString(output.String()) {
				p.t.Fatalf("%q: %v before %#q\nstdout: %q\nstderr: %q", p.cmd.Args[1:], p.cmd.ProcessState, pattern, p.stdout, p.stderr)
			}
		case <-time.After(5 * time.Millisecond):
		}
	}
	return match(p.t, output, pattern)
}

// address is the one in the command that a listener prints.
func (p *process) address() string {
	p.t.Helper()
	return p.await(p.stdout, `headrace (?:pull|bench) '?([^\s']+)'?(?: DEST)?\r?\n`)
}

func (p *process) version() string {
	p.t.Helper()
	return p.await(p.stderr, `Hashed .*; version ([0-9a-f]{64})\r?\n`)
}

func (s shell) serve(args ...string) *process {
	s.t.Helper()
	return s.start(append([]string{"serve", "--listen=127.0.0.1:0"}, args...)...)
}

// A record is a line of JSON. It is a map so that the tests pin the fields' names.
type record map[string]any

func (p *process) records() []record {
	p.t.Helper()
	return p.parse(p.stdout)
}

func (p *process) parse(output *transcript) (records []record) {
	p.t.Helper()
	for line := range strings.Lines(output.String()) {
		var r record
		if err := json.Unmarshal([]byte(line), &r); err != nil {
			p.t.Fatalf("%q is not JSON: %v", line, err)
		}
		records = append(records, r)
	}
	return records
}

// reports checks that a process printed one record, which has the fields of want.
func (p *process) reports(want record) record {
	p.t.Helper()
	records := p.records()
	if len(records) != 1 {
		p.t.Fatalf("want one line of JSON, got %q", p.stdout)
	}
	for field, value := range want {
		got, errGot := json.Marshal(records[0][field])
		wanted, errWanted := json.Marshal(value)
		if errGot != nil || errWanted != nil || !bytes.Equal(got, wanted) {
			p.t.Errorf("%q: %s is %s, want %s", p.cmd.Args[1:], field, got, wanted)
		}
	}
	return records[0]
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// until waits for something that no output announces.
func until(t *testing.T, what string, done func() bool) {
	t.Helper()
	for began := time.Now(); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > patience/2 {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// match returns the last group of the pattern.
func match(t *testing.T, output fmt.Stringer, pattern string) string {
	t.Helper()
	groups := regexp.MustCompile(pattern).FindStringSubmatch(output.String())
	if groups == nil {
		t.Fatalf("%#q does not match %q", pattern, output)
	}
	return groups[len(groups)-1]
}

func (s shell) path(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(s.dir, name)
}

// write makes a file of seeded noise.
func (s shell) write(name string, size int) {
	s.t.Helper()
	content := make([]byte, size)
	_, _ = rand.NewChaCha8(sha256.Sum256([]byte(name))).Read(content)
	check(s.t, os.MkdirAll(filepath.Dir(s.path(name)), 0o755))
	check(s.t, os.WriteFile(s.path(name), content, 0o644))
}

const treeFiles, treeBytes = 3, 3<<20 + 300

// writeTree makes the directory "tree".
func (s shell) writeTree() {
	s.t.Helper()
	s.write("tree/weights.bin", 3<<20)
	s.write("tree/config.json", 100)
	s.write("tree/tokenizer/vocab.txt", 200)
	check(s.t, os.Chmod(s.path("tree/config.json"), 0o600))
	check(s.t, os.Mkdir(s.path("tree/empty"), 0o755))
}

// describe gives the mode of all that is at root, and the time and hash of each
// file. It follows links to files.
func (s shell) describe(root string) map[string]string {
	s.t.Helper()
	found := map[string]string{}
	check(s.t, filepath.WalkDir(s.path(root), func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		} else if entry.Name() == ".headrace" {
			return fs.SkipDir
		}
		file, err := os.Open(path)
		check(s.t, err)
		defer file.Close()
		info, err := file.Stat()
		check(s.t, err)
		name := strings.TrimPrefix(path, s.path(root))
		if found[name] = info.Mode().String(); !info.IsDir() {
			hash := sha256.New()
			_, err = io.Copy(hash, file)
			found[name] += fmt.Sprintf(" %d %x", info.ModTime().UnixNano(), hash.Sum(nil))
		}
		return err
	}))
	return found
}

func (s shell) same(source, dest string) {
	s.t.Helper()
	if want, got := s.describe(source), s.describe(dest); !maps.Equal(got, want) {
		s.t.Fatalf("%q holds\n%q\nand %q holds\n%q", dest, got, source, want)
	}
}

// holds checks the names of all the files in dir.
func (s shell) holds(dir string, want ...string) {
	s.t.Helper()
	var got []string
	for name, description := range s.describe(dir) {
		if description[0] != 'd' {
			got = append(got, name[1:])
		}
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		s.t.Fatalf("%s holds %q, want %q", dir, got, want)
	}
}

func (s shell) lacks(name string) {
	s.t.Helper()
	if _, err := os.Lstat(s.path(name)); !os.IsNotExist(err) {
		s.t.Fatalf("%s should not exist (%v)", name, err)
	}
}
