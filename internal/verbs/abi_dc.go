package verbs

import "structs"

// These mirror what dynamically connected transport needs of infiniband/verbs.h
// and infiniband/mlx5dv.h, in the manner of abi.go.

const (
	qpTypeDriver = 0xff
	initPD       = 1 << 0
	initSendOps  = 1 << 6
	withWrite    = 1 << 0
	withRead     = 1 << 4

	dvCreateFlags = 1 << 0
	dvDC          = 1 << 1
	dvNoScatter   = 1 << 3
	dvTarget      = 1
	dvInitiator   = 2
)

type cQPInitAttrEx struct {
	_            structs.HostLayout
	_            uintptr
	sendCQ       uintptr `c:"send_cq"`
	recvCQ       uintptr `c:"recv_cq"`
	srq          uintptr `c:"srq"`
	sendRequests uint32  `c:"cap.max_send_wr"`
	_            uint32
	sendSGEs     uint32 `c:"cap.max_send_sge"`
	_            [2]uint32
	kind         uint32 `c:"qp_type"`
	_            int32
	mask         uint32  `c:"comp_mask"`
	pd           uintptr `c:"pd"`
	_            [7]uint64
	sendOps      uint64 `c:"send_ops_flags"`
}

type cDVQPInitAttr struct {
	_     structs.HostLayout
	mask  uint64 `c:"comp_mask"`
	flags uint32 `c:"create_flags"`
	_     uint32
	kind  uint32 `c:"dc_init_attr.dc_type"`
	key   uint64 `c:"dc_init_attr.dct_access_key"`
	_     uint64
}

type cAHAttr struct {
	_            structs.HostLayout
	_            [0]uint64
	dgid         [16]byte `c:"grh.dgid"`
	_            uint32
	sgidIndex    uint8 `c:"grh.sgid_index"`
	hopLimit     uint8 `c:"grh.hop_limit"`
	trafficClass uint8 `c:"grh.traffic_class"`
	_            uint8
	dlid         uint16 `c:"dlid"`
	serviceLevel uint8  `c:"sl"`
	_            [2]uint8
	isGlobal     uint8 `c:"is_global"`
	port         uint8 `c:"port_num"`
}

type cSRQInitAttr struct {
	_        structs.HostLayout
	_        uintptr
	requests uint32 `c:"attr.max_wr"`
	sges     uint32 `c:"attr.max_sge"`
	_        uint32
}

// The library allocates the next two.

type cQPEx struct {
	_        structs.HostLayout
	_        [qpSize + 8]byte
	id       uint64 `c:"wr_id"`
	flags    uint32 `c:"wr_flags"`
	_        [4]uintptr
	read     uintptr `c:"wr_rdma_read"`
	write    uintptr `c:"wr_rdma_write"`
	_        [9]uintptr
	setSGE   uintptr `c:"wr_set_sge"`
	_        uintptr
	start    uintptr `c:"wr_start"`
	complete uintptr `c:"wr_complete"`
}

type cDVQPEx struct {
	_          structs.HostLayout
	_          uint64
	setAddress uintptr `c:"wr_set_dc_addr"`
}
