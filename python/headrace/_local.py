"""The plain tensors that this process holds of a caller's tensors, Shards and DTensors."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .errors import InvalidError
from .sharding import Shard

_PLAIN = {torch.Tensor, torch.nn.Parameter}

_Ranges = list[range]


class Place(NamedTuple):
    """Where a tensor lies in a whole of that shape."""

    start: tuple[int, ...]
    whole: tuple[int, ...]


class _Cut(NamedTuple):
    """Keeps chunk `number` of `chunks` along `dim`, in each of `splits` stretches."""

    dim: int
    splits: int
    chunks: int
    number: int


class _Layout(NamedTuple):
    """The shape of a rank's tensor, and for each part of that its index there and its place."""

    shape: tuple[int, ...]
    parts: list[tuple[tuple[slice, ...], Place]]


class Local:
    """Three lists with an item for each tensor. A name repeats for each of its parts, and a whole has no place."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self.names: list[str] = list(named)
        self.tensors: list[torch.Tensor] = list(named.values())
        self.places: list[Place | None] = [None] * len(named)
        self.wrappers: dict[str, Any] = {}
        """The DTensors."""
        if set(map(type, self.tensors)) <= _PLAIN and set(map(type, self.names)) <= {str}:
            return
        self.names, self.tensors, self.places = [], [], []
        for name, value in named.items():
            if not isinstance(name, str):
                raise TypeError(f"the name {name!r} is not a string")
            if is_dtensor(value):
                self._add_dtensor(name, value)
            elif isinstance(value, torch.Tensor):
                self._add(name, value, None)
            else:
                for shard in value if isinstance(value, list | tuple) and value else [value]:
                    self._add_shard(name, shard)

    def _add(self, name: str, tensor: torch.Tensor, place: Place | None) -> None:
        self.names.append(name)
        self.tensors.append(tensor)
        self.places.append(place)

    def _add_shard(self, name: str, shard: object) -> None:
        if not isinstance(shard, Shard) or not isinstance(shard.tensor, torch.Tensor):
            raise TypeError(f"{name!r} is a {type(shard).__name__}; values must be torch tensors, or Shards of them")
        start, whole = (tuple(map(operator.index, given)) for given in (shard.offsets, shard.shape))
        shape = shard.tensor.shape
        if not len(start) == len(whole) == len(shape) or not all(
            0 <= at <= total - length for at, length, total in zip(start, shape, whole, strict=True)
        ):
            raise InvalidError(f"a shard of {list(shape)} at {list(start)} is not within {name!r} of {list(whole)}")
        self._add(name, shard.tensor, Place(start, whole))

    def _add_dtensor(self, name: str, wrapper: Any) -> None:
        mesh, tensor = wrapper.device_mesh, wrapper._local_tensor
        if (coordinate := mesh.get_coordinate()) is None:
            return
        try:
            shape, parts = _layout(tensor.shape, wrapper.shape, wrapper.placements, mesh.shape, tuple(coordinate))
        except InvalidError as error:
            raise InvalidError(f"DTensor {name!r} {error}") from None
        if tensor.shape != shape:  # both are empty
            tensor = tensor.detach().view(shape)
        self.wrappers[name] = wrapper
        for index, place in parts:
            self._add(name, tensor if len(parts) == 1 else tensor.detach()[index], place)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


@functools.lru_cache(maxsize=4096)
def _layout(
    shape: tuple[int, ...],
    whole: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> _Layout:
    """Return the reading of the placements that gives this rank a tensor of `shape`."""
    cuts = []
    for placement, chunks, number in zip(placements, mesh, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cuts.append(_Cut(placement.dim, getattr(placement, "split_factor", 1), chunks, number))
        elif not placement.is_replicate():
            raise InvalidError(f"has the placement {placement!r}; redistribute it to Shard or Replicate")
    layouts = [_apply(order, whole) for order in _orders(cuts)]
    fitting = [layout for layout in layouts if layout.shape == shape or (0 in layout.shape and 0 in shape)]
    if not fitting:
        raise InvalidError(f"has {list(shape)} here, and its placements give {list(layouts[0].shape)}")
    if fitting[0] != fitting[-1] and 0 not in shape:
        raise InvalidError("is cut so unevenly that its placements do not say which part is here; give it as a Shard")
    return fitting[0]


def _orders(cuts: list[_Cut]) -> list[list[_Cut]]:
    """Placements apply from left to right. But FSDP2 makes its cut last, and calls it strided.

    Where chunks are uneven, the two can leave a rank with different rows.
    """
    for at, cut in enumerate(cuts):
        later = cuts[at + 1 :]
        along = [other for other in later if other.dim == cut.dim]
        if 1 < cut.splits == math.prod(other.chunks for other in along) and along[-1].splits == 1:
            return [cuts, [*cuts[:at], *later, cut._replace(splits=1)]]
    return [cuts]


def _apply(cuts: list[_Cut], whole: tuple[int, ...]) -> _Layout:
    held = [[range(length)] for length in whole]
    for dim, splits, chunks, number in cuts:
        kept = [_chunk(_chunk(held[dim], splits, split), chunks, number) for split in range(splits)]
        held[dim] = _joined(list(itertools.chain(*kept)))
    parts = []
    for corner in itertools.product(*(_with_slices(ranges or [range(0)]) for ranges in held)):
        parts.append((tuple(here for here, _ in corner), Place(tuple(start for _, start in corner), tuple(whole))))
    return _Layout(tuple(sum(map(len, ranges)) for ranges in held), parts)


def _chunk(ranges: _Ranges, count: int, number: int) -> _Ranges:
    """As torch.chunk would cut them, laid end to end, with empty chunks last."""
    size = -(-sum(map(len, ranges)) // count)
    skip, found = size * number, []
    for indices in ranges:
        found.append(indices[max(skip, 0) : max(skip + size, 0)])
        skip -= len(indices)
    return found


def _joined(ranges: _Ranges) -> _Ranges:
    joined: _Ranges = []
    for indices in filter(None, ranges):
        touches = joined and joined[-1].stop == indices.start
        joined.append(range(joined.pop().start, indices.stop) if touches else indices)
    return joined


def _with_slices(ranges: _Ranges) -> list[tuple[slice, int]]:
    ends = itertools.accumulate(map(len, ranges))
    return [(slice(end - len(indices), end), indices.start) for indices, end in zip(ranges, ends, strict=True)]
