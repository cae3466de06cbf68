package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/live"
)

// A subscription is a reader's side of a publisher.
type subscription struct {
	*remoteOrigin
	// hold is the stream whose being open holds the version, or nil.
	hold *conversation

	// These are of the last version that was opened, through the peer heldVia.
	heldVia  *headrace.Peer
	listing  *live.Listing
	contents *contents
	exports  map[string]*attachment // by token
}

// An attachment is made on first use, and serves every version that keeps its export.
type attachment struct {
	sync.Mutex
	remote *headrace.Remote
}

func (s *subscription) open(ctx context.Context, want Want) (*contents, error) {
	if s.source.subdir != "" || s.Expect != "" || len(s.Filter.Include)+len(s.Filter.Exclude) > 0 {
		return nil, fmt.Errorf("%s publishes live tensors, to which a subdirectory, a filter or a version id cannot apply", s.source.address)
	}
	grant, err := s.take(ctx, want)
	if err != nil {
		return nil, err
	}
	found := s.contents
	if grant.Listing != s.listing {
		found = newContents()
		found.metadata = grant.Listing.Metadata
		for _, t := range grant.Listing.Tensors {
			if !found.add(t.Tensor, place{t.Export, t.Offset}) {
				s.release()
				return nil, fmt.Errorf("%s lists tensor %q twice", s.source.address, t.Name)
			}
		}
	}
	if grant.Listing != s.listing || s.heldVia != s.peer {
		s.keepAttachments(grant.Listing.Tokens)
	}
	s.heldVia, s.listing, s.contents = s.peer, grant.Listing, found
	numbered := *found
	numbered.version = Version{grant.Publisher, grant.Version}
	return &numbered, nil
}

func (s *subscription) keepAttachments(tokens []string) {
	kept := make(map[string]*attachment, len(tokens))
	for _, token := range tokens {
		if kept[token] = new(attachment); s.exports[token] != nil && s.heldVia == s.peer {
			kept[token] = s.exports[token]
		}
	}
	for token, a := range s.exports {
		if kept[token] != a && a.remote != nil {
			_ = a.remote.Close()
		}
	}
	s.exports = kept
}

// take holds a version until release.
func (s *subscription) take(ctx context.Context, want Want) (grant live.Grant, _ error) {
	stream, err := s.converse(ctx, holdStream)
	if err != nil {
		return grant, err
	}
	known := cmp.Or(s.listing, new(live.Listing))
	request := live.Request{
		AtLeast: max(want.AtLeast, want.Exactly), AtMost: cmp.Or(want.Exactly, math.MaxInt64), Wait: want.Wait, Timeout: s.Timeout, Known: known.ID,
	}
	// The publisher says nothing while it waits. The engine notices one that freezes.
	stream.timeout = min(max(want.Wait, s.Timeout), math.MaxInt64-s.Timeout) + s.Timeout
	err = stream.await(ctx, func() error {
		out, in := codec.NewEncoder(stream), codec.NewDecoder(stream)
		request.Encode(out)
		if err := exchange(out, in); err != nil {
			return err
		}
		grant, err = live.DecodeGrant(in, known)
		return err
	})
	if err != nil {
		_ = stream.Close()
		return grant, err
	}
	s.hold, stream.timeout = stream, s.Timeout
	return grant, nil
}

func (s *subscription) release() {
	if s.hold != nil {
		_ = s.hold.Close()
		s.hold = nil
	}
}

func (s *subscription) read(ctx context.Context, version Version, l *load) error {
	if s.heldVia != s.peer || s.disconnected {
		return fmt.Errorf("%s from %s: %w", s.verb, s.source.address, headrace.ErrPeerLost)
	}
	if s.hold == nil {
		defer s.release()
		if grant, err := s.take(ctx, Want{Exactly: version.Number}); errors.Is(err, ErrUnexpected) || err == nil && grant.Publisher != version.ID {
			return s.superseded(version)
		} else if err != nil {
			return err
		}
	} else if err := s.confirm(ctx, version); err != nil {
		return err
	}
	err := runJobs(ctx, directJobs(l.pieces), workers, func(ctx context.Context, _ int, j *job) error { return s.move(ctx, l, j) })
	if err != nil && !errors.Is(err, headrace.ErrExportClosed) {
		return err
	}
	// Exports stay open through an update, so only the hold vouches for the bytes.
	if changed := s.confirm(ctx, version); changed != nil || err == nil {
		return changed
	}
	return fmt.Errorf("the publisher has closed the memory of a tensor without an update: %w", err)
}

func (s *subscription) move(ctx context.Context, l *load, j *job) (err error) {
	token := s.listing.Tokens[j.pieces[0].part]
	a := s.exports[token]
	a.Lock()
	if a.remote == nil {
		a.remote, err = s.peer.Attach(ctx, token)
	}
	remote := a.remote
	if a.Unlock(); err != nil {
		return err
	}
	l.written.Store(true)
	result, err := remote.Read(ctx, j.pieces[0].region, j.spans(0))
	if err == nil {
		s.paths.add(result.Transport.String(), result.Encrypted)
		s.Progress.counters.Fetched.Add(result.Bytes)
	}
	return err
}

// confirm fails unless the version has been held without a break until now.
func (s *subscription) confirm(ctx context.Context, version Version) error {
	held, stream := []byte{1}, s.hold
	err := stream.await(ctx, func() error {
		if _, err := stream.Write(held); err != nil {
			return err
		}
		_, err := io.ReadFull(stream, held)
		return err
	})
	if err == nil && held[0] != 1 {
		err = s.superseded(version)
	}
	if err = cmp.Or(err, ctx.Err()); err != nil { // the end of ctx may have closed the stream
		s.release()
	}
	return err
}

func (s *subscription) superseded(version Version) error {
	return fmt.Errorf("%w: %s has moved on from version %d", ErrChanged, s.source.address, version.Number)
}
