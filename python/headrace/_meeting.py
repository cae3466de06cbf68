"""How the ranks of a publication learn the address of rank 0."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

import torch

from .engine import Engine
from .errors import InvalidError
from .sharding import Ranks

_ADDRESS_BYTES = 512


def meet(
    group: Any, engine: Engine | None, listen: str, advertise: str | None, own: contextlib.ExitStack
) -> tuple[Engine, Ranks]:
    """Return the engine to publish with, which `own` closes if it is new, and this process's place."""
    if isinstance(group, Ranks):
        if not (port := re.search(r":\d+$", address := group.address.strip())):
            raise InvalidError(f"the address of rank 0 must be HOST:PORT, not {group.address!r}")
        if group.rank == 0:
            listen, advertise = re.sub(r":0$", port[0], listen), advertise or address
    engine = engine or own.enter_context(Engine(listen, advertise=advertise))
    address = engine.address or ""
    if group is None or isinstance(group, Ranks):
        return engine, group or Ranks(0, 1, address)
    if _is_torch_group(group):
        box = [address]
        torch.distributed.broadcast_object_list(box, torch.distributed.get_global_rank(group, 0), group)
        return engine, Ranks(group.rank(), group.size(), box[0])
    if not hasattr(group, "broadcast"):
        raise TypeError(f"a group is torch's, a headrace.Group or headrace.Ranks, not {type(group).__name__}")
    padded = bytearray(address.encode().ljust(_ADDRESS_BYTES))
    group.broadcast(torch.frombuffer(padded, dtype=torch.uint8), root=0)
    return engine, Ranks(group.rank, group.size, padded.decode().strip())


def _is_torch_group(group: object) -> bool:
    return isinstance(group, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ()))
