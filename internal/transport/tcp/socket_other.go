//go:build !linux

package tcp

import "net"

func tune(net.Conn) {}

func peerIsThisUser(*net.TCPConn) bool { return false }
