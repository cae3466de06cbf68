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
	maxPorts     = 32
)

type hello struct {
	Ports  []port `json:"ports,omitempty"`
	Error  string `json:"error,omitempty"`
	Absent bool   `json:"absent,omitempty"`
}

type proposal struct {
	GiveUp    bool          `json:"give_up,omitempty"`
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
	pipe      *transport.Pipe
	local     []localPort
	near, far []port
	failures  []error
}

// Open implements transport.Transport. The lane is a transport.DirectLane.
func (t *Transport) Open(pipe *transport.Pipe, role transport.Role) (transport.Lane, error) {
	h := &handshake{Transport: t, pipe: pipe}
	if err := h.greet(); err != nil {
		return nil, err
	}
	next := h.follow
	if role == transport.Requester {
		next = h.lead()
	}
	for {
		p, err := next()
		if err != nil {
			return nil, err
		}
		if p.GiveUp {
			return nil, h.verdict()
		}
		mine, theirs := p.Requester, p.Owner
		if role == transport.Owner {
			mine, theirs = theirs, mine
		}
		near, nearOK := mine.in(h.near)
		far, farOK := theirs.in(h.far)
		if !nearOK || !farOK || len(h.failures) == maxProposals {
			return nil, errors.New("the peer proposed an RDMA route that was not on offer")
		}

		l, err := h.try(h.local[mine.Port].device, near, far, p.Patience)
		var failure routeFailure
		if err != nil && !errors.As(err, &failure) {
			return nil, err
		}
		t.proven.record(routeName(near, far), err == nil)
		if err == nil {
			return l, nil
		}
		h.failures = append(h.failures, fmt.Errorf("%s: %w", routeName(near, far), failure.error))
	}
}

func (h *handshake) greet() error {
	var mine, theirs hello
	local, unavailable := h.usablePorts()
	if unavailable != nil {
		mine.Error, mine.Absent = unavailable.Error(), unavailable.Absent
	}
	h.local = local[:min(len(local), maxPorts)]
	for _, p := range h.local {
		mine.Ports = append(mine.Ports, p.port)
	}
	if err := h.exchange(mine, &theirs); err != nil {
		return err
	}
	if unavailable != nil {
		return unavailable
	}
	if theirs.Error != "" {
		return &transport.Unavailable{Reason: peerError(theirs.Error), Absent: theirs.Absent}
	}
	if len(theirs.Ports) > maxPorts {
		return fmt.Errorf("the peer offered %d RDMA ports, over the limit of %d", len(theirs.Ports), maxPorts)
	}
	h.near, h.far = mine.Ports, theirs.Ports
	return nil
}

// lead returns the requester's source of proposals.
func (h *handshake) lead() func() (proposal, error) {
	routes := candidates(h.near, h.far)
	h.proven.moveToFront(routes)
	start := time.Now()
	return func() (proposal, error) {
		p := proposal{GiveUp: true}
		if tried := len(h.failures); tried < min(len(routes), maxProposals) && time.Since(start) < h.settings.allProbes {
			p = proposal{Requester: routes[tried].near, Owner: routes[tried].far, Patience: h.settings.laterProbe}
			if tried == 0 {
				p.Patience = h.settings.firstProbe
			}
		}
		return p, send(h.pipe, p)
	}
}

func (h *handshake) follow() (p proposal, err error) {
	err = wire.ReadMessage(h.pipe, &p)
	return p, err
}

func (h *handshake) verdict() error {
	switch len(h.failures) {
	case 0:
		return &transport.Unavailable{Absent: true, Reason: errors.New(
			"the two hosts' RDMA ports have no link layer, InfiniBand subnet or address family in common")}
	case 1:
		return &transport.Unavailable{Reason: h.failures[0]}
	}
	return &transport.Unavailable{Reason: fmt.Errorf("none of %d routes works; the likeliest was %w", len(h.failures), h.failures[0])}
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

// probe reads the peer's nonce. It has a deadline of its own because a device
// can retry for far longer.
func (l *lane) probe(nonce []byte, patience time.Duration) error {
	l.qp.SetDeadline(time.Now().Add(patience))
	err := l.readNonce()
	if err == nil {
		err = l.drain()
	}
	l.qp.SetDeadline(time.Time{})
	switch {
	case l.pipe.Context().Err() != nil: // clearing the deadline may have undone the abort's
		return context.Cause(l.pipe.Context())
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, verbs.RetryExceeded):
		return errors.New("the probe got no answer; check that the ports are on one fabric, and for RoCE that UDP port 4791 is open")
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
