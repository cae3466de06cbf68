"""Parts of tensors, and the ranks that hold them. docs/sharding.md is the manual."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True, eq=False)
class Shard:
    """`tensor` is the part, from `offsets` on, of a whole that has `shape`."""

    tensor: torch.Tensor
    offsets: Sequence[int]
    shape: Sequence[int]


class Ranks(NamedTuple):
    """This process is `rank` of `size`, and rank 0 publishes at `address`, which is HOST:PORT."""

    rank: int
    size: int
    address: str
