package group

import (
	"sync"
	"sync/atomic"

	"github.com/headrace/headrace"
)

// connections are the peers of links. They outlive epochs.
type connections struct {
	mu   sync.Mutex
	byID map[string]*connection
}

type connection struct {
	*headrace.Peer
	// last is the result of the last transfer or probe.
	last atomic.Pointer[headrace.Result]
}

func (c *connections) find(id string) *connection {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byID[id]
}

func (c *connections) keep(peer *headrace.Peer) (kept *connection, replaced *headrace.Peer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if kept = c.byID[peer.ID()]; kept != nil && kept.Peer == peer {
		return kept, nil
	} else if kept != nil {
		replaced = kept.Peer
	} else if c.byID == nil {
		c.byID = map[string]*connection{}
	}
	kept = &connection{Peer: peer}
	c.byID[peer.ID()] = kept
	return kept, replaced
}

// keepOnly returns the peers that are no members, for the caller to close.
func (c *connections) keepOnly(members []member) (others []*headrace.Peer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	kept := map[string]*connection{}
	for _, m := range members {
		if found := c.byID[m.ID]; found != nil {
			kept[m.ID] = found
			delete(c.byID, m.ID)
		}
	}
	for _, other := range c.byID {
		others = append(others, other.Peer)
	}
	c.byID = kept
	return others
}
