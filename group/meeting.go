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
	"syscall"
	"time"

	"github.com/headrace/headrace"
)

const (
	// reminderInterval spaces out the warnings about ranks that have not come.
	reminderInterval = time.Minute
	// disputeLinger is how long a meeting that is bound to fail waits for one more
	// rank to tell. The ranks disagree about how many there are.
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
	own := m.epoch.card
	if writeFrame(stream, past{own.ID, own.Epoch}) != nil || readFrame(stream, &g.card) != nil {
		return
	}
	if g.Disowns { // the guests will come again, to the true rank 0
		m.epoch.cancel(leftOut(0, own.Epoch, g.Epoch))
		return
	}
	if refusal := m.refuse(g.card); refusal != nil {
		_ = writeFrame(stream, roster{Fault: new(refusal.encode())})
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

func nudge(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// refuse turns away a guest whose coming must not spoil the meeting.
func (m *meeting) refuse(c card) *RankError {
	switch {
	case c.Version != protocolVersion:
		return blame(c.Rank, mismatched, "speaks version %d of the groups' protocol and rank 0 version %d; run the same release at both", c.Version, protocolVersion)
	case c.Size > MaxSize || checkRank(c.Rank, c.Size) != nil:
		return blame(c.Rank, mismatched, "cannot be one of %d ranks", c.Size)
	case m.epoch.previous.leftOut(past{c.ID, c.Epoch}):
		return leftOut(c.Rank, c.Epoch, m.epoch.previous.Epoch)
	}
	return nil
}

func leftOut(rank int, last, current int64) *RankError {
	return blame(rank, left, "of epoch %d has been left out of epoch %d; to come back, join as a new rank", last, current)
}

// preside answers all guests at once, when all have come or one's time is up. A
// guest that dies before that frees its rank for a replacement.
func (m *meeting) preside(ctx context.Context) {
	var guests []*guest
	var linger <-chan time.Time
	reminder := time.NewTicker(reminderInterval)
	defer reminder.Stop()
	for over := false; !over; {
		select {
		case g := <-m.arrivals:
			guests = append(slices.DeleteFunc(guests, func(earlier *guest) bool { return earlier.ID == g.ID }), g)
			if slices.ContainsFunc(guests, func(other *guest) bool { return other.Size != g.Size }) {
				linger = time.After(disputeLinger)
			}
		case <-m.changed:
		case <-m.overdue:
			over = true
		case <-linger:
			over = slices.ContainsFunc(guests, func(other *guest) bool { return other.Size != guests[0].Size })
		case <-reminder.C:
			m.config.Engine.Logger.Warn("waiting for ranks to join the group", "ranks", list(missing(guests)))
		case <-ctx.Done():
			return
		}
		guests = slices.DeleteFunc(guests, func(g *guest) bool { return g.stream.Peer().Err() != nil })
		over = len(guests) > 0 && (over || len(guests) >= slices.MaxFunc(guests, bySize).Size)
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
