package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

// Dynamically connected transport (DC) lets one initiator reach any target that
// has the same key, with no handshake. Only mlx5 adapters have it, and this code
// has not run on one, so its user must test it on the device first.

// ErrNoDC means that a device has no dynamically connected transport.
var ErrNoDC = errors.New("dynamically connected transport needs an NVIDIA adapter and libmlx5")

var dv struct {
	isSupported, createQP, fromQPEx                    uintptr
	toQPEx, createAH, destroyAH, createSRQ, destroySRQ uintptr
}

var loadDV = sync.OnceValue(func() error {
	handle, err := purego.Dlopen("libmlx5.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return fmt.Errorf("%w (%w)", ErrNoDC, err)
	}
	// The handle also finds the symbols of libibverbs, on which libmlx5 depends.
	for name, address := range map[string]*uintptr{
		"mlx5dv_is_supported": &dv.isSupported, "mlx5dv_create_qp": &dv.createQP, "mlx5dv_qp_ex_from_ibv_qp_ex": &dv.fromQPEx,
		"ibv_qp_to_qp_ex": &dv.toQPEx, "ibv_create_ah": &dv.createAH, "ibv_destroy_ah": &dv.destroyAH,
		"ibv_create_srq": &dv.createSRQ, "ibv_destroy_srq": &dv.destroySRQ,
	} {
		if *address, err = purego.Dlsym(handle, name); err != nil {
			return fmt.Errorf("%w, which lacks %s", ErrNoDC, name)
		}
	}
	return nil
})

// checkDC comes before any other use of libmlx5, which takes every device for its own.
func (d *Device) checkDC() error {
	if err := loadDV(); err != nil {
		return err
	}
	if supported, _, _ := purego.SyscallN(dv.isSupported, d.context.device); uint8(supported) == 0 {
		return fmt.Errorf("%w, but the device is %s", ErrNoDC, d.Name)
	}
	return nil
}

func (q *QP) createDC(attr cQPInitAttrEx, vendor cDVQPInitAttr) (err error) {
	attr.kind, attr.sendCQ, attr.recvCQ = qpTypeDriver, addressOf(q.cq), addressOf(q.cq)
	attr.mask, attr.pd = attr.mask|initPD, addressOf(q.device.pd)
	vendor.mask |= dvDC
	q.qp, err = create[cQP]("mlx5dv_create_qp", dv.createQP, addressOf(q.device.context), uintptr(unsafe.Pointer(&attr)), uintptr(unsafe.Pointer(&vendor)))
	return err
}

type dcInitiator struct {
	ex     *cQPEx
	vendor *cDVQPEx

	handle *cOpaque // an address handle, made from aimed
	aimed  cAHAttr
	target uint32
	key    uint64
}

// NewDCInitiator makes a queue pair that is ready to send, once Aim has been
// called. Nothing can reach memory through it. The peer in route is ignored.
func (d *Device) NewDCInitiator(depth int, route Route, tuning Tuning) (*QP, error) {
	if err := d.checkDC(); err != nil {
		return nil, err
	}
	return d.newQP(depth, func(q *QP) error {
		err := q.createDC(
			cQPInitAttrEx{sendRequests: uint32(depth), sendSGEs: 1, mask: initSendOps, sendOps: withRead | withWrite},
			cDVQPInitAttr{kind: dvInitiator, mask: dvCreateFlags, flags: dvNoScatter})
		if err != nil {
			return err
		}
		q.dc = new(dcInitiator)
		if q.dc.ex, err = create[cQPEx]("ibv_qp_to_qp_ex", dv.toQPEx, addressOf(q.qp)); err != nil {
			return err
		}
		if q.dc.vendor, err = create[cDVQPEx]("mlx5dv_qp_ex_from_ibv_qp_ex", dv.fromQPEx, addressOf(q.dc.ex)); err != nil {
			return err
		}
		return q.raise(q.portAttributes(route, tuning), attrPKeyIndex|attrPort, attrAV|attrPathMTU, attrsToSend)
	})
}

// portAttributes are those of a queue pair that has no one peer.
func (q *QP) portAttributes(route Route, tuning Tuning) cQPAttr {
	attr := q.attributes(Endpoint{}, route, tuning)
	attr.dgid, attr.dlid = [16]byte{}, 0
	return attr
}

// Aim points a DC initiator that has nothing under way at the target with that
// number and key.
func (q *QP) Aim(route Route, tuning Tuning, target uint32, key uint64) (err error) {
	attr := cAHAttr{port: route.Port, dlid: route.PeerLID, serviceLevel: tuning.ServiceLevel}
	if route.Global {
		attr.isGlobal, attr.dgid, attr.sgidIndex = 1, route.PeerGID.As16(), route.GIDIndex
		attr.hopLimit, attr.trafficClass = tuning.HopLimit, tuning.TrafficClass
	}
	dc := q.dc
	dc.target, dc.key = target, key
	if dc.handle != nil && dc.aimed == attr { // making one looks up the neighbour
		return nil
	}
	if err := dc.forget(); err != nil {
		return err
	}
	dc.aimed = attr
	dc.handle, err = create[cOpaque]("ibv_create_ah", dv.createAH, addressOf(q.device.pd), uintptr(unsafe.Pointer(&attr)))
	return err
}

func (dc *dcInitiator) forget() error {
	if dc.handle == nil {
		return nil
	}
	defer func() { dc.handle = nil }()
	return call("ibv_destroy_ah", dv.destroyAH, addressOf(dc.handle))
}

// post builds a chain through the ibv_wr calls, which alone can name a target.
// They hold a lock of the library from the first to the last.
func (dc *dcInitiator) post(requests []cSendWR, sges []cSGE) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	ex := addressOf(dc.ex)
	purego.SyscallN(dc.ex.start, ex)
	for i := range requests {
		request, operation := &requests[i], dc.ex.write
		if request.opcode == OpRead {
			operation = dc.ex.read
		}
		dc.ex.id, dc.ex.flags = request.id, request.flags
		purego.SyscallN(operation, ex, uintptr(request.rkey), uintptr(request.address))
		purego.SyscallN(dc.vendor.setAddress, addressOf(dc.vendor), addressOf(dc.handle), uintptr(dc.target), uintptr(dc.key))
		purego.SyscallN(dc.ex.setSGE, ex, uintptr(sges[i].lkey), uintptr(sges[i].address), uintptr(sges[i].length))
	}
	return call("ibv_wr_complete", dc.ex.complete, ex)
}

// A DCTarget lets initiators that have its key reach the device's registered memory.
type DCTarget struct {
	qp  *QP
	srq *cOpaque
}

// NewDCTarget makes a target on the port of route, whose peer is ignored.
func (d *Device) NewDCTarget(key uint64, route Route, tuning Tuning) (_ *DCTarget, err error) {
	if err := d.checkDC(); err != nil {
		return nil, err
	}
	t, shared := new(DCTarget), cSRQInitAttr{requests: 2, sges: 1}
	if t.srq, err = create[cOpaque]("ibv_create_srq", dv.createSRQ, addressOf(d.pd), uintptr(unsafe.Pointer(&shared))); err != nil {
		return nil, err
	}
	t.qp, err = d.newQP(1, func(q *QP) error {
		if err := q.createDC(cQPInitAttrEx{srq: addressOf(t.srq)}, cDVQPInitAttr{kind: dvTarget, key: key}); err != nil {
			return err
		}
		return q.raise(q.portAttributes(route, tuning), attrAccessFlags|attrPKeyIndex|attrPort, attrAV|attrPathMTU|attrMinRNRTimer)
	})
	if err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

// Number is what an initiator aims at.
func (t *DCTarget) Number() uint32 { return t.qp.qp.number }

// Close destroys the target.
func (t *DCTarget) Close() (err error) {
	if t.qp != nil {
		err = t.qp.Close()
	}
	return errors.Join(err, call("ibv_destroy_srq", dv.destroySRQ, addressOf(t.srq)))
}
