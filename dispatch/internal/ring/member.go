package ring

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/pipeline"
	"github.com/headrace/headrace/dispatch/internal/schedule"
)

// rejoinPause spaces out a member's attempts to get back to a tracker that has dropped it.
const rejoinPause = 500 * time.Millisecond

// A Store gives back chunks that a sink has taken.
type Store interface {
	// Read puts chunks end to end at an offset of a host region, or fails if it
	// no longer has them. It is safe for concurrent use.
	Read(ctx context.Context, chunks []pipeline.Chunk, into *headrace.Region, offset int64) error
}

// Config is what a member needs of its pull.
type Config struct {
	Engine *headrace.Engine
	// Source is the server that tracks the ring. Relays keep to its encryption policy.
	Source *headrace.Peer
	Store  Store
	// NewReader is called once for each worker of each link.
	NewReader func() (Reader, error)
	// Fetched returns the count of the bytes from an address.
	Fetched func(address string) *atomic.Int64
	// Limit, unless it is nil, paces what is relayed.
	Limit  *rate.Limiter
	Logger *slog.Logger
}

// A Reader has a buffer, which belongs to one worker.
type Reader interface {
	// Read returns the ranges end to end. It sets their local offsets.
	Read(ctx context.Context, from *headrace.Remote, spans []headrace.Span) ([]byte, error)
	Close()
}

// A Member is one run of the pipeline in a ring.
type Member struct {
	Config
	*pipeline.Run
	plan   pipeline.Plan
	began  time.Time
	stream string // on which it relays

	// following ends with the run, and serving when the member leaves.
	following, serving context.Context //nolint:containedctx // they stand for the two parts of its life
	leave              func()
	running            sync.WaitGroup

	warned atomic.Bool // of a relay that cannot be used

	mu        sync.Mutex
	toTracker *outbox // of the latest conversation
	links     map[contact]*link
	followers int
	deserted  chan struct{} // if not nil, closed when the last follower goes
}

// NewMember returns a run of plan that joins the ring once it has a byte to fetch.
// Wait must be called, after which it goes on relaying until Leave.
func NewMember(ctx context.Context, config Config, plan pipeline.Plan) *Member {
	m := &Member{Config: config, plan: plan, began: time.Now(), stream: "relay " + rand.Text(), links: map[contact]*link{}}
	m.serving, m.leave = context.WithCancel(ctx)
	plan.JoinRing = func() { m.running.Go(m.belong) }
	m.Run = pipeline.New(ctx, plan)
	m.following = m.Context()
	return m
}

// Stay is for a run that had nothing to fetch. It relays until the source is lost.
func (m *Member) Stay() { m.belong() }

// Linger waits a little for followers that are not done.
func (m *Member) Linger() {
	deserted := make(chan struct{})
	m.mu.Lock()
	if m.deserted = deserted; m.followers == 0 {
		close(deserted)
		m.deserted = nil
	}
	m.mu.Unlock()
	select {
	case <-deserted:
	case <-time.After(schedule.Linger(time.Since(m.began))):
	case <-m.serving.Done():
	}
}

// Leave returns once nothing reads the store any more.
func (m *Member) Leave() {
	m.leave()
	m.running.Wait()
}

// belong keeps the member in the ring. While it is out, it pulls from its sources as if alone.
func (m *Member) belong() {
	if m.Engine.Addr() != "" {
		if listener, err := m.Engine.ListenStream(m.stream); err == nil { // else the engine is closed
			serveStreams(m.serving, listener, &m.running, m.answerFollower)
		}
	}
	for fingerprint := m.Fingerprint(); ; {
		err := m.attend(fingerprint)
		m.With(func(board *schedule.Board, _ time.Duration) { board.Left() })
		m.Logger.Debug("out of the ring", "source", m.Source.Addr(), "reason", err)
		select {
		case <-time.After(rejoinPause):
		case <-m.Source.Done():
			return
		case <-m.serving.Done():
			return
		}
		if m.following.Err() != nil && errors.Is(err, headrace.ErrNoListener) {
			return
		}
	}
}

func (m *Member) attend(fingerprint string) error {
	opening, cancel := context.WithTimeout(m.serving, silence)
	stream, err := m.Source.OpenStream(opening, trackerStream)
	if cancel(); err != nil {
		return err
	}
	e, d := codec.NewChat(stream)
	total, out := int64(m.Total()), newOutbox()
	application{fingerprint, total, contact{address: m.Engine.AddrOn(stream), stream: m.stream}}.encode(e)
	out.tell(schedule.Message{Kind: schedule.Alive})
	pulse := time.NewTicker(heartbeat)
	defer pulse.Stop()
	_ = stream.SetReadDeadline(time.Now().Add(silence))
	return converse(m.serving, stream, func(ctx context.Context) error { return out.send(ctx, stream, e, pulse.C) }, func(context.Context) error {
		for joined := false; ; joined = true {
			n := decodeNote(d, total)
			if d.Err() != nil {
				return d.Err()
			}
			if n.isAssignment() {
				m.follow(n.upstreams, stream.RemoteAddr(), out)
			}
			m.With(func(board *schedule.Board, now time.Duration) {
				if !joined {
					_ = stream.SetReadDeadline(time.Time{})
					board.Joined(out.tell, now)
				}
				if !n.isAssignment() {
					board.Hear(n.Message, now)
				}
			})
		}
	})
}

// follow makes the new links before it ends the old, since a board with none turns to its source.
func (m *Member) follow(upstreams []contact, tracker net.Addr, out *outbox) {
	if m.following.Err() != nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	rejoined := m.toTracker != out
	m.toTracker = out
	for _, upstream := range upstreams {
		// A tracker that has dropped this member has forgotten its refusals too.
		if old := m.links[upstream]; old == nil || rejoined && old.refused {
			l := m.newLink(upstream.stream, seenFromHere(upstream.address, tracker))
			m.links[upstream] = l
			m.running.Go(func() {
				if l.isUseless(l.run()) {
					m.refuse(l, upstream)
				}
			})
		}
	}
	for upstream, l := range m.links {
		if !slices.Contains(upstreams, upstream) {
			close(l.replaced)
			delete(m.links, upstream)
		}
	}
}

func (m *Member) refuse(l *link, upstream contact) {
	m.mu.Lock()
	defer m.mu.Unlock()
	l.refused = true
	m.toTracker.tell(schedule.Message{Kind: schedule.Refuse, N: upstream.number})
}

// seenFromHere mends the address of a member that reached the tracker over
// loopback, and so is on the tracker's host.
func seenFromHere(address string, tracker net.Addr) string {
	member, err := netip.ParseAddrPort(address)
	host := tracker.(*net.TCPAddr).AddrPort().Addr().Unmap()
	if err != nil || !member.Addr().IsLoopback() || host.IsLoopback() {
		return address
	}
	return netip.AddrPortFrom(host, member.Port()).String()
}
