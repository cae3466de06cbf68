package fsys

import (
	"time"

	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// Tick returns how long after a change time another write could leave it as it is.
func Tick(changed manifest.Time) time.Duration {
	tick := 20 * time.Millisecond // twice the kernel's longest
	if changed.Nsec == 0 {
		tick += 2 * time.Second // the file system may keep only seconds, or even ones
	}
	return tick
}
