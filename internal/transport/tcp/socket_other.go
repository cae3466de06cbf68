//go:build !linux

package tcp

import (
	"errors"
	"net"

	"github.com/headrace/headrace/internal/memory"
)

func tune(net.Conn) {}

func peerIsThisUser(*net.TCPConn) bool { return false }

func (*plainLane) sendPages(*memory.Cursor, []byte) error { return errors.ErrUnsupported }
