// Package hubtest is a stand-in for the Hugging Face Hub on loopback, for staged
// faults and for the benchmark. Like the Hub, it redirects small files within its
// own address, and large ones to signed addresses of a second server.
package hubtest

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// Repo is the one model that a stand-in has.
const Repo = "org/name"

// Modified is the time of every commit.
var Modified = time.Date(2024, 2, 3, 4, 5, 6, 0, time.UTC)

const (
	largeSize = 1 << 20
	burst     = 256 << 10
)

// Options configures a stand-in.
type Options struct {
	// Token is the one that may read the model if it is private or gated.
	Token          string
	Private, Gated bool
	// PageSize is the number of entries on a page; 0 means 1,000.
	PageSize int
	// Rate limits each connection, in bytes a second.
	Rate int
	// NoRanges answers each request for a file with all of it.
	NoRanges bool
}

// A Hub is safe for concurrent use.
type Hub struct {
	URL, StoreURL string
	// Sent counts the bytes of files, Resolves the requests for files at URL, and
	// Leaks the requests at StoreURL that had an Authorization.
	Sent, Resolves, Leaks atomic.Int64

	options   Options
	servers   [2]*httptest.Server
	signature atomic.Int64
	intercept atomic.Pointer[Interceptor]
	tamper    atomic.Pointer[Tamperer]

	mu      sync.Mutex
	commits map[string]map[string]file
	refs    map[string]string
}

// An Interceptor sees each request first, and reports whether it has answered.
type Interceptor func(http.ResponseWriter, *http.Request) bool

// A Tamperer sees each block of a file before it is sent. It may change it, wait,
// or break the connection with an error.
type Tamperer func(ctx context.Context, path string, offset int64, block []byte) error

type file struct{ content, blob string }

func (f file) isLarge() bool { return len(f.content) >= largeSize }

type limiterKey struct{}

// Start returns a stand-in with no commit.
func Start(options Options) *Hub {
	h := &Hub{options: options, commits: map[string]map[string]file{}, refs: map[string]string{}}
	front, store := http.NewServeMux(), http.NewServeMux()
	front.HandleFunc("/api/models/{org}/{name}/revision/{revision}", h.revision)
	front.HandleFunc("/api/models/{org}/{name}", h.revision)
	front.HandleFunc("/api/models/{org}/{name}/tree/{revision}", h.tree)
	front.HandleFunc("/"+Repo+"/resolve/{revision}/{path...}", h.resolve)
	front.HandleFunc("/api/resolve-cache/{revision}/{path...}", h.send)
	store.HandleFunc("/api/models/{org}/{name}/tree/{revision}", h.tree)
	store.HandleFunc("/store/{revision}/{path...}", func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("signature") != fmt.Sprint("secret", h.signature.Load()) {
			http.Error(w, "expired", http.StatusForbidden)
			return
		}
		h.send(w, r)
	})
	for i, mux := range []*http.ServeMux{front, store} {
		h.servers[i] = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if mux == store && r.Header.Get("Authorization") != "" {
				h.Leaks.Add(1)
			}
			if intercept := h.intercept.Load(); intercept == nil || *intercept == nil || !(*intercept)(w, r) {
				mux.ServeHTTP(w, r)
			}
		}))
		h.servers[i].Config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
			return context.WithValue(ctx, limiterKey{}, rate.NewLimiter(rate.Limit(options.Rate), burst))
		}
		h.servers[i].Start()
	}
	h.URL, h.StoreURL = h.servers[0].URL, h.servers[1].URL
	return h
}

// Close breaks all connections.
func (h *Hub) Close() {
	for _, server := range h.servers {
		server.CloseClientConnections()
		server.Close()
	}
}

// Push makes a commit of contents by their paths, and points a branch at it.
func (h *Hub) Push(branch string, contents map[string]string) (commit string) {
	files, all := map[string]file{}, sha1.New()
	for _, path := range slices.Sorted(maps.Keys(contents)) {
		f := file{content: contents[path]}
		if f.isLarge() {
			f.blob = fmt.Sprintf("%x", sha256.Sum256([]byte(f.content)))
		} else {
			f.blob = fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(f.content), f.content)))
		}
		files[path] = f
		fmt.Fprintln(all, path, f.blob)
	}
	commit = fmt.Sprintf("%x", all.Sum(nil))
	h.mu.Lock()
	defer h.mu.Unlock()
	h.commits[commit], h.refs[commit], h.refs[branch] = files, commit, commit
	return commit
}

// Expire ends the validity of all signed addresses so far.
func (h *Hub) Expire() { h.signature.Add(1) }

// Intercept replaces the interceptor, which may be nil.
func (h *Hub) Intercept(intercept Interceptor) { h.intercept.Store(&intercept) }

// Tamper replaces the tamperer, which may be nil.
func (h *Hub) Tamper(tamper Tamperer) { h.tamper.Store(&tamper) }

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("X-Error-Code", code)
	w.WriteHeader(status)
}

func (h *Hub) isAllowed(r *http.Request) bool {
	return r.Header.Get("Authorization") == "Bearer "+h.options.Token
}

// find answers a request for what it does not find.
func (h *Hub) find(w http.ResponseWriter, r *http.Request) (commit string, files map[string]file) {
	revision := r.PathValue("revision")
	if revision == "" {
		revision = "main"
	}
	h.mu.Lock()
	commit = h.refs[revision]
	files = h.commits[commit]
	h.mu.Unlock()
	hidden := r.PathValue("org") != "" && r.PathValue("org")+"/"+r.PathValue("name") != Repo ||
		h.options.Private && !h.isAllowed(r) && !strings.HasPrefix(r.URL.Path, "/store/")
	switch {
	case hidden && r.Header.Get("Authorization") == "":
		w.WriteHeader(http.StatusUnauthorized)
	case hidden:
		refuse(w, http.StatusNotFound, "RepoNotFound")
	case files == nil:
		refuse(w, http.StatusNotFound, "RevisionNotFound")
	default:
		return commit, files
	}
	return "", nil
}

func (h *Hub) revision(w http.ResponseWriter, r *http.Request) {
	if commit, files := h.find(w, r); files != nil {
		_ = json.NewEncoder(w).Encode(map[string]string{"id": Repo, "sha": commit, "lastModified": Modified.Format("2006-01-02T15:04:05.000Z")})
	}
}

func (h *Hub) tree(w http.ResponseWriter, r *http.Request) {
	_, files := h.find(w, r)
	if files == nil {
		return
	}
	paths, size := slices.Sorted(maps.Keys(files)), h.options.PageSize
	if size == 0 {
		size = 1000
	}
	first, _ := strconv.Atoi(r.FormValue("cursor"))
	if first+size < len(paths) {
		w.Header().Set("Link", fmt.Sprintf(`<http://%s%s?recursive=true&cursor=%d>; rel="next"`, r.Host, r.URL.Path, first+size))
	}
	page := []map[string]any{}
	for _, path := range paths[min(first, len(paths)):min(first+size, len(paths))] {
		f := files[path]
		entry := map[string]any{"type": "file", "path": path, "size": len(f.content), "oid": f.blob}
		if f.isLarge() {
			entry["oid"], entry["lfs"] = strings.Repeat("0", 40), map[string]any{"oid": f.blob, "size": len(f.content), "pointerSize": 133}
		}
		page = append(page, entry)
	}
	_ = json.NewEncoder(w).Encode(page)
}

func (h *Hub) findFile(w http.ResponseWriter, r *http.Request) (_ file, ok bool) {
	commit, files := h.find(w, r)
	f, ok := files[r.PathValue("path")]
	if files != nil && !ok {
		refuse(w, http.StatusNotFound, "EntryNotFound")
	}
	w.Header().Set("X-Repo-Commit", commit)
	return f, ok
}

func (h *Hub) resolve(w http.ResponseWriter, r *http.Request) {
	h.Resolves.Add(1)
	f, ok := h.findFile(w, r)
	place := r.PathValue("revision") + "/" + (&url.URL{Path: r.PathValue("path")}).EscapedPath()
	switch {
	case !ok:
	case h.options.Gated && !h.isAllowed(r):
		refuse(w, http.StatusForbidden, "GatedRepo")
	case f.isLarge():
		w.Header().Set("X-Linked-Etag", strconv.Quote(f.blob))
		w.Header().Set("X-Linked-Size", strconv.Itoa(len(f.content)))
		http.Redirect(w, r, fmt.Sprintf("%s/store/%s?signature=secret%d", h.StoreURL, place, h.signature.Load()), http.StatusFound)
	default:
		http.Redirect(w, r, "/api/resolve-cache/"+place, http.StatusTemporaryRedirect)
	}
}

func (h *Hub) send(w http.ResponseWriter, r *http.Request) {
	f, ok := h.findFile(w, r)
	if !ok {
		return
	}
	if h.options.NoRanges {
		r.Header.Del("Range")
	}
	w.Header().Set("ETag", strconv.Quote(f.blob))
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(w, r, "", time.Time{}, &body{strings.NewReader(f.content), h, w, r})
}

// A body is a file on its way out.
type body struct {
	content *strings.Reader
	hub     *Hub
	w       http.ResponseWriter
	r       *http.Request
}

func (b *body) Seek(offset int64, whence int) (int64, error) { return b.content.Seek(offset, whence) }

func (b *body) Read(p []byte) (int, error) {
	ctx, offset := b.r.Context(), b.content.Size()-int64(b.content.Len())
	n, err := b.content.Read(p[:min(len(p), burst)])
	if tamper := b.hub.tamper.Load(); err == nil && tamper != nil && *tamper != nil {
		_ = http.NewResponseController(b.w).Flush()
		err = (*tamper)(ctx, b.r.PathValue("path"), offset, p[:n])
	}
	if err == nil && b.hub.options.Rate > 0 {
		err = ctx.Value(limiterKey{}).(*rate.Limiter).WaitN(ctx, n)
	}
	if err != nil {
		return 0, err
	}
	b.hub.Sent.Add(int64(n))
	return n, nil
}
