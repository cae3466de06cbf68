package rdma

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
)

// MaxWindow is the most bytes that a token's eight digits can name.
const MaxWindow = math.MaxUint32

// maxToken is far above any form in use.
const maxToken = 4096

// A Kind is the form of a token.
type Kind uint8

// The forms.
const (
	// RC names a session, which a client has made with the connect exchange.
	RC Kind = iota + 1
	// DC is a descriptor of NVIDIA's cuObject.
	DC
	// Foreign is the form of AMD's hipObject or of libfabric, which is declined.
	Foreign
)

// A Token names a window of a client's memory, and the way to it.
type Token struct {
	Kind    Kind
	Address uint64
	Size    int64
	RKey    uint32

	// Session is for RC.
	Session [16]byte

	// The rest is for DC. GID is the zero value if packets go by LID.
	LID    uint16
	Target uint32
	GID    netip.Addr
}

// ParseToken reads the value of x-amz-rdma-token on a GET or PUT. Its error
// matches ErrInvalidToken.
func ParseToken(text string) (Token, error) {
	if len(text) > maxToken {
		return Token{}, fmt.Errorf("%w: it is longer than %d characters", ErrInvalidToken, maxToken)
	}
	var t Token
	f := fields{rest: strings.Split(strings.TrimSuffix(strings.TrimSpace(text), ";"), ":")}
	switch count := len(f.rest); {
	case count >= 3 && f.rest[2] == "ofi1", len(f.rest[0]) == 2*endpointSize:
		return Token{Kind: Foreign}, nil
	case count == 5 && f.rest[0] == "rc":
		f.rest = f.rest[1:]
		t = Token{Kind: RC, Session: f.bytes("session")}
		t.Address, t.Size, t.RKey = f.number("address", 16), int64(f.number("size", 8)), uint32(f.number("rkey", 8))
	case count == 7 || count == 9:
		t = f.descriptor()
	default:
		return Token{}, fmt.Errorf("%w: it has no known form", ErrInvalidToken)
	}
	if f.err == nil && (t.Size < 0 || t.Address+uint64(t.Size) < t.Address) {
		f.err = fmt.Errorf("%w: its window runs past the end of memory", ErrInvalidToken)
	}
	if f.err != nil {
		return Token{}, f.err
	}
	return t, nil
}

func (f *fields) descriptor() Token {
	t := Token{Kind: DC, Address: f.number("address", 16), Size: int64(f.number("size", 8)), RKey: uint32(f.number("rkey", 8))}
	t.LID, t.Target = uint16(f.number("LID", 4)), uint32(f.number("target", 6))
	byGID, gid := f.number("routing flag", 1) != 0, f.bytes("GID")
	if byGID {
		t.GID = netip.AddrFrom16(gid)
	}
	if len(f.rest) > 0 { // older clients name the part of the buffer that they mean
		t.Address, t.Size = f.number("second address", 16), int64(f.number("second size", 16))
	}
	return t
}

// String returns the text that ParseToken takes, or "" for a foreign token.
func (t Token) String() string {
	switch t.Kind {
	case RC:
		return fmt.Sprintf("rc:%x:%016x:%08x:%08x", t.Session, t.Address, t.Size, t.RKey)
	case DC:
		byGID, part := 0, ""
		if t.GID.IsValid() {
			byGID = 1
		}
		if t.Size > MaxWindow {
			part = fmt.Sprintf(":%016x:%016x", t.Address, t.Size)
		}
		return fmt.Sprintf("%016x:%08x:%08x:%04x:%06x:%d:%x%s", t.Address, min(t.Size, MaxWindow), t.RKey, t.LID, t.Target, byGID, t.GID.As16(), part)
	}
	return ""
}

// fields reads hexadecimal fields of fixed widths, and keeps the first error.
type fields struct {
	rest []string
	err  error
}

func (f *fields) next() (field string) {
	field, f.rest = f.rest[0], f.rest[1:]
	return field
}

func (f *fields) require(ok bool, name string, digits int) {
	if !ok && f.err == nil {
		f.err = fmt.Errorf("%w: its %s is not %d hexadecimal digits", ErrInvalidToken, name, digits)
	}
}

func (f *fields) number(name string, digits int) uint64 {
	field := f.next()
	value, err := strconv.ParseUint(field, 16, 64)
	f.require(err == nil && len(field) == digits, name, digits)
	return value
}

func (f *fields) bytes(name string) (value [16]byte) {
	f.fill(name, value[:])
	return value
}

func (f *fields) fill(name string, value []byte) {
	decoded, err := hex.DecodeString(f.next())
	f.require(err == nil && len(decoded) == len(value), name, 2*len(value))
	copy(value, decoded)
}

const (
	endpointSize = 44
	transportRC  = 1
)

// An endpoint is the token of the connect exchange, packed and little-endian.
// Its window is not used, since each request names its own.
type endpoint struct {
	Transport       uint8
	QPN             uint32
	GID             [16]byte
	RKey            uint32
	Address, Length uint64
	Port            uint8
	LID             uint16
}

func parseEndpoint(text string) (e endpoint, _ error) {
	var packed [endpointSize]byte
	f := fields{rest: []string{text}}
	if f.fill("endpoint", packed[:]); f.err != nil {
		return e, f.err
	}
	_, _ = binary.Decode(packed[:], binary.LittleEndian, &e) // the sizes agree
	if e.Transport != transportRC || e.QPN >= 1<<24 {
		return e, fmt.Errorf("%w: its endpoint is not the queue pair of a reliable connection", ErrInvalidToken)
	}
	return e, nil
}

func (e endpoint) String() string {
	packed, _ := binary.Append(nil, binary.LittleEndian, e) // every field has a fixed size
	return hex.EncodeToString(packed)
}
