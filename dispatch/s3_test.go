package dispatch_test

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/internal/s3test"
	"github.com/headrace/headrace/s3"
)

func useGateway(t *testing.T, objects files) *s3test.Server {
	server := s3test.Gateway(t)
	s3test.Setenv(t, server.URL)
	objects.writeTo(t, server.Dir)
	return server
}

func tryPush(t *testing.T, path, prefix string, filter dispatch.Filter) (dispatch.PushResult, error) {
	opts := dispatch.PushOptions{Filter: filter, S3: s3.Config{Transport: headrace.TCP, PartSize: 5 * mib, Timeout: patience}}
	return dispatch.Push(t.Context(), path, s3.Location{Bucket: s3test.Bucket, Key: prefix}, opts)
}

func push(t *testing.T, path, prefix string) dispatch.PushResult {
	t.Helper()
	result, err := tryPush(t, path, prefix, dispatch.Filter{})
	check(t, err)
	return result
}

func TestS3PushAndPull(t *testing.T) {
	useGateway(t, nil)
	tree := files{"weights": random(1, 5*mib+1), "empty": "", "a b/é+%2F&?#": "odd", "a b/deep/er": "deep"}
	source := tree.write(t)
	pushed := push(t, source, "llama")
	want(t, "the push", pushed, dispatch.PushResult{Files: 4, Bytes: 5*mib + 8, SentBytes: 5*mib + 8, Duration: pushed.Duration, Path: s3.HTTP})
	push(t, files{"other": "model"}.write(t), "llama-2/")

	version := pull(t, source, newDest(t), options{}).Version
	for _, text := range []string{"s3://models/llama", "s3://models/llama/"} {
		dest := newDest(t)
		result := pull(t, text, dest, options{})
		wantFiles(t, dest, tree)
		want(t, "the pull", fmt.Sprint(result.Version, result.Transport, result.Encrypted), fmt.Sprint(version, "http", false))
		want(t, "the bytes moved again", pull(t, text, dest, options{}).FetchedBytes, 0)
	}
	dest := newDest(t)
	pull(t, "s3://models/llama/weights", dest+"/", options{})
	wantFiles(t, dest, files{"weights": tree["weights"]})
	wantError(t, tryPull(t, "s3://models/llam", newDest(t), options{}), fs.ErrNotExist, "no key has this prefix")
	wantError(t, tryPull(t, "s3://absent/llama", newDest(t), options{}), fs.ErrNotExist, "NoSuchBucket")
}

func TestS3IsServedAndLoaded(t *testing.T) {
	m := newModel(1)
	tree := files{weightsName: m.file(), "config.json": "{}"}
	useGateway(t, nil)
	push(t, tree.write(t), "llama")
	dest := newDest(t)
	pull(t, serve(t, "s3://models/llama").addr, dest, options{})
	wantFiles(t, dest, tree)
	for _, text := range []string{"s3://models/llama", "s3://models/llama/" + weightsName} {
		open(t, overTCP(t), text).wantRead(t, m)
	}
}

// stageKeys lists keys that no gateway could hold, each with the content "x" unless it is empty.
func stageKeys(server *s3test.Server, sizes map[string]int) {
	server.Stage(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		key := strings.TrimPrefix(r.URL.Path, "/models/")
		if size, ok := sizes[key]; ok {
			w.Header().Set("Content-Length", fmt.Sprint(size))
			fmt.Fprint(w, "x"[:size])
			return
		} else if !r.URL.Query().Has("list-type") {
			http.NotFound(w, r)
			return
		}
		fmt.Fprint(w, "<ListBucketResult><Name>models</Name><EncodingType>url</EncodingType>")
		for key, size := range sizes {
			if strings.HasPrefix(key, r.URL.Query().Get("prefix")) {
				fmt.Fprintf(w, "<Contents><Key>%s</Key><Size>%d</Size><ETag>1</ETag></Contents>", url.QueryEscape(key), size)
			}
		}
		fmt.Fprint(w, "</ListBucketResult>")
	})
}

func TestS3KeysThatCannotBeFiles(t *testing.T) {
	server := useGateway(t, nil)
	for _, key := range []string{"bad/../../out", "bad//a", "bad/./a", "bad\x00", "bad" + strings.Repeat("a", 256), "bad/", "good/bad"} {
		stageKeys(server, map[string]int{"m/good": 1, "m/" + key: 1})
		dest := newDest(t)
		wantError(t, tryPull(t, "s3://models/m", dest, options{}), nil, "bad")
		want(t, "DEST exists", exists(dest), false)
		if key != "good/bad" {
			pull(t, "s3://models/m", dest, options{Filter: dispatch.Filter{Exclude: []string{"bad*"}}})
			wantFiles(t, dest, files{"good": "x"})
		}
	}
}

func TestS3FoldersAndObjectsOfOneName(t *testing.T) {
	server := useGateway(t, nil)
	stageKeys(server, map[string]int{"both": 1, "both/a": 1, "marked": 0, "marked/": 0, "marked/a": 1, "marked/dir/": 0, "empty": 0})
	for key, wanted := range map[string]files{"both": {"both": "x"}, "both/": {"a": "x"}, "marked": {"a": "x", "dir/": ""}, "empty": {"empty": ""}} {
		dest := newDest(t)
		pull(t, "s3://models/"+key, dest+"/", options{})
		wantFiles(t, dest, wanted)
	}
}

func TestS3ObjectsThatChangeAreNeverMixed(t *testing.T) {
	const size = 5 * mib
	server := useGateway(t, files{"m/a": random(0, size)}) // which has no checksum to catch a mix
	var versions, most atomic.Int64
	first := make(chan struct{}, 1)
	server.Stage(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		switch ranged := r.Header.Get("Range"); {
		case strings.HasPrefix(ranged, "bytes=0-"):
			defer func() { first <- struct{}{} }()
		case strings.HasSuffix(ranged, fmt.Sprint(size-1)):
			if <-first; versions.Load() < most.Load() {
				server.Put(t, "m/a", random(uint64(versions.Add(1)), size))
			}
		}
		next.ServeHTTP(w, r)
	})
	dest := newDest(t)
	most.Store(1)
	pull(t, "s3://models/m", dest, options{})
	wantFiles(t, dest, files{"a": random(1, size)})

	most.Store(100)
	dest = newDest(t)
	wantError(t, tryPull(t, "s3://models/m", dest, options{}), dispatch.ErrChanged, "m/a")
	want(t, "DEST exists", exists(dest), false)
}

func TestS3PullsAreChecked(t *testing.T) {
	server := useGateway(t, nil)
	push(t, files{"small": "content", "large": random(1, 5*mib+1)}.write(t), "")
	server.Stage(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		s3test.Edited(w, r, next, func(_ http.Header, body []byte) []byte {
			if len(body) > 0 {
				body[0]++
			}
			return body
		})
	})
	for _, key := range []string{"small", "large"} {
		wantError(t, tryPull(t, "s3://models/"+key, newDest(t), options{}), dispatch.ErrCorrupt, "CRC32C")
	}
}

// A CRC is joined from the sums of the chunks that a run fetches, and must cover the others too.
func TestS3ResumedPullsAreChecked(t *testing.T) {
	const size = 5 * mib
	server, tree := useGateway(t, nil), files{"a": random(1, size)}
	push(t, tree.write(t), "m")
	for fault, fetched := range map[byte]int64{0: size - 2*mib, 1: size - 2*mib + size} {
		server.Stage(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
			switch ranged := r.Header.Get("Range"); {
			case ranged == "":
				next.ServeHTTP(w, r)
			case strings.HasPrefix(ranged, "bytes=0-"):
				s3test.Edited(w, r, next, func(_ http.Header, body []byte) []byte {
					body[0] += fault
					return body
				})
			default:
				<-r.Context().Done()
			}
		})
		dest := newDest(t)
		r := startPull(t, nil, "s3://models/m/", dest, options{})
		eventually(t, "the first range has arrived", func() bool { return r.Snapshot().DoneBytes == 2*mib })
		r.cancel()
		_, _ = r.wait()
		server.Stage(nil)
		want(t, "fetched", pull(t, "s3://models/m/", dest, options{}).FetchedBytes, fetched)
		wantFiles(t, dest, tree)
	}
}

func wantObjects(t *testing.T, server *s3test.Server, wanted files) {
	t.Helper()
	if got := server.Objects(t); !maps.Equal(got, wanted) {
		t.Fatalf("the bucket has %.20q, not %.20q", got, wanted)
	}
}

func TestPushSelectsAndRefusesEarly(t *testing.T) {
	server := useGateway(t, nil)
	source := files{"a.json": "a", "b.bin": "b", "sub/c.json": "c", "hollow/": "", ".headrace/record": "state"}.write(t)
	long := files{"a": "a", strings.Repeat(strings.Repeat("d", 250)+"/", 5) + "z": "z"}.write(t)
	for path, words := range map[string]string{long: "limit of 1024", source + "/hollow": "no files", source + "/absent": "no such file"} {
		_, err := tryPush(t, path, "", dispatch.Filter{})
		wantError(t, err, nil, words)
	}
	_, err := tryPush(t, source, "m", dispatch.Filter{Exclude: []string{"*.bin"}})
	check(t, err)
	push(t, source+"/b.bin", "one")
	wantObjects(t, server, files{"m/a.json": "a", "m/sub/c.json": "c", "one/b.bin": "b"})
}

func TestPushSendsAgainWhatChanges(t *testing.T) {
	server := useGateway(t, nil)
	tree := files{"large": random(1, 5*mib+1), "small": "old", "still": "still"}
	source := tree.write(t)
	var writes, most atomic.Int64
	server.Stage(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.URL.Query().Get("partNumber") == "2" && writes.Add(1) <= most.Load() {
			file, _ := os.OpenFile(source+"/large", os.O_WRONLY, 0)
			if _, err := file.WriteAt([]byte{byte(writes.Load())}, 5*mib); errors.Join(err, file.Close(), os.WriteFile(source+"/small", []byte("new"), 0)) != nil {
				t.Error("the files could not be changed")
			}
		}
		next.ServeHTTP(w, r)
	})
	most.Store(1)
	if result := push(t, source, ""); result.SentBytes > 2*result.Bytes-int64(len("still")) {
		t.Errorf("it sent the file that did not change again: %+v", result)
	}
	tree["large"], tree["small"] = tree["large"][:5*mib]+"\x01", "new"
	wantObjects(t, server, tree)

	most.Store(100)
	_, err := tryPush(t, source, "", dispatch.Filter{Include: []string{"large"}})
	wantError(t, err, dispatch.ErrChanged, `"large"`)
	wantObjects(t, server, tree)
}
