package dispatch_test

import (
	"errors"
	"log/slog"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/headrace/headrace/dispatch"
)

func pullFrom(t testing.TB, texts []string, dest string, opts options) (dispatch.Result, error) {
	var sources []dispatch.Source
	for _, text := range texts {
		source, err := dispatch.ParseSource(text)
		if err != nil {
			return dispatch.Result{}, err
		}
		sources = append(sources, source)
	}
	return dispatch.Pull(t.Context(), overTCP(t), sources, dest, opts)
}

func TestSeveralSourcesShareTheWork(t *testing.T) {
	t.Parallel()
	tree := files{"a": random(1, 12*mib), "b": "small"}
	sources, dest := []string{serve(t, tree.write(t)).ready(t).addr, "127.0.0.1:1", tree.write(t)}, newDest(t)
	var log logBuffer
	result, err := pullFrom(t, sources, dest, options{Rate: 24 * mib, Logger: log.logger()})
	check(t, err)
	wantFiles(t, dest, tree)
	for i, share := range result.Sources {
		want(t, "source", share.Address, sources[i])
		want(t, share.Address+" gave bytes", share.Bytes > 0, i != 1)
	}
	want(t, "transport", result.Transport, "mixed")
	want(t, "the one that is down is named", log.has(`without a source" source=127.0.0.1:1`), true)
	if least := 11 * time.Second / 24; result.Duration < least { // the first MiB is not held back
		t.Errorf("it took %v, and the rate allows no less than %v", result.Duration, least)
	}
}

type slowWriter struct{}

func (slowWriter) Write(p []byte) (int, error) {
	time.Sleep(500 * time.Millisecond)
	return len(p), nil
}

func TestALocalCopyServesBeforeItIsHashed(t *testing.T) {
	dispatch.SetCopyGrace(t, 0)
	tree := files{"a": random(1, 6*mib)}
	s, local := serve(t, tree.write(t)).ready(t), tree.write(t)
	// The warning about this file holds up the hashing, and the server's chunks never arrive.
	files{".headrace-partial.x": ""}.writeTo(t, local)
	logger := slog.New(slog.NewTextHandler(slowWriter{}, nil))
	sources, dest := []string{newProxy(t, mib/2, s.addr).addr, local}, newDest(t)
	result, err := pullFrom(t, sources, dest, options{Expect: s.Progress().Version, Direct: true, Logger: logger})
	check(t, err)
	wantFiles(t, dest, tree)
	want(t, "from the local copy", result.Sources[1].Bytes, 6*mib)
}

func TestAPullOutlivesALocalSourceThatFails(t *testing.T) {
	t.Parallel()
	tree := files{"a": random(1, 8*mib)}
	slow, local, dest := newProxy(t, mib/2, serve(t, tree.write(t)).ready(t).addr), tree.write(t), newDest(t)
	var log logBuffer
	opts, ended := options{Rate: 4 * mib, Direct: true, Timeout: patience, Logger: log.logger(), Progress: new(dispatch.Progress)}, make(chan error, 1)
	go func() {
		_, err := pullFrom(t, []string{local, slow.addr}, dest, opts)
		ended <- err
	}()
	eventually(t, "it has begun", func() bool { return opts.Progress.Snapshot().Phase >= dispatch.PhaseTransferring })
	check(t, os.Truncate(local+"/a", 0))
	eventually(t, "it is given up", func() bool { return log.has(`without a source" source=`+local) || len(ended) > 0 })
	slow.open()
	check(t, <-ended)
	wantFiles(t, dest, tree)
}

func TestAPullOutlivesAllSourcesButOne(t *testing.T) {
	t.Parallel()
	tree := files{"a": random(1, 16*mib)}
	source, dest := tree.write(t), newDest(t)
	dying := serve(t, source).ready(t)
	frozen, last := newProxy(t, 2*mib, serve(t, source).ready(t).addr), newProxy(t, mib/2, serve(t, source).ready(t).addr)
	ended, sources := make(chan error, 1), []string{newProxy(t, 3*mib, dying.addr).addr, frozen.addr, last.addr}
	go func() {
		_, err := pullFrom(t, sources, dest, options{Timeout: patience, Direct: true})
		ended <- err
	}()
	frozen.awaitStop(t)
	check(t, dying.Close())
	last.allow(math.MaxInt64)
	select {
	case err := <-ended:
		check(t, err)
	case <-time.After(patience / 2):
		t.Fatal("the pull waits for a frozen source")
	}
	wantFiles(t, dest, tree)
}

func TestSourcesThatDifferAreRefusedByName(t *testing.T) {
	t.Parallel()
	right, wrong := serve(t, files{"a": "one"}.write(t)).ready(t), serve(t, files{"a": "two"}.write(t)).ready(t)
	sources, dest, version := []string{wrong.addr, right.addr}, newDest(t), right.Progress().Version
	_, err := pullFrom(t, sources, dest, options{})
	wantError(t, err, dispatch.ErrCopiesDiffer, right.addr+" has "+version[:12], wrong.addr+" has "+wrong.Progress().Version[:12])
	want(t, "dest exists", exists(dest), false)

	var log logBuffer
	_, err = pullFrom(t, sources, dest, options{Expect: version, Logger: log.logger()})
	check(t, err)
	wantFiles(t, dest, files{"a": "one"})
	want(t, "the wrong one is named", log.has("source="+wrong.addr), true)

	for words, sources := range map[string][]string{
		"no source can be used,127.0.0.1:1,127.0.0.1:2": {"127.0.0.1:1", "127.0.0.1:2"},
		"named twice":          {right.addr, "headrace://" + right.addr},
		"must be the only one": {right.addr, "hf://org/model"},
	} {
		_, err = pullFrom(t, sources, newDest(t), options{})
		wantError(t, err, nil, strings.Split(words, ",")...)
	}
}

func TestRevisionsReuseAndSwitchALink(t *testing.T) {
	t.Parallel()
	weights, node := random(1, 3*mib), tempDir(t)
	old, next := files{"w": weights, "d/c": "same"}, files{"w": weights[:2*mib] + random(2, mib), "d/c": "same", "new": "n"}
	opts := options{Reuse: node + "/current", Link: node + "/current/"}
	first := pull(t, serve(t, old.write(t)).addr, node+"/revisions/1", opts)
	wantFiles(t, node+"/current", old)
	want(t, "fetched for the next", pull(t, serve(t, next.write(t)).addr, node+"/revisions/2", opts).FetchedBytes, mib+1)
	wantFiles(t, node+"/current", next)
	wantFiles(t, node+"/revisions/1", old)

	const down = "127.0.0.1:1"
	opts.Expect = first.Version[:12]
	want(t, "the version found with the source down", pull(t, down, node+"/revisions/1", opts).Version, first.Version)
	target, err := os.Readlink(node + "/current")
	check(t, err)
	want(t, "the link", target, "revisions/1")

	wantError(t, tryPull(t, down, node+"/revisions/1", options{Expect: " \n"}), nil, "connect to "+down)
	opts.Chmod = "go="
	wantError(t, tryPull(t, down, node+"/revisions/1", opts), nil, "connect to "+down)
	opts.Chmod = ""
	overwrite(t, node+"/revisions/1/w", mib, "damage")
	wantError(t, tryPull(t, down, node+"/revisions/1", opts), nil, "connect to "+down)
	want(t, "fetched to mend it", pull(t, serve(t, old.write(t)).addr, node+"/revisions/1", opts).FetchedBytes, mib)

	check(t, os.WriteFile(node+"/mine", []byte("kept"), 0o644))
	err = tryPull(t, old.write(t), node+"/revisions/3", options{Link: node + "/mine"})
	if !errors.Is(err, dispatch.ErrConflict) || exists(node+"/revisions/3") {
		t.Errorf("want a refusal before any work, got %v", err)
	}
}
