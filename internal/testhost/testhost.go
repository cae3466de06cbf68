// Package testhost gives tests what they need of the machine that they run on.
package testhost

import (
	"os"
	"testing"
)

// Need skips a test that cannot run here. In CI it fails the test.
func Need(t testing.TB, present bool, what string) {
	t.Helper()
	if !present && os.Getenv("CI") != "" {
		t.Fatalf("CI may not skip this test, which needs %s", what)
	} else if !present {
		t.Skipf("needs %s", what)
	}
}
