package verbs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// A QP is one end of a reliable connection, with a completion queue of its own.
// One goroutine uses it at a time, but any may call SetDeadline.
type QP struct {
	device  *Device
	qp      *cQP
	cq      *cOpaque
	channel *cChannel
	psn     uint32

	events    *os.File // the channel's descriptor, in Go's poller
	poller    syscall.RawConn
	takeEvent func(uintptr) bool
	unacked   uint32

	scratch *scratch
	pinner  runtime.Pinner
	chained int

	dc *dcInitiator // nil on a reliable connection
}

// An Endpoint is what the other end must know of a queue pair.
type Endpoint struct {
	QPN uint32 `json:"qpn"`
	PSN uint32 `json:"psn"`
}

// A Route says how a queue pair reaches the other end.
type Route struct {
	Port     uint8
	GIDIndex uint8
	Global   bool // address packets by GID, as RoCE always does
	PeerGID  netip.Addr
	PeerLID  uint16
	MTU      int
	// ReadsIssued must not exceed the other end's ReadsServed.
	ReadsIssued, ReadsServed uint8
	// OneWay denies the other end all access to this end's memory.
	OneWay bool
}

// Tuning holds the settings of a connection that are the operator's to choose.
type Tuning struct {
	ServiceLevel uint8
	TrafficClass uint8
	HopLimit     uint8
	PKeyIndex    uint16
	AckTimeout   uint8 // 4.096 µs times 2 to this power
	RetryCount   uint8
}

// NewQP makes a queue pair that can have depth requests under way.
func (d *Device) NewQP(depth int) (*QP, error) {
	return d.newQP(depth, func(q *QP) (err error) {
		attr := cQPInitAttr{
			kind: qpTypeRC, sendCQ: addressOf(q.cq), recvCQ: addressOf(q.cq),
			sendRequests: uint32(depth), sendSGEs: 1, recvRequests: 1, recvSGEs: 1,
		}
		q.qp, err = create[cQP]("ibv_create_qp", lib.createQP, addressOf(d.pd), uintptr(unsafe.Pointer(&attr)))
		return err
	})
}

// newQP makes the completion queue, on which finish makes a queue pair of some kind.
func (d *Device) newQP(depth int, finish func(*QP) error) (_ *QP, err error) {
	q := &QP{device: d, psn: rand.Uint32N(1 << 24), scratch: new(scratch)}
	q.pinner.Pin(q.scratch)
	defer func() {
		if err != nil {
			err = errors.Join(explainLimit(err), q.Close())
		}
	}()
	if q.channel, err = create[cChannel]("ibv_create_comp_channel", lib.createChannel, addressOf(d.context)); err != nil {
		return nil, err
	}
	if err = q.watchChannel(); err != nil {
		return nil, fmt.Errorf("watch a completion channel: %w", err)
	}
	// After an error every request completes, signalled or not, so the
	// completion queue is as deep as the send queue.
	vector := d.nextVector.Add(1) % uint32(max(d.context.vectors, 1))
	if q.cq, err = create[cOpaque]("ibv_create_cq", lib.createCQ, addressOf(d.context), uintptr(depth), 0, addressOf(q.channel), uintptr(vector)); err != nil {
		return nil, err
	}
	if err = finish(q); err != nil {
		return nil, err
	}
	return q, nil
}

// watchChannel gives Go's poller a duplicate of the descriptor, since the
// library closes the original.
func (q *QP) watchChannel() error {
	if err := unix.SetNonblock(int(q.channel.fd), true); err != nil {
		return err
	}
	fd, err := unix.FcntlInt(uintptr(q.channel.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	q.events, q.takeEvent = os.NewFile(uintptr(fd), "completion channel"), q.getEvent
	q.poller, err = q.events.SyscallConn()
	return err
}

// Endpoint returns what the other end passes to Connect.
func (q *QP) Endpoint() Endpoint { return Endpoint{QPN: q.qp.number, PSN: q.psn} }

func (q *QP) attributes(peer Endpoint, route Route, tuning Tuning) cQPAttr {
	attr := cQPAttr{
		access: RemoteRead | RemoteWrite, port: route.Port, pkeyIndex: tuning.PKeyIndex,
		routePort: route.Port, dlid: route.PeerLID, serviceLevel: tuning.ServiceLevel, pathMTU: mtuCode(route.MTU),
		destQPN: peer.QPN, rqPSN: peer.PSN, sqPSN: q.psn,
		maxRdAtomic: route.ReadsIssued, maxDestRdAtomic: route.ReadsServed,
		timeout: tuning.AckTimeout, retryCount: tuning.RetryCount,
		minRNRTimer: 0, rnrRetry: 0, // required, but one-sided requests never wait for a receiver
	}
	if route.OneWay {
		attr.access = 0
	}
	if route.Global {
		attr.isGlobal, attr.dgid, attr.sgidIndex = 1, route.PeerGID.As16(), route.GIDIndex
		attr.hopLimit, attr.trafficClass = tuning.HopLimit, tuning.TrafficClass
	}
	return attr
}

// Connect makes the queue pair ready to send. What it sends before the other
// end has connected too is lost, and costs a timeout.
func (q *QP) Connect(peer Endpoint, route Route, tuning Tuning) error {
	return q.raise(q.attributes(peer, route, tuning),
		attrAccessFlags|attrPKeyIndex|attrPort,
		attrAV|attrPathMTU|attrDestQPN|attrRQPSN|attrMaxDestRdAtomic|attrMinRNRTimer,
		attrsToSend)
}

const attrsToSend = attrSQPSN | attrMaxRdAtomic | attrTimeout | attrRetryCount | attrRNRRetry

// raise takes the queue pair through INIT, RTR and RTS, as far as there are masks.
func (q *QP) raise(attr cQPAttr, masks ...uintptr) error {
	for i, mask := range masks {
		attr.state = [...]uint32{stateInit, stateRTR, stateRTS}[i]
		name := "ibv_modify_qp to " + [...]string{"INIT", "RTR", "RTS"}[i]
		if err := call(name, lib.modifyQP, addressOf(q.qp), uintptr(unsafe.Pointer(&attr)), attrState|mask); err != nil {
			return err
		}
	}
	return nil
}

// A State is what a connected queue pair works with, by the device's own word.
type State struct {
	Tuning
	GIDIndex, ReadsIssued uint8
	MTU, Depth            int
}

// Query asks the device.
func (q *QP) Query() (State, error) {
	const mask = attrAV | attrPKeyIndex | attrTimeout | attrRetryCount | attrMaxRdAtomic | attrPathMTU | attrCap
	var attr cQPAttr
	var initial cQPInitAttr
	err := call("ibv_query_qp", lib.queryQP, addressOf(q.qp), uintptr(unsafe.Pointer(&attr)), mask, uintptr(unsafe.Pointer(&initial)))
	return State{
		Tuning: Tuning{
			ServiceLevel: attr.serviceLevel, TrafficClass: attr.trafficClass, HopLimit: attr.hopLimit,
			PKeyIndex: attr.pkeyIndex, AckTimeout: attr.timeout, RetryCount: attr.retryCount,
		},
		GIDIndex: attr.sgidIndex, ReadsIssued: attr.maxRdAtomic, MTU: mtuBytes(attr.pathMTU), Depth: int(attr.sendRequests),
	}, err
}

// Close destroys the queue pair. Once it has succeeded, no request of either
// end touches this process's memory.
func (q *QP) Close() error {
	var err error
	if q.qp != nil {
		err = call("ibv_destroy_qp", lib.destroyQP, addressOf(q.qp))
	}
	if q.dc != nil {
		err = errors.Join(err, q.dc.forget())
	}
	if q.cq != nil {
		// ibv_destroy_cq waits until every event has been acknowledged.
		purego.SyscallN(lib.ackEvent, addressOf(q.cq), uintptr(q.unacked))
		err = errors.Join(err, call("ibv_destroy_cq", lib.destroyCQ, addressOf(q.cq)))
	}
	if q.events != nil {
		err = errors.Join(err, q.events.Close())
	}
	if q.channel != nil {
		err = errors.Join(err, call("ibv_destroy_comp_channel", lib.destroyChannel, addressOf(q.channel)))
	}
	q.qp, q.cq, q.channel = nil, nil, nil
	q.pinner.Unpin()
	return err
}
