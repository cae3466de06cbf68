// Package ring lets the pullers of one tree relay to each other. It carries the
// messages of package schedule between them and their source, and chunks between
// them. docs/fleets.md has the formats.
package ring

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/schedule"
)

const (
	formatVersion = 1
	// trackerStream is the engine stream on which a member speaks to its source.
	trackerStream = "ring"
	// MaxUnits is the most that a ring shares, which is 64 TiB of large files.
	MaxUnits = 1 << 26

	// A member speaks each heartbeat, and is taken out of the rings after a silence.
	heartbeat = time.Second
	silence   = 5 * time.Second

	maxText = 300
	// kindAssign follows the kinds of package schedule.
	kindAssign = int64(schedule.Turn) + 1
)

// A contact is how to reach a member.
type contact struct {
	number  int32
	address string
	stream  string
}

// An application is the first thing that a member says to a tracker.
type application struct {
	fingerprint string
	total       int64
	contact
}

func (a application) encode(e codec.Encoder) {
	e.Uint(formatVersion)
	e.Text(a.fingerprint)
	e.Uint(a.total)
	a.contact.encode(e)
}

func decodeApplication(d *codec.Decoder) (a application) {
	decodeVersion(d)
	return application{d.Text("the length of a fingerprint", maxText), d.Uint("the number of units", MaxUnits), decodeContact(d)}
}

func decodeVersion(d *codec.Decoder) {
	if version := d.Bits(); version != formatVersion {
		d.Fail("the ring's format is %d there and %d here; run the same release on both", version, formatVersion)
	}
}

func (c contact) encode(e codec.Encoder) {
	e.Uint(int64(c.number))
	e.Text(c.address)
	e.Text(c.stream)
}

func decodeContact(d *codec.Decoder) contact {
	c := contact{int32(d.Uint("a member's number", math.MaxInt32)), d.Text("the length of an address", maxText), d.Text("the length of a name", maxText)}
	if _, err := headrace.ParseAddress(c.address); err != nil && c.address != "" {
		d.Fail("%w", err)
	}
	return c
}

// A note is a message, or with kindAssign the members to fetch from.
type note struct {
	schedule.Message
	upstreams []contact
}

func assignment(upstreams []contact) note {
	return note{schedule.Message{Kind: schedule.Kind(kindAssign), N: int32(len(upstreams))}, upstreams}
}

func (n note) isAssignment() bool { return int64(n.Kind) == kindAssign }

func (n note) encode(e codec.Encoder) {
	e.Uint(int64(n.Kind))
	e.Uint(int64(n.Unit))
	e.Uint(int64(n.N))
	for _, c := range n.upstreams {
		c.encode(e)
	}
}

func decodeNote(d *codec.Decoder, total int64) (n note) {
	n.Kind, n.Unit = schedule.Kind(d.Uint("the kind of a message", kindAssign)), decodeUnit(d, total)
	if !n.isAssignment() {
		n.N = int32(d.Uint("a count", math.MaxInt32))
		return n
	}
	for n.N = int32(d.Uint("the number of upstreams", schedule.MaxUpstreams)); len(n.upstreams) < int(n.N); {
		n.upstreams = append(n.upstreams, decodeContact(d))
	}
	return n
}

func decodeUnit(d *codec.Decoder, total int64) schedule.Unit {
	return schedule.Unit(d.Uint("a unit", max(total-1, 0)))
}

// An outbox lets notes be sent under a lock, and sends together those that wait.
type outbox struct {
	mu    sync.Mutex
	notes []note
	wake  chan struct{}
}

func newOutbox() *outbox { return &outbox{wake: make(chan struct{}, 1)} }

func (o *outbox) put(n note) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.notes = append(o.notes, n)
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

func (o *outbox) tell(m schedule.Message) { o.put(note{Message: m}) }

// send writes notes until ctx ends or a write fails, and a sign of life at each tick of pulse.
func (o *outbox) send(ctx context.Context, stream *headrace.Stream, e codec.Encoder, pulse <-chan time.Time) error {
	var sending []note
	for {
		select {
		case <-o.wake:
		case <-pulse:
			o.tell(schedule.Message{Kind: schedule.Alive})
		case <-ctx.Done():
			return ctx.Err()
		}
		o.mu.Lock()
		sending, o.notes = o.notes, sending[:0]
		o.mu.Unlock()
		_ = stream.SetWriteDeadline(time.Now().Add(silence))
		for _, n := range sending {
			n.encode(e)
		}
		if err := e.Flush(); err != nil {
			return err
		}
	}
}

// converse runs the two directions of a stream until one fails or ctx ends, and then closes it.
func converse(ctx context.Context, stream *headrace.Stream, directions ...func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	var running sync.WaitGroup
	for _, direction := range directions {
		running.Go(func() { cancel(direction(ctx)) })
	}
	<-ctx.Done()
	_ = stream.Close()
	running.Wait()
	cancel(nil)
	return context.Cause(ctx)
}

// serveStreams gives each stream of a listener to answer, until ctx ends.
func serveStreams(ctx context.Context, listener *headrace.StreamListener, running *sync.WaitGroup, answer func(*headrace.Stream)) {
	running.Go(func() {
		defer listener.Close()
		for {
			stream, err := listener.Accept(ctx)
			if err != nil {
				return
			}
			running.Go(func() {
				defer stream.Close()
				defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
				_ = stream.SetDeadline(time.Now().Add(silence))
				answer(stream)
			})
		}
	})
}

var errSilent = fmt.Errorf("%w: no answer in %v", headrace.ErrTimeout, silence)

// isOrderly reports whether a conversation ended as it does when the other end leaves.
func isOrderly(err error) bool {
	return errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, context.Canceled) || errors.Is(err, headrace.ErrExportClosed) ||
		errors.Is(err, headrace.ErrNoListener) || errors.Is(err, headrace.ErrPeerLost) && !errors.Is(err, headrace.ErrTimeout)
}
