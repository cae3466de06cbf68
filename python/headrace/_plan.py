"""Decides how to fill a caller's tensors, and finds every fault before anything is written."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ._torch import extent
from .errors import InvalidError, MismatchError

_LISTED = 8


class Part(NamedTuple):
    """A tensor of the source, or a slice of it, as torch would hold it."""

    name: str
    number: int
    cut: tuple[int, int, int]
    dtype: torch.dtype
    shape: tuple[int, ...]


Fill = tuple[Part, torch.Tensor]


@dataclass
class Plan:
    direct: list[Fill] = field(default_factory=list)
    staged: list[Fill] = field(default_factory=list)
    """Tensors with gaps, or that overlap a direct one. They are filled afterwards, through a copy."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)


def make(parts: Mapping[str, Part], targets: Mapping[str, torch.Tensor], *, strict: bool) -> Plan:
    plan = Plan(unexpected=[name for name in parts if name not in targets])
    fills = [(parts[name], tensor) for name, tensor in targets.items() if name in parts]
    faults = [
        f"{part.name} is {part.dtype} {list(part.shape)} in the source and {tensor.dtype} {list(tensor.shape)} here"
        for part, tensor in fills
        if part.dtype != tensor.dtype or tensor.shape != part.shape
    ]
    if faults:
        raise MismatchError(_some(faults, "; "))

    # Of names that are tied to one tensor, the last counts, as in load_state_dict.
    distinct = {_identity(tensor): (part, tensor) for part, tensor in fills}
    end = 0
    for (address, *_), (part, tensor) in sorted(distinct.items(), key=lambda item: item[0][:2]):
        if not tensor.numel():
            continue
        if tensor.is_contiguous() and address >= end:
            plan.direct.append((part, tensor))
            end = address + tensor.nbytes
        elif any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)):
            raise InvalidError(f"tensor {part.name!r} is expanded, so that its elements share memory")
        else:
            plan.staged.append((part, tensor))

    if len(fills) < len(targets):
        covered = _Coverage(tensor for _, tensor in fills)
        plan.missing = [
            name
            for name, tensor in targets.items()
            if name not in parts and _identity(tensor) not in distinct and not covered.has(tensor)
        ]
    if (plan.missing or plan.unexpected) and (strict or not fills):
        lists = (("the source lacks", plan.missing), ("there is no tensor here for", plan.unexpected))
        raise MismatchError("; ".join(f"{words} {_some(names, ', ')}" for words, names in lists if names))
    return plan


def _identity(tensor: torch.Tensor) -> tuple[int, int, torch.dtype, torch.Size, tuple[int, ...]]:
    """Host and GPU addresses never coincide. In this order, a fused tensor comes before its views."""
    return tensor.data_ptr(), -tensor.nbytes, tensor.dtype, tensor.shape, tensor.stride()


def _some(items: list[str], separator: str) -> str:
    return separator.join(items[:_LISTED]) + (f" and {len(items) - _LISTED} more" if len(items) > _LISTED else "")


class _Coverage:
    """The memory that will be written whole, so that a fused tensor and its views stand for each other."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, size in sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors if tensor.is_contiguous()):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], start + size)
            else:
                self._starts.append(start)
                self._ends.append(start + size)

    def has(self, tensor: torch.Tensor) -> bool:
        at = bisect.bisect_right(self._starts, tensor.data_ptr()) - 1
        return at >= 0 and tensor.numel() > 0 and tensor.data_ptr() + extent(tensor) <= self._ends[at]


def batches(parts: Iterable[Part], limit: int) -> Iterator[list[Part]]:
    """Group them up to `limit` bytes. One that is larger comes alone."""
    batch: list[Part] = []
    used = 0
    for part in parts:
        size = math.prod(part.shape) * part.dtype.itemsize
        if batch and used + size > limit:
            yield batch
            batch, used = [], 0
        batch.append(part)
        used += size
    if batch:
        yield batch
