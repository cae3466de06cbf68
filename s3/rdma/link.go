package rdma

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	fabric "github.com/headrace/headrace/internal/transport/rdma"
	"github.com/headrace/headrace/internal/verbs"
)

const (
	maxErrorBody = 16 << 10
	// farewellPatience is short because the server's idle timeout makes up for a lost farewell.
	farewellPatience = 2 * time.Second
)

// A link is the client's end of a session.
type link struct {
	near    fabric.Terminal
	qp      *verbs.QP
	session [16]byte
}

// lend registers region for exactly one request. A server's late or repeated
// operation then meets a key that is gone, whatever became of that request.
func (l *link) lend(ctx context.Context, region *memory.Region, access transport.Access, request Request) (asked bool, err error) {
	defer func() {
		if closeErr := region.Close(); closeErr != nil {
			err = errors.Join(err, closeErr)
		}
	}()
	token := Token{Kind: RC, Session: l.session, Size: region.Size()}
	if region.Size() > 0 {
		mr, err := l.near.Register(region, access)
		if err != nil {
			return false, unavailable(err)
		}
		token.Address, token.RKey = mr.Key().Base, mr.Key().RKey
	}
	return true, request(ctx, token.String())
}

// A refusal is an answer to a control request that is not success.
type refusal struct {
	status int
	errorBody
}

func (r *refusal) Error() string {
	if ErrorOf(r.Code) == nil {
		return fmt.Sprintf("the server answers with status %d %.40q", r.status, r.Code)
	}
	return fmt.Sprintf("the server says %.400q", r.Message)
}

func (r *refusal) Unwrap() error { return ErrorOf(r.Code) }

func (c *Client) control(ctx context.Context, path string, header http.Header) (http.Header, error) {
	ctx, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	response, err := c.post(ctx, path, header)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode/100 == 2 {
		return response.Header, nil
	}
	refused := &refusal{status: response.StatusCode}
	_ = xml.NewDecoder(io.LimitReader(response.Body, maxErrorBody)).Decode(&refused.errorBody) // the status says enough
	return nil, refused
}

// notOffered marks the answer of a server that has no sessions to give.
func notOffered(err error) error {
	return &transport.Unavailable{Reason: fmt.Errorf("the server does not offer RDMA: %w", err), Absent: true}
}

// dial returns a link that a probe has crossed, if the server can send one.
func (c *Client) dial(ctx context.Context, near fabric.Terminal) (_ *link, err error) {
	l := &link{near: near}
	if l.qp, err = near.Adapter().NewQP(1); err != nil { // it only answers
		return nil, err
	}
	defer func() {
		if err != nil {
			c.hangUp(l)
		}
	}()
	header := http.Header{}
	header.Set(HeaderToken, greetingOf(near, l.qp).write(header))
	reply, err := c.control(ctx, pathConnect, header)
	if _, refused := errors.AsType[*refusal](err); refused && !errors.Is(err, ErrTransferFailed) {
		return nil, notOffered(err)
	} else if err != nil {
		return nil, err
	}
	token, ok := strings.CutPrefix(reply.Get(HeaderReply), "200:")
	if !ok {
		return nil, notOffered(errors.New("its answer names no queue pair"))
	}
	if l.session, err = readSession(reply); err != nil {
		return nil, err
	}
	server, err := readGreeting(token, reply)
	if err != nil {
		return nil, err
	}
	if err := l.qp.Connect(server.qp, near.Route(server.Peer), near.Tuning()); err != nil {
		return nil, err
	}
	if reply.Get(headerMTU) != "" { // which comes with the other additions
		err = c.probe(ctx, l)
	}
	return l, err
}

func (c *Client) probe(ctx context.Context, l *link) error {
	landing := make([]byte, probeSize)
	_, err := l.lend(ctx, memory.Wrap(landing), transport.Write, func(ctx context.Context, token string) error {
		_, err := c.control(ctx, pathProbe, http.Header{HeaderToken: {token}})
		return err
	})
	if errors.Is(err, ErrTransferFailed) {
		return fmt.Errorf("the probe got no answer; check that the ports are on one fabric with one MTU, and for RoCE that UDP port 4791 is open: %w", err)
	} else if err == nil && !bytes.Equal(landing, probePattern(l.session)) {
		return errors.New("the probe brought the wrong bytes")
	}
	return err
}

func (c *Client) hangUp(links ...*link) {
	c.cut(links)
	c.disconnect(links)
}

// cut ends the server's access.
func (c *Client) cut(links []*link) {
	for _, l := range links {
		c.warnOfLeak(l.qp.Close())
	}
}

// disconnect tells the server.
func (c *Client) disconnect(links []*link) {
	ctx, cancel := context.WithTimeout(context.Background(), farewellPatience)
	defer cancel()
	var farewells sync.WaitGroup
	defer farewells.Wait()
	for _, l := range links {
		if l.session != [16]byte{} {
			farewells.Go(func() {
				_, _ = c.control(ctx, pathDisconnect, http.Header{headerSession: {hex.EncodeToString(l.session[:])}})
			})
		}
	}
}
