package lease

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/headrace/headrace/dispatch/internal/fsys"
)

// guarded returns a directory whose token has the given name.
func guarded(t *testing.T, token string) (path string, dir int) {
	path = t.TempDir()
	errDir, errToken := os.Mkdir(path+"/lock", 0o700), os.WriteFile(path+"/lock/"+token, nil, 0o600)
	dir, err := fsys.OpenDirPath(path)
	if err := errors.Join(err, errDir, errToken); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { fsys.Close(dir) })
	return path, dir
}

// The names are the format, which pulls of different releases share.
func TestGoldenToken(t *testing.T) {
	path, dir := guarded(t, "token.free")
	held, err := new(Waiter).Try(dir)
	if err != nil {
		t.Fatal(err)
	}
	held.mu.Lock() // so that the name stays
	names, _ := filepath.Glob(path + "/lock/*")
	held.mu.Unlock()
	if len(names) != 1 || !regexp.MustCompile(`/token\.`+held.ID+`\.[^.]*\.\d+$`).MatchString(names[0]) {
		t.Errorf("the tokens are %q", names)
	}
	held.Release(true)
	if _, err := os.Stat(path + "/lock/token.free"); err != nil {
		t.Error(err)
	}
}

// This process's flock proves nothing of a holder on another machine, or of a later release.
func TestUnknownHolderIsWaitedFor(t *testing.T) {
	for _, token := range []string{"token.ID.elsewhere.7", "token.ID..7", "token.of.a.later.release"} {
		t.Run(token, func(t *testing.T) {
			t.Parallel()
			_, dir := guarded(t, token)
			began, waiter := time.Now(), new(Waiter)
			held, err := waiter.Try(dir)
			for ; errors.Is(err, ErrHeld); held, err = waiter.Try(dir) {
				time.Sleep(10 * time.Millisecond)
			}
			if err != nil {
				t.Fatal(err)
			}
			defer held.Release(false)
			if waited := time.Since(began); waited < minPatience || held.Dead != "" {
				t.Fatalf("took the lease after %v, with %q taken for dead", waited, held.Dead)
			}
		})
	}
}
