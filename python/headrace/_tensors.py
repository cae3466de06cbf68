"""Tensors by name: those of a module or a mapping, and how safetensors spells their types."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ._local import is_dtensor
from ._torch import check_plain
from .errors import InvalidError

Tensors = torch.nn.Module | Mapping[str, Any]

_TORCH_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16",
    "U32": "uint32", "I32": "int32", "U64": "uint64", "I64": "int64",
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
}  # fmt: skip
_DTYPES: dict[str, torch.dtype] = {
    spelling: getattr(torch, name) for spelling, name in _TORCH_NAMES.items() if hasattr(torch, name)
}
_SPELLINGS = {dtype: spelling for spelling, dtype in _DTYPES.items()}


def to_torch(name: str, spelling: str, shape: tuple[int, ...]) -> tuple[torch.dtype, tuple[int, ...]]:
    """An element of torch's 4-bit type is a pair of the format's."""
    if spelling == "F4" and spelling in _DTYPES and shape and shape[-1] % 2 == 0:
        return _DTYPES[spelling], (*shape[:-1], shape[-1] // 2)
    if spelling == "F4" or spelling not in _DTYPES:
        raise InvalidError(f"torch {torch.__version__} cannot hold tensor {name!r}, of {spelling} {list(shape)}")
    return _DTYPES[spelling], shape


def spelling_of(name: str, tensor: torch.Tensor) -> str:
    spelling = _SPELLINGS.get(tensor.dtype)
    if spelling is None or (spelling == "F4" and not tensor.shape):
        raise InvalidError(f"safetensors cannot describe tensor {name!r}, of {tensor.dtype}")
    return spelling


def from_torch(dtype: torch.dtype, indices: Sequence[int]) -> tuple[int, ...]:
    """Count a shape or an offset in the format's elements."""
    return (*indices[:-1], indices[-1] * 2) if _SPELLINGS[dtype] == "F4" else tuple(indices)


def by_name(tensors: Tensors) -> Mapping[str, Any]:
    """For a module, they are the tensors of its state dict, but for extra state, which is made on demand."""
    if isinstance(tensors, torch.nn.Module):
        return {
            name: value
            for name, value in tensors.state_dict(keep_vars=True).items()
            if isinstance(value, torch.Tensor) and name.rpartition(".")[2] != "_extra_state"
        }
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a module or a mapping of names to tensors, not {type(tensors).__name__}")
    return tensors


def check_live(named: Iterable[tuple[str, torch.Tensor]], origin: Tensors) -> None:
    """Refuse tensors whose bytes cannot be used in place, such as the copies that a state dict's hooks make."""
    storages: set[int] | None = None
    for name, tensor in named:
        check_plain(tensor, name)
        if isinstance(origin, torch.nn.Module) and not isinstance(tensor, torch.nn.Parameter) and tensor.numel():
            if storages is None:
                own = itertools.chain(origin.parameters(), origin.buffers())
                plain = (t._local_tensor if is_dtensor(t) else t for t in own)  # type: ignore[attr-defined]
                storages = {t.untyped_storage().data_ptr() for t in plain if t.layout == torch.strided}
            if tensor.untyped_storage().data_ptr() not in storages:
                raise InvalidError(
                    f"tensor {name!r} of the state dict is no parameter or buffer; give a dict of tensors"
                )


def devices(tensors: Iterable[torch.Tensor]) -> set[int]:
    """Return the ordinals of the GPUs that hold them."""
    return {tensor.get_device() for tensor in tensors} - {-1}


def await_queued_work(ordinals: Iterable[int]) -> None:
    """Wait for the current stream of each GPU."""
    for ordinal in ordinals:
        torch.cuda.current_stream(ordinal).synchronize()
