package group

import (
	"cmp"
	"context"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/headrace/headrace"
)

const (
	minPiece = 1 << 20
	maxPiece = 16 << 20
	// piecesPerStep keeps the time in which a chain fills to a small part of the whole,
	// and a piece in the cache until the next rank reads it.
	piecesPerStep = 16
	// window is how many pieces a rank fetches at once.
	window = 4
)

func pieceSize(total int64, steps int) int64 {
	return min(max(total/int64(piecesPerStep*steps)/minPiece, 1)*minPiece, maxPiece)
}

type piece struct {
	slot
	length int64
}

// A relay is one rank's part in moving the bytes of a collective. It reads pieces from
// its source as that gets them, and tells its followers when they can read them from it.
// Nobody writes another rank's memory.
type relay struct {
	epoch  *epoch
	layout *layout
	pieces []piece
	// The first own pieces do not come from the source: ready of them are in place, and
	// fill makes the others. The rest are the source's first, in its order.
	own, ready int
	fill       func(context.Context, piece) error
	// wanted is how many pieces the followers read.
	wanted int

	source    *link
	followers []*link
	remotes   []func() (*headrace.Remote, error) // of each store

	mu       sync.Mutex
	done     []bool
	complete int // pieces from the first on
	attached []*headrace.Remote
}

func (r *relay) cut(at slot, length, step int64) {
	for done := int64(0); done < length; done += step {
		r.pieces = append(r.pieces, piece{slot{at.store, at.offset + done}, min(step, length-done)})
	}
}

// run ends with a barrier, after which no follower reads the stores any more.
func (r *relay) run(ctx context.Context, source int, followers []int) error {
	e := r.epoch
	r.done, r.complete = make([]bool, len(r.pieces)), r.ready
	if r.own < len(r.pieces) {
		r.source = e.link(source)
	}
	if r.wanted > 0 && len(followers) > 0 {
		for _, rank := range followers {
			r.followers = append(r.followers, e.link(rank))
		}
		o := offer{Tokens: []string{e.parcel.export.Token()}, Have: min(r.ready, r.wanted)}
		for _, s := range r.layout.stores[parcelStore+1:] {
			export, err := s.region.Export(headrace.ExportConfig{Rights: headrace.Read})
			if err != nil {
				return err
			}
			defer export.Close()
			o.Tokens = append(o.Tokens, export.Token())
		}
		if err := r.tell(ctx, message{Offer: &o}); err != nil {
			return err
		}
	}
	if err := r.fetchAll(ctx); err != nil {
		return err
	}
	return e.barrier(ctx, "has its bytes")
}

func (r *relay) tell(ctx context.Context, m message) error {
	for _, follower := range r.followers {
		if err := follower.send(ctx, m); err != nil {
			return err
		}
	}
	return nil
}

func (r *relay) fetchAll(ctx context.Context) error {
	workers, ctx := errgroup.WithContext(ctx)
	workers.SetLimit(window)
	var err error
	for i, have := r.ready, 0; i < len(r.pieces) && err == nil; i++ {
		if i == r.own {
			have, err = r.takeOffer(ctx)
		}
		for err == nil && have <= i-r.own {
			select {
			case have = <-r.source.have:
			case <-ctx.Done():
				err = context.Cause(ctx)
			}
		}
		if err = cmp.Or(err, context.Cause(ctx)); err == nil {
			workers.Go(func() error { return r.fetch(ctx, i) })
		}
	}
	err = cmp.Or(workers.Wait(), err)
	for _, remote := range r.attached {
		_ = remote.Close()
	}
	return err
}

func (r *relay) takeOffer(ctx context.Context) (have int, _ error) {
	o, err := r.source.receiveOffer(ctx, len(r.layout.stores))
	if err != nil {
		return 0, err
	}
	for i, token := range o.Tokens {
		r.remotes = append(r.remotes, sync.OnceValues(func() (*headrace.Remote, error) {
			if i == parcelStore {
				return r.source.attachParcel(ctx, token)
			}
			remote, err := r.source.connection.Attach(ctx, token)
			if err == nil {
				r.mu.Lock()
				defer r.mu.Unlock()
				r.attached = append(r.attached, remote)
			}
			return remote, err
		}))
	}
	return o.Have, nil
}

func (l *link) receiveOffer(ctx context.Context, stores int) (*offer, error) {
	m, err := l.receive(ctx)
	if err == nil && (m.Offer == nil || len(m.Offer.Tokens) != stores) {
		return nil, outOfStep(l.rank)
	}
	return m.Offer, err
}

func (l *link) attachParcel(ctx context.Context, token string) (_ *headrace.Remote, err error) {
	if l.parcel == nil || l.parcelToken != token {
		l.detachParcel()
		l.parcel, err = l.connection.Attach(ctx, token)
		l.parcelToken = token
	}
	return l.parcel, err
}

func (l *link) detachParcel() {
	if l.parcel != nil {
		_ = l.parcel.Close()
	}
}

func (r *relay) fetch(ctx context.Context, i int) (err error) {
	if i < r.own {
		err = r.fill(ctx, r.pieces[i])
	} else {
		err = r.source.explain(ctx, r.read(ctx, r.pieces[i]))
	}
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	told := min(r.complete, r.wanted)
	for r.done[i] = true; r.complete < len(r.done) && r.done[r.complete]; {
		r.complete++
	}
	if have := min(r.complete, r.wanted); have > told {
		return r.tell(ctx, message{Have: have})
	}
	return nil
}

func (r *relay) read(ctx context.Context, p piece) error {
	remote, err := r.remotes[p.store]()
	if err != nil {
		return err
	}
	return r.source.read(ctx, remote, r.layout.stores[p.store].region, []headrace.Span{{Local: p.offset, Remote: p.offset, Length: p.length}})
}

func (l *link) read(ctx context.Context, remote *headrace.Remote, local *headrace.Region, spans []headrace.Span) error {
	result, err := remote.Read(ctx, local, spans)
	if err == nil {
		l.connection.last.Store(&result)
	}
	return err
}
