package fsys

import "golang.org/x/sys/unix"

// OpenBelow opens a path from a directory, and follows links. It is for files
// whose bytes are verified, wherever they are found.
func OpenBelow(dir int, path string, flags int) (int, error) {
	return open(dir, path, flags|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
}
