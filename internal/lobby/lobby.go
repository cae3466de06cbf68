// Package lobby bounds the connections that a server holds for clients who have proved nothing yet.
package lobby

import (
	"container/list"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"
)

// maxStrangers is how many connections may be in a lobby at once.
const maxStrangers = 4096

// A Lobby holds the connections that have not proved a key yet. When it is
// full, the address with the most loses its oldest. So those who never will
// cannot use up the descriptors, nor keep out anyone who is quicker than they.
type Lobby struct {
	capacity int

	mu       sync.Mutex
	count    int
	bySource map[netip.Addr]*list.List // of *stranger, oldest first
}

type stranger struct {
	conn   net.Conn
	source netip.Addr // not valid for a Unix socket
	place  *list.Element
}

// New returns a Lobby that takes at most a quarter of the descriptors which the process may have.
func New() *Lobby {
	var files unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // fails only on bad arguments
	return &Lobby{capacity: int(max(min(files.Cur/4, maxStrangers), 1)), bySource: map[netip.Addr]*list.List{}}
}

// Enter returns the function that lets conn out again, which may be called often.
func (l *Lobby) Enter(conn net.Conn) (leave func()) {
	s := &stranger{conn: conn}
	if address, ok := conn.RemoteAddr().(*net.TCPAddr); ok {
		s.source = address.AddrPort().Addr().Unmap().WithZone("")
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.count == l.capacity {
		l.evict()
	}
	if l.bySource[s.source] == nil {
		l.bySource[s.source] = list.New()
	}
	s.place = l.bySource[s.source].PushBack(s)
	l.count++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.remove(s)
	}
}

func (l *Lobby) evict() {
	var most *list.List
	for _, strangers := range l.bySource {
		if most == nil || strangers.Len() > most.Len() {
			most = strangers
		}
	}
	oldest := most.Front().Value.(*stranger)
	l.remove(oldest)
	_ = oldest.conn.Close()
}

func (l *Lobby) remove(s *stranger) {
	if s.place == nil {
		return
	}
	strangers := l.bySource[s.source]
	if strangers.Remove(s.place); strangers.Len() == 0 {
		delete(l.bySource, s.source)
	}
	s.place = nil
	l.count--
}
