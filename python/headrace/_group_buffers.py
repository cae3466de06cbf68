"""Turns tensors, arrays and buffers into what a group's calls take. It imports neither torch nor NumPy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from . import _events, _memory
from ._abi import GPU, READ_ONLY, Loan
from ._group_abi import Buffer
from .errors import InvalidError, RightsError
from .region import Region


def named(data: Any) -> list[tuple[str, Any]]:
    """Return the tensors of a module, a mapping or a list, in an order that all ranks share."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.nn.Module):
        from . import _tensors

        tensors = _tensors.by_name(data)
        _tensors.check_live(tensors.items(), data)
        data = tensors
    if isinstance(data, Mapping):
        return sorted(((str(name), value) for name, value in data.items()), key=lambda pair: pair[0])
    if isinstance(data, list | tuple):
        return [(str(i), value) for i, value in enumerate(data)]
    return [("", data)]


def dtype_of(data: Any) -> str | None:
    """torch and NumPy spell it alike."""
    return str(data.dtype).removeprefix("torch.") if hasattr(data, "dtype") else None


class Buffers:
    """The memory of one call. What is not contiguous goes through a copy."""

    def __init__(self) -> None:
        self._entries: list[tuple[_memory.Memory | Region, int | None, bytes]] = []
        self._copies: list[Callable[[], None]] = []

    def add(self, data: Any, name: str = "", *, written: bool) -> int:
        """Return its size."""
        try:
            found, stream = self._find(data, written)
        except (TypeError, InvalidError, RightsError) as error:
            if name:
                error.args = (f"{name!r}: {error}",)
            raise
        shape = list(getattr(data, "shape", (found.size,)))
        label = f"{name} {dtype_of(data) or 'uint8'}{shape}".lstrip()
        self._entries.append((found, stream, label.encode(errors="backslashreplace").replace(b"\0", b"\\0")))
        return found.size

    def _find(self, data: Any, written: bool) -> tuple[_memory.Memory | Region, int | None]:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if isinstance(region := getattr(data, "region", data), Region):
            return region, region._stream(None)
        if torch is not None and isinstance(data, torch.Tensor):
            return self._of_tensor(torch, data, written)
        if numpy is not None and isinstance(data, numpy.ndarray) and not data.flags.c_contiguous:
            original, data = data, numpy.ascontiguousarray(data)
            data.flags.writeable = original.flags.writeable
            if written:
                self._copies.append(lambda: numpy.copyto(original, data))
        memory = _memory.of(data)
        if written and memory.read_only:
            raise RightsError("the buffer is read-only")
        return memory, memory.stream() if memory.stream else None

    def _of_tensor(self, torch: Any, tensor: Any, written: bool) -> tuple[_memory.Memory, int | None]:
        """Unlike a registration, this leaves the storage free to be resized afterwards, as FSDP does."""
        from . import _torch

        _torch.check_plain(tensor)
        if not tensor.is_contiguous():
            original, tensor = tensor, tensor.detach().contiguous()
            if written:
                if any(length > 1 and not step for length, step in zip(original.shape, original.stride(), strict=True)):
                    raise InvalidError("the tensor is expanded, so its elements share memory")
                self._copies.append(torch.inference_mode()(lambda: original.detach().copy_(tensor)))
        memory = _torch.memory_of(tensor)
        return memory, memory.stream() if memory.stream else None

    def lend(self, *, beyond_call: bool = False) -> Any:
        """Return an array for the library, which must be given it next, since only that ends the loans."""
        array = (Buffer * len(self._entries))()
        for buffer, (found, stream, label) in zip(array, self._entries, strict=True):
            buffer.label = label
            if isinstance(found, Region):
                buffer.region = found._handle
            else:
                cookie = _events.lend(found) if found.gpu or beyond_call else 0
                buffer.memory = Loan(found.address, found.size, cookie, GPU * found.gpu | READ_ONLY * found.read_only)
            if stream is not None:
                buffer.cuda_stream, buffer.after_stream = stream, True
        return array

    def copy_back(self) -> None:
        for copy in self._copies:
            copy()
