package store

import (
	"net/netip"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
)

const (
	// MaxKey is the most bytes in a key.
	MaxKey  = 1024
	maxName = 255

	// stateDir holds the state of the gateway and of pulls, as partialPrefix does a pull's.
	stateDir      = ".headrace"
	partialPrefix = ".headrace-partial."
	// folderFile is the file of the key that ends in a slash.
	folderFile = ".headrace-folder"
)

// reserved ignores case, since some file systems do.
func reserved(name string) bool {
	return strings.HasPrefix(name, ".") && (strings.EqualFold(name, stateDir) || strings.EqualFold(name, folderFile) ||
		strings.EqualFold(name[:min(len(name), len(partialPrefix))], partialPrefix))
}

// checkKey refuses a key that is not a path of its own below the bucket.
func checkKey(key string) error {
	switch {
	case len(key) > MaxKey:
		return fault.KeyTooLong.Errorf("The key has %d bytes, and the most is %d.", len(key), MaxKey)
	case !utf8.ValidString(key) || strings.Contains(key, "\x00"):
		return fault.InvalidArgument.Errorf("A key must be UTF-8 without NUL.")
	}
	for name := range strings.SplitSeq(strings.TrimSuffix(key, "/"), "/") {
		switch {
		case name == "" || name == "." || name == "..":
			return fault.InvalidArgument.Errorf("Objects are files here, so a key cannot begin with a slash or have %q between slashes.", name)
		case len(name) > maxName:
			return fault.KeyTooLong.Errorf("Objects are files here, so a key can have at most %d bytes between slashes.", maxName)
		case reserved(name):
			return fault.InvalidArgument.Errorf("The name %q is reserved for Headrace's own state.", name)
		}
	}
	return nil
}

// split returns the directory of a key, which is empty or ends in a slash, and its file's name.
func split(key string) (parent, name string) {
	at := strings.LastIndexByte(key, '/') + 1
	if at == len(key) {
		return key, folderFile
	}
	return key[:at], key[at:]
}

// above splits the path of a directory as split does a key.
func above(path string) (parent, name string) { return split(strings.TrimSuffix(path, "/")) }

// canBeBucket is laxer than checkNewBucket, since folders that are there were named by other rules.
func canBeBucket(name string) bool {
	return name != "" && name[0] != '.' && name != "lost+found" && utf8.ValidString(name) && !strings.ContainsAny(name, "/\x00")
}

var bucketName = regexp.MustCompile(`^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$`)

func checkNewBucket(name string) error {
	if _, err := netip.ParseAddr(name); err == nil || !bucketName.MatchString(name) || strings.Contains(name, "..") {
		return fault.InvalidBucketName.Errorf("A bucket's name is 3 to 63 lowercase letters, digits, hyphens and single dots, " +
			"begins and ends with a letter or digit, and is not an IP address.")
	}
	return nil
}
