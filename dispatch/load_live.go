package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/gather"
	"github.com/headrace/headrace/dispatch/internal/live"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// A subscription is a reader's side of a publisher.
type subscription struct {
	*remoteOrigin
	// hold is the stream whose being open holds the version, or nil.
	hold *dialogue
	// checked is when the publisher last vouched for its tensors.
	checked time.Time

	// These are of the last version that was opened, through the peer heldVia.
	heldVia  *headrace.Peer
	listing  *live.Listing
	contents *contents
	exports  map[string]*attachment // by token
	ranks    map[string]*rankPeer   // by address
}

// An attachment is made on first use, and serves every version that keeps its export.
type attachment struct {
	sync.Mutex
	via    *headrace.Peer
	remote *headrace.Remote
}

// recentCheck is how long a check spares the one before a read. That one only
// saves the destinations from a read that the check after it would fail.
const recentCheck = 100 * time.Millisecond

func (s *subscription) open(ctx context.Context, want Want) (*contents, error) {
	if s.source.subdir != "" || s.Expect != "" || len(s.Filter.Include)+len(s.Filter.Exclude) > 0 {
		return nil, fmt.Errorf("%s publishes live tensors, to which a subdirectory, a filter or a version id cannot apply", s.source.address)
	}
	grant, err := s.take(ctx, want)
	if err != nil {
		return nil, err
	}
	if grant.Listing != s.listing {
		found := newContents()
		found.metadata, found.listing, found.favourite = grant.Listing.Metadata, grant.Listing, rand.IntN(live.MaxRanks)
		for i, t := range grant.Listing.Tensors {
			if found.byName[t.Name], found.tensors = i, append(found.tensors, t.Tensor); len(found.byName) <= i {
				s.release()
				return nil, fmt.Errorf("%s lists tensor %q twice", s.source.address, t.Name)
			}
		}
		s.keepAttachments(grant.Listing.Exports)
		s.keepRanks(grant.Listing.Ranks)
		s.listing, s.contents = grant.Listing, found
	}
	s.heldVia = s.peer
	numbered := *s.contents
	numbered.version = Version{grant.Publisher, grant.Version}
	return &numbered, nil
}

func (s *subscription) keepAttachments(exports []live.Export) {
	kept := make(map[string]*attachment, len(exports))
	for _, x := range exports {
		kept[x.Token] = cmp.Or(s.exports[x.Token], new(attachment))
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
	d, err := s.startDialogue(ctx, holdStream)
	if err != nil {
		return grant, err
	}
	known := cmp.Or(s.listing, new(live.Listing))
	request := live.Request{
		AtLeast: max(want.AtLeast, want.Exactly), AtMost: cmp.Or(want.Exactly, math.MaxInt64), Wait: want.Wait, Timeout: s.Timeout, Known: known.ID,
	}
	// The publisher says nothing while it waits. The engine notices one that freezes.
	d.timeout = min(max(want.Wait, s.Timeout), math.MaxInt64-s.Timeout) + s.Timeout
	if err := consult(ctx, d, request.Encode, func() { grant = live.DecodeGrant(d.in, s.listing) }); err != nil {
		d.close()
		return grant, err
	}
	s.hold, s.checked, d.timeout = d, time.Now(), s.Timeout
	return grant, nil
}

// consult is ask for a reply that starts with a verdict.
func consult(ctx context.Context, d *dialogue, question func(codec.Encoder), answer func()) error {
	var verdict error
	err := d.ask(ctx, func() { question(d.out) }, func() {
		if verdict = live.DecodeVerdict(d.in); verdict == nil {
			answer()
		}
	})
	if err == nil && verdict != nil {
		return fmt.Errorf("%s: %w", d.subject, verdict)
	}
	return err
}

func (s *subscription) release() {
	if s.hold != nil {
		s.hold.close()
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
	} else if _, err := s.confirm(ctx, version, live.Question{Check: time.Since(s.checked) > recentCheck}); err != nil {
		return err
	}
	direct, small := s.splitJobs(directJobs(l.pieces))
	if len(s.listing.Ranks) > 0 { // or all readers would turn to one rank after another
		rand.Shuffle(len(direct), func(i, j int) { direct[i], direct[j] = direct[j], direct[i] })
	}
	err := s.movePacked(ctx, version, l, small)
	if err == nil {
		err = runJobs(ctx, direct, workers, func(ctx context.Context, _ int, j *job) error { return s.move(ctx, l, j) })
	}
	if s.hold == nil || err != nil && (ctx.Err() != nil || errors.Is(err, headrace.ErrTimeout)) {
		return err
	}
	// Exports stay open through an update, so only the hold vouches for the bytes.
	// An update also explains memory that went away under a read.
	if _, changed := s.confirm(ctx, version, live.Question{Check: true}); err == nil || errors.Is(changed, ErrChanged) || errors.Is(changed, ErrRankLost) {
		return changed
	}
	if errors.Is(err, headrace.ErrExportClosed) {
		return fmt.Errorf("the publisher has closed the memory of a tensor without an update: %w", err)
	}
	return err
}

func (s *subscription) move(ctx context.Context, l *load, j *job) error {
	export := s.listing.Exports[j.pieces[0].part]
	remote, err := s.attach(ctx, export)
	if err == nil {
		l.written.Store(true)
		err = s.fetch(ctx, remote, j.pieces[0].region, j.spans(0))
	}
	if err != nil && len(s.listing.Ranks) > 0 {
		return fmt.Errorf("rank %d: %w", export.Rank, err)
	}
	return err
}

func (s *subscription) attach(ctx context.Context, export live.Export) (*headrace.Remote, error) {
	peer, err := s.reach(ctx, export.Rank)
	if err != nil {
		return nil, err
	}
	a := s.exports[export.Token]
	a.Lock()
	defer a.Unlock()
	if a.remote == nil || a.via != peer { // which has been closed, with all its remotes
		a.via = peer
		a.remote, err = peer.Attach(ctx, export.Token)
	}
	return a.remote, err
}

func (s *subscription) fetch(ctx context.Context, from *headrace.Remote, to *headrace.Region, spans []headrace.Span) error {
	result, err := from.Read(ctx, to, spans)
	if err == nil {
		s.paths.add(result.Transport.String(), result.Encrypted)
		s.Progress.counters.Fetched.Add(result.Bytes)
	}
	return err
}

// Each job is a round trip, and at first an attachment too. So where a read has
// manySmall or more of up to smallJob bytes from rank 0, it packs those.
const (
	smallJob  = 32 << 10
	manySmall = 512
)

// splitJobs joins small jobs into ones that fit a window, if there are many.
func (s *subscription) splitJobs(jobs []*job) (direct, small []*job) {
	packable := func(j *job) bool { return j.bytes <= smallJob && s.listing.Exports[j.pieces[0].part].Rank == 0 }
	direct = slices.DeleteFunc(slices.Clone(jobs), packable)
	if len(jobs)-len(direct) < manySmall {
		return jobs, nil
	}
	var filling *job
	for _, j := range jobs {
		if !packable(j) {
			continue
		}
		if filling == nil || filling.bytes+j.bytes > gather.WindowSize || filling.runs+j.runs > live.MaxRanges {
			filling = new(job)
			small = append(small, filling)
		}
		for _, p := range j.pieces {
			filling.add(p)
		}
	}
	return direct, small
}

func (s *subscription) movePacked(ctx context.Context, version Version, l *load, jobs []*job) error {
	if len(jobs) == 0 {
		return nil
	}
	buffer, err := s.engine.Alloc(gather.WindowSize)
	if err != nil {
		return err
	}
	defer buffer.Close()
	for _, j := range jobs {
		var ranges []live.Range
		for _, p := range j.pieces {
			for _, span := range p.appendSpans(nil, 0) {
				ranges = append(ranges, live.Range{Export: p.part, Offset: span.Remote, Length: span.Length})
			}
		}
		token, err := s.confirm(ctx, version, live.Question{Ranges: ranges})
		if err == nil && s.hold.window == nil {
			s.hold.window, err = s.peer.Attach(ctx, token)
		}
		if err == nil {
			err = s.fetch(ctx, s.hold.window, buffer, []headrace.Span{{Length: j.bytes}})
		}
		if err == nil {
			err = l.deliver(ctx, buffer, 0, packed(j.pieces))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// confirm fails unless the version has been held without a break until now, when
// the publisher has laid the ranges end to end in the window that has the token.
func (s *subscription) confirm(ctx context.Context, version Version, q live.Question) (token string, _ error) {
	d, held := s.hold, false
	err := consult(ctx, d, q.Encode, func() { held, token = d.in.Bool(), manifest.DecodeToken(d.in) })
	if err == nil && !held {
		err = s.superseded(version)
	}
	if err != nil {
		s.release()
	} else if q.Check {
		s.checked = time.Now()
	}
	return token, err
}

func (s *subscription) superseded(version Version) error {
	return fmt.Errorf("%w: %s has moved on from version %d", ErrChanged, s.source.address, version.Number)
}
