package rdma

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	fabric "github.com/headrace/headrace/internal/transport/rdma"
	"github.com/headrace/headrace/internal/verbs"
)

// initiators are a server's channels for DC descriptors. Any of them reaches any client.
type initiators struct {
	idle     pool[source, *channel]
	verdicts sync.Map     // from a source to its self-test, a func() error that runs once
	lost     atomic.Int64 // failed, and not to be replaced
}

// A source is one address of a port.
type source struct {
	adapter    *verbs.Device
	port, slot uint8
}

func sourceOf(t fabric.Terminal) source { return source{t.Adapter(), t.Number, t.Index} }

func (s *Server) openDC(w *Window) error {
	// A descriptor does not say how many READs its target serves. All mlx5 adapters serve as many as they issue.
	peer := fabric.Peer{GID: w.token.GID.Unmap(), LID: w.token.LID, ReadsServed: 255}
	near, err := s.toward(peer, 0)
	if err != nil {
		return err
	}
	verdict, _ := s.dc.verdicts.LoadOrStore(sourceOf(near), sync.OnceValue(func() error {
		err := s.selfTest(near)
		if err != nil {
			s.config.Logger.Warn("requests with a DC descriptor are declined, so those clients use HTTP", "port", near.String(), "reason", err.Error())
		}
		return err
	}))
	if err := verdict.(func() error)(); err != nil {
		// The text alone, since a failed self-test is not a failed transfer.
		return fmt.Errorf("%w: %s", ErrDeclined, err.Error())
	}
	w.borrow = func(ctx context.Context) (*channel, context.Context, func(bool), error) {
		c, err := s.aimed(near, near.Route(peer), w.token.Target)
		if err != nil {
			return nil, nil, nil, fmt.Errorf("%w: %w", ErrDeclined, err)
		}
		return c, ctx, func(broken bool) {
			if !broken {
				s.dc.idle.put(sourceOf(near), c)
				return
			}
			if s.warnOfLeak(c.Close()); !s.tuning.ResetOnFailure {
				s.dc.lost.Add(1)
			}
		}, nil
	}
	return nil
}

func (s *Server) aimed(near fabric.Terminal, route verbs.Route, target uint32) (c *channel, err error) {
	c, ok := s.dc.idle.take(sourceOf(near))
	if !ok && s.dc.lost.Load() >= int64(s.tuning.Channels) {
		return nil, errors.New("every channel has failed, and reset on failure is off")
	} else if !ok {
		if c, err = s.newInitiator(near, route); err != nil {
			return nil, err
		}
	}
	if err := c.Aim(route, near.Tuning(), target, s.tuning.DCKey); err != nil {
		s.dc.idle.put(sourceOf(near), c)
		return nil, err
	}
	return c, nil
}

func (s *Server) newInitiator(near fabric.Terminal, route verbs.Route) (*channel, error) {
	return s.newChannel(near, func(depth int) (*verbs.QP, error) { return near.Adapter().NewDCInitiator(depth, route, near.Tuning()) })
}

// selfTest reads and writes through a target of its own on the same port. That
// target's key is random, and the only memory behind it is the test's.
func (s *Server) selfTest(near fabric.Terminal) error {
	var secret [8]byte
	_, _ = rand.Read(secret[:]) // never fails
	key, route := binary.LittleEndian.Uint64(secret[:]), near.Route(near.Peer())
	here, there := memory.Wrap(make([]byte, probeSize)), memory.Wrap(make([]byte, probeSize))
	defer here.Close()
	defer there.Close()
	target, err := near.Adapter().NewDCTarget(key, route, near.Tuning())
	if err != nil {
		return err
	}
	defer target.Close()
	c, err := s.newInitiator(near, route)
	if err != nil {
		return err
	}
	defer c.Close()
	local, errLocal := near.Register(here, 0)
	remote, errRemote := near.Register(there, transport.Read|transport.Write)
	if err := errors.Join(errLocal, errRemote, c.Aim(route, near.Tuning(), target.Number(), key)); err != nil {
		return err
	}

	_, _ = rand.Read(here.Bytes())
	sent := bytes.Clone(here.Bytes())
	for _, op := range []verbs.Opcode{verbs.OpWrite, verbs.OpRead} {
		if op == verbs.OpRead {
			clear(here.Bytes())
		}
		m := move{Request: verbs.Request{Op: op, Local: local, Remote: remote.Key(), Length: probeSize}}
		if _, err := c.run(s.life.ctx, m, s.probePatience()); err != nil {
			return fmt.Errorf("the self-test of DC: %w", err)
		}
	}
	if !bytes.Equal(here.Bytes(), sent) || !bytes.Equal(there.Bytes(), sent) {
		return errors.New("the self-test of DC moved the wrong bytes")
	}
	return nil
}
