package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/headrace/headrace"
)

// A share is a symmetric region within one epoch. Its export is the only way in for the
// other ranks, and is closed with the epoch.
type share struct {
	epoch *epoch
	key   regionKey
	size  int64
	// symmetric is set when filled is closed. Until then this rank has yet to catch up.
	symmetric *Symmetric
	filled    chan struct{}

	ctx     context.Context
	cancel  context.CancelCauseFunc
	calls   tasks
	signals signals

	mu      sync.Mutex
	export  *headrace.Export
	remotes map[int]*attachment
}

// An attachment is another rank's region, once done is closed.
type attachment struct {
	done   chan struct{}
	remote *headrace.Remote
	err    error
}

func (e *epoch) newShare(key regionKey, size int64) *share {
	s := &share{epoch: e, key: key, size: size, filled: make(chan struct{}), remotes: map[int]*attachment{}}
	s.ctx, s.cancel = context.WithCancelCause(e.ctx)
	return s
}

func (e *epoch) share(name string) *share {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.shares[name]
}

func (s *share) fill(symmetric *Symmetric) {
	s.symmetric = symmetric
	close(s.filled)
}

func (s *share) isFilled() bool {
	select {
	case <-s.filled:
		return true
	default:
		return false
	}
}

// leave follows Symmetric.enter.
func (s *share) leave() {
	s.calls.leave()
	s.epoch.tasks.leave()
}

func (s *share) close() {
	s.cancel(errRegionClosed)
	s.calls.close()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.export != nil {
		_ = s.export.Close()
	}
	for _, a := range s.remotes {
		if a.remote != nil {
			_ = a.remote.Close()
		}
	}
}

func (e *epoch) answerLookUp(stream *headrace.Stream, key regionKey) {
	defer stream.Close()
	var a answer
	if s := e.share(key.Name); s != nil && s.key == key {
		select {
		case <-s.filled:
			a = s.grant()
		case <-s.ctx.Done():
		case <-stream.Peer().Done():
		}
	}
	_ = converse(context.Background(), stream, grace, func() error { return writeFrame(stream, a) })
}

func (s *share) grant() answer {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.export == nil && s.ctx.Err() == nil {
		s.export, _ = s.symmetric.region.Export(headrace.ExportConfig{Rights: headrace.Read | headrace.Write})
	}
	if s.export == nil { // the epoch, the share or its region is closed
		return answer{}
	}
	return answer{Granted: true, Token: s.export.Token()}
}

// attach asks a rank for its region once, however many calls want it.
func (s *share) attach(ctx context.Context, l *link) (*headrace.Remote, error) {
	s.mu.Lock()
	a := s.remotes[l.rank]
	if a == nil {
		a = &attachment{done: make(chan struct{})}
		s.remotes[l.rank] = a
		s.calls.spawn(func() {
			defer close(a.done)
			a.remote, a.err = s.lookUp(l)
		})
	}
	s.mu.Unlock()
	select {
	case <-a.done:
		return a.remote, a.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (s *share) lookUp(l *link) (*headrace.Remote, error) {
	ctx, release := either(s.ctx, l.ctx)
	defer release()
	if err := l.await(ctx); err != nil {
		return nil, err
	}
	timeout := s.epoch.group.config.Timeout
	stream, a, err := s.epoch.ask(ctx, l.connection.Peer, l.rank, &s.key, timeout)
	if errors.Is(err, headrace.ErrTimeout) && ctx.Err() == nil {
		return nil, blame(l.rank, late, "did not share %q within %v", s.key.Name, timeout)
	} else if err != nil {
		return nil, l.explain(ctx, err)
	}
	_ = stream.Close()
	if !a.Granted {
		return nil, l.explain(ctx, headrace.ErrExportClosed)
	}
	remote, err := l.connection.Attach(ctx, a.Token)
	return remote, l.explain(ctx, err)
}

func (s *share) check(rank int, local *headrace.Region, spans []headrace.Span) error {
	if err := cmp.Or(checkRank(rank, s.epoch.place.Size), s.epoch.group.checkRegion(local)); err != nil {
		return err
	}
	for i, span := range spans {
		switch {
		case span.Length < 0 || span.Local < 0 || span.Local > local.Size()-span.Length:
			return fmt.Errorf("%w: span %d is %d bytes at %d of a local region of %d", headrace.ErrRange, i, span.Length, span.Local, local.Size())
		case span.Remote < 0 || span.Remote > s.size-span.Length:
			return fmt.Errorf("%w: span %d is %d bytes at %d of a symmetric region of %d", headrace.ErrRange, i, span.Length, span.Remote, s.size)
		}
	}
	return nil
}

func (s *share) transfer(ctx context.Context, access headrace.Rights, rank int, local *headrace.Region, spans []headrace.Span) error {
	if rank == s.epoch.place.Rank {
		err := s.copy(ctx, access, local, spans)
		if err != nil && ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	}
	l := s.epoch.link(rank)
	ctx, release := either(ctx, l.ctx)
	defer release()
	remote, err := s.attach(ctx, l)
	if err != nil {
		return err
	}
	move := remote.Read
	if access == headrace.Write {
		move = remote.Write
	}
	result, err := move(ctx, local, spans)
	if err == nil {
		l.connection.last.Store(&result)
	}
	return l.explain(ctx, err)
}

// copy is a transfer with this rank itself.
func (s *share) copy(ctx context.Context, access headrace.Rights, local *headrace.Region, spans []headrace.Span) error {
	engine, own := s.epoch.group.engine, s.symmetric.region
	// A loop over all ranks often has each put its own part where it already lies.
	from, to := Buffer{Region: local}.address(), Buffer{Region: own}.address()
	spans = slices.DeleteFunc(slices.Clone(spans), func(span headrace.Span) bool {
		return from != 0 && from+uintptr(span.Local) == to+uintptr(span.Remote)
	})
	if access == headrace.Read {
		return engine.Copy(ctx, local, own, spans)
	}
	for i, span := range spans {
		spans[i].Local, spans[i].Remote = span.Remote, span.Local
	}
	return engine.Copy(ctx, own, local, spans)
}
