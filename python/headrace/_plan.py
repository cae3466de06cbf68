"""Decides how to fill a caller's tensors, and finds every fault before anything is written."""

from __future__ import annotations

import array
import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch

from . import _tensors
from ._abi import GPU
from ._local import Local, Place
from ._torch import extent
from .errors import InvalidError, MismatchError

_LISTED = 8


class Part(NamedTuple):
    """A tensor of the source, or a part of it, as torch would hold it."""

    name: str
    number: int
    start: tuple[int, ...] | None
    """In the format's elements; None for the whole tensor."""
    dtype: torch.dtype
    shape: tuple[int, ...]

    def narrowed(self, place: Place, shape: Sequence[int]) -> Part:
        start = _tensors.from_torch(self.dtype, place.start)
        if self.start is not None:
            start = tuple(map(sum, zip(start, self.start, strict=True)))
        return self._replace(start=start, shape=tuple(shape))


class Loads:
    """An array of headrace_tensor_load. It keeps no tensor alive."""

    def __init__(self, fills: Sequence[tuple[Part, torch.Tensor]]) -> None:
        self._boxes: list[array.array[int]] = []
        self._rows = array.array("q")
        for part, tensor in fills:
            box = 0
            if part.start is not None:
                self._boxes.append(array.array("q", part.start + _tensors.from_torch(part.dtype, part.shape)))
                box = self._boxes[-1].buffer_info()[0]
            memory = (tensor.data_ptr(), tensor.nbytes, 0, GPU * tensor.is_cuda)
            self._rows.extend((part.number, box, len(part.shape), *memory))
        self.address, self.count = self._rows.buffer_info()[0], len(fills)
        self.devices = _tensors.devices(tensor for _, tensor in fills)


class Plan(NamedTuple):
    """It names tensors by their numbers in a Local, and serves any other with the same fingerprint."""

    direct: list[int]
    loads: Loads
    staged: list[tuple[Part, int]]
    """Tensors with gaps or of another dtype, or that overlap a direct one. They are filled later, through a copy."""
    missing: list[str]
    unexpected: list[str]


_TRAITS: tuple[Callable[[torch.Tensor], object], ...] = (
    type,
    *map(attrgetter, ("dtype", "shape")),
    *attrgetter("data_ptr", "stride", "is_conj", "is_neg")(torch.Tensor),
)


def fingerprint(local: Local) -> object:
    """Return all that a plan and the checks before it depend on, with no loop in Python."""
    try:
        sizes = list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, local.tensors)))
        return local.names, local.places, sizes, [list(map(trait, local.tensors)) for trait in _TRAITS]
    except RuntimeError:  # some have no plain memory, and the checks will say which
        return object()


def make(parts: Mapping[str, Part], local: Local, *, strict: bool, cast: bool) -> Plan:
    tensors = local.tensors
    fills = _match(parts, local, cast)
    # Of names that are tied to one tensor, the last counts, as in load_state_dict.
    distinct = {_identity(tensors[number]): (part, number) for part, number in fills}
    direct, staged, end = [], [], 0
    for (address, *_), (part, number) in sorted(distinct.items(), key=lambda item: item[0][:2]):
        if not (tensor := tensors[number]).numel():
            continue
        if tensor.is_contiguous() and address >= end and tensor.dtype == part.dtype:
            direct.append((part, number))
            end = address + tensor.nbytes
        elif any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)):
            raise InvalidError(f"tensor {part.name!r} is expanded, so that its elements share memory")
        else:
            staged.append((part, number))

    names, missing = set(local.names), []
    if len(fills) < len(tensors):
        covered = _Coverage(tensors[number] for _, number in fills)
        unfilled = (
            name
            for name, tensor in zip(local.names, tensors, strict=True)
            if name not in parts and _identity(tensor) not in distinct and not covered.has(tensor)
        )
        missing = list(dict.fromkeys(unfilled))
    unexpected = [name for name in parts if name not in names]
    if (missing or unexpected) and (strict or not fills):
        lists = (("the source lacks", missing), ("there is no tensor here for", unexpected))
        raise MismatchError("; ".join(f"{words} {_some(listed, ', ')}" for words, listed in lists if listed))
    loads = Loads([(part, tensors[number]) for part, number in direct])
    return Plan([number for _, number in direct], loads, staged, missing, unexpected)


def _match(parts: Mapping[str, Part], local: Local, cast: bool) -> list[tuple[Part, int]]:
    """Return what each tensor that the source has takes of it."""
    fills, faults = [], []
    for number, (name, tensor, place) in enumerate(zip(local.names, local.tensors, local.places, strict=True)):
        if (part := parts.get(name)) is None:
            continue
        shape = tensor.shape if place is None else place.whole
        if shape == part.shape and (tensor.dtype == part.dtype or (cast and castable(part.dtype, tensor.dtype))):
            fills.append((part if place is None else part.narrowed(place, tensor.shape), number))
        else:
            hint = " (cast=True converts it)" * (shape == part.shape and castable(part.dtype, tensor.dtype))
            there, here = f"{part.dtype} {list(part.shape)}", f"{tensor.dtype} {list(shape)}"
            faults.append(f"{name} is {there} in the source and {here} here{hint}")
    if faults:
        raise MismatchError(_some(list(dict.fromkeys(faults)), "; "))
    return fills


def castable(*dtypes: torch.dtype) -> bool:
    """Types of 8 bits or fewer mean nothing without their scales."""
    return all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes)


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


def batches(parts: Sequence[Part], limit: int) -> Iterator[slice]:
    """Group them up to `limit` bytes. One that is larger comes alone."""
    start = used = 0
    for number, part in enumerate(parts):
        size = math.prod(part.shape) * part.dtype.itemsize
        if number > start and used + size > limit:
            yield slice(start, number)
            start, used = number, 0
        used += size
    if parts:
        yield slice(start, len(parts))
