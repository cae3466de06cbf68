"""Tensors by name: those of a module or a mapping, and how safetensors spells their types."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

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


def from_torch(name: str, tensor: torch.Tensor) -> tuple[str, tuple[int, ...]]:
    spelling, shape = _SPELLINGS.get(tensor.dtype), tuple(tensor.shape)
    if spelling is None or (spelling == "F4" and not shape):
        raise InvalidError(f"safetensors cannot describe tensor {name!r}, of {tensor.dtype}")
    return spelling, (*shape[:-1], shape[-1] * 2) if spelling == "F4" else shape


def by_name(tensors: Tensors) -> Mapping[str, torch.Tensor]:
    """For a module, they are the tensors of its state dict, but for extra state, which is made on demand."""
    if isinstance(tensors, torch.nn.Module):
        return {
            name: value
            for name, value in tensors.state_dict(keep_vars=True).items()
            if isinstance(value, torch.Tensor) and name.rpartition(".")[2] != "_extra_state"
        }
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a module or a mapping of names to tensors, not {type(tensors).__name__}")
    for name, value in tensors.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor):
            raise TypeError(f"{name!r} is a {type(value).__name__}; names must be strings, and values torch tensors")
    return tensors


def check_live(named: Iterable[tuple[str, torch.Tensor]], origin: Tensors) -> None:
    """Refuse tensors whose bytes cannot be used in place, such as the copies that a state dict's hooks make."""
    storages: set[int] | None = None
    for name, tensor in named:
        check_plain(tensor, name)
        if isinstance(origin, torch.nn.Module) and not isinstance(tensor, torch.nn.Parameter) and tensor.numel():
            if storages is None:
                own = itertools.chain(origin.parameters(), origin.buffers())
                storages = {t.untyped_storage().data_ptr() for t in own if t.layout == torch.strided}
            if tensor.untyped_storage().data_ptr() not in storages:
                raise InvalidError(
                    f"tensor {name!r} of the state dict is no parameter or buffer; give a dict of tensors"
                )


def await_queued_work(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the current stream of each GPU that holds one."""
    for ordinal in {tensor.get_device() for tensor in tensors} - {-1}:
        torch.cuda.current_stream(ordinal).synchronize()
