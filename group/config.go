package group

import (
	"cmp"
	"hash/fnv"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/headrace/headrace"
)

const (
	// DefaultTimeout is the Timeout of a Config that sets none.
	DefaultTimeout = 30 * time.Minute
	// MaxSize is the most ranks that a group can have.
	MaxSize = 8192
)

// A Place is a rank's position in a group.
type Place struct {
	Rank, Size int
	// Address is the HOST[:PORT] at which rank 0 listens while the ranks meet. With
	// no port, one follows from Job. A loopback address keeps the group on one host.
	Address string
	// Job keeps apart the groups that meet on one host.
	Job string
}

// Config sets up a Group.
type Config struct {
	Place
	// Timeout is how long ranks wait for one that is alive but has not arrived: at a
	// meeting, at a collective, or with a signal. A rank that dies is reported at once,
	// and one that falls silent after Engine.Timeout.
	Timeout time.Duration
	// Engine sets up the group's engine. By default it listens on a free port, and
	// gives the others the address from which it reaches rank 0.
	Engine headrace.Config
}

func (c *Config) complete() error {
	if c.Timeout < 0 {
		return invalidf("the timeout of %v is negative", c.Timeout)
	}
	// The cap keeps deadlines from overflowing.
	c.Timeout = min(cmp.Or(c.Timeout, DefaultTimeout), 100*365*24*time.Hour)
	c.Engine.Timeout = cmp.Or(c.Engine.Timeout, headrace.DefaultTimeout)
	c.Engine.Logger = cmp.Or(c.Engine.Logger, slog.Default())
	return c.Place.complete()
}

func (p *Place) complete() error {
	if p.Size < 1 || p.Size > MaxSize {
		return invalidf("a group has 1 to %d ranks, not %d", MaxSize, p.Size)
	}
	if err := checkRank(p.Rank, p.Size); err != nil {
		return err
	}
	address, err := headrace.ParseAddress(p.Address)
	if err != nil {
		return invalidf("the address of rank 0: %w", err)
	}
	host, port, _ := net.SplitHostPort(address)
	if _, _, err := net.SplitHostPort(strings.TrimSpace(p.Address)); err != nil {
		port = strconv.Itoa(portOf(p.Job))
	}
	if number, _ := strconv.Atoi(port); host == "" || number == 0 {
		return invalidf("the address of rank 0 needs a host, and a port other than 0; it is %q", p.Address)
	}
	p.Address = net.JoinHostPort(host, port)
	return nil
}

// Meetings take a port above those that Linux hands out, where services are rare.
const firstPort, lastPort = 61000, 65535

func portOf(job string) int {
	hash := fnv.New32a()
	hash.Write([]byte(job))
	return firstPort + int(hash.Sum32()%(lastPort-firstPort+1))
}

func checkRank(rank, size int) error {
	if rank < 0 || rank >= size {
		return invalidf("a group of %d has no rank %d", size, rank)
	}
	return nil
}

func isLoopback(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }
