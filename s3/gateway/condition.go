package gateway

import (
	"net/http"
	"strings"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/gateway/internal/store"
)

var (
	errPrecondition   = fault.PreconditionFailed.Errorf("At least one of the preconditions you specified did not hold.")
	errEmptyCondition = fault.InvalidArgument.Errorf("The ETag of a condition is empty.")
)

// matches takes ETags with or without their quotes, as S3 does.
func matches(list, etag string) bool {
	for tag := range strings.SplitSeq(list, ",") {
		if tag = strings.TrimSpace(tag); tag == "*" || sameETag(tag, etag) {
			return true
		}
	}
	return false
}

func sameETag(a, b string) bool { return strings.Trim(a, `"`) == strings.Trim(b, `"`) }

// checkRead applies the conditions whose headers begin with prefix, in the order of RFC 9110.
func checkRead(h http.Header, prefix string, info *store.Info) (modified bool, err error) {
	get := func(header string) string { return strings.Join(h.Values(prefix+header), ",") }
	if list := get("If-Match"); list != "" {
		if !matches(list, info.ETag) {
			return false, errPrecondition
		}
	} else if since, err := http.ParseTime(get("If-Unmodified-Since")); err == nil && info.Modified.Unix() > since.Unix() {
		return false, errPrecondition
	}
	if list := get("If-None-Match"); list != "" {
		return !matches(strings.ReplaceAll(list, `W/"`, `"`), info.ETag), nil
	}
	since, err := http.ParseTime(get("If-Modified-Since"))
	return err != nil || info.Modified.Unix() > since.Unix(), nil
}

// writeCondition returns nil for a request that has none.
func (c *call) writeCondition() (store.Condition, error) {
	h := c.r.Header
	match, noneMatch := strings.Join(h["If-Match"], ","), strings.Join(h["If-None-Match"], ",")
	switch {
	case h["If-Match"] != nil && match == "" || h["If-None-Match"] != nil && noneMatch == "":
		return nil, errEmptyCondition
	case noneMatch != "" && (noneMatch != "*" || c.r.Method == http.MethodDelete) || h["If-Unmodified-Since"] != nil:
		return nil, fault.NotImplemented.Errorf("The conditions of a write are If-Match and If-None-Match: *, and that of a delete is If-Match.")
	case match == "" && noneMatch == "":
		return nil, nil
	}
	return func(current *store.Info) error {
		if current != nil && noneMatch != "" {
			return errPrecondition
		} else if match != "" {
			return ifMatch(match)(current)
		}
		return nil
	}, nil
}

func ifMatch(list string) store.Condition {
	return func(current *store.Info) error {
		if current == nil {
			return fault.NoSuchKey.Errorf("There is no object for If-Match to match.")
		} else if !matches(list, current.ETag) {
			return errPrecondition
		}
		return nil
	}
}

// checkVersion takes the one version that an object of an unversioned bucket has.
func checkVersion(ids ...string) error {
	for _, id := range ids {
		if id != "null" {
			return fault.InvalidArgument.Errorf("Invalid version id specified: buckets are unversioned, so the only one is null.")
		}
	}
	return nil
}
