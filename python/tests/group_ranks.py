"""What the ranks do that test_group_launch.py starts. Each prints one line if all is well."""

import array
import ctypes
import os
import sys

import headrace


def plain(tag):
    """Needs neither NumPy nor torch. Another job's ranks have another tag."""
    with headrace.Group.from_env(timeout=200) as group:
        everyone = array.array("q", [0] * group.size)
        group.all_gather(everyone, array.array("q", [int(tag) + group.rank]))
        assert list(everyone) == [int(tag) + rank for rank in range(group.size)]
        message = bytearray(tag.encode() * 100_000 if group.rank == 1 else len(tag) * 100_000)
        group.broadcast(message, root=1)
        assert message == tag.encode() * 100_000
    assert "torch" not in sys.modules
    return group


def with_torch(device):
    import pytest
    import torch
    import torch.distributed as dist

    def make_model(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Embedding(700, 128), torch.nn.BatchNorm1d(128), torch.nn.Linear(128, 700)]
        layers[2].weight = layers[0].weight
        model = torch.nn.Sequential(*layers).to(device, torch.bfloat16).eval()
        model.register_buffer("kernel", torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last))
        return model

    dist.init_process_group("gloo")
    group = headrace.Group.from_env(timeout=200)
    rank, size = group.rank, group.size
    assert (rank, size) == (dist.get_rank(), dist.get_world_size())
    assert not group.address.endswith(":" + os.environ["MASTER_PORT"])

    # gloo is at work during a broadcast, and then gives the same bytes.
    ours = torch.rand(1 << 20, generator=torch.Generator().manual_seed(rank))
    theirs, ours = ours.clone(), ours.to(device)
    pending = dist.broadcast(theirs, 1, async_op=True)
    group.broadcast(ours, root=1)
    pending.wait()
    assert torch.equal(ours.cpu(), theirs)
    ours.untyped_storage().resize_(0)  # as FSDP does

    model, want, tokens = make_model(rank), make_model(0), torch.arange(5, device=device)
    group.broadcast(model)
    assert torch.equal(model(tokens), want(tokens))
    assert torch.equal(model.kernel, want.kernel)
    with torch.inference_mode():
        model = make_model(rank + 10)
    group.broadcast({name: t.clone() for name, t in want.state_dict().items()} if rank == 0 else model.state_dict())
    assert rank == 0 or all(torch.equal(t, want.state_dict()[name]) for name, t in model.state_dict().items())

    own, whole = torch.full((3, 2), rank + 1.0, device=device), torch.empty(size, 3, 2, device=device)
    parts = [torch.empty(2, 3, device=device).T for _ in range(size)]
    group.all_gather(whole, own)
    group.all_gather(parts, own)
    assert whole[:, 2, 1].tolist() == [part[2, 1].item() for part in parts] == list(range(1, size + 1))

    for wrong in (torch.zeros(1).expand(4), torch.zeros(4, device="meta"), torch.zeros(4, dtype=torch.int32)):
        with pytest.raises(headrace.InvalidError, match="rank 1" if rank == 0 else None):
            group.broadcast(wrong if rank == 1 else torch.zeros(4))

    cache = torch.zeros(size, 1000, device=device)
    with group.register("cache", cache) as shared:
        cache[rank] = rank + 1
        for other in range(size):
            shared.start_put(cache[rank], other, rank * cache[rank].nbytes)
        group.barrier()
        assert cache.mean(1).tolist() == list(range(1, size + 1))
    dist.barrier()
    dist.destroy_process_group()
    return group  # still open, as most programs leave it


def with_cuda_arrays():
    """Uses the driver itself, so that its double will do."""
    driver, context, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), 1 << 20

    def call(name, *arguments):
        assert driver[name](*arguments) == 0, name

    class CudaArray:
        """Is filled by work that a stream has not done yet."""

        def __init__(self, length, value):
            self.address, self.length, stream = ctypes.c_uint64(), length, ctypes.c_void_p()
            call("cuMemAlloc_v2", ctypes.byref(self.address), ctypes.c_size_t(length))
            call("cuStreamCreate", ctypes.byref(stream), 1)
            call("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, ctypes.c_void_p(50_000))
            call("cuMemsetD8Async", self.address, value, ctypes.c_size_t(length), stream)
            self.__cuda_array_interface__ = {
                "data": (self.address.value, False),
                "shape": (length,),
                "typestr": "|u1",
                "stream": stream.value,
                "version": 3,
            }

        def read(self):
            data = ctypes.create_string_buffer(self.length)
            call("cuMemcpyDtoH_v2", data, self.address, ctypes.c_size_t(self.length))
            return data.raw

    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    with headrace.Group.from_env(timeout=200) as group:
        rank, other = group.rank, 1 - group.rank
        state = [CudaArray(size, rank + 1), CudaArray(10, rank + 1)]
        group.broadcast(state, root=1)
        assert [each.read() for each in state] == [b"\2" * size, b"\2" * 10]
        output = CudaArray(2 * size, 9)
        group.all_gather(output, CudaArray(size, rank + 1))
        assert output.read() == b"\1" * size + b"\2" * size

        shared = group.alloc("cache", size, "cuda:0")
        shared.start_put(CudaArray(size, rank + 5), other, signal=1)
        shared.wait_signal(1, other)
        assert shared.region.read_at(0, size) == bytes([other + 5]) * size
        shared.get(output, other, spans=[(size, 0, size)])
        assert output.read() == b"\1" * size + bytes([rank + 5]) * size
        group.barrier()
    return group


if __name__ == "__main__":
    group = globals()[sys.argv[1]](*sys.argv[2:])
    os.write(1, f"rank {group.rank} of {group.size} is done\n".encode())
