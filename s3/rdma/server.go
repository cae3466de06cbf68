package rdma

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/headrace/headrace"
	fabric "github.com/headrace/headrace/internal/transport/rdma"
	"github.com/headrace/headrace/internal/verbs"
)

// surveyLife is how long a look at the ports serves later requests.
const surveyLife = time.Second

var errServerClosed = fmt.Errorf("%w: the server is %w", ErrDeclined, headrace.ErrClosed)

// A Server moves objects to and from the memory of clients. It starts every RDMA
// operation itself, and its queue pairs grant no access to its own memory.
type Server struct {
	adapters
	life     *lifetime
	channels chan struct{} // holds one element for each transfer under way
	sessions sessions
	dc       initiators
	staging  pool[*verbs.Device, fabric.Staging]
	buffers  sync.Map // of *Buffer
	close    func() error

	survey struct {
		sync.Mutex
		at    time.Time
		found []fabric.Terminal
		err   error
	}
}

// NewServer fails only if config is wrong. Without a usable port the server
// declines every token, until one comes up; see Err.
func NewServer(config Config) (*Server, error) {
	a, err := openAdapters(config)
	if err != nil {
		return nil, err
	}
	s := &Server{adapters: a, life: newLifetime(), channels: make(chan struct{}, a.tuning.Channels)}
	s.close = sync.OnceValue(s.shut)
	s.life.spawn(s.expireSessions)
	return s, nil
}

// Connected reports whether the server has a usable port.
func (s *Server) Connected() bool { return s.Err() == nil }

// Err says why the server has no usable port, or is nil if it has one.
func (s *Server) Err() error {
	_, err := s.Addresses()
	return err
}

// Addresses describes the usable ports, each as "mlx5_0:1 (192.0.2.1)".
func (s *Server) Addresses() (described []string, _ error) {
	if !s.life.enter() {
		return nil, errServerClosed
	}
	defer s.life.leave()
	found, err := s.ports()
	for i, t := range found {
		if i == 0 || found[i-1].Rank != t.Rank {
			described = append(described, t.String())
		}
	}
	return described, err
}

func (s *Server) ports() ([]fabric.Terminal, error) {
	s.survey.Lock()
	defer s.survey.Unlock()
	if time.Since(s.survey.at) > surveyLife {
		s.survey.found, s.survey.err = s.terminals()
		s.survey.at = time.Now()
	}
	return s.survey.found, s.survey.err
}

// toward chooses the port for a client. Where several are as good, the client's
// first port gets the first of them, and so on, which is how rails are cabled.
func (s *Server) toward(peer fabric.Peer, rail int) (fabric.Terminal, error) {
	found, err := s.ports()
	if err != nil {
		return fabric.Terminal{}, fmt.Errorf("%w: %w", ErrDeclined, err)
	}
	best := fabric.Toward(found, peer)
	if len(best) == 0 {
		return fabric.Terminal{}, fmt.Errorf("%w: no port of the server has the client's link layer and address family", ErrDeclined)
	}
	return best[rail%len(best)], nil
}

// await puts an element in a channel that has room for a limited number.
func await(ctx context.Context, turns chan<- struct{}, timeout time.Duration) error {
	select {
	case turns <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(timeout):
		return fmt.Errorf("%w: no channel became free within %v", ErrDeclined, timeout)
	}
}

// Close fails the transfers under way, and ends every session and buffer.
func (s *Server) Close() error { return s.close() }

func (s *Server) shut() error {
	s.life.end(errServerClosed)
	var err error
	for _, session := range s.sessions.takeIf(func(*session) bool { return true }) {
		err = errors.Join(err, session.close())
	}
	for buffer := range s.buffers.Range {
		err = errors.Join(err, buffer.(*Buffer).Close())
	}
	return errors.Join(err, s.dc.idle.close(), s.staging.close(), s.transport.Close())
}
