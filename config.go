package headrace

import (
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"
)

// DefaultTimeout is the Timeout of a Config that sets none.
const DefaultTimeout = 30 * time.Second

// Config sets up an Engine. The zero value dials out, with the user's key.
type Config struct {
	// Key is the cluster key. If it is empty, LoadKey supplies it.
	Key string
	// Listen is the HOST:PORT on which to take peers. With no host it is every
	// interface, and with port 0 a free port. If it is empty, nothing listens.
	Listen string
	// Advertise is the HOST[:PORT] that Addr reports, where that differs from
	// the address listened on.
	Advertise string
	// Transport, unless it is Auto, is required of this engine's own transfers.
	Transport Transport
	// Encrypt says when payloads are encrypted. The stricter end wins.
	Encrypt Encryption
	// RDMADevices names the devices to use; all usable ones if it is empty.
	RDMADevices []string
	// RDMA tunes RDMA connections; DefaultRDMATuning if nil.
	RDMA *RDMATuning
	// Timeout is how long a connection, a transfer or a peer may go without
	// progress.
	Timeout time.Duration
	// Logger is told of fallbacks, rails and refused connections, and at debug
	// level of peers, lanes and retries; slog.Default if nil.
	Logger *slog.Logger
}

// A Transport is a way for bytes to travel.
type Transport uint8

// The transports, in the order in which Auto tries them.
const (
	Auto Transport = iota
	SharedMemory
	RDMA
	TCP

	transportCount
)

var transportNames = []string{"auto", "shm", "rdma", "tcp"}

func (t Transport) String() string { return nameOf(transportNames, t) }

// MarshalText implements encoding.TextMarshaler.
func (t Transport) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText takes auto, shm, rdma or tcp.
func (t *Transport) UnmarshalText(text []byte) error { return parseName(transportNames, text, t) }

// Encryption is a policy for payloads. The control channel, and so every
// Stream, is always encrypted.
type Encryption uint8

// The policies.
const (
	// EncryptAuto encrypts TCP that leaves the host, and trusts an RDMA fabric.
	EncryptAuto Encryption = iota
	// EncryptAlways uses only TLS, even within a host.
	EncryptAlways
	// EncryptNever is for a trusted network.
	EncryptNever
)

var encryptionNames = []string{"auto", "always", "never"}

func (e Encryption) String() string { return nameOf(encryptionNames, e) }

// MarshalText implements encoding.TextMarshaler.
func (e Encryption) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// UnmarshalText takes auto, always or never.
func (e *Encryption) UnmarshalText(text []byte) error { return parseName(encryptionNames, text, e) }

func stricter(a, b Encryption) Encryption {
	if a == EncryptAlways || b == EncryptNever {
		return a
	}
	return b
}

func nameOf[T ~uint8](names []string, value T) string {
	if int(value) < len(names) {
		return names[value]
	}
	return fmt.Sprintf("invalid(%d)", uint8(value))
}

func parseName[T ~uint8](names []string, text []byte, value *T) error {
	index := slices.Index(names, strings.ToLower(strings.TrimSpace(string(text))))
	if index < 0 {
		return fmt.Errorf("%q is not one of %s", text, strings.Join(names, ", "))
	}
	*value = T(index)
	return nil
}

// complete checks c and fills in its defaults.
func (c *Config) complete() (err error) {
	switch {
	case c.Transport >= transportCount:
		return fmt.Errorf("the transport is %v", c.Transport)
	case c.Encrypt > EncryptNever:
		return fmt.Errorf("the encryption policy is %v", c.Encrypt)
	case c.Timeout < 0:
		return fmt.Errorf("the timeout of %v is negative", c.Timeout)
	case c.Timeout == 0:
		c.Timeout = DefaultTimeout
	}
	c.Timeout = max(c.Timeout, time.Millisecond)
	tuning := DefaultRDMATuning()
	if c.RDMA != nil {
		tuning = *c.RDMA
	}
	c.RDMA = &tuning
	if c.Logger == nil {
		c.Logger = slog.Default()
	}
	if c.Key == "" {
		c.Key, err = LoadKey()
	} else {
		c.Key, err = cleanKey(c.Key)
	}
	return err
}
