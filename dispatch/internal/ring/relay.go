package ring

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
	"github.com/headrace/headrace/dispatch/internal/schedule"
)

// What a relay says to a follower.
const (
	recordOffers = iota
	recordFilled
	recordFailure
)

const (
	maxOffers = 4096 // in one record
	// A member has at most maxFollowers windows, of at most maxSlots units.
	maxSlots     = 8
	maxFollowers = 16
)

// A feed is a relay's end of a link. Its window is all that the follower can read,
// and only units that the sink holds are put there.
type feed struct {
	*Member
	window *headrace.Region
	out    struct {
		sync.Mutex
		codec.Encoder
	}
}

func (m *Member) answerFollower(stream *headrace.Stream) {
	e, d := codec.NewChat(stream)
	decodeVersion(d)
	slots := d.Uint("the number of slots", maxSlots)
	f := &feed{Member: m}
	f.out.Encoder = e
	followers := m.countFollower(1)
	defer m.countFollower(-1)
	var export *headrace.Export
	err := d.Err()
	if err == nil && followers > maxFollowers {
		err = fmt.Errorf("it already relays to its limit of %d pullers", maxFollowers)
	}
	if err == nil {
		f.window, err = m.Engine.Alloc(max(slots, 1) * pipeline.BatchBytes)
	}
	if err == nil {
		defer f.window.Close()
		export, err = f.window.Export(headrace.ExportConfig{Rights: headrace.Read})
	}
	if manifest.Reply(e, err, func() { e.Text(export.Token()) }) != nil || err != nil {
		return
	}
	_ = stream.SetDeadline(time.Time{})
	asks := make([]chan int64, max(slots, 1))
	directions := []func(context.Context) error{f.offer, func(ctx context.Context) error { return route(ctx, d, asks) }}
	for slot := range asks {
		asks[slot] = make(chan int64)
		directions = append(directions, func(ctx context.Context) error { return f.fill(ctx, int64(slot), asks[slot]) })
	}
	_ = converse(m.serving, stream, directions...)
}

func (m *Member) countFollower(change int) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.followers += change
	m.With(func(board *schedule.Board, _ time.Duration) { board.SetFollowed(m.followers > 0) })
	if m.followers == 0 && m.deserted != nil {
		close(m.deserted)
		m.deserted = nil
	}
	return m.followers
}

func (f *feed) say(kind int64, body func(codec.Encoder)) error {
	f.out.Lock()
	defer f.out.Unlock()
	f.out.Uint(kind)
	body(f.out.Encoder)
	return f.out.Flush()
}

// offer names each unit that the sink holds.
func (f *feed) offer(ctx context.Context) error {
	for sent := 0; ; {
		units, more := f.Held(sent)
		for run := range slices.Chunk(units, maxOffers) {
			err := f.say(recordOffers, func(e codec.Encoder) {
				e.Uint(int64(len(run)))
				for _, unit := range run {
					e.Uint(int64(unit))
				}
			})
			if err != nil {
				return err
			}
		}
		select {
		case <-more:
			sent += len(units)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// route passes each ask on to its slot.
func route(ctx context.Context, d *codec.Decoder, asks []chan int64) error {
	for {
		slot, offset := d.Uint("a slot", int64(len(asks)-1)), d.Uint("an offset", manifest.MaxBytes)
		if d.Err() != nil {
			return d.Err()
		}
		select {
		case asks[slot] <- offset:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (f *feed) fill(ctx context.Context, slot int64, asks <-chan int64) error {
	for {
		var offset int64
		select {
		case offset = <-asks:
		case <-ctx.Done():
			return ctx.Err()
		}
		var err error
		if failure := f.load(ctx, slot, offset); failure == nil {
			err = f.say(recordFilled, func(e codec.Encoder) { e.Uint(slot) })
		} else if ctx.Err() == nil { // the follower hangs up, or its reads would fail before it has the reason
			err = f.say(recordFailure, func(e codec.Encoder) { manifest.EncodeFailure(e, failure) })
		}
		if err != nil {
			return err
		}
	}
}

func (f *feed) load(ctx context.Context, slot, offset int64) error {
	chunks := f.HeldChunks(offset)
	if chunks == nil {
		return fmt.Errorf("it has not offered the bytes at %d", offset)
	}
	if err := pipeline.Pace(ctx, f.Limit, chunks...); err != nil {
		return err
	}
	return f.Store.Read(ctx, chunks, f.window, slot*pipeline.BatchBytes)
}
