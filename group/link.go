package group

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/headrace/headrace"
)

// inboxSize is above the messages of a collective that can wait on one link: an
// offer, and a tally or a verdict.
const inboxSize = 4

// A link is the one stream between two ranks in an epoch, so all that a rank says
// arrives before the news of its end. Either rank makes it, when it first needs it.
type link struct {
	epoch *epoch
	rank  int

	// These are set under the epoch's lock.
	dialling   bool
	stream     *headrace.Stream
	connection *connection
	ended      *RankError    // by the other rank
	up         chan struct{} // closed once the stream can be used

	ctx context.Context // ends with the link, and says why
	end context.CancelCauseFunc
	// faulted ends when the other rank has reported a fault, or the link has ended.
	faulted     context.Context
	markFaulted func()

	inbox   chan message
	have    chan int // only the latest
	present atomic.Int64
	// One verdict and one signal at most wait to be confirmed.
	gotVerdict, gotSignal chan struct{}

	// The other rank's parcel. Only the collective that has the turn uses these.
	parcelToken string
	parcel      *headrace.Remote
}

// linkLocked makes a link that nobody dials yet, if there is none.
func (e *epoch) linkLocked(rank int) *link {
	l := e.links[rank]
	if l == nil {
		l = &link{epoch: e, rank: rank, up: make(chan struct{}), inbox: make(chan message, inboxSize), have: make(chan int, 1)}
		l.gotVerdict, l.gotSignal = make(chan struct{}, 1), make(chan struct{}, 1)
		l.ctx, l.end = context.WithCancelCause(e.ctx)
		l.faulted, l.markFaulted = context.WithCancel(l.ctx)
		e.links[rank] = l
	}
	return l
}

// link returns at once. The link may still be coming up.
func (e *epoch) link(rank int) *link {
	e.mu.Lock()
	defer e.mu.Unlock()
	l := e.linkLocked(rank)
	if l.stream == nil && !l.dialling {
		l.dialling = true
		e.tasks.spawn(l.dial)
	}
	return l
}

func (e *epoch) allLinks() []*link {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.links))
}

func (l *link) dial() {
	e := l.epoch
	err := l.open()
	if err == nil || l.isUp() {
		return
	}
	// The rank may have gone because of another, and the news may be on its way.
	if pause(e.broken, grace); errors.Is(err, headrace.ErrNoListener) {
		l.finish(blame(l.rank, left, "has left the epoch"))
	} else {
		l.finish(blame(l.rank, lost, "cannot be reached: %w", err))
	}
}

func (l *link) open() (err error) {
	e, g := l.epoch, l.epoch.group
	them := e.members[l.rank]
	var peer *headrace.Peer
	if kept := g.connections.find(them.ID); kept != nil && kept.Err() == nil {
		peer = kept.Peer
	} else {
		if peer, err = g.engine.Connect(l.ctx, them.Address); err != nil {
			return err
		}
		defer func() {
			if kept := g.connections.find(them.ID); kept == nil || kept.Peer != peer {
				_ = peer.Close()
			}
		}()
		if peer.ID() != them.ID {
			return fmt.Errorf("another process is at %s", them.Address)
		}
	}
	stream, a, err := e.ask(l.ctx, peer, l.rank, nil, g.config.Engine.Timeout)
	if err != nil {
		return err
	}
	if a.Granted && l.claim(stream, true) {
		l.start()
		return nil
	}
	_ = stream.Close()
	ctx, cancel := context.WithTimeoutCause(l.ctx, g.config.Engine.Timeout, headrace.ErrTimeout)
	defer cancel()
	select {
	case <-l.up:
		return nil
	case <-peer.Done():
		return peer.Err()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (e *epoch) answerLink(stream *headrace.Stream, rank int) {
	e.mu.Lock()
	l := e.linkLocked(rank)
	e.mu.Unlock()
	granted := l.claim(stream, false)
	_ = writeFrame(stream, answer{Granted: granted}) // the reader finds a broken stream
	if granted {
		l.start()
	} else {
		_ = stream.Close()
	}
}

// claim makes the stream the link's. If both ranks dial at once, the lower one's wins.
func (l *link) claim(stream *headrace.Stream, ours bool) bool {
	e := l.epoch
	e.mu.Lock()
	defer e.mu.Unlock()
	if l.stream != nil || l.ctx.Err() != nil || !ours && l.dialling && e.place.Rank < l.rank {
		return false
	}
	var replaced *headrace.Peer
	l.stream = stream
	if l.connection, replaced = e.group.connections.keep(stream.Peer()); replaced != nil {
		e.tasks.spawn(func() { _ = replaced.Close() })
	}
	return true
}

func (l *link) start() {
	close(l.up)
	l.epoch.tasks.spawn(l.listen)
	if faults := l.epoch.knownFaults(); len(faults) > 0 {
		l.post(message{Faults: faults})
	}
}

func (l *link) isUp() bool {
	select {
	case <-l.up:
		return true
	default:
		return false
	}
}

// await waits until the link is up.
func (l *link) await(ctx context.Context) error {
	select {
	case <-l.up:
	case <-l.ctx.Done():
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return context.Cause(l.ctx)
}

// send does not wait for the other rank, unless that has stopped reading for long.
func (l *link) send(ctx context.Context, m message) error {
	if err := l.await(ctx); err != nil {
		return err
	}
	if writeFrame(l.stream, m) == nil {
		return nil
	}
	<-l.ctx.Done() // the reader is about to say why
	return context.Cause(l.ctx)
}

// post sends in the background, so that one frozen rank holds up no other.
func (l *link) post(m message) { l.epoch.tasks.spawn(func() { _ = l.send(l.ctx, m) }) }

// receive returns the next message of a collective.
func (l *link) receive(ctx context.Context) (message, error) {
	select {
	case m := <-l.inbox:
		return m, nil
	case <-ctx.Done():
		return message{}, context.Cause(ctx)
	}
}

// confirmed waits until the other rank has a message, or is gone and needs it no more.
func (l *link) confirmed(ctx context.Context, got <-chan struct{}) error {
	select {
	case <-got:
	case <-l.ctx.Done():
	case <-ctx.Done():
		if l.ctx.Err() == nil {
			return context.Cause(ctx)
		}
	}
	return context.Cause(l.epoch.ctx)
}

// listen never waits for this rank's calls, so it hears of faults whatever those do.
func (l *link) listen() {
	for from := bufio.NewReader(l.stream); l.ctx.Err() == nil; {
		var m message
		if err := readFrame(from, &m); err != nil {
			l.finish(blame(l.rank, lost, "is gone: %w", err))
		} else {
			l.handle(m)
		}
	}
}

func (l *link) handle(m message) {
	e := l.epoch
	switch {
	case m.Have > 0:
		select {
		case <-l.have:
		default:
		}
		l.have <- m.Have
	case m.Signal != nil:
		e.deliver(l.rank, *m.Signal)
		_ = writeFrame(l.stream, message{GotSignal: true}) // the next read finds a broken stream
	case m.GotSignal:
		nudge(l.gotSignal)
	case m.GotVerdict:
		nudge(l.gotVerdict)
	case m.Roll > 0:
		if e.entered.Load() >= m.Roll {
			l.post(message{Present: m.Roll})
			e.overdue(m.Roll)
		}
	case m.Present > 0:
		l.present.Store(m.Present)
	case len(m.Faults) > 0 || m.Bye != "":
		for _, f := range m.Faults {
			e.fail(f.decode())
		}
		if l.markFaulted(); m.Bye != "" {
			l.finish(blame(l.rank, left, "%s", printable(m.Bye)))
		}
	default:
		select {
		case l.inbox <- m:
			if m.Verdict != nil {
				_ = writeFrame(l.stream, message{GotVerdict: true})
			}
		default:
			l.finish(outOfStep(l.rank))
		}
	}
}

func outOfStep(rank int) *RankError { return blame(rank, failed, "has sent a message out of turn") }

// finish ends the link because of the other rank. If that has only left, whatever
// made it leave is the better explanation.
func (l *link) finish(why *RankError) {
	l.epoch.mu.Lock()
	if l.ctx.Err() == nil {
		l.ended = why
	}
	l.epoch.mu.Unlock()
	l.epoch.fail(why)
	if cause := context.Cause(l.epoch.halted); why.kind == left && cause != nil {
		l.end(cause)
	}
	l.end(why)
}

// close follows the end of the epoch.
func (l *link) close(bye message) {
	l.epoch.mu.Lock()
	stream := l.stream
	l.epoch.mu.Unlock()
	if stream == nil {
		return
	}
	_ = stream.SetWriteDeadline(time.Now().Add(linger))
	select {
	case <-l.up:
		_ = writeFrame(stream, bye)
	case <-time.After(linger):
	}
	_ = stream.Close()
}

// explain turns the error of a transfer with the other rank into one that names the
// rank to blame, which may be a third.
func (l *link) explain(ctx context.Context, err error) error {
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, headrace.ErrTimeout):
		return blame(l.rank, late, "does not answer: %w", err)
	case errors.Is(err, headrace.ErrPeerLost), errors.Is(err, headrace.ErrExportClosed), errors.Is(err, headrace.ErrNoListener):
		ctx, release := either(ctx, l.ctx)
		defer release()
		if pause(ctx, grace) {
			return blame(l.rank, failed, "has withdrawn its memory: %w", err)
		}
		return context.Cause(ctx)
	}
	return err
}
