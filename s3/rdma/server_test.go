package rdma

import (
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/headrace/headrace"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

// newServer checks Close, which fails while anything is left on a device.
func newServer(t testing.TB, config Config) *Server {
	config.Logger = slog.New(slog.DiscardHandler)
	s, err := NewServer(config)
	must(t, err)
	t.Cleanup(func() { must(t, s.Close()) })
	return s
}

func TestWithoutAPortEverythingIsDeclined(t *testing.T) {
	s := newServer(t, Config{Devices: []string{"absent"}})
	if s.Connected() || s.Err() == nil {
		t.Fatal("the server claims a port")
	}
	for _, c := range []struct {
		method, header, token, body string
		want                        error
	}{
		{"GET", "X-Other", rcToken, "", nil},
		{"HEAD", HeaderToken, "nonsense", "", nil},
		{"GET", HeaderToken, rcToken, "", ErrDeclined},
		{"PUT", HeaderToken, descriptor, "", ErrDeclined},
		{"PUT", HeaderToken, packed, "", ErrDeclined},
		{"PUT", headerDell, descriptor, "", ErrDeclined},
		{"PUT", HeaderToken, rcToken, "a body", ErrDeclined},
		{"PUT", HeaderToken, "", "", ErrInvalidToken},
		{"GET", HeaderToken, "nonsense", "", ErrInvalidToken},
	} {
		r := httptest.NewRequest(c.method, "/bucket/key", strings.NewReader(c.body))
		r.Header.Set(c.header, c.token)
		if w, err := s.Window(r, "user"); w != nil || !errors.Is(err, c.want) {
			t.Errorf("%+v: got %v and %v", c, w, err)
		}
	}

	r, w := httptest.NewRequest("POST", pathConnect, nil), httptest.NewRecorder()
	r.Header = http.Header{HeaderToken: {packed}, headerPSN: {"000001"}}
	s.ServeControl(w, r, "user")
	if !IsControl(r) || w.Code != 501 || w.Header().Get(HeaderReply) != "501" || !strings.Contains(w.Body.String(), "<Code>RDMANotSupported</Code>") {
		t.Errorf("got %d, %v and %s", w.Code, w.Header(), w.Body)
	}
}

func TestErrorsGetTheirStatus(t *testing.T) {
	for err, want := range map[error]int{ErrInvalidToken: 400, ErrTransferFailed: 500, errors.New("/secret/path"): 500} {
		w := httptest.NewRecorder()
		w.Header().Set("ETag", `"old"`)
		WriteError(w, err)
		if w.Code != want || w.Header().Get(HeaderReply)+w.Header().Get("ETag") != "" || strings.Contains(w.Body.String(), "secret") {
			t.Errorf("%v: got %d, %v and %s", err, w.Code, w.Header(), w.Body)
		}
	}
}

func TestWrongSettingsAreRefused(t *testing.T) {
	tuning := headrace.DefaultRDMATuning()
	tuning.Channels = 0
	for _, config := range []Config{{Tuning: &tuning}, {Timeout: -1}, {MaxSessions: -1}} {
		if _, err := NewServer(config); err == nil {
			t.Errorf("took %+v", config)
		}
	}
}

func TestAFullTableEvictsFromTheKeyThatHasMost(t *testing.T) {
	var table sessions
	add := func(id byte, owner string) (*session, bool) {
		return table.add(newSession([16]byte{id}, owner, &channel{}), 3)
	}
	add(1, "modest")
	add(2, "greedy")
	add(3, "greedy")
	table.byID[[16]byte{2}].used = table.byID[[16]byte{3}].used.Add(1)
	if evicted, ok := add(4, "greedy"); !ok || evicted.id[0] != 3 {
		t.Fatalf("evicted %+v", evicted)
	}
	for _, s := range table.byID {
		s.turn <- struct{}{}
	}
	if _, ok := add(5, "late"); ok {
		t.Fatal("evicted a session in use")
	}
}
