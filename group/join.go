package group

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/headrace/headrace"
)

// revisitPause spaces out visits to a meeting that is ending, or is another job's.
const revisitPause = 100 * time.Millisecond

// join meets the others, and ends with a barrier. That makes the links of the tree,
// over which each rank's death is noticed from then on.
func (e *epoch) join() error {
	deadline, address := time.Now().Add(e.group.config.Timeout), e.place.Address
	if e.place.Rank == 0 {
		m, own, err := e.openMeeting()
		if err != nil {
			return err
		}
		defer m.close()
		address = own
	}
	r, err := e.attend(address, deadline)
	if err != nil {
		return err
	}
	e.adopt(r)
	return e.collective(e.ctx, func(ctx context.Context) error { return e.barrier(ctx, "joins") })
}

// attend keeps coming back until it has an answer, since rank 0 may be replaced.
func (e *epoch) attend(address string, deadline time.Time) (roster, error) {
	config := e.group.config
	ctx, cancel := context.WithDeadline(e.ctx, deadline.Add(grace))
	defer cancel()
	reminder := time.AfterFunc(reminderInterval, func() {
		config.Engine.Logger.Warn("still waiting for the group to meet", "rank", e.place.Rank, "address", e.place.Address)
	})
	defer reminder.Stop()
	for {
		var r roster
		peer, err := e.group.engine.Await(ctx, address, time.Until(deadline))
		if err == nil {
			r, err = e.visit(ctx, peer, deadline)
		}
		switch {
		case e.ctx.Err() != nil:
			return r, context.Cause(e.ctx)
		case err == nil && r.Fault != nil:
			return r, r.Fault.decode()
		case err == nil && (len(r.Members) != e.place.Size || r.Members[e.place.Rank].Mailbox != e.card.Mailbox):
			return r, blame(0, failed, "has sent a roster that lacks this rank")
		case err == nil:
			return r, nil
		case errors.Is(err, headrace.ErrKeyMismatch):
			return r, fmt.Errorf("%w; give every rank the same HEADRACE_KEY", err)
		case time.Now().Before(deadline) && peer == nil:
			return r, err
		case time.Now().Before(deadline):
			pause(ctx, revisitPause)
		case errors.Is(err, headrace.ErrNoListener):
			return r, blame(0, late, "did not join within %v; another job is at that address", config.Timeout)
		default:
			return r, blame(0, late, "did not join within %v: %v", config.Timeout, err)
		}
	}
}

func (e *epoch) visit(ctx context.Context, peer *headrace.Peer, deadline time.Time) (r roster, _ error) {
	defer peer.Close()
	defer context.AfterFunc(ctx, func() { _ = peer.Close() })()
	stream, err := peer.OpenStream(ctx, meetingStream(e.place.Job))
	if err != nil {
		return r, err
	}
	c := e.card
	if !e.group.advertised {
		host, _, _ := net.SplitHostPort(stream.LocalAddr().String())
		_, port, _ := net.SplitHostPort(c.Address)
		if isLoopback(host) {
			host = ""
		}
		c.Address = net.JoinHostPort(host, port)
	}
	if err := writeFrame(stream, c); err != nil {
		return r, err
	}
	var w welcome
	if err = readFrame(stream, &w); err == nil && w.Recall {
		err = writeFrame(stream, e.previous.past())
	}
	if err != nil {
		return r, err
	}
	// Only the meeting knows who is missing.
	impatience := time.AfterFunc(time.Until(deadline), func() { _, _ = stream.Write([]byte{0}) })
	defer impatience.Stop()
	err = readFrame(stream, &r)
	return r, err
}

// adopt makes the roster this rank's, and opens its mailbox.
func (e *epoch) adopt(r roster) {
	g := e.group
	g.mu.Lock()
	g.roster, g.addresses = r, nil
	for _, m := range r.Members {
		g.addresses = append(g.addresses, m.Address)
	}
	g.mu.Unlock()
	e.mu.Lock()
	e.members = r.Members
	for name, size := range r.Regions {
		if _, brought := e.card.Regions[name]; !brought {
			e.shares[name] = e.newShare(regionKey{Name: name}, size)
		}
	}
	e.mu.Unlock()
	for _, peer := range g.connections.keepOnly(r.Members) {
		e.tasks.spawn(func() { _ = peer.Close() })
	}
	e.tasks.spawn(e.answerRequests)
}
