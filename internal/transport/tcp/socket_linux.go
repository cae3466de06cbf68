package tcp

import (
	"encoding/binary"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// tune turns off pacing within a host, where there is no queue to protect and
// BBR's timers halve the rate. Reno is the one algorithm that every user may
// choose. On a network the administrator's choice stands.
func tune(conn net.Conn) {
	socket, ok := conn.(*net.TCPConn)
	if !ok || !staysOnHost(socket) {
		return
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") })
	}
}

// A diagID is struct inet_diag_sockid of linux/inet_diag.h.
type diagID struct {
	SourcePort, DestinationPort [2]byte
	Source, Destination         [16]byte
	Interface                   uint32
	Cookie                      [2]uint32
}

type diagRequest struct {
	Header           unix.NlMsghdr
	Family, Protocol uint8
	_                [2]uint8
	States           uint32
	ID               diagID
}

type diagReply struct {
	Header        unix.NlMsghdr
	Family, State uint8
	_             [2]uint8
	ID            diagID
	_             [3]uint32
	UID           uint32
}

// peerIsThisUser asks the kernel who owns the other end of a connection that
// stays on the host. It is false if the kernel does not say.
func peerIsThisUser(conn *net.TCPConn) bool {
	ours, theirs := conn.LocalAddr().(*net.TCPAddr), conn.RemoteAddr().(*net.TCPAddr)
	request := diagRequest{Family: unix.AF_INET, Protocol: unix.IPPROTO_TCP, States: ^uint32(0)}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	source, destination := theirs.IP.To4(), ours.IP.To4()
	if source == nil {
		request.Family, source, destination = unix.AF_INET6, theirs.IP, ours.IP
	}
	copy(request.ID.Source[:], source)
	copy(request.ID.Destination[:], destination)
	binary.BigEndian.PutUint16(request.ID.SourcePort[:], uint16(theirs.Port))
	binary.BigEndian.PutUint16(request.ID.DestinationPort[:], uint16(ours.Port))
	request.ID.Cookie = [2]uint32{^uint32(0), ^uint32(0)} // any socket

	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	message, _ := binary.Append(nil, binary.NativeEndian, request)
	if _, err := unix.Write(fd, message); err != nil {
		return false
	}
	message = make([]byte, 1024)
	n, err := unix.Read(fd, message) // the kernel has answered within the write
	if err != nil {
		return false
	}
	var reply diagReply
	_, err = binary.Decode(message[:n], binary.NativeEndian, &reply)
	return err == nil && reply.Header.Type == unix.SOCK_DIAG_BY_FAMILY && reply.State == unix.BPF_TCP_ESTABLISHED && int(reply.UID) == os.Geteuid()
}
