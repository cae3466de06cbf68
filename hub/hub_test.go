package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/headrace/headrace/internal/hubtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	named = Name{hubtest.Repo, DefaultRevision}
	model = map[string]string{"config.json": "{}", "weights": strings.Repeat("0123456789", 200_000)}
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, kind error, word string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), word) || strings.Contains(err.Error(), "secret") {
		t.Fatalf("got error %v, want %v with %q and no secret", err, kind, word)
	}
}

func startHub(t *testing.T, opts hubtest.Options) *hubtest.Hub {
	h := hubtest.Start(opts)
	t.Cleanup(h.Close)
	h.Push("main", model)
	return h
}

func newClient(t *testing.T, config Config) *Client {
	c, err := NewClient(config)
	check(t, err)
	t.Cleanup(c.Close)
	return c
}

// download reads each file whole and in two ranges, and calls between after each read.
func download(t *testing.T, c *Client, name Name, between func()) error {
	snapshot, err := c.Pin(t.Context(), name)
	if err != nil {
		return err
	} else if len(snapshot.Files) != len(model) {
		return fmt.Errorf("%d files are listed", len(snapshot.Files))
	}
	for _, f := range snapshot.Files {
		for _, cuts := range [][]int64{{0, f.Size}, {0, 1, f.Size}} {
			sum := f.NewCheck()
			for i, end := range cuts[1:] {
				body, err := f.Open(t.Context(), cuts[i], end-cuts[i])
				if err != nil {
					return err
				}
				_, err = io.Copy(sum, body)
				check(t, errors.Join(err, body.Close()))
				between()
			}
			check(t, sum.Verify())
		}
	}
	return nil
}

func nothing() {}

func TestRefusalsAreExplained(t *testing.T) {
	private, gated := hubtest.Options{Private: true, Token: "secret1"}, hubtest.Options{Gated: true, Token: "secret1"}
	for word, c := range map[string]struct {
		hub   hubtest.Options
		token string
		name  Name
		kind  error
	}{
		"for a private model set HF_TOKEN":          {private, "", named, fs.ErrNotExist},
		"private and this token may not read it":    {private, "secret2", named, fs.ErrNotExist},
		"gated, and no token is set":                {gated, "", named, fs.ErrPermission},
		"gated, and this token has no access":       {gated, "secret2", named, fs.ErrPermission},
		"org/other is not on 127.0.0.1":             {hubtest.Options{}, "", Name{"org/other", "main"}, fs.ErrNotExist},
		`org/name has no branch, tag or commit "v"`: {hubtest.Options{}, "", Name{hubtest.Repo, "v"}, fs.ErrNotExist},
	} {
		wantError(t, download(t, newClient(t, Config{Endpoint: startHub(t, c.hub).URL, Token: c.token}), c.name, nothing), c.kind, word)
	}
}

func TestBadAnswers(t *testing.T) {
	h := startHub(t, hubtest.Options{})
	text := func(body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) }
	}
	status := func(code int, header ...string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(header[0], header[1])
			w.WriteHeader(code)
		}
	}
	for word, c := range map[string]struct {
		at     string
		answer http.HandlerFunc
	}{
		"check HF_ENDPOINT":         {"/revision/", text("<html>")},
		`gives "../x" as its`:       {"/revision/", text(`{"sha": "../x"}`)},
		"the token is not accepted": {"/revision/", status(401, "X-Error-Message", "Invalid credentials")},
		`"\u009b2J"`:                {"/revision/", status(400, "X-Error-Message", "\u009b2J")},
		"try again in 1h0m0s":       {"/revision/", status(429, "Retry-After", "3600")},
		"more than 10 redirects":    {"/revision/", status(302, "Location", "main")},
		"is gated":                  {"/tree/", text(`[{"type": "file", "path": "a", "lfs": {"oid": "****"}}]`)},
		"has no hash":               {"/tree/", text(`[{"type": "file", "path": "a", "oid": "../../x"}]`)},
		"pages never end": {"/tree/", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Link", `<?again>; rel="next"`)
			fmt.Fprint(w, "[]")
		}},
		"address that is malformed": {"/resolve/", status(302, "Location", "/%zz?signature=secret")},
		"for the next page": {"/tree/", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Link", `</%zz?signature=secret>; rel="next"`)
			fmt.Fprint(w, "[]")
		}},
		"Bearer TOKEN is unknown": {"/revision/", status(401, "X-Error-Message", "Bearer secret1 is unknown")},
		"403 Forbidden":           {"/store/", status(403, "Server", "always expired")},
		"sends 5 bytes":           {"/store/", text("short")},
	} {
		h.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
			hit := strings.Contains(r.URL.Path, c.at)
			if hit {
				c.answer(w, r)
			}
			return hit
		})
		wantError(t, download(t, newClient(t, Config{Endpoint: h.URL, Token: "secret1"}), named, nothing), nil, word)
	}
	h.Intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Header.Get("Range") != "" {
			r.Header.Set("Range", "bytes=1-1")
		}
		return false
	})
	wantError(t, download(t, newClient(t, Config{Endpoint: h.URL}), named, nothing), nil, "sends the range")

	h.Intercept(func(w http.ResponseWriter, r *http.Request) bool { http.NotFound(w, r); return true })
	wantError(t, download(t, newClient(t, Config{Endpoint: h.URL}), Name{hubtest.Repo, "v2"}, nothing), fs.ErrNotExist, `commit "v2"`)
}

func TestTheTokenStaysWithTheEndpoint(t *testing.T) {
	h := startHub(t, hubtest.Options{Gated: true, Token: "secret1", PageSize: 1})
	for _, elsewhere := range []string{"none", "page", "redirect"} {
		h.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
			if !strings.Contains(r.URL.Path, "/tree/") || "http://"+r.Host != h.URL || elsewhere == "none" {
				return false
			}
			if there := h.StoreURL + r.URL.Path; elsewhere == "redirect" {
				http.Redirect(w, r, there, http.StatusFound)
			} else {
				w.Header().Set("Link", `<?first>; rel="prev", <`+there+`>; rel="next"`)
				fmt.Fprint(w, "[]")
			}
			return true
		})
		check(t, download(t, newClient(t, Config{Endpoint: h.URL, Token: "secret1"}), named, h.Expire))
	}
	if leaks := h.Leaks.Load(); leaks > 0 {
		t.Errorf("the second server saw the token %d times", leaks)
	}

	c := newClient(t, Config{Endpoint: "https://hub.test/mirror/"})
	for address, want := range map[string]bool{
		"https://HUB.test:443/x": true, "https://cdn.hub.test/": false, "https://hub.test:8443/": false, "http://hub.test:443/": false, "https://hub.test.example/": false,
	} {
		if parsed, _ := url.Parse(address); c.isEndpoint(parsed) != want {
			t.Errorf("%s gets the token: %v", address, !want)
		}
	}
}

func TestTLSIsNotGivenUp(t *testing.T) {
	h := startHub(t, hubtest.Options{})
	h.Intercept(func(http.ResponseWriter, *http.Request) bool { t.Error("a request came without TLS"); return false })
	front := httptest.NewTLSServer(http.RedirectHandler(h.URL, http.StatusFound))
	defer front.Close()
	c := newClient(t, Config{Endpoint: front.URL})
	c.transport.TLSClientConfig = front.Client().Transport.(*http.Transport).TLSClientConfig
	wantError(t, download(t, c, named, nothing), errMisled, `from https to "http"`)
}

func TestRateLimitsAreWaitedOut(t *testing.T) {
	for _, header := range [][2]string{{"RateLimit", `"api";r=0;t=0`}, {"Retry-After", "1"}} {
		t.Run(header[0], func(t *testing.T) {
			t.Parallel()
			h := startHub(t, hubtest.Options{})
			var refused atomic.Pointer[time.Time]
			h.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
				if !strings.Contains(r.URL.Path, "/resolve/") {
					return false
				} else if refused.CompareAndSwap(nil, new(time.Now())) {
					w.Header().Set(header[0], header[1])
					w.WriteHeader(http.StatusTooManyRequests)
					return true
				} else if waited := time.Since(*refused.Load()); waited < time.Second {
					t.Errorf("it asked again after %v", waited)
				}
				return false
			})
			check(t, download(t, newClient(t, Config{Endpoint: h.URL}), named, nothing))
		})
	}
}

func TestFailuresAreRepeatedForAWhile(t *testing.T) {
	h := startHub(t, hubtest.Options{})
	var requests atomic.Int64
	h.Intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		switch requests.Add(1) {
		case 1:
			w.WriteHeader(http.StatusBadGateway)
		case 3: // a page that is cut short
			w.Header().Set("Content-Length", "100")
			fmt.Fprint(w, "[")
		default:
			return false
		}
		return true
	})
	c := newClient(t, Config{Endpoint: h.URL})
	check(t, download(t, c, named, nothing))

	snapshot, err := c.Pin(t.Context(), named)
	check(t, err)
	h.Intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		if strings.HasPrefix(r.URL.Path, "/store/") {
			panic(http.ErrAbortHandler)
		}
		return false
	})
	c.config.Timeout = 300 * time.Millisecond
	_, err = snapshot.Files[1].Open(t.Context(), 0, 1)
	wantError(t, err, nil, strings.TrimPrefix(h.StoreURL, "http://"))
}

func TestAnAnswerThatStallsIsGivenUp(t *testing.T) {
	for _, status := range []int{http.StatusOK, http.StatusFound, http.StatusServiceUnavailable} {
		h := startHub(t, hubtest.Options{})
		h.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
			w.Header().Set("Location", "main")
			w.WriteHeader(status)
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
			return true
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		_, err := newClient(t, Config{Endpoint: h.URL, Timeout: 20 * time.Millisecond}).Pin(ctx, named)
		if err == nil || ctx.Err() != nil {
			t.Errorf("with status %d: got %v", status, err)
		}
		cancel()
	}
}

func TestEnvironment(t *testing.T) {
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); strings.HasPrefix(name, "HF_") || strings.HasPrefix(name, "HUGGING") || name == "XDG_CACHE_HOME" {
			t.Setenv(name, "")
		}
	}
	home := t.TempDir()
	check(t, errors.Join(
		os.MkdirAll(home+"/.cache/huggingface", 0o755), os.WriteFile(home+"/.cache/huggingface/token", []byte("\uFEFFsaved\r\n"), 0o600),
		os.WriteFile(home+"/other", []byte("other"), 0o600),
	))
	for _, step := range [][4]string{
		{"HOME", home, "saved", "/.cache/huggingface/hub"},
		{"XDG_CACHE_HOME", "$HOME/xdg", "", "/xdg/huggingface/hub"},
		{"HF_HOME", "~/other", "", "/other/hub"},
		{"HF_HOME", "~/hf/", "", "/hf/hub"},
		{"HF_TOKEN_PATH", "~/other", "other", "/hf/hub"},
		{"HF_HUB_CACHE", home + "/c", "other", "/c"},
		{"HUGGING_FACE_HUB_TOKEN", "old", "old", "/c"},
		{"HF_TOKEN", " new\n", "new", "/c"},
		{"HF_HUB_DISABLE_IMPLICIT_TOKEN", "True", "", "/c"},
	} {
		t.Setenv(step[0], step[1])
		if config, err := ConfigFromEnvironment(); err != nil || config.Token != step[2] || string(config.Cache) != home+step[3] {
			t.Errorf("with %s: got %+v and %v", step[0], config, err)
		}
	}
	_, err := NewClient(Config{Token: "secret\r\nHost: x"})
	wantError(t, err, nil, "HF_TOKEN")
	_, err = NewClient(Config{Endpoint: "user:secret@mirror"})
	wantError(t, err, nil, "HF_ENDPOINT")
}

func TestParseName(t *testing.T) {
	for text, want := range map[string]Name{
		"gpt2": {"gpt2", "main"}, "  Org/a.b-c_1/\n": {"Org/a.b-c_1", "main"}, "a/b@refs%2Fpr/1": {"a/b", "refs/pr/1"},
		"a/b@" + strings.Repeat("F", 40): {"a/b", strings.Repeat("f", 40)},
	} {
		if got, err := ParseName(text); err != nil || got != want {
			t.Errorf("%q: got %v and %v", text, got, err)
		}
	}
	for text, word := range map[string]string{
		"": "ORG/NAME", "a/b/c": "--include", "datasets/a/b": "only models", "a--b/c": "not the name", "a/b?x": "not the name", "../b": "not the name",
		"a/b@": "not a branch", "a/b@../x": "not a branch", "a/b@%2E%2E": "not a branch", "a/b@\x1b": "not a branch",
	} {
		_, err := ParseName(text)
		wantError(t, err, nil, word)
	}
}

func FuzzParseName(f *testing.F) {
	f.Add("org/name@refs%2Fpr/1")
	f.Fuzz(func(t *testing.T, text string) {
		name, err := ParseName(text)
		if repo := Cache("c").RepoDir(name.Repo); err == nil && (filepath.Dir(repo) != "c" || !strings.HasPrefix(Cache("c").refPath(name), repo+"/refs/")) {
			t.Fatalf("%q became %+v", text, name)
		}
	})
}

func TestLinksStayInTheCache(t *testing.T) {
	hash, cache := strings.Repeat("a", 40), Cache(t.TempDir())
	for _, links := range []Links{
		{Name{"../x", "main"}, hash, nil}, {Name{"a/b", "../../x"}, hash, nil}, {named, "../x", nil},
		{named, hash, map[string]string{"../x": hash}}, {named, hash, map[string]string{"x": "../x"}},
	} {
		wantError(t, cache.Link(links, nil), nil, "../")
	}
}
