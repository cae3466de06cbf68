package rdma

import (
	"crypto/rand"
	"errors"
	"io"
	"sync/atomic"
	"syscall"

	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/transport"
	"github.com/headrace/headrace/internal/verbs"
)

const (
	maxWindow = 2 << 20
	minWindow = 16 << 10
	// A window takes at most one part in windowShare of the lockable memory that
	// is left, so that later lanes get smaller windows and not errors.
	windowShare = 16
	// windowBudget stands in for that limit where it is higher, so that a crowd of
	// peers cannot pin memory without bound.
	windowBudget = 256 << 20
	// Regions can always be staged but lanes need their windows, so regions
	// leave them half of the memlock limit, up to maxHeadroom.
	maxHeadroom = 64 << 20

	nonceSize = 16
)

// A device is an open adapter.
type device struct {
	*verbs.Device
	// The addresses of these are the keys of its registrations in a region.
	localKey  byte
	offerKeys [transport.Read | transport.Write + 1]byte
	gpus      gpuMethods
}

// refusal stands in for a registration that the kernel refused, so that it is
// not asked to pin the same pages again.
type refusal struct{ error }

func (refusal) Close() error { return nil }

var errNotMemory = errors.New("files and empty regions are not registered")

// local registers region for this end's own requests.
func (l *lane) local(region *memory.Region) (*verbs.MR, error) {
	return l.register(region, &l.device.localKey, verbs.LocalWrite)
}

// offered registers view for a peer's requests.
func (l *lane) offered(view *memory.Region, access transport.Access) (*verbs.MR, error) {
	var rights verbs.Access
	if access&transport.Read != 0 {
		rights |= verbs.RemoteRead
	}
	if access&transport.Write != 0 {
		rights |= verbs.RemoteWrite | verbs.LocalWrite
	}
	return l.register(view, &l.device.offerKeys[access], rights)
}

func (d *device) registerHost(bytes []byte, rights verbs.Access) (*verbs.MR, error) {
	spare := min(verbs.LockLimit()/2, maxHeadroom)
	mr, err := d.Register(bytes, rights, spare)
	if errors.Is(err, syscall.EFAULT) && rights == verbs.LocalWrite { // read-only memory can still be a source
		return d.Register(bytes, 0, spare)
	}
	return mr, err
}

func (l *lane) register(region *memory.Region, key *byte, rights verbs.Access) (*verbs.MR, error) {
	if region.IsFiles() || region.Size() == 0 {
		return nil, errNotMemory
	}
	found, err := region.Registration(key, func() (io.Closer, error) {
		var mr *verbs.MR
		var err error
		if region.IsHost() {
			mr, err = l.device.registerHost(region.Bytes(), rights)
		} else if method, noMethod := l.gpuMethod(region.Device()); noMethod != nil {
			return nil, noMethod
		} else {
			mr, err = method(l.device.Device, region, rights)
		}
		switch {
		case errors.Is(err, verbs.ErrLimit): // there may be room later
			return nil, err
		case err != nil:
			return refusal{err}, nil
		}
		return mr, nil
	})
	if mr, ok := found.(*verbs.MR); ok {
		return mr, nil
	}
	if refused, ok := found.(refusal); ok {
		err = refused.error
	}
	return nil, err
}

// A window is a lane's own registered memory, which the peer can read: the
// ring's slots, a nonce, and a place for the peer's nonce to land.
type window struct {
	region *memory.Region
	mr     *verbs.MR
	size   int64 // of the slots
}

// windowBytes is what all the windows of the process hold.
var windowBytes atomic.Int64

func newWindow(d *device) (*window, error) {
	return newWindowWith(d, verbs.LocalWrite|verbs.RemoteRead)
}

func newWindowWith(d *device, rights verbs.Access) (*window, error) {
	size := int64(maxWindow)
	for share := min(verbs.Lockable(), windowBudget-windowBytes.Load()) / windowShare; size > max(share, minWindow); {
		size /= 2
	}
	for ; ; size /= 2 {
		region, err := memory.Alloc(size + 2*nonceSize)
		if err != nil {
			return nil, err
		}
		mr, err := d.Register(region.Bytes(), rights, 0)
		if err == nil {
			w := &window{region, mr, size}
			windowBytes.Add(region.Size())
			_, _ = rand.Read(w.nonce()) // never fails
			return w, nil
		}
		// Other libraries in the process may have used up the limit.
		if closeErr := region.Close(); closeErr != nil || size == minWindow {
			return nil, errors.Join(err, closeErr)
		}
	}
}

func (w *window) slots() []byte   { return w.region.Bytes()[:w.size] }
func (w *window) nonce() []byte   { return w.region.Bytes()[w.size:][:nonceSize] }
func (w *window) landing() []byte { return w.region.Bytes()[w.size+nonceSize:] }

func (w *window) Close() error {
	windowBytes.Add(-w.region.Size())
	return errors.Join(w.mr.Close(), w.region.Close())
}
