package verbs

import "structs"

// These types and constants mirror infiniband/verbs.h on 64-bit Linux. A tag
// gives the field's name in C, by which abi_test.go checks it against the header.

// Access is a set of rights to registered memory.
type Access uint32

// The rights. The device can always read what is registered.
const (
	LocalWrite  Access = 1
	RemoteWrite Access = 2 // needs LocalWrite
	RemoteRead  Access = 4
)

// An Opcode says which way a request moves bytes.
type Opcode uint32

// The one-sided operations.
const (
	OpWrite Opcode = 0
	OpRead  Opcode = 4
)

// A GIDType is the protocol that a GID speaks.
type GIDType uint32

// The protocols.
const (
	InfiniBand GIDType = 0
	RoCEv1     GIDType = 1
	RoCEv2     GIDType = 2
)

// A PortState is the logical state of a link.
type PortState uint32

// The states.
const (
	PortDown   PortState = 1
	PortInit   PortState = 2
	PortArmed  PortState = 3
	PortActive PortState = 4
)

// A Status is the outcome of a request. All but 0 are errors, and leave the
// queue pair unusable.
type Status uint32

// The failures that one-sided requests meet.
const (
	LocalLength     Status = 1
	LocalProtection Status = 4
	Flushed         Status = 5
	BadResponse     Status = 7
	RemoteInvalid   Status = 9
	RemoteAccess    Status = 10
	RemoteOperation Status = 11
	RetryExceeded   Status = 12
	NotReady        Status = 13
)

const (
	transportIB       = 0
	linkLayerEthernet = 2
	portNeedsGRH      = 1
	mtu256            = 1 // each step doubles the size
	mtu4096           = 5
	qpTypeRC          = 2
	sendSignaled      = 2

	stateInit = 1
	stateRTR  = 2
	stateRTS  = 3

	attrState           = 1 << 0
	attrAccessFlags     = 1 << 3
	attrPKeyIndex       = 1 << 4
	attrPort            = 1 << 5
	attrAV              = 1 << 7
	attrPathMTU         = 1 << 8
	attrTimeout         = 1 << 9
	attrRetryCount      = 1 << 10
	attrRNRRetry        = 1 << 11
	attrRQPSN           = 1 << 12
	attrMaxRdAtomic     = 1 << 13
	attrMinRNRTimer     = 1 << 15
	attrSQPSN           = 1 << 16
	attrMaxDestRdAtomic = 1 << 17
	attrCap             = 1 << 19
	attrDestQPN         = 1 << 20
)

// The library allocates the next six, so only their first fields are mirrored.

type cDevice struct {
	_         structs.HostLayout
	_         [20]byte
	transport int32    `c:"transport_type"`
	name      [64]byte `c:"name"`
}

type cContext struct {
	_           structs.HostLayout
	device      uintptr `c:"device"`
	_           [11]uintptr
	pollCQ      uintptr `c:"ops.poll_cq"`
	reqNotifyCQ uintptr `c:"ops.req_notify_cq"`
	_           [12]uintptr
	postSend    uintptr `c:"ops.post_send"`
	_           [6]uintptr
	_           [2]int32
	vectors     int32 `c:"num_comp_vectors"`
}

type cMR struct {
	_    structs.HostLayout
	_    [36]byte
	lkey uint32 `c:"lkey"`
	rkey uint32 `c:"rkey"`
}

type cChannel struct {
	_  structs.HostLayout
	_  uintptr
	fd int32 `c:"fd"`
}

type cQP struct {
	_      structs.HostLayout
	_      [52]byte
	number uint32 `c:"qp_num"`
}

type cOpaque struct{ _ uintptr }

type cDeviceAttr struct {
	_              structs.HostLayout
	_              [13]uint64
	_              uint32
	maxQueuePairs  int32 `c:"max_qp"`
	maxQPRequests  int32 `c:"max_qp_wr"`
	_              [4]int32
	maxCQEntries   int32 `c:"max_cqe"`
	_              [2]int32
	maxReadsServed int32 `c:"max_qp_rd_atom"`
	_              [2]int32
	maxReadsIssued int32 `c:"max_qp_init_rd_atom"`
	_              [67]byte
	ports          uint8 `c:"phys_port_cnt"`
}

type cPortAttr struct {
	_          structs.HostLayout
	state      PortState `c:"state"`
	_          uint32
	activeMTU  uint32 `c:"active_mtu"`
	gids       int32  `c:"gid_tbl_len"`
	_          uint32
	maxMessage uint32 `c:"max_msg_sz"`
	_          [8]byte
	pkeys      uint16 `c:"pkey_tbl_len"`
	lid        uint16 `c:"lid"`
	_          [10]byte
	linkLayer  uint8 `c:"link_layer"`
	flags      uint8 `c:"flags"`
	_          [4]byte
	_          uint32 // active_speed_ex, in newer headers
}

type cGIDEntry struct {
	_     structs.HostLayout
	_     [0]uint64
	gid   [16]byte `c:"gid"`
	index uint32   `c:"gid_index"`
	port  uint32   `c:"port_num"`
	kind  GIDType  `c:"gid_type"`
	_     uint32
}

type cQPInitAttr struct {
	_            structs.HostLayout
	_            uintptr
	sendCQ       uintptr `c:"send_cq"`
	recvCQ       uintptr `c:"recv_cq"`
	_            uintptr
	sendRequests uint32 `c:"cap.max_send_wr"`
	recvRequests uint32 `c:"cap.max_recv_wr"`
	sendSGEs     uint32 `c:"cap.max_send_sge"`
	recvSGEs     uint32 `c:"cap.max_recv_sge"`
	_            uint32
	kind         uint32 `c:"qp_type"`
	_            int32
}

type cQPAttr struct {
	_               structs.HostLayout
	_               [0]uint64
	state           uint32 `c:"qp_state"`
	_               uint32
	pathMTU         uint32 `c:"path_mtu"`
	_               [2]uint32
	rqPSN           uint32 `c:"rq_psn"`
	sqPSN           uint32 `c:"sq_psn"`
	destQPN         uint32 `c:"dest_qp_num"`
	access          Access `c:"qp_access_flags"`
	sendRequests    uint32 `c:"cap.max_send_wr"`
	_               [4]uint32
	dgid            [16]byte `c:"ah_attr.grh.dgid"`
	_               uint32
	sgidIndex       uint8 `c:"ah_attr.grh.sgid_index"`
	hopLimit        uint8 `c:"ah_attr.grh.hop_limit"`
	trafficClass    uint8 `c:"ah_attr.grh.traffic_class"`
	_               uint8
	dlid            uint16 `c:"ah_attr.dlid"`
	serviceLevel    uint8  `c:"ah_attr.sl"`
	_               [2]uint8
	isGlobal        uint8 `c:"ah_attr.is_global"`
	routePort       uint8 `c:"ah_attr.port_num"`
	_               [33]byte
	pkeyIndex       uint16 `c:"pkey_index"`
	_               [4]byte
	maxRdAtomic     uint8 `c:"max_rd_atomic"`
	maxDestRdAtomic uint8 `c:"max_dest_rd_atomic"`
	minRNRTimer     uint8 `c:"min_rnr_timer"`
	port            uint8 `c:"port_num"`
	timeout         uint8 `c:"timeout"`
	retryCount      uint8 `c:"retry_cnt"`
	rnrRetry        uint8 `c:"rnr_retry"`
	_               [11]byte
}

type cSGE struct {
	_       structs.HostLayout
	address uint64 `c:"addr"`
	length  uint32 `c:"length"`
	lkey    uint32 `c:"lkey"`
}

type cSendWR struct {
	_       structs.HostLayout
	id      uint64  `c:"wr_id"`
	next    uintptr `c:"next"`
	sges    uintptr `c:"sg_list"`
	numSGEs int32   `c:"num_sge"`
	opcode  Opcode  `c:"opcode"`
	flags   uint32  `c:"send_flags"`
	_       uint32
	address uint64 `c:"wr.rdma.remote_addr"`
	rkey    uint32 `c:"wr.rdma.rkey"`
	_       [76]byte
}

type cCompletion struct {
	_           structs.HostLayout
	id          uint64 `c:"wr_id"`
	status      Status `c:"status"`
	_           uint32
	vendorError uint32 `c:"vendor_err"`
	_           [28]byte
}
