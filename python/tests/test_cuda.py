"""The engine's GPU regions, without torch, on a GPU or on the driver's double."""

import ctypes
import threading
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

import headrace
from headrace import _abi, _calls, _events
from support import eventually, need

SIZE = 3 << 20
DATA = np.random.default_rng(3).bytes(SIZE)


@pytest.fixture
def driver():
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        library = None
    need(library and library.cuInit(0) == 0, "a GPU, or LD_LIBRARY_PATH=$(scripts/cuda-double)")

    def call(name, *arguments):
        assert library[name](*arguments) == 0, name

    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    yield call
    call("cuCtxPopCurrent_v2", byref(context))


class CudaArray:
    def __init__(self, address, stream=None):
        self.__cuda_array_interface__ = {
            "data": (address, False),
            "shape": (SIZE // 4,),
            "typestr": "<f4",
            "stream": stream,
            "version": 3,
        }


class CudaDLPack:
    """Has NumPy describe the address, which it never reads, and then marks the tensor as CUDA's."""

    def __init__(self, address):
        self.array = np.ctypeslib.as_array((ctypes.c_uint8 * SIZE).from_address(address))

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = 2
        return capsule


def carve(driver):
    """Return an address within a larger allocation."""
    base = c_uint64()
    driver("cuMemAlloc_v2", byref(base), c_size_t(2 * SIZE))
    return base.value + 512


@pytest.mark.parametrize("via", ["auto", "tcp"])
@pytest.mark.parametrize("kind", [CudaArray, CudaDLPack])
def test_gpu_to_gpu_between_processes(driver, python, engine, kind, via):
    child = python(f"""
        import numpy as np
        engine = headrace.Engine("127.0.0.1:0")
        region = engine.alloc({SIZE}, "cuda:0")
        region.write_at(0, np.random.default_rng(3).bytes({SIZE}))
        export = region.export("rw")
        print(engine.address, export.token)
        export.notification()
        print(region.read_at(0, 8).hex())
        input()
    """)
    address, token = child.hear().split()
    remote, local = engine.connect(address).attach(token), engine.register(kind(carve(driver)))
    assert (local.location, local.size, remote.location) == ("gpu", SIZE, "gpu")
    remote.read(local, via=via)
    assert local.read_at(0, SIZE) == DATA
    remote.write(local, [(100, 0, 8)], notify=b"", via=via)
    assert child.hear() == DATA[100:108].hex()


def test_gpu_memory_is_kept_until_it_is_released(driver, python, engine):
    data = CudaArray(carve(driver))
    alive, region = weakref.ref(data), engine.register(data)
    del data
    region.write_at(0, DATA)
    child = python(
        f"""
        engine = headrace.Engine()
        local = engine.alloc({SIZE}, "cuda")
        remote = engine.connect(sys.argv[1]).attach(sys.argv[2])
        remote.read(local)
        print(local.read_at(0, 8).hex())
        input()
        """,
        engine.address,
        region.export().token,
    )
    assert child.hear() == DATA[:8].hex()
    assert alive() is not None
    region.close()
    child.kill()
    eventually(lambda: alive() is None)


@pytest.mark.parametrize("named_by", ["array", "argument"])
def test_queued_work_comes_first(driver, engine, owner, attach, named_by):
    address, stream, go = carve(driver), c_void_p(), threading.Event()
    driver("cuStreamCreate", byref(stream), 1)
    local = engine.register(CudaArray(address, stream.value if named_by == "array" else None))
    target = owner.alloc(SIZE)
    remote = attach(target)
    remote.write(local)  # a first use may synchronize the device

    block = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: go.wait())
    driver("cuLaunchHostFunc", stream, block, None)
    try:
        driver("cuMemsetD8Async", c_uint64(address), 7, c_size_t(SIZE), stream)
        transfer = remote.start_write(local, stream=stream.value if named_by == "argument" else None)
        with pytest.raises(headrace.TimedOutError):
            transfer.wait(timeout=0.2)
    finally:
        go.set()
    transfer.wait()
    assert target.view() == bytes([7]) * SIZE


def test_a_publisher_notices_an_allocation_that_is_gone(driver, engine, owner):
    """Through the C ABI, as torch cannot run on the double."""
    base, shape = c_uint64(), ctypes.c_int64(SIZE)
    driver("cuMemAlloc_v2", byref(base), c_size_t(SIZE))
    tensor = _abi.LiveTensor(b"t", b"U8", ctypes.pointer(shape), 1, _abi.Loan(base.value, SIZE, 0, _abi.GPU))

    def make(function, *arguments):
        return _calls.Object(_calls.run(_calls.made_object, function, *arguments))

    def open_source():
        make(_abi.lib.open, engine._handle, owner.address.encode(), _abi.OpenOptions(_events.settings())).close()

    with make(_abi.lib.publish, owner._handle, None, _abi.Offer(ctypes.pointer(tensor), 1), None, 0):
        open_source()
        driver("cuMemFree_v2", base)
        driver("cuMemAlloc_v2", byref(base), c_size_t(SIZE))
        with pytest.raises(headrace.ChangedError, match="freed GPU memory"):
            open_source()


def test_wrong_uses(driver, engine):
    host = np.zeros(SIZE, np.uint8)
    with pytest.raises(headrace.Error, match="register GPU memory"):
        engine.register(CudaArray(host.ctypes.data))
    with pytest.raises(headrace.Error, match="GPU 999"):
        engine.alloc(8, "cuda:999")
    with pytest.raises(headrace.InvalidError, match="no view"):
        engine.alloc(8, "cuda").view()
