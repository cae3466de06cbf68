package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/live"
)

// The pause between knocks at a rank 0 that does not publish yet doubles from minKnock to maxKnock.
const (
	minKnock = 5 * time.Millisecond
	maxKnock = 500 * time.Millisecond
)

// A follower is the way from another rank to rank 0's coordinator.
type follower struct {
	*rankLink
	address string
	running sync.WaitGroup
	// answers is closed once the link has ended, and lost is then why.
	answers chan live.Message
	lost    error
}

// follow joins rank 0, which may not be up or publishing yet.
func follow(caller context.Context, engine *headrace.Engine, ranks Ranks, check func(context.Context) error) (*follower, error) {
	ctx, cancel := context.WithTimeout(caller, ranks.Timeout)
	defer cancel()
	hello := live.Hello{Rank: ranks.Rank, Size: ranks.Size, Address: engine.Addr(), Checks: check != nil}
	link, err := join(ctx, engine, ranks, hello)
	switch {
	case err == nil:
	case caller.Err() != nil:
		return nil, caller.Err()
	case ctx.Err() != nil:
		return nil, fmt.Errorf("%w: rank 0 at %s did not take rank %d within %v: %s", ErrRankLate, ranks.Leader, ranks.Rank, ranks.Timeout, err.Error())
	default:
		return nil, fmt.Errorf("join rank 0 at %s: %w", ranks.Leader, err)
	}
	f := &follower{rankLink: link, address: ranks.Leader, answers: make(chan live.Message, 1)}
	f.running.Go(func() {
		defer close(f.answers)
		defer f.stream.Close()
		f.lost = f.listen(check)
	})
	return f, nil
}

func join(ctx context.Context, engine *headrace.Engine, ranks Ranks, hello live.Hello) (*rankLink, error) {
	for pause := minKnock; ; {
		peer, err := engine.Await(ctx, ranks.Leader, 2*min(ranks.Timeout, 1<<61)) // so that ctx ends the wait
		if err != nil {
			return nil, err
		}
		for ; peer.Err() == nil; pause = min(2*pause, maxKnock) {
			link, refused, err := knock(ctx, peer, hello)
			if err == nil {
				return link, nil
			} else if refused || sleep(ctx, pause) != nil {
				_ = peer.Close()
				if !refused {
					err = errors.New("it does not publish, or has all its ranks")
				}
				return nil, err
			}
		}
		_ = peer.Close()
	}
}

func knock(ctx context.Context, peer *headrace.Peer, hello live.Hello) (_ *rankLink, refused bool, _ error) {
	stream, err := peer.OpenStream(ctx, rankStream)
	if err != nil {
		return nil, false, err
	}
	link := newRankLink(stream)
	keep := context.AfterFunc(ctx, func() { _ = stream.Close() })
	hello.Encode(link.out)
	_ = link.out.Flush()
	verdict := live.DecodeVerdict(link.in)
	if !keep() || verdict != nil {
		_ = stream.Close()
		return nil, verdict != nil && link.in.Err() == nil, cmp.Or(verdict, ctx.Err())
	}
	return link, false, nil
}

// listen returns why the link has ended.
func (f *follower) listen(check func(context.Context) error) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	for {
		m, err := f.receive()
		switch {
		case err != nil:
			return lostRank(0, f.address, err)
		case m.Kind == live.Check && check != nil:
			f.running.Go(func() { f.send(live.Message{Kind: live.Answer, Err: check(ctx)}) })
		case m.Kind == live.Answer && len(f.answers) == 0:
			f.answers <- m
		case m.Kind == live.Farewell && m.Err != nil:
			return m.Err
		default:
			return lostRank(0, f.address, errors.New("it spoke out of turn"))
		}
	}
}

// call learns the outcome even if ctx ends, or else ends the link.
func (f *follower) call(ctx context.Context, m live.Message) (int64, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	f.send(m)
	var ok bool
	select {
	case m, ok = <-f.answers:
	case <-ctx.Done():
		defer time.AfterFunc(rankLinger, func() { _ = f.stream.Close() }).Stop()
		f.send(live.Message{Kind: live.Withdraw})
		m, ok = <-f.answers
	}
	switch {
	case !ok:
		return 0, errors.Join(ctx.Err(), f.lost)
	case m.Err != nil:
		return 0, cmp.Or(ctx.Err(), m.Err)
	}
	return m.Number, nil
}

func (f *follower) begin(ctx context.Context, wait time.Duration) (cutOff int, _ error) {
	count, err := f.call(ctx, live.Message{Kind: live.Begin, Wait: wait})
	return int(count), err
}

func (f *follower) commit(ctx context.Context, version int64, own *layout, wait time.Duration) error {
	_, err := f.call(ctx, live.Message{Kind: live.Commit, Number: version, Wait: wait, Listing: own.listing})
	return err
}

func (f *follower) close() error {
	_ = f.stream.Close()
	_ = f.stream.Peer().Close()
	f.running.Wait()
	return nil
}
