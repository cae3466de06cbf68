package s3

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"
)

// A Location is a key, or a prefix of keys, in a bucket.
type Location struct{ Bucket, Key string }

// bucketName is wider than today's rule, since old buckets and other servers are.
var bucketName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,254}$`)

// ParseURL reads s3://BUCKET[/KEY]. As in the AWS CLI, the key is not percent-encoded.
func ParseURL(text string) (Location, error) {
	scheme, rest, ok := strings.Cut(strings.TrimSpace(text), "://")
	if !ok || !strings.EqualFold(scheme, "s3") {
		return Location{}, fmt.Errorf("%q is not of the form s3://BUCKET/PREFIX", text)
	}
	var l Location
	l.Bucket, l.Key, _ = strings.Cut(rest, "/")
	return l, l.Validate()
}

// Validate refuses a bucket's name or a key that S3 cannot have.
func (l Location) Validate() error {
	switch {
	case strings.Contains(l.Bucket, ":"):
		return fmt.Errorf("%q is not the name of a bucket; a server's address goes in AWS_ENDPOINT_URL", l.Bucket)
	case !bucketName.MatchString(l.Bucket):
		return fmt.Errorf("%q is not the name of a bucket", l.Bucket)
	case !utf8.ValidString(l.Key):
		return fmt.Errorf("the key %q is not UTF-8", l.Key)
	case len(l.Key) > maxKey:
		return fmt.Errorf("the key that starts %.60q is longer than S3's limit of %d bytes", l.Key, maxKey)
	}
	return nil
}

// validateObject keeps a request for an object from becoming one for its bucket.
func (l Location) validateObject() error {
	if l.Key == "" {
		return errors.New("the key is empty")
	}
	return l.Validate()
}

// Folder returns l with a slash at the end of its key, unless that is empty.
func (l Location) Folder() Location {
	if l.Key != "" && !strings.HasSuffix(l.Key, "/") {
		l.Key += "/"
	}
	return l
}

func (l Location) String() string { return "s3://" + l.Bucket + "/" + l.Key }
