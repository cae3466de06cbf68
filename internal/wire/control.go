package wire

import (
	"encoding/json"
	"errors"
	"time"
)

// Version is the protocol that this build speaks.
const Version = 1

// An ID is a random name: of a lane, or of an export.
type ID [16]byte

// PreambleSize is the length of what a dialler sends first.
const PreambleSize = len(magic) + len(ID{})

const magic = "HEADRACE"

// AppendPreamble opens a connection: a lane's with its ID, and a control
// channel with the zero ID.
func AppendPreamble(b []byte, lane ID) []byte {
	return append(append(b, magic...), lane[:]...)
}

// ParsePreamble is the inverse of AppendPreamble.
func ParsePreamble(b [PreambleSize]byte) (lane ID, err error) {
	if string(b[:len(magic)]) != magic {
		return lane, errors.New("not the Headrace protocol")
	}
	return ID(b[len(magic):]), nil
}

// Hello is each end's first message once both have proved the key.
type Hello struct {
	Version int    `json:"version"`
	Engine  string `json:"engine"`
	Encrypt string `json:"encrypt"`
	// Boot names the running kernel. Local and Remote are the connection's ends
	// as the sender sees them.
	Boot   string `json:"boot"`
	Local  string `json:"local"`
	Remote string `json:"remote"`
	// Socket is the Unix socket on which a listening engine takes lanes.
	Socket string `json:"socket,omitempty"`
	// Refusal says why the sender will not take the peer.
	Refusal string `json:"refusal,omitempty"`
}

// A Call is the first message on each stream of the control channel. One of its
// fields is set; a Call with none is answered and does nothing.
type Call struct {
	Stream  string    `json:"stream,omitempty"`  // hand the stream to the listener of this name
	Attach  *ID       `json:"attach,omitempty"`  // describe this export
	Lane    *LaneCall `json:"lane,omitempty"`    // serve a new lane
	Fence   []ID      `json:"fence,omitempty"`   // answer once these lanes are dead
	Ports   string    `json:"ports,omitempty"`   // describe the ports of this transport
	Goodbye bool      `json:"goodbye,omitempty"` // answer once all that was said has been taken in
}

// A LaneCall carries the single-use ticket that binds a lane's connection to
// the control channel.
type LaneCall struct {
	Transport string `json:"transport"`
	ID        ID     `json:"id"`
	Secret    []byte `json:"secret"`
}

// An Answer follows a Call.
type Answer struct {
	Code  Code            `json:"code"`
	Text  string          `json:"text,omitempty"`
	Grant *Grant          `json:"grant,omitempty"`
	Ports json.RawMessage `json:"ports,omitempty"`
	// Tunnel, from the end that should have dialled a lane, means that it could
	// not, and that the lane goes on in this stream.
	Tunnel bool `json:"tunnel,omitempty"`
}

// A Grant describes an export until its next update.
type Grant struct {
	Generation uint64        `json:"generation"`
	Size       int64         `json:"size"`
	Rights     uint8         `json:"rights"`
	Location   uint8         `json:"location"`
	Lifetime   time.Duration `json:"lifetime,omitempty"` // what is left of it
}

// A Code is the outcome of a Call or a Request.
type Code uint8

// The outcomes.
const (
	OK          Code = iota
	NoExport         // unknown, closed or expired
	Stale            // the export has been updated since that generation
	NoRight          // the export does not allow the operation
	OutOfRange       // a range lies outside the export
	Storage          // the owner could not read or write a file
	NoListener       // nobody listens for a stream of that name
	Unavailable      // the transport does not work
	Absent           // the hardware or placement rules the transport out
	Refused          // the call is malformed or past a limit
	Full             // the export has no room for the notification, which may be sent again
)
