package headrace

import (
	"cmp"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/headrace/headrace/internal/transport/tcp"
	"github.com/headrace/headrace/internal/wire"
)

// A side says who opened a connection. Its text goes into that side's proof.
type side string

const (
	dialler  side = "headrace dialler"
	acceptor side = "headrace acceptor"
)

// Certificates prove nothing here. What authenticates a connection is a MAC
// over its TLS exporter, which an interceptor cannot make equal on two
// connections.
var clientTLS = &tls.Config{
	MinVersion:                  tls.VersionTLS13,
	InsecureSkipVerify:          true,
	DynamicRecordSizingDisabled: true,
}

func throwawayServerConfig() (*tls.Config, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	blank := new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, blank, blank, public, private)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
	}, nil
}

// credentials are what a connection is opened with: the cluster key for a
// control channel, whose lane is zero, and a ticket for a lane.
type credentials struct {
	lane    wire.ID
	secret  []byte
	encrypt bool
}

// authenticate has both ends of conn prove the secret, and returns the
// connection to use from then on. An acceptor has already read the preamble.
func (e *Engine) authenticate(conn net.Conn, we side, with credentials) (net.Conn, error) {
	if we == dialler {
		if _, err := conn.Write(wire.AppendPreamble(nil, with.lane)); err != nil {
			return nil, err
		}
	}
	binding := with.lane[:]
	if with.encrypt {
		secure := tcp.NewTLSConn(conn, tls.Client, clientTLS)
		if we == acceptor {
			secure = tcp.NewTLSConn(conn, tls.Server, e.serverTLS)
		}
		err := secure.Handshake()
		if err != nil {
			return nil, fmt.Errorf("the other end does not answer as a Headrace engine: %w", err)
		}
		state := secure.ConnectionState()
		if binding, err = state.ExportKeyingMaterial("EXPORTER-headrace", binding, sha256.Size); err != nil {
			return nil, err
		}
		conn = secure
	}
	return conn, exchangeProofs(conn, we, with.secret, binding)
}

// exchangeProofs has the dialler go first, so that a stranger who connects gets
// nothing to guess the key from: only zeros, which tell it that it was refused.
func exchangeProofs(conn net.Conn, we side, secret, binding []byte) error {
	proof := func(of side) []byte {
		mac := hmac.New(sha256.New, secret)
		mac.Write([]byte(of))
		mac.Write(binding)
		return mac.Sum(nil)
	}
	they := dialler
	if we == dialler {
		they = acceptor
		if _, err := conn.Write(proof(we)); err != nil {
			return err
		}
	}
	theirs := make([]byte, sha256.Size)
	if _, err := io.ReadFull(conn, theirs); err != nil {
		return err
	}
	if !hmac.Equal(theirs, proof(they)) {
		if we == acceptor {
			_, _ = conn.Write(make([]byte, sha256.Size))
		}
		return ErrKeyMismatch
	}
	if we == acceptor {
		_, err := conn.Write(proof(we))
		return err
	}
	return nil
}

// terms are what two engines settle when they meet.
type terms struct {
	hello     wire.Hello // the peer's
	policy    Encryption
	sameHost  bool
	encrypted bool // whether TCP lanes use TLS
}

func (e *Engine) greet(conn net.Conn, we side, policy Encryption) (terms, error) {
	local, remote := endpoint(conn.LocalAddr()), endpoint(conn.RemoteAddr())
	ours := wire.Hello{
		Version: ProtocolVersion, Engine: e.id, Encrypt: policy.String(),
		Boot: e.boot, Local: local.String(), Remote: remote.String(), Socket: e.socket,
	}
	if we == acceptor && e.stats.peers.Load() >= maxPeers {
		ours.Refusal = fmt.Sprintf("the engine has reached its limit of %d peers", maxPeers)
	}
	if err := wire.WriteMessage(conn, ours); err != nil {
		return terms{}, err
	}
	var theirs wire.Hello
	if err := wire.ReadMessage(conn, &theirs); err != nil {
		return terms{}, err
	}
	return settleTerms(ours, theirs, remote.Addr().IsLoopback() || remote.Addr() == local.Addr())
}

// settleTerms gives both ends the same answer. ownAddress is whether the
// connection's far end is an address of this host.
func settleTerms(ours, theirs wire.Hello, ownAddress bool) (terms, error) {
	if theirs.Version != ours.Version {
		return terms{}, fmt.Errorf("the peer speaks protocol version %d and this end %d; %w", theirs.Version, ours.Version, errOtherVersion)
	}
	if refusal := cmp.Or(ours.Refusal, theirs.Refusal); refusal != "" {
		return terms{}, errors.New(printable(refusal))
	}
	var ourPolicy, theirPolicy Encryption
	if err := errors.Join(ourPolicy.UnmarshalText([]byte(ours.Encrypt)), theirPolicy.UnmarshalText([]byte(theirs.Encrypt))); err != nil {
		return terms{}, fmt.Errorf("encryption policy: %w", err)
	}
	t := terms{hello: theirs, policy: stricter(ourPolicy, theirPolicy), sameHost: ours.Boot == theirs.Boot}
	// A port forward makes a far host look like loopback. Only if both ends see
	// the same two endpoints is there nothing in between.
	staysOnHost := t.sameHost && ownAddress && ours.Local == theirs.Remote && ours.Remote == theirs.Local
	t.encrypted = t.policy == EncryptAlways || (t.policy == EncryptAuto && !staysOnHost)
	return t, nil
}
