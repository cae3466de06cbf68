"""Notices that published tensors have been replaced, moved, offloaded or written."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._local import Local, is_dtensor
from ._tensors import Tensors
from .errors import ChangedError

_address = torch.Tensor.data_ptr
_version, _inner, _resizes, _steps = map(attrgetter, ("_version", "_local_tensor", "resizes", "steps"))

_Slot = tuple[str, dict[str, Any], str]
"""The name of what a dict has under a key."""


class Watch:
    """The tensors as they are now. `copied` are the numbers of those that may be written.

    A check runs for each load, beside the trainer and under its GIL. So it loops only within built-in functions,
    and never takes a state dict, whose hooks would reshard an FSDP module in the middle of its forward pass.
    """

    def __init__(self, origin: Tensors, local: Local, copied: Collection[int]) -> None:
        slots, nests = _structure(origin)
        _, owners, keys = zip(*slots, strict=True) if slots else ((), (), ())
        self._alive = list(map(dict.get, owners, keys))  # so that no other object gets the id of one
        names, tensors, wrappers = local.names, local.tensors, list(local.wrappers.values())
        served = [pair for number, pair in enumerate(zip(names, tensors, strict=True)) if number not in copied]
        self._tallies = tallies = [_Tally.of(tensor.untyped_storage()) for _, tensor in served]
        counted = [(name, tensor) for name, tensor in (*served, *local.wrappers.items()) if not tensor.is_inference()]
        versioned = [tensor for _, tensor in counted]
        self._probes: list[tuple[str, list[str], Callable[[], Iterator[int]]]] = [
            ("replaced", [slot[0] for slot in slots], lambda: map(id, map(dict.get, owners, keys))),
            ("added to or removed from", list(nests), lambda: map(len, nests.values())),
            ("moved or offloaded", names, lambda: map(_address, tensors)),
            ("moved or offloaded", list(local.wrappers), lambda: map(_address, map(_inner, wrappers))),
            ("offloaded", [name for name, _ in served], lambda: map(_resizes, tallies)),
            ("written to", [name for name, _ in served], lambda: map(_steps, tallies)),
            ("written to", [name for name, _ in counted], lambda: map(_version, versioned)),
        ]
        self._seen = [list(look()) for _, _, look in self._probes]

    def check(self) -> None:
        for (verb, names, look), then in zip(self._probes, self._seen, strict=True):
            if (now := list(look())) != then:
                name = next(name for name, a, b in zip(names, then, now, strict=True) if a != b)
                raise ChangedError(f"the publisher has {verb} {name!r} outside an update")

    def close(self) -> None:
        tallies, self._tallies = self._tallies, []
        for tally in tallies:
            tally.leave()


def _structure(origin: Tensors) -> tuple[list[_Slot], dict[str, dict[str, Any]]]:
    """Return the slots through which the tensors were found, and the dicts that would have new ones."""
    if not isinstance(origin, torch.nn.Module):
        return ([(key, origin, key) for key in origin], {"tensors": origin}) if isinstance(origin, dict) else ([], {})
    slots: list[_Slot] = []
    nests: dict[str, dict[str, Any]] = {}
    for path, module in origin.named_modules():
        prefix = path and path + "."
        for kind in ("_modules", "_parameters", "_buffers"):
            if not isinstance(owner := getattr(module, kind), dict):  # as in TorchScript
                continue
            if kind != "_buffers":
                nests[prefix + kind] = owner
            # FSDP puts whole parameters in the place of its DTensors while it computes.
            slots += [
                (prefix + key, owner, key)
                for key, value in owner.items()
                if key not in module._non_persistent_buffers_set and not is_dtensor(value)
            ]
    return slots, nests


class _Tally:
    """Counts, before they begin, the changes to one storage of which torch keeps no trace.

    It stands in for the storage's `resize_`, since memory that is offloaded may come back at the same address.
    And fused optimizers write without raising a tensor's version.
    """

    _lock = threading.Lock()
    in_use = 0

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._watches = storage, 0
        self.resizes = self.steps = 0

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> _Tally:
        with cls._lock:
            _hook_optimizers()
            tally: _Tally = vars(storage).setdefault("resize_", cls(storage))
            tally._watches += 1
            cls.in_use += 1
            return tally

    def __call__(self, size: int) -> object:
        self.resizes += 1
        return type(self._storage).resize_(self._storage, size)

    def leave(self) -> None:
        with self._lock:
            _Tally.in_use -= 1
            self._watches -= 1
            if not self._watches:
                del vars(self._storage)["resize_"]


@functools.cache
def _hook_optimizers() -> None:
    """The hook stays for good. Taking it out would fail a step that another thread is starting."""
    register_optimizer_step_pre_hook(_count_step)


def _count_step(optimizer: torch.optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    # The compiler would trace the loop and count nothing. Its steps raise the tensors' versions.
    if torch.compiler.is_compiling() or not _Tally.in_use:
        return
    has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))  # which has yet to make the gradients
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is None and not (has_closure and parameter.requires_grad):
                continue
            tensor = _inner(parameter) if is_dtensor(parameter) else parameter
            with contextlib.suppress(RuntimeError):  # one that has no storage is not published
                if isinstance(tally := tensor.untyped_storage().resize_, _Tally):
                    tally.steps += 1
