package verbs

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// ErrLimit means that Register did not ask the kernel, because too little of the
// memlock limit is left. It is cheap to try again.
var ErrLimit = errors.New("too little lockable memory is left")

// NoLimit is the LockLimit of a process that may lock all it likes.
const NoLimit = math.MaxInt64

// locked counts registered pages, in bytes, as the kernel does: for the whole
// process, and again for each registration of the same page.
var locked atomic.Int64

// LockLimit returns how many bytes the process may register in all.
func LockLimit() int64 {
	if limit := memlockLimit(); limit != NoLimit && !exempt() {
		return limit
	}
	return NoLimit
}

// Lockable returns how much of LockLimit this package has not used.
func Lockable() int64 { return LockLimit() - locked.Load() }

var exempt = sync.OnceValue(func() bool { return mayLock(int(memlockLimit()) + os.Getpagesize()) })

func memlockLimit() int64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // fails only on bad arguments
	return int64(min(limit.Cur, NoLimit))
}

// explainLimit adds the remedy to the errors that the memlock limit causes. A
// limit of 0 gives EPERM.
func explainLimit(err error) error {
	limit := LockLimit()
	if limit == NoLimit || !errors.Is(err, ErrLimit) && !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) {
		return err
	}
	return fmt.Errorf("%w: the memlock limit is %d KiB; raise it with `ulimit -l unlimited`, "+
		"LimitMEMLOCK=infinity in a systemd unit, or the IPC_LOCK capability in a container", err, limit>>10)
}

// A Key lets a peer's queue pair reach registered memory.
type Key struct {
	Base uint64 `json:"base"` // the address that the device knows the first byte by
	RKey uint32 `json:"rkey"`
}

// An MR is registered memory.
type MR struct {
	key    Key
	lkey   uint32
	access Access
	mr     *cMR
	charge int64
	pinner runtime.Pinner
}

// Register lets the device reach buf, which must not be empty, until the MR is
// closed. It returns ErrLimit unless spare bytes of the memlock limit would be left.
func (d *Device) Register(buf []byte, access Access, spare int64) (*MR, error) {
	start, page := addressOf(&buf[0]), uintptr(os.Getpagesize())
	m := &MR{access: access, charge: int64((start%page + uintptr(len(buf)) + page - 1) / page * page)}
	if !charge(m.charge, LockLimit()-spare) {
		return nil, explainLimit(ErrLimit)
	}
	m.pinner.Pin(&buf[0])
	return m.register(d, start, int64(len(buf)))
}

// RegisterAddress is Register for another device's memory, which a kernel module
// such as nvidia-peermem pins.
func (d *Device) RegisterAddress(address uintptr, size int64, access Access) (*MR, error) {
	return (&MR{access: access}).register(d, address, size)
}

func (m *MR) register(d *Device, address uintptr, size int64) (*MR, error) {
	m.key.Base = randomBase(address)
	return m.adopt(create[cMR]("ibv_reg_mr", lib.regMR, addressOf(d.pd), address, uintptr(size), uintptr(m.key.Base), uintptr(m.access)))
}

// RegisterDMABuf is Register for part of a dma-buf, whose descriptor may then be closed.
func (d *Device) RegisterDMABuf(fd int, offset, size int64, access Access) (*MR, error) {
	if lib.regDMABuf == 0 {
		return nil, errors.New("libibverbs lacks ibv_reg_dmabuf_mr; install rdma-core 34 or later")
	}
	m := &MR{access: access, key: Key{Base: randomBase(uintptr(offset))}}
	return m.adopt(create[cMR]("ibv_reg_dmabuf_mr", lib.regDMABuf, addressOf(d.pd), uintptr(offset), uintptr(size), uintptr(m.key.Base), uintptr(fd), uintptr(access)))
}

func (m *MR) adopt(mr *cMR, err error) (*MR, error) {
	if err != nil {
		m.release()
		return nil, explainLimit(err)
	}
	m.mr, m.lkey, m.key.RKey = mr, mr.lkey, mr.rkey
	return m, nil
}

func charge(bytes, limit int64) bool {
	for {
		before := locked.Load()
		if bytes > limit-before {
			return false
		}
		if locked.CompareAndSwap(before, before+bytes) {
			return true
		}
	}
}

// randomBase hides the address from peers, and keeps a stale Key from matching
// when the device reuses an rkey. The offset in a huge page is kept so that the
// device can still map huge pages.
func randomBase(address uintptr) uint64 {
	const hugePage = 1 << 21
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	return 1<<62 | binary.LittleEndian.Uint64(random[:])>>3&^(hugePage-1) | uint64(address%hugePage)
}

// Key returns what a peer needs to reach the memory.
func (m *MR) Key() Key { return m.key }

// Access returns the rights that the memory was registered with.
func (m *MR) Access() Access { return m.access }

// Close ends the registration. Once it has succeeded, the device does not touch the memory.
func (m *MR) Close() error {
	if err := call("ibv_dereg_mr", lib.deregMR, addressOf(m.mr)); err != nil {
		return err
	}
	m.release()
	return nil
}

func (m *MR) release() {
	m.pinner.Unpin()
	locked.Add(-m.charge)
}
