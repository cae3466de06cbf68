"""What the rest needs to know of torch's tensors. Only this module and those that use it import torch."""

import contextlib
from collections.abc import Callable

import torch

from ._memory import Memory, not_contiguous
from .errors import InvalidError


def check_plain(tensor: torch.Tensor, name: str | None = None) -> None:
    """Refuse a tensor whose values are not simply the bytes at its address."""
    if not (tensor.is_cpu or tensor.is_cuda):
        problem = f"is on the {tensor.device.type} device"
    elif tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        problem = "is sparse, nested or quantized"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"is a {type(tensor).__name__}, which wraps other tensors; give those"
    elif tensor.is_conj() or tensor.is_neg():
        problem = "is a lazily conjugated or negated view"
    elif (
        size := extent(tensor)
    ) and tensor.untyped_storage().nbytes() < tensor.storage_offset() * tensor.itemsize + size:
        problem = "has had its storage freed, as by offloading"
    else:
        return
    raise InvalidError(f"the tensor {problem}" if name is None else f"tensor {name!r} {problem}")


def extent(tensor: torch.Tensor) -> int:
    """Return the number of bytes from its first to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def current_stream(device: torch.device) -> Callable[[], int]:
    return lambda: int(torch.cuda.current_stream(device).cuda_stream)


def memory_of(tensor: torch.Tensor) -> Memory:
    """It holds the storage, which `tensor.data = ...` and `module.to(...)` would take from the tensor."""
    if not tensor.is_contiguous():
        raise not_contiguous()
    stream = current_stream(tensor.device) if tensor.is_cuda else None
    return Memory(tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage(), gpu=tensor.is_cuda, stream=stream)


def pinned_memory(tensor: torch.Tensor) -> Memory:
    """Like memory_of, but torch refuses to resize a host tensor's storage from now on."""
    check_plain(tensor)
    memory = memory_of(tensor)
    if not memory.gpu:
        # Giving a storage to NumPy is the only way to fix its size, and torch does not require NumPy.
        with contextlib.suppress(RuntimeError):
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()
    return memory
