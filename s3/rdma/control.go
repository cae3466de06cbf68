package rdma

import (
	"bytes"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"net/http"
	"net/netip"
	"strconv"
	"strings"

	fabric "github.com/headrace/headrace/internal/transport/rdma"
	"github.com/headrace/headrace/internal/verbs"
)

// ControlPrefix starts the paths of the requests that make and end sessions. No
// bucket can have its name.
const ControlPrefix = "/.s3rdma-rc/"

const (
	pathConnect    = ControlPrefix + "connect"
	pathDisconnect = ControlPrefix + "disconnect"
	headerSession  = "X-Amz-Rdma-Session"
	headerPSN      = "X-Amz-Rdma-Psn"

	// These are additions, which either end may lack.
	pathProbe   = ControlPrefix + "probe"
	headerMTU   = "X-Amz-Rdma-Mtu"
	headerReads = "X-Amz-Rdma-Reads"
	headerRail  = "X-Amz-Rdma-Rail"

	probeSize = 4096 // the largest MTU
)

// A greeting is what each end of the connect exchange tells the other.
type greeting struct {
	fabric.Peer
	qp   verbs.Endpoint
	port uint8
	rail int
}

func greetingOf(near fabric.Terminal, qp *verbs.QP) greeting {
	return greeting{near.Peer(), qp.Endpoint(), near.Number, near.Rank}
}

// write sets the headers, and returns the token, which the two ends send differently.
func (g greeting) write(h http.Header) (token string) {
	h.Set(headerPSN, fmt.Sprintf("%06x", g.qp.PSN))
	h.Set(headerMTU, strconv.Itoa(g.MTU))
	h.Set(headerReads, strconv.Itoa(int(g.ReadsServed)))
	h.Set(headerRail, strconv.Itoa(g.rail))
	return endpoint{Transport: transportRC, QPN: g.qp.QPN, GID: g.GID.As16(), Port: g.port, LID: g.LID}.String()
}

func readGreeting(token string, h http.Header) (g greeting, _ error) {
	e, err := parseEndpoint(token)
	if err != nil {
		return g, err
	}
	f := fields{rest: []string{h.Get(headerPSN)}}
	optional := func(name string, least, most int) int {
		value, err := strconv.Atoi(h.Get(name))
		if h.Get(name) != "" && (err != nil || value < least || value > most) {
			f.err = fmt.Errorf("%w: %s must be from %d to %d", ErrInvalidToken, name, least, most)
		}
		return value
	}
	g = greeting{qp: verbs.Endpoint{QPN: e.QPN, PSN: uint32(f.number("PSN", 6))}, port: e.Port, rail: optional(headerRail, 0, math.MaxUint8)}
	g.Peer = fabric.Peer{LID: e.LID, MTU: optional(headerMTU, 256, probeSize), ReadsServed: uint8(optional(headerReads, 1, math.MaxUint8))}
	if e.GID != [16]byte{} {
		g.GID = netip.AddrFrom16(e.GID).Unmap()
	}
	return g, f.err
}

// IsControl reports whether a request is one for ServeControl.
func IsControl(r *http.Request) bool { return strings.HasPrefix(r.URL.Path, ControlPrefix) }

// ServeControl answers a request that makes, probes or ends a session. accessKey
// is whoever signed it, and the signature must have covered its x-amz-rdma-*
// headers. Only that key can use the session.
func (s *Server) ServeControl(w http.ResponseWriter, r *http.Request, accessKey string) {
	if !s.life.enter() {
		WriteError(w, errServerClosed)
		return
	}
	defer s.life.leave()
	var err error
	status := http.StatusNoContent
	switch r.Method + " " + r.URL.Path {
	case "POST " + pathConnect:
		status, err = http.StatusOK, s.connect(w.Header(), r.Header, accessKey)
	case "POST " + pathProbe:
		err = s.probe(r, accessKey)
	case "POST " + pathDisconnect:
		err = s.disconnect(r.Header, accessKey)
	default:
		err = fmt.Errorf("%w: there is no such control request", ErrDeclined)
	}
	if err != nil {
		s.config.Logger.Debug("refused an RDMA control request", "path", r.URL.Path, "client", r.RemoteAddr, "reason", err.Error())
		WriteError(w, err)
		return
	}
	w.WriteHeader(status)
}

func (s *Server) connect(reply, request http.Header, accessKey string) error {
	client, err := readGreeting(request.Get(HeaderToken), request)
	if err != nil {
		return err
	}
	near, err := s.toward(client.Peer, client.rail)
	if err != nil {
		return err
	}
	c, err := s.newChannel(near, near.Adapter().NewQP)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrDeclined, err)
	}
	route, mine := near.Route(client.Peer), greetingOf(near, c.QP)
	route.OneWay = true
	if err := c.Connect(client.qp, route, near.Tuning()); err != nil {
		return errors.Join(fmt.Errorf("%w: %v has no route to the client: %w", ErrTransferFailed, near, err), c.Close())
	}

	var id [16]byte
	_, _ = rand.Read(id[:]) // never fails
	evicted, ok := s.sessions.add(newSession(id, accessKey, c), s.config.MaxSessions)
	if !ok {
		return errors.Join(fmt.Errorf("%w: all %d sessions are busy", ErrDeclined, s.config.MaxSessions), c.Close())
	}
	if evicted != nil {
		s.warnOfLeak(evicted.close())
	}
	reply.Set(headerSession, hex.EncodeToString(id[:]))
	reply.Set(HeaderReply, "200:"+mine.write(reply))
	return nil
}

// probePattern fills a packet, which a switch with a smaller MTU drops.
func probePattern(id [16]byte) []byte { return bytes.Repeat(id[:], probeSize/len(id)) }

// probe lets a client learn in seconds that a route is dead, before it lends real memory.
func (s *Server) probe(r *http.Request, accessKey string) error {
	token, err := ParseToken(r.Header.Get(HeaderToken))
	if err != nil {
		return err
	}
	w, err := s.Open(token, accessKey)
	if err != nil {
		return err
	}
	w.patience = s.probePatience()
	_, err = w.Send(r.Context(), bytes.NewReader(probePattern(token.Session)), 0, probeSize)
	return err
}

func readSession(h http.Header) ([16]byte, error) {
	f := fields{rest: []string{h.Get(headerSession)}}
	id := f.bytes("session")
	return id, f.err
}

func (s *Server) disconnect(request http.Header, accessKey string) error {
	id, err := readSession(request)
	if err == nil && s.endSessions(func(old *session) bool { return old.id == id && old.owner == accessKey }) == 0 {
		return errNoSession
	}
	return err
}
