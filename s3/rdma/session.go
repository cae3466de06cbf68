package rdma

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// errNoSession is the same for another key's session, of which a client may learn nothing.
var errNoSession = fmt.Errorf("%w: this access key has no such session; connect again", ErrInvalidToken)

// A session is a reliable connection to a client. Whoever takes it out of the
// table closes it.
type session struct {
	id      [16]byte
	owner   string
	channel *channel
	turn    chan struct{} // holds an element while the channel is in use
	destroy func() error  // closes the channel, once, for one who has the turn
	ctx     context.Context
	cancel  context.CancelCauseFunc

	used time.Time // under the table's lock
}

func newSession(id [16]byte, owner string, c *channel) *session {
	s := &session{id: id, owner: owner, channel: c, turn: make(chan struct{}, 1), destroy: sync.OnceValue(c.Close), used: time.Now()}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

func (s *session) isIdle() bool { return len(s.turn) == 0 }

// close fails the transfer under way, and waits until it has stopped.
func (s *session) close() error {
	s.cancel(errNoSession)
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	return s.destroy()
}

// sessions is a server's table of them.
type sessions struct {
	sync.Mutex
	byID map[[16]byte]*session
}

// add returns the session that had to make room, if any. It reports false if
// none could.
func (t *sessions) add(s *session, limit int) (evicted *session, ok bool) {
	t.Lock()
	defer t.Unlock()
	if len(t.byID) >= limit {
		if evicted = t.leastMissed(); evicted == nil {
			return nil, false
		}
		delete(t.byID, evicted.id)
	}
	if t.byID == nil {
		t.byID = map[[16]byte]*session{}
	}
	t.byID[s.id] = s
	return evicted, true
}

// leastMissed keeps one access key, or clients that died, from shutting others out.
func (t *sessions) leastMissed() (least *session) {
	held := map[string]int{}
	for _, s := range t.byID {
		held[s.owner]++
	}
	for _, s := range t.byID {
		if s.isIdle() && (least == nil || held[s.owner] > held[least.owner] || held[s.owner] == held[least.owner] && s.used.Before(least.used)) {
			least = s
		}
	}
	return least
}

// touch returns the owner's session, or nil, and puts off its expiry.
func (t *sessions) touch(id [16]byte, owner string) *session {
	t.Lock()
	defer t.Unlock()
	s := t.byID[id]
	if s == nil || s.owner != owner {
		return nil
	}
	s.used = time.Now()
	return s
}

func (t *sessions) takeIf(wanted func(*session) bool) (taken []*session) {
	t.Lock()
	defer t.Unlock()
	for id, s := range t.byID {
		if wanted(s) {
			delete(t.byID, id)
			taken = append(taken, s)
		}
	}
	return taken
}

// Sessions returns how many reliable connections clients have now.
func (s *Server) Sessions() int {
	s.sessions.Lock()
	defer s.sessions.Unlock()
	return len(s.sessions.byID)
}

func (s *Server) endSessions(wanted func(*session) bool) (count int) {
	ended := s.sessions.takeIf(wanted)
	for _, session := range ended {
		s.warnOfLeak(session.close())
	}
	return len(ended)
}

func (a *adapters) warnOfLeak(err error) {
	if err != nil {
		a.config.Logger.Warn("an RDMA resource could not be freed", "reason", err.Error())
	}
}

func (s *Server) expireSessions() {
	for ticks := time.Tick(max(s.config.IdleTimeout/8, time.Millisecond)); ; {
		select {
		case <-s.life.ctx.Done():
			return
		case <-ticks:
			s.endSessions(func(old *session) bool { return old.isIdle() && time.Since(old.used) > s.config.IdleTimeout })
		}
	}
}

func (s *Server) openSession(w *Window, accessKey string) error {
	found := s.sessions.touch(w.token.Session, accessKey)
	if found == nil {
		if _, err := s.ports(); err != nil {
			return fmt.Errorf("%w: %w", ErrDeclined, err)
		}
		return errNoSession
	}
	w.borrow = func(ctx context.Context) (*channel, context.Context, func(bool), error) {
		if err := await(ctx, found.turn, s.config.Timeout); err != nil {
			return nil, nil, nil, err
		}
		if found.ctx.Err() != nil {
			<-found.turn
			return nil, nil, nil, errNoSession
		}
		ctx, stop := either(ctx, found.ctx)
		return found.channel, ctx, func(broken bool) {
			stop()
			if broken {
				found.cancel(errNoSession)
				s.sessions.takeIf(func(other *session) bool { return other == found })
				s.warnOfLeak(found.destroy())
			}
			s.sessions.touch(found.id, accessKey)
			<-found.turn
		}, nil
	}
	return nil
}
