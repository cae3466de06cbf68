// Package wire encodes and decodes what engines say to each other.
// docs/formats.md describes the protocol.
package wire

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
)

// MaxMessage bounds a control message.
const MaxMessage = 64 << 10

// WriteMessage writes v as a control message: a length, then JSON. Control
// messages are rare, so they are built for change and not for speed.
func WriteMessage(w io.Writer, v any) error {
	body, err := json.Marshal(v)
	if err != nil {
		return err
	}
	if len(body) > MaxMessage {
		return fmt.Errorf("a control message of %d bytes is over the limit of %d", len(body), MaxMessage)
	}
	_, err = w.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...))
	return err
}

// ReadMessage reads one control message into v, and no byte past it.
func ReadMessage(r io.Reader, v any) error {
	var head [4]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return err
	}
	size := binary.LittleEndian.Uint32(head[:])
	if size > MaxMessage {
		return fmt.Errorf("a control message of %d bytes is over the limit of %d", size, MaxMessage)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return json.Unmarshal(body, v)
}
