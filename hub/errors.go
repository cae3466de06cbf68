package hub

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"strings"
	"time"
)

// ErrNoRanges means that the endpoint answers a request for a range with the whole file.
var ErrNoRanges = errors.New("the endpoint does not serve ranges")

// A refusal is fs.ErrNotExist or fs.ErrPermission in other words.
type refusal struct {
	text string
	kind error
}

func (r *refusal) Error() string { return r.text }
func (r *refusal) Unwrap() error { return r.kind }

func refuse(kind error, format string, args ...any) error {
	return &refusal{fmt.Sprintf(format, args...), kind}
}

const logIn = "set HF_TOKEN or run `hf auth login`"

func (c *Client) gated(name Name) error {
	page := c.endpoint.JoinPath(name.Repo)
	if page.User = nil; c.config.Token == "" {
		return refuse(fs.ErrPermission, "%s is gated, and no token is set: accept its terms at %s, then %s", name.Repo, page, logIn)
	}
	return refuse(fs.ErrPermission, "%s is gated, and this token has no access: ask for that at %s, and check that the token may read gated models", name.Repo, page)
}

// explain words an answer that is no success, to a request about name or a file of it.
func (c *Client) explain(response *http.Response, name Name, file string) error {
	host, status := response.Request.URL.Host, response.StatusCode
	code, message := response.Header.Get("X-Error-Code"), response.Header.Get("X-Error-Message")
	subject, said := name.String(), fmt.Sprintf("%q answers %d %s", host, status, http.StatusText(status))
	if file != "" {
		subject = fmt.Sprintf("%q of %s", file, name)
	}
	if c.config.Token != "" { // a server passes this error on to its pullers
		message = strings.ReplaceAll(message, c.config.Token, "TOKEN")
	}
	if message != "" {
		said += fmt.Sprintf(", %.300q", message)
	}
	switch hidden := code == "RepoNotFound" || status == http.StatusUnauthorized || status == http.StatusNotFound && file == ""; {
	case status == http.StatusTooManyRequests:
		advice := "try again later"
		if reset := resetAfter(response.Header); reset > 0 {
			advice = fmt.Sprintf("try again in %v", reset.Round(time.Second))
		}
		if c.config.Token == "" {
			advice += ", or " + logIn + " for a higher limit"
		}
		return fmt.Errorf("read %s: %s, for longer than the limit of %v; %s", subject, said, maxLimited, advice)
	case !c.isEndpoint(response.Request.URL):
	case code == "GatedRepo":
		return c.gated(name)
	case code == "RevisionNotFound":
		return refuse(fs.ErrNotExist, "%s has no branch, tag or commit %q", name.Repo, name.Revision)
	case status == http.StatusUnauthorized && c.config.Token != "" && code != "RepoNotFound":
		return refuse(fs.ErrPermission, "read %s: the token is not accepted (%s); it may have expired: %s", subject, said, logIn)
	case hidden && code == "" && status == http.StatusNotFound && name.Revision != DefaultRevision: // as mirrors answer
		return refuse(fs.ErrNotExist, "%s is not on %s, is private, or has no branch, tag or commit %q", name.Repo, host, name.Revision)
	case hidden && c.config.Token == "":
		return refuse(fs.ErrNotExist, "%s is not on %s, or is private: check the name, and for a private model %s", name.Repo, host, logIn)
	case hidden:
		return refuse(fs.ErrNotExist, "%s is not on %s, or is private and this token may not read it", name.Repo, host)
	case status == http.StatusNotFound:
		return refuse(fs.ErrNotExist, "read %s: %s", subject, said)
	case status == http.StatusForbidden:
		return refuse(fs.ErrPermission, "read %s: %s", subject, said)
	}
	return fmt.Errorf("read %s: %s", subject, said)
}
