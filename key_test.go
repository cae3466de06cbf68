package headrace_test

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/headrace/headrace"
)

func emptyHome(t *testing.T) {
	t.Setenv("HOME", t.TempDir())
	for _, name := range []string{"XDG_CONFIG_HOME", "HEADRACE_KEY", "HEADRACE_KEY_FILE"} {
		t.Setenv(name, "")
	}
}

func TestRacingFirstUsesMakeOnePrivateKey(t *testing.T) {
	emptyHome(t)
	keys, errs := make([]string, 16), make([]error, 16)
	var racers sync.WaitGroup
	for i := range keys {
		racers.Go(func() { keys[i], errs[i] = headrace.LoadKey() })
	}
	racers.Wait()
	for i, key := range keys {
		if errs[i] != nil || key != keys[0] || len(key) < 32 {
			t.Fatalf("racer %d got %q, %v; the first got %q", i, key, errs[i], keys[0])
		}
	}
	path := must(headrace.KeyPath())(t)
	if mode := must(os.Stat(path))(t).Mode(); mode != 0o600 {
		t.Errorf("the key file has mode %v", mode)
	}
	if left := must(os.ReadDir(filepath.Dir(path)))(t); len(left) != 1 {
		t.Errorf("the directory holds %v", left)
	}
}

func TestKeySources(t *testing.T) {
	emptyHome(t)
	check(t, headrace.StoreKey(testKey+"\n"))
	wantKey := func(want string) {
		t.Helper()
		if got, err := headrace.LoadKey(); got != want {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
	}
	wantKey(testKey)

	file, other := filepath.Join(t.TempDir(), "key"), headrace.NewKey()
	t.Setenv("HEADRACE_KEY_FILE", file)
	_, err := headrace.LoadKey()
	wantError(t, err, os.ErrNotExist)
	for _, saved := range []string{other, other + "\r\n", "\uFEFF" + other + "\r\n\r\n", "  " + other + "\t\n"} {
		check(t, os.WriteFile(file, []byte(saved), 0o600))
		wantKey(other)
	}
	t.Setenv("HEADRACE_KEY", testKey)
	wantKey(testKey)
}

func TestBadKeysAreNamedAndNotShown(t *testing.T) {
	emptyHome(t)
	for key, cause := range map[string]string{
		"hunter2":                         "7 characters",
		"hunter2" + testKey + "\nmore":    "one line",
		"\xff\xfeh\x00u\x00" + testKey:    "UTF-8",
		strings.Repeat("hunter2", 10_000): "longer",
	} {
		_, newErr := headrace.New(headrace.Config{Key: key})
		for _, err := range []error{newErr, headrace.StoreKey(key)} {
			if err == nil || !strings.Contains(err.Error(), cause) || strings.Contains(err.Error(), "hunter2") {
				t.Errorf("got %v, want the cause %q", err, cause)
			}
		}
	}
}
