package group

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/headrace/headrace"
)

const (
	// reminderInterval spaces out the warnings about ranks that have not come.
	reminderInterval = time.Minute
	// disputeLinger is how long a meeting that is bound to fail waits for one more
	// rank to tell. The ranks disagree about how many there are, or about who is which.
	disputeLinger = 5 * time.Second
	// portPause spaces out attempts on a port that another meeting may soon give up.
	portPause = 100 * time.Millisecond
)

// A meeting is rank 0's side of joining. It has an engine of its own, so that the
// port and the connections to all ranks last no longer than it does.
type meeting struct {
	config   Config
	engine   *headrace.Engine
	listener *headrace.StreamListener
	epoch    *epoch // rank 0's

	// latest is the newest past of rank 0 and the guests. recalling lets one guest at a
	// time bring its own, since thousands may have the same.
	latest    atomic.Pointer[past]
	recalling sync.Mutex

	cancel   func()
	tasks    tasks
	arrivals chan *guest
	changed  chan struct{} // a guest has gone
	overdue  chan struct{} // a guest's time is up
}

type guest struct {
	card
	stream *headrace.Stream
}

func meetingStream(job string) string { return fmt.Sprintf("group/%x", sha256.Sum256([]byte(job))) }

// openMeeting also returns the address at which rank 0 itself finds it.
func (e *epoch) openMeeting() (_ *meeting, address string, err error) {
	g := e.group
	host, port, _ := net.SplitHostPort(e.place.Address)
	m := &meeting{config: g.config, epoch: e, arrivals: make(chan *guest), changed: make(chan struct{}, 1), overdue: make(chan struct{}, 1)}
	m.latest.Store(e.previous.past())
	config := headrace.Config{Key: g.config.Engine.Key, Listen: g.listenAddress(host, port), Timeout: g.config.Engine.Timeout, Logger: g.config.Engine.Logger}
	for end := time.Now().Add(min(g.config.Timeout, config.Timeout)); ; {
		if m.engine, err = headrace.New(config); err == nil {
			break
		} else if !errors.Is(err, syscall.EADDRINUSE) || time.Now().After(end) {
			return nil, "", fmt.Errorf("rank 0 cannot open the meeting: %w; give the ranks another address, as with %s=HOST:PORT", err, addressVariable)
		} else if !pause(e.ctx, portPause) {
			return nil, "", context.Cause(e.ctx)
		}
	}
	if m.listener, err = m.engine.ListenStream(meetingStream(e.place.Job)); err != nil {
		return nil, "", errors.Join(err, m.engine.Close())
	}
	ctx, cancel := context.WithCancel(e.ctx)
	m.cancel = cancel
	m.tasks.spawn(func() {
		defer m.listener.Close()
		defer cancel()
		m.preside(ctx)
	})
	m.tasks.spawn(func() {
		for stream, err := m.listener.Accept(ctx); err == nil; stream, err = m.listener.Accept(ctx) {
			m.tasks.spawn(func() { m.receive(ctx, stream) })
		}
	})
	if g.confined {
		return m, e.place.Address, nil
	}
	return m, net.JoinHostPort("localhost", port), nil
}

// close gives the guests a moment to read the answer and hang up.
func (m *meeting) close() {
	m.cancel()
	impatience := time.AfterFunc(grace, func() { _ = m.engine.Close() })
	defer impatience.Stop()
	m.tasks.close()
	_ = m.engine.Close()
}

// receive lasts until the guest hangs up.
func (m *meeting) receive(ctx context.Context, stream *headrace.Stream) {
	defer stream.Close()
	g := &guest{stream: stream}
	if readFrame(stream, &g.card) != nil || m.welcome(g) != nil {
		return
	}
	if refusal := m.refuse(g.card); refusal != nil {
		g.turnAway(refusal)
	} else {
		select {
		case m.arrivals <- g:
		case <-ctx.Done():
			return
		}
		if _, err := stream.Read(make([]byte, 1)); err == nil {
			nudge(m.overdue)
		}
	}
	_, _ = io.Copy(io.Discard, stream)
	nudge(m.changed)
}

// welcome lets a rank 0 that is new, or has itself been replaced, learn who the members are.
func (m *meeting) welcome(g *guest) error {
	isNews := func() bool { return g.Version == protocolVersion && g.Epoch > m.latest.Load().Epoch }
	if isNews() {
		m.recalling.Lock()
		defer m.recalling.Unlock()
	}
	w := welcome{Recall: isNews()}
	if err := writeFrame(g.stream, w); err != nil || !w.Recall {
		return err
	}
	recalled := new(past)
	if err := readFrame(g.stream, recalled); err != nil {
		return err
	}
	m.latest.Store(recalled)
	return nil
}

func (g *guest) turnAway(refusal *RankError) {
	_ = writeFrame(g.stream, roster{Fault: new(refusal.encode())})
}

func nudge(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// refuse finds a guest whose coming must not spoil the meeting. If that is rank 0 itself,
// it closes the meeting, and the others come again to the true one.
func (m *meeting) refuse(c card) *RankError {
	switch latest := m.latest.Load(); {
	case c.Version != protocolVersion:
		return blame(c.Rank, mismatched, "speaks version %d of the groups' protocol and rank 0 version %d; run the same release at both", c.Version, protocolVersion)
	case c.Size > MaxSize || checkRank(c.Rank, c.Size) != nil:
		return blame(c.Rank, mismatched, "cannot be one of %d ranks", c.Size)
	case latest.leftOut(c):
		return blame(c.Rank, left, "of epoch %d has been left out of the group, which is in epoch %d; to come back, join as a new rank", c.Epoch, latest.Epoch)
	}
	return nil
}

// dismiss drops a guest that has gone, or that a later one has shown to be replaced.
func (m *meeting) dismiss(g *guest) bool {
	refusal := m.refuse(g.card)
	if refusal != nil {
		m.tasks.spawn(func() { g.turnAway(refusal) })
	}
	return refusal != nil || g.stream.Peer().Err() != nil
}

// preside answers all guests at once, when all have come or one's time is up. A
// guest that dies before that frees its rank for a replacement.
func (m *meeting) preside(ctx context.Context) {
	var guests []*guest
	var linger <-chan time.Time
	reminder := time.NewTicker(reminderInterval)
	defer reminder.Stop()
	for impatient := false; !m.canEnd(guests, impatient); guests = slices.DeleteFunc(guests, m.dismiss) {
		select {
		case g := <-m.arrivals:
			guests = append(slices.DeleteFunc(guests, func(earlier *guest) bool { return earlier.ID == g.ID }), g)
			linger = time.After(disputeLinger)
		case <-m.changed:
		case <-m.overdue:
			impatient = true
		case <-linger:
			impatient = impatient || disputed(guests)
		case <-reminder.C:
			m.config.Engine.Logger.Warn("waiting for ranks to join the group", "ranks", list(missing(guests)))
		case <-ctx.Done():
			return
		}
	}
	slices.SortFunc(guests, func(a, b *guest) int { return a.Rank - b.Rank })
	outcome, problem := conclude(guests, m.config.Timeout)
	if problem != nil {
		outcome = roster{Fault: new(problem.encode())}
	}
	// All writers are admitted before any writes, since the first answer may close the meeting.
	told, start := frame(outcome), make(chan struct{})
	defer close(start)
	for _, g := range guests {
		m.tasks.spawn(func() {
			<-start
			_, _ = g.stream.Write(told)
		})
	}
}

// canEnd never lets a meeting end before rank 0 has come to it, which would wait in vain.
func (m *meeting) canEnd(guests []*guest, impatient bool) bool {
	return slices.ContainsFunc(guests, func(g *guest) bool { return g.ID == m.epoch.card.ID }) && (impatient || len(missing(guests)) == 0)
}

// disputed reports whether the guests have named two sizes, or one rank twice.
func disputed(guests []*guest) bool {
	sizes, ranks := map[int]bool{}, map[int]bool{}
	for _, g := range guests {
		sizes[g.Size], ranks[g.Rank] = true, true
	}
	return len(sizes) > 1 || len(ranks) < len(guests)
}

func bySize(a, b *guest) int { return a.Size - b.Size }

// conclude takes guests in the order of their ranks.
func conclude(guests []*guest, timeout time.Duration) (roster, *RankError) {
	r := roster{Regions: map[string]int64{}}
	var sizes tally
	regions := map[string]*tally{}
	for _, g := range guests {
		sizes.add(vote{Call: fmt.Sprintf("joins a group of %d", g.Size), Count: 1, Rank: g.Rank})
		for name, size := range g.Regions {
			regions[name] = cmp.Or(regions[name], new(tally))
			regions[name].add(vote{Call: sharing(name, size), Count: 1, Rank: g.Rank})
			r.Regions[name] = size
		}
		r.Epoch, r.Members = max(r.Epoch, g.Epoch+1), append(r.Members, g.member)
	}
	if odd := sizes.dissenter(); odd != nil {
		return r, odd
	}
	for i, g := range guests[1:] {
		if twin := guests[i]; twin.Rank == g.Rank {
			return r, blame(g.Rank, mismatched, "is claimed by two processes, at %s and %s; if they belong to two jobs, give each a name", twin.stream.RemoteAddr(), g.stream.RemoteAddr())
		}
	}
	if absent := missing(guests); len(absent) == 1 {
		return r, blame(absent[0], late, "did not join within %v", timeout)
	} else if len(absent) > 1 {
		return r, blame(absent[0], late, "did not join within %v, nor did %s", timeout, list(absent[1:]))
	}
	for _, name := range slices.Sorted(maps.Keys(regions)) {
		if odd := regions[name].dissenter(); odd != nil {
			return r, odd
		}
	}
	host := ownHost(guests)
	for i, m := range r.Members {
		if port, local := strings.CutPrefix(m.Address, ":"); local {
			r.Members[i].Address = net.JoinHostPort(host, port)
		}
	}
	return r, nil
}

// ownHost returns an address of the meeting's host that its guests have reached.
func ownHost(guests []*guest) (host string) {
	for _, g := range guests {
		if host, _, _ = net.SplitHostPort(g.stream.LocalAddr().String()); !isLoopback(host) {
			break
		}
	}
	return host
}

func missing(guests []*guest) (absent []int) {
	if len(guests) == 0 {
		return nil
	}
	present := make([]bool, slices.MaxFunc(guests, bySize).Size)
	for _, g := range guests {
		present[g.Rank] = true
	}
	for rank, here := range present {
		if !here {
			absent = append(absent, rank)
		}
	}
	return absent
}

func list(ranks []int) string {
	const most = 16
	var words []string
	for _, rank := range ranks[:min(len(ranks), most)] {
		words = append(words, "rank "+strconv.Itoa(rank))
	}
	if len(ranks) > most {
		words = append(words, fmt.Sprintf("and %d more", len(ranks)-most))
	}
	return strings.Join(words, ", ")
}
