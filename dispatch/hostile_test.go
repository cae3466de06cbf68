package dispatch_test

import (
	"bytes"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// mockServer exports data, and answers each request with what respond writes.
func mockServer(t *testing.T, data string, respond func(out io.Writer, token string)) string {
	engine := listening(t)
	region, err := engine.Register([]byte(data))
	check(t, err)
	export, err := region.Export(headrace.ExportConfig{Rights: headrace.Read})
	check(t, err)
	listener, err := engine.ListenStream("dispatch")
	check(t, err)
	var tasks sync.WaitGroup
	t.Cleanup(tasks.Wait)
	tasks.Go(func() {
		for {
			stream, err := listener.Accept(t.Context())
			if err != nil {
				return
			}
			tasks.Go(func() {
				defer stream.Close()
				if _, err := manifest.ReadRequest(stream); err == nil {
					respond(stream, export.Token())
					_, _ = io.Copy(io.Discard, stream)
				}
			})
		}
	})
	return engine.Addr()
}

// sealed writes a manifest that is right in all but its entries. Each file is "x".
func sealed(single bool, entries ...manifest.Entry) func(io.Writer, string) {
	return func(out io.Writer, token string) {
		listing := &manifest.Listing{Entries: append([]manifest.Entry{{IsDir: true, Mode: 0o755}}, entries...), Single: single}
		var hashes []manifest.Hash
		for _, entry := range entries {
			if entry.Size > 0 {
				hashes = append(hashes, manifest.Sum([]byte("x")))
			}
		}
		w, digest := manifest.NewWriter(out), manifest.NewDigest(listing)
		digest.Add(hashes)
		_, _, _ = w.Listing(listing, token), w.Hashes(hashes, false), w.Seal(digest.Version())
	}
}

func fileEntry(parent int32, name string) manifest.Entry {
	return manifest.Entry{Parent: parent, Name: name, Size: 1, Mode: 0o644}
}

func dirEntry(parent int32, name string) manifest.Entry {
	return manifest.Entry{Parent: parent, Name: name, IsDir: true, Mode: 0o755}
}

func TestHostileManifestsWriteNothing(t *testing.T) {
	around := files{"victim": "safe", "existing/mine": "mine", "existing/link@": ".."}
	top := around.write(t)
	var deep, long []manifest.Entry
	for i := range int32(manifest.MaxDepth + 1) {
		deep, long = append(deep, dirEntry(i, "d")), append(long, dirEntry(i, strings.Repeat("d", 255)))
	}
	for name, respond := range map[string]func(io.Writer, string){
		"parent":            sealed(false, dirEntry(0, ".."), fileEntry(1, "victim")),
		"dot":               sealed(false, dirEntry(0, "."), fileEntry(1, "mine")),
		"slash":             sealed(false, fileEntry(0, "../victim")),
		"absolute":          sealed(false, fileEntry(0, top+"/victim")),
		"single file":       sealed(true, fileEntry(0, "../victim")),
		"single directory":  sealed(true, dirEntry(0, "d"), fileEntry(1, "f")),
		"single nothing":    sealed(true),
		"empty name":        sealed(false, fileEntry(0, "")),
		"NUL":               sealed(false, dirEntry(0, "..\x00x")),
		"state":             sealed(false, dirEntry(0, ".headrace"), fileEntry(1, "record")),
		"state in capitals": sealed(false, dirEntry(0, ".HEADRACE")),
		"partial":           sealed(true, fileEntry(0, ".headrace-partial.x")),
		"twice":             sealed(false, fileEntry(0, "a"), dirEntry(0, "a")),
		"below a file":      sealed(false, fileEntry(0, "a"), fileEntry(1, "b")),
		"own parent":        sealed(false, dirEntry(1, "a")),
		"later parent":      sealed(false, fileEntry(2, "a"), dirEntry(0, "b")),
		"set-user-id":       sealed(false, manifest.Entry{Name: "sh", Size: 1, Mode: 0o4755}),
		"negative size":     sealed(false, manifest.Entry{Name: "a", Size: -1}),
		"too large":         sealed(false, manifest.Entry{Name: "a", Size: 1 << 50}, fileEntry(0, "b")),
		"long name":         sealed(false, fileEntry(0, strings.Repeat("n", 256))),
		"too deep":          sealed(false, deep...),
		"long path":         sealed(false, long...),
		"too many": func(out io.Writer, _ string) {
			_, _ = out.Write([]byte{2, 0, 0, 0xff, 0xff, 0xff, 0x7f}) // and nothing more, so it cannot wait for them
		},
	} {
		t.Run(name, func(t *testing.T) {
			addr := mockServer(t, "xxxx", respond)
			for _, dest := range []string{"/new", "/existing"} {
				wantError(t, tryPull(t, addr, top+dest, options{}), codec.ErrMalformed)
			}
			wantFiles(t, top, around)
		})
	}

	throughLink := mockServer(t, "x", sealed(false, dirEntry(0, "link"), fileEntry(1, "victim")))
	wantError(t, tryPull(t, throughLink, top+"/existing", options{}), dispatch.ErrConflict)
	wantFiles(t, top, around)
	// The mock is sound, so each failure above was for its own reason.
	pull(t, throughLink, top+"/new", options{})
	wantFiles(t, top+"/new", files{"link/victim": "x"})
}

func TestNothingIsCommittedUnverified(t *testing.T) {
	honest := sealed(false, fileEntry(0, "a"))
	edited := func(edit func([]byte) []byte) func(io.Writer, string) {
		return func(out io.Writer, token string) {
			var whole bytes.Buffer
			honest(&whole, token)
			_, _ = out.Write(edit(whole.Bytes()))
		}
	}
	for name, c := range map[string]struct {
		addr string
		opts options
		kind error
	}{
		"wrong bytes":    {mockServer(t, "y", honest), options{}, dispatch.ErrChanged},
		"ignores expect": {mockServer(t, "x", honest), options{Expect: "000000000000"}, dispatch.ErrUnexpected},
		"wrong seal":     {mockServer(t, "x", edited(func(b []byte) []byte { return append(b[:len(b)-1], '!') })), options{}, codec.ErrMalformed},
		"no seal":        {mockServer(t, "x", edited(func(b []byte) []byte { return b[:len(b)-66] })), options{Timeout: 200 * time.Millisecond}, headrace.ErrTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			dest := files{"a": "old"}.write(t)
			wantError(t, tryPull(t, c.addr, dest, c.opts), c.kind)
			wantFiles(t, dest, files{"a": "old"})
		})
	}
}
