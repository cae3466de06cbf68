package verbs

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net/netip"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// ErrNoRC means that a device, such as an EFA or iWARP adapter, cannot make the
// queue pairs that this package makes.
var ErrNoRC = errors.New("the device has no InfiniBand or RoCE reliable connections, so it is for TCP only")

// A Device is an open adapter with one protection domain. It is safe for
// concurrent use.
type Device struct {
	Name          string
	MaxQueuePairs int
	// MaxDepth is the most requests that a queue pair can have under way.
	MaxDepth int
	// ReadsIssued and ReadsServed bound a queue pair's concurrent RDMA READs, as
	// the initiator and as the target.
	ReadsIssued, ReadsServed uint8

	context    *cContext
	pd         *cOpaque
	ports      uint8
	nextVector atomic.Uint32
}

// A Port is the state of one of a device's links.
type Port struct {
	Number     uint8
	State      PortState
	Ethernet   bool
	NeedsGRH   bool // packets must be addressed by GID even on InfiniBand
	LID        uint16
	PKeys      int // the length of the table
	MTU        int
	MaxMessage int64
	GIDs       []GID
}

// A GID is one of a port's addresses.
type GID struct {
	Addr  netip.Addr // in 16 bytes, even for IPv4
	Index uint8
	Type  GIDType
}

func (g GID) String() string { return fmt.Sprintf("%d (%v)", g.Index, g.Addr.Unmap()) }

func (s PortState) String() string {
	switch s {
	case PortDown:
		return "down"
	case PortInit:
		return "initializing"
	case PortArmed:
		return "armed"
	case PortActive:
		return "active"
	}
	return fmt.Sprintf("in state %d", uint32(s))
}

// Names lists the host's devices. Without any, it returns ErrNoLibrary or ErrNoDevice.
func Names() (names []string, err error) {
	err = withDevices(func(devices []*cDevice) error {
		for _, device := range devices {
			names = append(names, unix.ByteSliceToString(device.name[:]))
		}
		return nil
	})
	return names, err
}

func withDevices(use func([]*cDevice) error) error {
	if err := load(); err != nil {
		return err
	}
	const remedy = "if the host has one, load its driver and ib_uverbs, install ibverbs-providers, and give a container /dev/infiniband"
	var count int32
	list, err := create[*cDevice]("ibv_get_device_list", lib.getDeviceList, uintptr(unsafe.Pointer(&count)))
	if err == nil {
		defer purego.SyscallN(lib.freeDeviceList, addressOf(list))
	} else if !errors.Is(err, syscall.ENOSYS) {
		return err
	}
	if count == 0 {
		return fmt.Errorf("%w; %s", ErrNoDevice, remedy)
	}
	return use(unsafe.Slice(list, count))
}

// Open opens the named device.
func Open(name string) (*Device, error) {
	d := &Device{Name: name}
	err := withDevices(func(devices []*cDevice) (err error) {
		for _, device := range devices {
			if unix.ByteSliceToString(device.name[:]) != name {
				continue
			}
			if device.transport != transportIB {
				return ErrNoRC
			}
			d.context, err = create[cContext]("ibv_open_device", lib.openDevice, addressOf(device))
			return err
		}
		return syscall.ENODEV
	})
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w; give this user or container access to /dev/infiniband", err)
	} else if err != nil {
		return nil, explainLimit(err)
	}

	var attr cDeviceAttr
	if err = call("ibv_query_device", lib.queryDevice, addressOf(d.context), uintptr(unsafe.Pointer(&attr))); err == nil {
		d.pd, err = create[cOpaque]("ibv_alloc_pd", lib.allocPD, addressOf(d.context))
	}
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	d.MaxQueuePairs = int(attr.maxQueuePairs)
	d.MaxDepth = int(min(attr.maxQPRequests, attr.maxCQEntries))
	d.ReadsIssued = uint8(min(attr.maxReadsIssued, math.MaxUint8))
	d.ReadsServed = uint8(min(attr.maxReadsServed, math.MaxUint8))
	d.ports = attr.ports
	return d, nil
}

// Close fails, and leaves the device open, while it has queue pairs or registrations.
func (d *Device) Close() error {
	if d.pd != nil {
		if err := call("ibv_dealloc_pd", lib.deallocPD, addressOf(d.pd)); err != nil {
			return err
		}
		d.pd = nil
	}
	return call("ibv_close_device", lib.closeDevice, addressOf(d.context))
}

// Ports returns the present state of the device's links.
func (d *Device) Ports() ([]Port, error) {
	ports := make([]Port, d.ports)
	tableSize := 1
	for i := range ports {
		var attr cPortAttr
		if err := call("ibv_query_port", lib.queryPort, addressOf(d.context), uintptr(i+1), uintptr(unsafe.Pointer(&attr))); err != nil {
			return nil, err
		}
		ports[i] = Port{
			Number:     uint8(i + 1),
			State:      attr.state,
			Ethernet:   attr.linkLayer == linkLayerEthernet,
			NeedsGRH:   attr.flags&portNeedsGRH != 0,
			LID:        attr.lid,
			PKeys:      int(attr.pkeys),
			MTU:        mtuBytes(attr.activeMTU),
			MaxMessage: int64(attr.maxMessage),
		}
		tableSize += int(attr.gids)
	}

	table := make([]cGIDEntry, tableSize)
	count, _, _ := purego.SyscallN(lib.queryGIDTable, addressOf(d.context),
		uintptr(unsafe.Pointer(&table[0])), uintptr(len(table)), 0, unsafe.Sizeof(table[0]))
	if int(count) < 0 {
		return nil, check("ibv_query_gid_table", count)
	}
	for _, entry := range table[:count] {
		// A route has only 8 bits for the index.
		if entry.index <= math.MaxUint8 {
			port := &ports[entry.port-1]
			port.GIDs = append(port.GIDs, GID{netip.AddrFrom16(entry.gid), uint8(entry.index), entry.kind})
		}
	}
	return ports, nil
}

func mtuBytes(code uint32) int { return 256 << code >> mtu256 }

// mtuCode returns the largest MTU that fits in size bytes, or else the smallest.
func mtuCode(size int) uint32 {
	code := uint32(mtu4096)
	for code > mtu256 && mtuBytes(code) > size {
		code--
	}
	return code
}
