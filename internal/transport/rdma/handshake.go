package rdma

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
	"github.com/headrace/headrace/internal/wire"
)

// The ends exchange their ports. Then the requester proposes routes until one
// works or it gives up. For each, the ends exchange endpoints, connect, exchange
// outcomes, read each other's nonce by RDMA, and exchange outcomes again. Both
// see every failure, so they stay in step and come to the same verdict.

const (
	maxProposals = 32
	probeSize    = 4096 // the largest MTU
)

type proposal struct {
	GiveUp    string        `json:"give_up,omitempty"` // the reason
	Requester choice        `json:"requester"`
	Owner     choice        `json:"owner"`
	Patience  time.Duration `json:"patience_ns"`
}

// An outcome ends each step of trying a route. Only the first has an endpoint.
type outcome struct {
	Error    string   `json:"error,omitempty"`
	Endpoint endpoint `json:"endpoint,omitzero"`
}

type endpoint struct {
	QP         verbs.Endpoint `json:"qp"`
	Window     verbs.Key      `json:"window"`
	WindowSize int64          `json:"window_size"`
	Nonce      []byte         `json:"nonce"`
}

// routeFailure is an error that both ends know of, after which they can go on.
type routeFailure struct{ error }

type handshake struct {
	*Transport
	pipe         *transport.Pipe
	local        []localPort
	mine, theirs inventory
	failures     []error
}

// Open implements transport.Transport. The lane is a transport.DirectLane. A
// requester takes any route that works.
func (t *Transport) Open(pipe *transport.Pipe, role transport.Role) (transport.Lane, error) {
	if role == transport.Requester {
		return t.open(pipe, new(rail))
	}
	return t.open(pipe, nil)
}

// open is the owner's end if over is nil.
func (t *Transport) open(pipe *transport.Pipe, over *rail) (transport.Lane, error) {
	h := &handshake{Transport: t, pipe: pipe}
	var unavailable *transport.Unavailable
	h.mine, h.local, unavailable = t.inventory()
	if err := h.exchange(h.mine, &h.theirs); err != nil {
		return nil, err
	}
	if unavailable != nil {
		return nil, unavailable
	}
	if err := h.theirs.check(); err != nil {
		return nil, err
	}
	if over == nil {
		return h.follow()
	}
	return h.lead(over)
}

func (h *handshake) lead(over *rail) (transport.Lane, error) {
	routes, reason := over.routes(h.mine, h.theirs)
	began, patience := time.Now(), h.settings.firstProbe
	for _, route := range routes[:min(len(routes), maxProposals)] {
		if err := send(h.pipe, proposal{Requester: route.near, Owner: route.far, Patience: patience}); err != nil {
			return nil, err
		}
		l, err := h.attempt(route.near, route.far, patience)
		if l != nil {
			over.proven.Store(&route)
		}
		if l != nil || err != nil {
			return l, err
		}
		if patience = h.settings.laterProbe; time.Since(began) > h.settings.allProbes {
			break
		}
	}
	if len(h.failures) == 1 {
		reason = h.failures[0]
	} else if len(h.failures) > 1 {
		reason = fmt.Errorf("none of %d routes works; the likeliest was %w", len(h.failures), h.failures[0])
	}
	if err := send(h.pipe, proposal{GiveUp: reason.Error()}); err != nil {
		return nil, err
	}
	return nil, &transport.Unavailable{Reason: reason}
}

func (h *handshake) follow() (transport.Lane, error) {
	for range maxProposals + 1 {
		var p proposal
		if err := wire.ReadMessage(h.pipe, &p); err != nil {
			return nil, err
		}
		if p.GiveUp != "" {
			return nil, &transport.Unavailable{Reason: peerError(p.GiveUp)}
		}
		if l, err := h.attempt(p.Owner, p.Requester, p.Patience); l != nil || err != nil {
			return l, err
		}
	}
	return nil, fmt.Errorf("the peer proposed more than %d RDMA routes", maxProposals)
}

// attempt returns neither a lane nor an error if the route fails and both ends can go on.
func (h *handshake) attempt(mine, theirs choice, patience time.Duration) (transport.Lane, error) {
	near, nearOK := mine.in(h.mine.Ports)
	far, farOK := theirs.in(h.theirs.Ports)
	if !nearOK || !farOK {
		return nil, errors.New("the peer proposed an RDMA route that was not on offer")
	}
	l, err := h.try(h.local[mine.Port].device, near, far, patience)
	if failure, ok := errors.AsType[routeFailure](err); ok {
		h.failures = append(h.failures, fmt.Errorf("%s: %w", routeName(near, far), failure.error))
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return l, nil
}

func (h *handshake) try(d *device, near, far terminal, patience time.Duration) (_ *lane, err error) {
	var mine endpoint
	l, err := newLane(d, h.pipe, &h.settings)
	if err == nil {
		mine = l.endpoint()
		defer func() {
			if err != nil {
				err = errors.Join(err, l.Close())
			}
		}()
	}
	theirs, err := h.agree(mine, err)
	if err != nil {
		return nil, err
	}
	if _, err = h.agree(endpoint{}, l.connect(near, far, theirs)); err != nil {
		return nil, err
	}
	if _, err = h.agree(endpoint{}, l.probe(theirs.Nonce, patience)); err != nil {
		return nil, err
	}
	return l, nil
}

// agree tells the peer how a step went, and returns a routeFailure if it went
// badly at either end.
func (h *handshake) agree(local endpoint, failure error) (endpoint, error) {
	mine, theirs := outcome{Endpoint: local}, outcome{}
	if failure != nil {
		mine.Error = failure.Error()
	}
	if err := h.exchange(mine, &theirs); err != nil {
		return endpoint{}, err
	}
	if failure == nil && theirs.Error != "" {
		failure = peerError(theirs.Error)
	}
	if failure != nil {
		return endpoint{}, routeFailure{failure}
	}
	return theirs.Endpoint, nil
}

func (h *handshake) exchange(mine, theirs any) error {
	if err := send(h.pipe, mine); err != nil {
		return err
	}
	return wire.ReadMessage(h.pipe, theirs)
}

// probe reads the peer's nonce, and then enough to fill packets, which a switch
// with a smaller MTU drops. It has a deadline of its own because a device can
// retry for far longer.
func (l *lane) probe(nonce []byte, patience time.Duration) error {
	l.qp.SetDeadline(time.Now().Add(patience))
	silence := "the probe got no answer; check that the ports are on one fabric, and for RoCE that UDP port 4791 is open"
	err := l.readNonce()
	if err == nil {
		err = l.drain()
	}
	if err == nil {
		silence = "small packets cross but full ones do not; give every switch on the way the MTU of the ports, or lower theirs"
		if err = l.readWindow(l.window.mr, 0, 0, probeSize); err == nil {
			err = l.drain()
		}
	}
	l.qp.SetDeadline(time.Time{})
	switch {
	case l.pipe.Context().Err() != nil: // clearing the deadline may have undone the abort's
		return context.Cause(l.pipe.Context())
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, verbs.RetryExceeded), errors.Is(err, verbs.NotReady):
		return errors.New(silence)
	case err == nil && !bytes.Equal(l.window.landing(), nonce):
		return errors.New("the probe read the wrong bytes")
	}
	return err
}

func send(pipe *transport.Pipe, message any) error {
	if err := wire.WriteMessage(pipe, message); err != nil {
		return err
	}
	return pipe.Flush()
}

func peerError(text string) error { return errors.New("at the peer: " + printable(text)) }

// printable keeps a peer's text from driving a terminal.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}
