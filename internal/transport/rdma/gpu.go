package rdma

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/cuda"
	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/internal/verbs"
)

// An adapter can register GPU memory and still not reach it, as behind an IOMMU
// or PCIe access control. So a way of GPUDirect is used for a pair of adapter and
// GPU only once bytes have crossed it in both directions.

// A gpuMethod registers GPU memory.
type gpuMethod func(*verbs.Device, *memory.Region, verbs.Access) (*verbs.MR, error)

func byDMABuf(d *verbs.Device, region *memory.Region, access verbs.Access) (*verbs.MR, error) {
	region.Device().PrepareForRDMA(region.Address())
	fd, offset, err := region.Device().DMABuf(region.Address(), region.Size())
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	return d.RegisterDMABuf(fd, offset, region.Size(), access)
}

func byPeerMemory(d *verbs.Device, region *memory.Region, access verbs.Access) (*verbs.MR, error) {
	region.Device().PrepareForRDMA(region.Address())
	return d.RegisterAddress(region.Address(), region.Size(), access)
}

// gpuMethods holds an adapter's verdicts. A nil method means that none works.
type gpuMethods struct {
	sync.Mutex
	byGPU map[*cuda.Device]gpuMethod
}

var errNoGPUDirect = errors.New("GPUDirect RDMA does not work here")

// gpuMethod runs the self-test on its first call for a GPU.
func (l *lane) gpuMethod(gpu *cuda.Device) (gpuMethod, error) {
	known := &l.device.gpus
	known.Lock()
	defer known.Unlock()
	method, tested := known.byGPU[gpu]
	if !tested {
		var reason error
		if method, reason = l.findGPUMethod(gpu); l.pipe.Context().Err() != nil {
			return nil, context.Cause(l.pipe.Context()) // which says nothing of the devices
		}
		if method == nil {
			l.settings.logger.Warn("GPUDirect RDMA does not work, so GPU memory is staged through the host; it needs NVIDIA's open "+
				"kernel driver or nvidia-peermem, and no PCIe access control in between", "device", l.device.Name, "gpu", gpu.PCIAddress, "reason", reason.Error())
		}
		if known.byGPU == nil {
			known.byGPU = map[*cuda.Device]gpuMethod{}
		}
		known.byGPU[gpu] = method
	}
	if method == nil {
		return nil, errNoGPUDirect
	}
	return method, nil
}

func (l *lane) findGPUMethod(gpu *cuda.Device) (gpuMethod, error) {
	noDMABuf := l.selfTest(gpu, byDMABuf)
	if noDMABuf == nil {
		return byDMABuf, nil
	}
	if err := l.selfTest(gpu, byPeerMemory); err != nil {
		return nil, fmt.Errorf("dma-buf: %w; peer memory: %w", noDMABuf, err)
	}
	return byPeerMemory, nil
}

// selfTest writes and reads GPU memory through two queue pairs of the lane's port.
func (l *lane) selfTest(gpu *cuda.Device, method gpuMethod) error {
	region, err := memory.AllocGPU(gpu.Ordinal, minWindow)
	if err != nil {
		return err
	}
	defer region.Close()
	mr, err := method(l.device.Device, region, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite)
	if err != nil {
		return err
	}
	defer mr.Close()
	var ends [2]*lane
	for i := range ends {
		if ends[i], err = newLane(l.device, l.pipe, l.settings); err != nil {
			return err
		}
		defer ends[i].Close()
	}
	host := ends[0]
	if err := errors.Join(host.connect(l.near, l.near, ends[1].endpoint()), ends[1].connect(l.near, l.near, host.endpoint())); err != nil {
		return err
	}
	host.qp.SetDeadline(time.Now().Add(l.settings.firstProbe))

	onHost, onGPU, whole := host.window.slots()[:minWindow], make([]byte, minWindow), []memory.Range{{Length: minWindow}}
	var cursor memory.Cursor
	for _, op := range []verbs.Opcode{verbs.OpRead, verbs.OpWrite} {
		_, _ = rand.Read(onHost) // never fails
		_, _ = rand.Read(onGPU)
		cursor.Start(region, whole)
		cursor.Scatter(onGPU)
		err := errors.Join(cursor.Finish(), host.add(verbs.Request{Op: op, Local: host.window.mr, Remote: mr.Key(), Length: minWindow}), host.readNonce(), host.drain())
		cursor.Start(region, whole)
		cursor.Gather(onGPU)
		if err := errors.Join(err, cursor.Finish()); err != nil {
			return err
		}
		if !bytes.Equal(onHost, onGPU) {
			return errors.New("the adapter and the GPU see different bytes")
		}
	}
	return nil
}
