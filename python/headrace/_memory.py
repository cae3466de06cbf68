"""Finds the memory behind a Python object, and keeps it in place."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from ctypes import (
    PYFUNCTYPE,
    Structure,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_ssize_t,
    c_uint8,
    c_uint64,
    c_void_p,
    py_object,
)
from dataclasses import dataclass
from typing import Any

from .errors import InvalidError, RightsError


@dataclass
class Memory:
    """A run of bytes that is valid while this exists."""

    address: int
    size: int
    keeper: object
    read_only: bool = False
    gpu: bool = False
    stream: Callable[[], int] | None = None
    """Gives the CUDA stream on which its owner queues work."""


def of(data: Any) -> Memory:
    """Take a torch tensor, a buffer, or an object with DLPack or the CUDA array interface."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        from . import _torch

        return _torch.pinned_memory(data)
    if hasattr(data, "__cuda_array_interface__"):
        return _of_cuda_array(data)
    if _has_buffer(data):
        return of_buffer(data)
    if hasattr(data, "__dlpack__"):
        return _of_dlpack(data)
    raise TypeError(f"{type(data).__name__} is not a buffer, a tensor or a DLPack object")


def of_host(data: Any, *, writable: bool = False) -> Memory:
    """For a call that is over when it returns."""
    memory = of(data)
    if memory.gpu:
        raise InvalidError("this takes host memory; register GPU memory and use Engine.copy")
    if writable and memory.read_only:
        raise RightsError("the buffer is read-only")
    return memory


def not_contiguous() -> InvalidError:
    return InvalidError("the memory is not contiguous; register the array that it is a view of")


def _size(shape: Sequence[int], strides: Sequence[int] | None, item_size: int) -> int:
    """Strides are in bytes."""
    size = math.prod(shape) * item_size
    if size and strides is not None:
        for length, stride in zip(reversed(shape), reversed(strides), strict=True):
            if length > 1 and stride != item_size:
                raise not_contiguous()
            item_size *= length
    return size


def _python_api(name: str, returns: Any, *arguments: Any) -> Any:
    """The attributes of ctypes.pythonapi are shared with other packages."""
    return PYFUNCTYPE(returns, *arguments)((name, ctypes.pythonapi))


class _Buffer(Structure):
    """Py_buffer. While it exists, its object can be neither resized nor closed."""

    _fields_ = (
        ("buf", c_void_p),
        ("obj", c_void_p),
        ("len", c_ssize_t),
        ("itemsize", c_ssize_t),
        ("readonly", c_int),
        ("ndim", c_int),
        ("rest", c_void_p * 5),
    )
    release = _python_api("PyBuffer_Release", None, c_void_p)

    def __del__(self, address: Callable[[Any], int] = ctypes.addressof) -> None:
        self.release(address(self))


_has_buffer = _python_api("PyObject_CheckBuffer", c_int, py_object)
_get_buffer = _python_api("PyObject_GetBuffer", c_int, py_object, c_void_p, c_int)
_is_contiguous = _python_api("PyBuffer_IsContiguous", c_int, c_void_p, ctypes.c_char)
_capsule_pointer = _python_api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_capsule_is = _python_api("PyCapsule_IsValid", c_int, py_object, c_char_p)
_PYBUF_STRIDES = 0x18  # without PyBUF_FORMAT, which NumPy refuses for dtypes such as bfloat16


def of_buffer(data: Any) -> Memory:
    if getattr(getattr(data, "dtype", None), "hasobject", False):
        raise InvalidError("an array of Python objects holds pointers, not data")
    buffer = _Buffer()
    _get_buffer(data, ctypes.addressof(buffer), _PYBUF_STRIDES)
    if not _is_contiguous(ctypes.addressof(buffer), b"C"):
        raise not_contiguous()
    return Memory(buffer.buf or 0, buffer.len, buffer, read_only=bool(buffer.readonly))


def _of_cuda_array(data: Any) -> Memory:
    interface = data.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise InvalidError("a masked array cannot be registered")
    address, read_only = interface["data"]
    size = _size(interface["shape"], interface.get("strides"), int(interface["typestr"][2:]))

    def stream() -> int:
        return int(data.__cuda_array_interface__.get("stream") or 0)

    return Memory(address, size, data, read_only, gpu=True, stream=stream)


class _DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _DLVersioned(Structure):
    _fields_ = (("version", c_int32 * 2), ("manager", c_void_p * 2), ("flags", c_uint64), ("tensor", _DLTensor))


_DL_CPU, _DL_CUDA, _DL_CUDA_HOST = 1, 2, 3
_DL_READ_ONLY = 1


def _of_dlpack(data: Any) -> Memory:
    """The capsule is left unconsumed, so that its own destructor ends the loan."""
    try:
        capsule = data.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:
        capsule = data.__dlpack__()
    if _capsule_is(capsule, b"dltensor_versioned"):
        managed = _DLVersioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        tensor, read_only = managed.tensor, bool(managed.flags & _DL_READ_ONLY)
    else:
        tensor, read_only = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), False
    if tensor.device_type not in (_DL_CPU, _DL_CUDA, _DL_CUDA_HOST):
        raise InvalidError(f"DLPack device type {tensor.device_type} is neither host nor CUDA memory")
    item_size, spare_bits = divmod(tensor.bits * tensor.lanes, 8)
    if spare_bits:
        raise InvalidError("the elements are not whole bytes; register a view of them as uint8")
    strides = [stride * item_size for stride in tensor.strides[: tensor.ndim]] if tensor.strides else None
    size = _size(tensor.shape[: tensor.ndim], strides, item_size)
    gpu = tensor.device_type == _DL_CUDA
    # A producer that is given no stream orders its work before the default one.
    return Memory(
        (tensor.data or 0) + tensor.byte_offset, size, (capsule, data), read_only, gpu, (lambda: 0) if gpu else None
    )
