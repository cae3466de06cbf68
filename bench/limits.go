package main

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	mathrand "math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
)

// limitTime is how long one trial of a limit runs.
const limitTime = 400 * time.Millisecond

// buffers are a source and a destination as large as Headrace's, so that a
// limit gains no more from the processor's cache than Headrace does.
type buffers struct{ src, dst []byte }

func newBuffers() buffers {
	b := buffers{make([]byte, bulk), make([]byte, bulk)}
	_, _ = mathrand.NewChaCha8([32]byte{}).Read(b.src) // it cannot fail
	return b
}

// time repeats a pass that fills dst from src, after one that warms up. In a
// pass each worker has a part of the buffers, and runs all the tasks at once.
func (b buffers) time(workers int, tasks ...func(worker, start, end int) error) (float64, error) {
	pass := func() error {
		var group errgroup.Group
		for i := range workers {
			for _, task := range tasks {
				group.Go(func() error { return task(i, bulk*i/workers, bulk*(i+1)/workers) })
			}
		}
		return group.Wait()
	}
	if err := pass(); err != nil {
		return 0, err
	}
	clear(b.dst)
	moved, began := 0, time.Now()
	for ; time.Since(began) < limitTime; moved += bulk {
		if err := pass(); err != nil {
			return 0, err
		}
	}
	rate := float64(moved) / time.Since(began).Seconds()
	if !bytes.Equal(b.src, b.dst) {
		return 0, errors.New("the destination differs from the source")
	}
	return rate, nil
}

func (b buffers) memcpy() entrant {
	return entrant{name: "memcpy", settings: eachWidth("thread", func(threads int) trial {
		return func(context.Context) (float64, error) {
			return b.time(threads, func(_, start, end int) error {
				copy(b.dst[start:end], b.src[start:end])
				return nil
			})
		}
	})}
}

func (b buffers) tcpWrite() entrant {
	return b.streams("bare TCP, write", nil, b.write)
}

func (b buffers) write(conn net.Conn, start, end int) error {
	_, err := conn.Write(b.src[start:end])
	return err
}

func (b buffers) tcpSendfile(s *stage) (entrant, error) {
	path := filepath.Join(s.tmpfs, "sendfile")
	return b.streams("bare TCP, sendfile", nil, func(conn net.Conn, start, end int) error {
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer f.Close()
		if _, err := f.Seek(int64(start), io.SeekStart); err != nil {
			return err
		}
		_, err = io.CopyN(conn, f, int64(end-start)) // package net turns this into sendfile
		return err
	}), os.WriteFile(path, b.src, 0o600)
}

func (b buffers) tls() (entrant, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return entrant{}, err
	}
	certificate, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{}, &x509.Certificate{}, public, private)
	return b.streams("bare TLS streams in Go", &tls.Config{
		MinVersion:         tls.VersionTLS13,
		Certificates:       []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		InsecureSkipVerify: true, // both ends are this process
	}, b.write), err
}

// streams moves the buffers over loopback connections, inside TLS if it has a config.
func (b buffers) streams(name string, config *tls.Config, send func(conn net.Conn, start, end int) error) entrant {
	return entrant{name: name, settings: eachWidth("stream", func(streams int) trial {
		return func(context.Context) (float64, error) {
			senders, receivers := make([]net.Conn, streams), make([]net.Conn, streams)
			for i := range streams {
				sender, receiver, err := connect()
				if err != nil {
					return 0, err
				}
				defer sender.Close()
				defer receiver.Close()
				if config != nil {
					sender, receiver = tls.Server(sender, config), tls.Client(receiver, config)
				}
				senders[i], receivers[i] = sender, receiver
			}
			return b.time(streams,
				func(i, start, end int) error { return send(senders[i], start, end) },
				func(i, start, end int) error {
					_, err := io.ReadFull(receivers[i], b.dst[start:end])
					return err
				})
		}
	})}
}

// connect returns the two ends of a connection. Their deadline frees one when the other fails.
func connect() (accepted, dialled net.Conn, err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	if dialled, err = net.Dial("tcp", listener.Addr().String()); err != nil {
		return nil, nil, err
	}
	if accepted, err = listener.Accept(); err != nil {
		return nil, nil, errors.Join(err, dialled.Close())
	}
	deadline := time.Now().Add(time.Minute)
	accepted.SetDeadline(deadline)
	dialled.SetDeadline(deadline)
	return accepted, dialled, nil
}
