// Package group joins processes as ranks, and gives them symmetric memory, a
// barrier, broadcast and all-gather over the best path of each pair.
//
// Ranks meet at rank 0, which tells each where the others are and then has no
// special part. Each membership is an epoch. A rank that dies, is late or leaves
// gives the others a *RankError, after which Update starts the next epoch.
//
// Every rank must call the same collectives in the same order. They are Barrier,
// Broadcast, AllGather and Share. docs/groups.md has the rules of ordering.
package group

import (
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/headrace/headrace"
)

// A Group is one rank's membership. It is safe for concurrent use, but collectives
// that overlap run in no particular order.
type Group struct {
	config Config
	engine *headrace.Engine
	// confined means that all ranks are on this host, so that only loopback listens.
	confined bool
	// advertised is false if the route to the meeting decides this rank's address.
	advertised  bool
	connections connections

	// changing is held through Prepare and Close.
	changing sync.Mutex

	mu      sync.Mutex
	closed  bool
	place   Place
	current *epoch // nil until the first Prepare
	roster  roster // of the last meeting that this rank has seen succeed
	regions map[string]*Symmetric
	// addresses are those of the ranks as place numbers them, or nil if they are unknown.
	addresses []string
	// narrowed is the last answer of Without, which Prepare may be given next.
	narrowed struct {
		place     Place
		addresses []string
	}
}

// Join is New and Update in one call.
func Join(ctx context.Context, config Config) (*Group, error) {
	g, err := New(config)
	if err != nil {
		return nil, err
	}
	if err := g.Update(ctx, config.Place); err != nil {
		_ = g.Close()
		return nil, err
	}
	return g, nil
}

// New starts this rank's engine, and talks to nobody yet.
func New(config Config) (*Group, error) {
	if err := config.complete(); err != nil {
		return nil, err
	}
	g := &Group{config: config, place: config.Place, regions: map[string]*Symmetric{}}
	host, _, _ := net.SplitHostPort(config.Address)
	g.confined = isLoopback(host)
	if config.Engine.Listen == "" {
		config.Engine.Listen = g.listenAddress(host, "0")
	}
	var err error
	if g.engine, err = headrace.New(config.Engine); err != nil {
		return nil, err
	}
	listen, _ := headrace.ParseAddress(config.Engine.Listen)
	host, _, _ = net.SplitHostPort(listen)
	g.advertised = config.Engine.Advertise != "" || host != "" && !net.ParseIP(host).IsUnspecified()
	return g, nil
}

func (g *Group) listenAddress(meetingHost, port string) string {
	if g.confined {
		return net.JoinHostPort(meetingHost, port)
	}
	return ":" + port
}

// Update is Prepare and Connect in one call. Ranks that stay call it with their
// new place, and those that are new call Join.
func (g *Group) Update(ctx context.Context, place Place) error {
	if err := g.Prepare(place); err != nil {
		return err
	}
	return g.Connect(ctx)
}

// Prepare leaves the current epoch, and publishes this rank's endpoint and regions
// for the next. It waits for no other rank. It ends the calls that are under way,
// and once it has returned, nothing from an earlier epoch writes this rank's memory.
// Regions keep their bytes, and connections to the ranks that stay are kept.
func (g *Group) Prepare(place Place) error {
	if err := place.complete(); err != nil {
		return err
	}
	if host, _, _ := net.SplitHostPort(place.Address); g.confined && !isLoopback(host) {
		return invalidf("a group that began on loopback cannot move to %s", place.Address)
	}
	g.changing.Lock()
	defer g.changing.Unlock()
	if old := g.epoch(); old != nil {
		old.leave("has left to update the group", errUpdated)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return errClosed
	}
	e, err := g.newEpoch(place)
	if err != nil {
		return err
	}
	if place == g.narrowed.place {
		g.addresses = g.narrowed.addresses
	} else if place.Rank != g.place.Rank || place.Size != g.place.Size {
		g.addresses = nil
	}
	g.place, g.current, g.narrowed.place = place, e, Place{}
	e.tasks.spawn(func() {
		defer close(e.joined)
		e.joinErr = e.join()
	})
	return nil
}

// Connect waits until every rank has prepared, for at most Config.Timeout from
// Prepare. If it fails, start again with Prepare.
func (g *Group) Connect(ctx context.Context) error {
	e := g.epoch()
	if e == nil {
		return invalidf("connect: call Prepare first")
	}
	select {
	case <-e.joined:
	case <-ctx.Done():
		e.leave("gave up connecting", errNotConnected)
		return ctx.Err()
	}
	if e.joinErr != nil {
		return fmt.Errorf("join the group at %s: %w", e.place.Address, e.joinErr)
	}
	e.connected.Store(true)
	return context.Cause(e.ctx)
}

// Place returns this rank's place, as last given.
func (g *Group) Place() Place {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.place
}

// Rank returns this rank's number, from 0.
func (g *Group) Rank() int { return g.Place().Rank }

// Size returns the number of ranks.
func (g *Group) Size() int { return g.Place().Size }

// Epoch returns the number of the membership, which all its ranks share. It is 0
// before the first, and grows with each update.
func (g *Group) Epoch() int64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.roster.Epoch
}

// Engine returns the engine in which to make regions. The group closes it.
func (g *Group) Engine() *headrace.Engine { return g.engine }

// Without returns this rank's place in a group that lacks some ranks. They are numbered
// as in Place, and so as in the last error, even if that came from an update. The others
// keep their order. If rank 0 goes, the meeting moves to the host of its successor.
func (g *Group) Without(ranks ...int) (Place, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	place, gone := g.place, make([]bool, g.place.Size)
	for _, rank := range ranks {
		if err := checkRank(rank, place.Size); err != nil {
			return Place{}, err
		}
		gone[rank] = true
	}
	if gone[place.Rank] {
		return Place{}, invalidf("this rank is not one of those that stay")
	}
	var addresses []string
	for rank := range gone {
		switch {
		case gone[rank] && rank < g.place.Rank:
			place.Rank, place.Size = place.Rank-1, place.Size-1
		case gone[rank]:
			place.Size--
		case g.addresses != nil:
			addresses = append(addresses, g.addresses[rank])
		}
	}
	if gone[0] && !g.confined {
		if addresses == nil {
			return Place{}, invalidf("these ranks have not met, so none knows where the new rank 0 is; give the update a place, with that address")
		}
		host, _, _ := net.SplitHostPort(addresses[0])
		_, port, _ := net.SplitHostPort(place.Address)
		place.Address = net.JoinHostPort(host, port)
	}
	g.narrowed.place, g.narrowed.addresses = place, addresses
	return place, nil
}

// Fail ends the epoch at every rank, with an error that names this one and the reason.
func (g *Group) Fail(reason error) {
	if e, err := g.enter(); err == nil {
		defer e.tasks.leave()
		e.fail(e.ownFault(reason))
	}
}

// Close leaves the group, cancels this rank's calls and puts, and closes its engine.
// It waits for no other rank. They finish the collectives that this one has finished,
// and their next fails with ErrLeft.
func (g *Group) Close() error {
	g.changing.Lock()
	defer g.changing.Unlock()
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
	if e := g.epoch(); e != nil {
		e.leave("has closed the group", errClosed)
	}
	return g.engine.Close()
}

func (g *Group) epoch() *epoch {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.current
}

// enter admits a call to the current epoch, whose tasks it must then leave.
func (g *Group) enter() (*epoch, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch e := g.current; {
	case g.closed:
		return nil, errClosed
	case e == nil || !e.connected.Load() || !e.tasks.enter():
		return nil, errNotConnected
	default:
		return e, nil
	}
}
