package gateway

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"

	"github.com/headrace/headrace/internal/lobby"
)

type leaveKey struct{}

// limitStrangers keeps each connection in a lobby until it has carried a signed request.
func limitStrangers(server *http.Server) {
	strangers := lobby.New()
	var leaves sync.Map // by connection
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		socket := conn
		if secured, ok := conn.(*tls.Conn); ok {
			socket = secured.NetConn() // whose Close sends nothing, and so never waits
		}
		leave := sync.OnceFunc(strangers.Enter(socket))
		leaves.Store(conn, leave)
		return context.WithValue(ctx, leaveKey{}, leave)
	}
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateClosed {
			leave, _ := leaves.LoadAndDelete(conn)
			leave.(func())()
		}
	}
}

// welcome is for a request that is signed. One that another server has accepted is in no lobby.
func welcome(r *http.Request) {
	if leave, ok := r.Context().Value(leaveKey{}).(func()); ok {
		leave()
	}
}
