package verbs

import (
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"runtime"
	"strings"
	"testing"
)

func compile(source string) (string, error) {
	cc := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
	cc.Stdin = strings.NewReader("#include <stddef.h>\n#include <infiniband/verbs.h>\n#include <infiniband/mlx5dv.h>\n" + source)
	output, err := cc.CombinedOutput()
	return string(output), err
}

func TestMirrorsMatchTheHeader(t *testing.T) {
	if output, err := compile(""); err != nil {
		if os.Getenv("CI") != "" && runtime.GOOS == "linux" {
			t.Fatalf("CI needs a C compiler and libibverbs-dev: %v\n%s", err, output)
		}
		t.Skipf("needs a C compiler and libibverbs-dev: %v", err)
	}
	var source strings.Builder
	assert := func(format string, args ...any) {
		fmt.Fprintf(&source, "_Static_assert(%s, %[1]q);\n", fmt.Sprintf(format, args...))
	}

	const (
		prefix = ">=" // the library allocates it
		whole  = "=="
		room   = "<=" // the library fills it, and it grows between versions
	)
	for _, mirror := range []struct {
		name, size string
		value      any
	}{
		{"ibv_device", prefix, cDevice{}},
		{"ibv_context", prefix, cContext{}},
		{"ibv_mr", prefix, cMR{}},
		{"ibv_comp_channel", prefix, cChannel{}},
		{"ibv_qp", prefix, cQP{}},
		{"ibv_device_attr", whole, cDeviceAttr{}},
		{"ibv_port_attr", room, cPortAttr{}},
		{"ibv_gid_entry", whole, cGIDEntry{}},
		{"ibv_qp_init_attr", whole, cQPInitAttr{}},
		{"ibv_qp_attr", whole, cQPAttr{}},
		{"ibv_sge", whole, cSGE{}},
		{"ibv_send_wr", whole, cSendWR{}},
		{"ibv_wc", whole, cCompletion{}},
		{"ibv_qp_init_attr_ex", whole, cQPInitAttrEx{}},
		{"ibv_qp_ex", prefix, cQPEx{}},
		{"ibv_ah_attr", whole, cAHAttr{}},
		{"ibv_srq_init_attr", whole, cSRQInitAttr{}},
		{"mlx5dv_qp_init_attr", whole, cDVQPInitAttr{}},
		{"mlx5dv_qp_ex", prefix, cDVQPEx{}},
	} {
		layout := reflect.TypeOf(mirror.value)
		assert("sizeof(struct %s) %s %d", mirror.name, mirror.size, layout.Size())
		if mirror.size != prefix {
			assert("_Alignof(struct %s) == %d", mirror.name, layout.Align())
		}
		for field := range layout.Fields() {
			if field.Name != "_" {
				assert("offsetof(struct %s, %s) == %d", mirror.name, field.Tag.Get("c"), field.Offset)
				assert("sizeof(((struct %s *)0)->%s) == %d", mirror.name, field.Tag.Get("c"), field.Type.Size())
			}
		}
	}

	for name, value := range map[string]any{
		"ACCESS_LOCAL_WRITE": LocalWrite, "ACCESS_REMOTE_WRITE": RemoteWrite, "ACCESS_REMOTE_READ": RemoteRead,
		"WR_RDMA_WRITE": OpWrite, "WR_RDMA_READ": OpRead, "SEND_SIGNALED": sendSignaled,
		"GID_TYPE_IB": InfiniBand, "GID_TYPE_ROCE_V1": RoCEv1, "GID_TYPE_ROCE_V2": RoCEv2,
		"PORT_DOWN": PortDown, "PORT_INIT": PortInit, "PORT_ARMED": PortArmed, "PORT_ACTIVE": PortActive,
		"WC_SUCCESS": 0, "WC_LOC_LEN_ERR": LocalLength, "WC_LOC_PROT_ERR": LocalProtection, "WC_WR_FLUSH_ERR": Flushed,
		"WC_BAD_RESP_ERR": BadResponse, "WC_REM_INV_REQ_ERR": RemoteInvalid, "WC_REM_ACCESS_ERR": RemoteAccess,
		"WC_REM_OP_ERR": RemoteOperation, "WC_RETRY_EXC_ERR": RetryExceeded, "WC_RNR_RETRY_EXC_ERR": NotReady,
		"TRANSPORT_IB": transportIB, "LINK_LAYER_ETHERNET": linkLayerEthernet, "QPF_GRH_REQUIRED": portNeedsGRH,
		"MTU_256": mtuCode(256), "MTU_512": mtuCode(512), "MTU_1024": mtuCode(1500), "MTU_2048": mtuCode(2048), "MTU_4096": mtuCode(9000),
		"QPT_RC": qpTypeRC, "QPS_INIT": stateInit, "QPS_RTR": stateRTR, "QPS_RTS": stateRTS,
		"QP_STATE": attrState, "QP_ACCESS_FLAGS": attrAccessFlags, "QP_PKEY_INDEX": attrPKeyIndex, "QP_PORT": attrPort,
		"QP_AV": attrAV, "QP_PATH_MTU": attrPathMTU, "QP_TIMEOUT": attrTimeout, "QP_RETRY_CNT": attrRetryCount,
		"QP_RNR_RETRY": attrRNRRetry, "QP_RQ_PSN": attrRQPSN, "QP_MAX_QP_RD_ATOMIC": attrMaxRdAtomic,
		"QP_MIN_RNR_TIMER": attrMinRNRTimer, "QP_SQ_PSN": attrSQPSN, "QP_MAX_DEST_RD_ATOMIC": attrMaxDestRdAtomic,
		"QP_DEST_QPN": attrDestQPN, "QP_CAP": attrCap,
		"QPT_DRIVER": qpTypeDriver, "QP_INIT_ATTR_PD": initPD, "QP_INIT_ATTR_SEND_OPS_FLAGS": initSendOps,
		"QP_EX_WITH_RDMA_WRITE": withWrite, "QP_EX_WITH_RDMA_READ": withRead,
	} {
		assert("IBV_%s == %d", name, value)
	}
	for name, value := range map[string]any{
		"QP_INIT_ATTR_MASK_QP_CREATE_FLAGS": dvCreateFlags, "QP_INIT_ATTR_MASK_DC": dvDC,
		"QP_CREATE_DISABLE_SCATTER_TO_CQE": dvNoScatter, "DCTYPE_DCT": dvTarget, "DCTYPE_DCI": dvInitiator,
	} {
		assert("MLX5DV_%s == %d", name, value)
	}
	if output, err := compile(source.String()); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}
