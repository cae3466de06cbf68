package ring

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
	"github.com/headrace/headrace/dispatch/internal/schedule"
)

// departureNews is how long the tracker has to say that a relay which failed had left.
const departureNews = 250 * time.Millisecond

// A link is a follower's end of its conversation with one relay. The relay offers
// units. The follower asks for one in a slot of the relay's window, and reads it there.
type link struct {
	*Member
	address, stream string
	relay           pipeline.Relay
	replaced        chan struct{}
	refused         bool // under Member.mu

	ctx context.Context //nolint:containedctx // it stands for the link's life
	end context.CancelCauseFunc

	// window is set before the first offer.
	window *headrace.Remote
	filled []chan struct{} // for each slot
	asking struct {
		sync.Mutex
		codec.Encoder
		slots int64 // that have a fetcher
	}
}

func (m *Member) newLink(stream, address string) *link {
	l := &link{Member: m, address: address, stream: stream, replaced: make(chan struct{})}
	l.ctx, l.end = context.WithCancelCause(m.following)
	for range min(m.plan.Supplies[0].Workers, maxSlots) {
		l.filled = append(l.filled, make(chan struct{}, 1))
	}
	l.relay = m.AddRelay(pipeline.Supply{Source: l, Workers: len(l.filled), Fetched: m.Fetched(address), OnLoss: l.end})
	return l
}

// run returns why the link ended, once none of its fetches is under way.
func (l *link) run() error {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		select {
		case <-l.replaced:
		case <-l.ctx.Done():
		}
		l.relay.Drop()
		l.end(nil)
	})
	l.end(l.listen())
	return context.Cause(l.ctx)
}

// isUseless reports whether the link ended while it was needed, and logs why. Behind a
// firewall all relays fail alike, so only the first, and bad bytes, are worth a warning.
func (l *link) isUseless(reason error) bool {
	if errors.Is(reason, context.Canceled) || l.following.Err() != nil {
		return false
	}
	level := slog.LevelDebug
	if mismatch, ok := errors.AsType[*pipeline.MismatchError](reason); ok {
		level, reason = slog.LevelWarn, fmt.Errorf("its bytes of %q do not match their hash", mismatch.Path)
	} else if !isOrderly(reason) && !l.hasLeft() && !l.warned.Swap(true) {
		level = slog.LevelWarn
	}
	l.Logger.Log(l.ctx, level, "going on without a relay", "relay", l.address, "reason", reason)
	return true
}

func (l *link) hasLeft() bool {
	select {
	case <-l.replaced:
	case <-l.following.Done():
	case <-time.After(departureNews):
		return false
	}
	return true
}

func (l *link) listen() error {
	opening, cancel := context.WithTimeoutCause(l.ctx, silence, errSilent)
	defer cancel()
	peer, err := l.Engine.ConnectAtLeast(opening, l.address, l.Source.Encryption())
	if err != nil {
		return err
	}
	defer peer.Close()
	stream, err := peer.OpenStream(opening, l.stream)
	if err != nil {
		return err
	}
	e, d := codec.NewChat(stream)
	l.asking.Encoder = e
	return converse(l.ctx, stream, func(context.Context) (err error) {
		defer func() { l.end(err) }() // before closing the peer gives the reads a reason of their own
		_ = stream.SetDeadline(time.Now().Add(silence))
		e.Uint(formatVersion)
		e.Uint(int64(len(l.filled)))
		if err := cmp.Or(e.Flush(), manifest.ReadReply(d)); err != nil {
			return err
		}
		if l.window, err = peer.Attach(opening, manifest.DecodeToken(d)); err != nil {
			return cmp.Or(d.Err(), err)
		}
		_ = stream.SetDeadline(time.Time{})
		return l.hear(d)
	})
}

func (l *link) hear(d *codec.Decoder) error {
	var units []schedule.Unit
	for {
		switch kind := d.Uint("the kind of a record", recordFailure); {
		case d.Err() != nil:
			return d.Err()
		case kind == recordFailure:
			return manifest.DecodeFailure(d)
		case kind == recordOffers:
			units = units[:0]
			for range d.Uint("the number of offers", maxOffers) {
				units = append(units, decodeUnit(d, int64(l.Total())))
			}
			if d.Err() == nil {
				l.relay.Offer(units)
			}
		default:
			select {
			case l.filled[d.Uint("a slot", int64(len(l.filled)-1))] <- struct{}{}:
			default:
				d.Fail("a slot was filled twice")
			}
		}
	}
}

// NewFetcher gives each worker a slot.
func (l *link) NewFetcher() (pipeline.Fetcher, error) {
	reader, err := l.NewReader()
	l.asking.Lock()
	defer l.asking.Unlock()
	l.asking.slots++
	return &fetcher{link: l, Reader: reader, slot: l.asking.slots - 1}, err
}

type fetcher struct {
	Reader
	link  *link
	slot  int64
	spans []headrace.Span
}

// Fetch is ended by the link, which ends with the run.
func (f *fetcher) Fetch(_ context.Context, chunks []pipeline.Chunk) ([]byte, error) {
	l := f.link
	start := l.UnitStart(chunks[0])
	l.asking.Lock()
	l.asking.Uint(f.slot)
	l.asking.Uint(start)
	err := l.asking.Flush()
	if l.asking.Unlock(); err == nil {
		select {
		case <-l.filled[f.slot]:
		case <-l.ctx.Done():
		}
	}
	if err != nil || l.ctx.Err() != nil {
		<-l.ctx.Done() // the reading side has the better reason
		return nil, context.Cause(l.ctx)
	}
	f.spans = f.spans[:0]
	for _, chunk := range chunks {
		offset := l.plan.Catalog.Listing().Entries[chunk.Entry].Offset + chunk.Offset
		f.spans = append(f.spans, headrace.Span{Remote: f.slot*pipeline.BatchBytes + offset - start, Length: int64(chunk.Length)})
	}
	return f.Read(l.ctx, l.window, f.spans)
}
