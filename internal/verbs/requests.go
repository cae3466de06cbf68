package verbs

import (
	"fmt"
	"time"

	"github.com/ebitengine/purego"
)

// MaxChain is the most requests that one Post takes.
const MaxChain = 64

// scratch is the memory that the data path hands to the library. It is pinned
// once, so that no call allocates.
type scratch struct {
	requests    [MaxChain]cSendWR
	sges        [MaxChain]cSGE
	completions [8]cCompletion
	ids         [8]uint64
	args        [3]uintptr
	ignored     [2]uintptr
}

// A Request moves Length bytes between local and remote registered memory.
type Request struct {
	Op           Opcode
	Local        *MR
	LocalOffset  int64
	Remote       Key
	RemoteOffset int64
	Length       int64
}

func (s Status) Error() string {
	switch s {
	case LocalLength:
		return "the request is too long for the port"
	case LocalProtection:
		return "the device was denied access to local memory"
	case Flushed:
		return "the queue pair has failed"
	case BadResponse:
		return "the remote device gave an unexpected response"
	case RemoteInvalid:
		return "the remote device found the request invalid"
	case RemoteAccess:
		return "the remote device denied access"
	case RemoteOperation:
		return "the remote device could not complete the request"
	case NotReady:
		return "the remote device could not send its answer"
	case RetryExceeded:
		return "the remote device does not answer"
	}
	return fmt.Sprintf("completion status %d", uint32(s))
}

// Add appends r to the chain, which must be shorter than MaxChain.
func (q *QP) Add(r *Request) {
	request, sge := &q.scratch.requests[q.chained], &q.scratch.sges[q.chained]
	sge.address, sge.length, sge.lkey = r.Local.key.Base+uint64(r.LocalOffset), uint32(r.Length), r.Local.lkey
	request.sges, request.numSGEs = addressOf(sge), 1
	request.opcode, request.flags = r.Op, 0
	request.address, request.rkey = r.Remote.Base+uint64(r.RemoteOffset), r.Remote.RKey
	if q.chained > 0 {
		q.scratch.requests[q.chained-1].next = addressOf(request)
	}
	q.chained++
}

// Post starts the chain, which must not be empty and must fit in the queue
// pair's depth. Wait returns id when all of it has completed.
func (q *QP) Post(id uint64) error {
	last := &q.scratch.requests[q.chained-1]
	last.id, last.next, last.flags = id, 0, sendSignaled
	count := q.chained
	q.chained = 0
	if q.dc != nil {
		return q.dc.post(q.scratch.requests[:count], q.scratch.sges[:count])
	}
	return check("ibv_post_send", q.invoke(q.device.context.postSend,
		addressOf(q.qp), addressOf(&q.scratch.requests[0]), addressOf(&q.scratch.ignored[0])))
}

// Wait returns the ids of one or more chains that have completed, in a slice
// that the next call reuses. It polls for a while, and then sleeps. A failed
// request gives an error that wraps its Status.
func (q *QP) Wait(polling Polling) ([]uint64, error) {
	most := len(q.scratch.completions)
	if polling.Mode == PollEntry {
		most = 1
	}
	for start, empty := time.Now(), 0; polling.Spin > 0 && (empty == 0 || time.Since(start) < polling.Spin); empty++ {
		ids, err := q.poll(most)
		pause(polling.pauseAfter(empty, len(ids) > 0))
		if len(ids) > 0 || err != nil {
			return ids, err
		}
	}
	for {
		if err := check("ibv_req_notify_cq", q.invoke(q.device.context.reqNotifyCQ, addressOf(q.cq), 0, 0)); err != nil {
			return nil, err
		}
		// A completion that came before the request raises no event.
		if ids, err := q.poll(most); len(ids) > 0 || err != nil {
			return ids, err
		}
		if err := q.poller.Read(q.takeEvent); err != nil {
			return nil, err
		}
		if ids, err := q.poll(most); len(ids) > 0 || err != nil {
			return ids, err
		}
	}
}

// SetDeadline makes a Wait that sleeps at or past t return
// os.ErrDeadlineExceeded. The zero time means never.
func (q *QP) SetDeadline(t time.Time) {
	_ = q.events.SetReadDeadline(t) // fails only after Close
}

func (q *QP) poll(most int) ([]uint64, error) {
	s := q.scratch
	count := int32(q.invoke(q.device.context.pollCQ, addressOf(q.cq), uintptr(most), addressOf(&s.completions[0])))
	if count < 0 {
		return nil, fmt.Errorf("ibv_poll_cq failed with %d", count)
	}
	for i := range count {
		completion := &s.completions[i]
		if completion.status != 0 {
			return nil, fmt.Errorf("%s: %w (vendor code %#x)", q.device.Name, completion.status, completion.vendorError)
		}
		s.ids[i] = completion.id
	}
	return s.ids[:count], nil
}

func (q *QP) getEvent(uintptr) bool {
	ignored := &q.scratch.ignored
	if int32(q.invoke(lib.getEvent, addressOf(q.channel), addressOf(&ignored[0]), addressOf(&ignored[1]))) != 0 {
		return false
	}
	q.unacked++
	return true
}

// invoke passes a slice of its own, since SyscallN's would be allocated.
func (q *QP) invoke(function, a, b, c uintptr) uintptr {
	q.scratch.args = [...]uintptr{a, b, c}
	result, _, _ := purego.SyscallN(function, q.scratch.args[:]...)
	return result
}
