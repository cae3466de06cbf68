package headrace

import (
	"container/list"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"
)

// maxStrangers is how many connections may be in their handshake at once.
const maxStrangers = 4096

// A lobby holds the connections that have not proved the key yet. When it is
// full, the address with the most loses its oldest. So those who never will
// cannot use up the descriptors, nor keep out anyone who is quicker than they.
type lobby struct {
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

func lobbyCapacity() int {
	var files unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // fails only on bad arguments
	return int(max(min(files.Cur/4, maxStrangers), 1))
}

// enter returns the function that lets conn out again, which may be called often.
func (l *lobby) enter(conn net.Conn) (leave func()) {
	s := &stranger{conn: conn}
	if _, ok := conn.(*net.TCPConn); ok {
		s.source = endpoint(conn.RemoteAddr()).Addr()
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

func (l *lobby) evict() {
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

func (l *lobby) remove(s *stranger) {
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
